"""`megatron-sdc supervise-pod`: runs torchrun in a pod, and exits with a code for the failure policy."""

import argparse
import os
import subprocess
from pathlib import Path

from megatron_sdc.errors import EXIT_INTERRUPTED, EXIT_STOPPED, SDCError
from megatron_sdc.formats.events import VERDICT_FILE
from megatron_sdc.ops.supervisor.launch import Launch, say, submission
from megatron_sdc.ops.supervisor.restarts import why_incurable
from megatron_sdc.ops.supervisor.signals import Signals

_EXIT_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dir", type=Path, required=True, help="the job's --sdc-dir, which all pods share")
    add("--checkpoints", type=Path, required=True, metavar="DIR", help="the job's --save and --load")
    add("command", nargs=argparse.REMAINDER, metavar="-- TORCHRUN...", help="a whole torchrun command")


def main(options: argparse.Namespace) -> int:
    if not (command := options.command[1:] if options.command[:1] == ["--"] else options.command):
        raise SDCError("supervise-pod needs a command: megatron-sdc supervise-pod OPTIONS -- torchrun ...")
    signals = Signals()
    launch = Launch(options.dir, signals)
    with signals.noted():
        launch.run(command, os.environ | submission(*command), subprocess.Popen.terminate)
    if not (stop := launch.verdict()):
        return EXIT_INTERRUPTED if launch.is_interrupted else _EXIT_FAILED if launch.code else 0
    if why := why_incurable(stop, options.checkpoints, options.dir):
        say(f"no restart: {why}. See {options.dir / VERDICT_FILE}")
        return EXIT_STOPPED
    return _EXIT_FAILED
