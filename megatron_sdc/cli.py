"""The `megatron-sdc` command, which is also `python -m megatron_sdc`."""

import argparse
import importlib
import io
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import megatron_sdc
from megatron_sdc.errors import SDCError, exit_with

# Each module has `add_arguments(parser)` and `main(options)`. It is imported only for its own command.
_COMMAND_MODULES = {
    "doctor": ("ops.doctor", "check this installation, and show a job's checks without starting it"),
    "selftest": ("lab.selftest.command", "test the checks on this machine's GPUs, within 8 minutes"),
    "unpack": ("ops.unpack", "copy the launch scripts, the patch and the examples to a folder"),
    "status": ("ops.status", "show how a run's checks stand"),
    "checkpoints": (
        "ops.checkpoints",
        "list, verify or unmark checkpoints, and say where a restart resumes",
    ),
    "report": ("ops.html.command", "write an HTML page and CSV for a training run or a campaign"),
    "pause": ("ops.pause", "pause or resume the checks of a running job"),
    "ledger": ("ops.ledger", "list or clear devices' strikes and quarantines"),
    "supervise": ("ops.supervisor.command", "run training on Slurm, and restart or requeue it"),
    "supervise-pod": ("ops.supervisor.pod", "run training in a Kubernetes pod, and save on SIGTERM"),
    "controller": ("ops.controller.command", "drain or replace the node of a hardware verdict"),
    "approve": ("ops.controller.approve", "allow the controller to replace a node"),
    "preflight": ("ops.diagnosis.preflight", "under torchrun: compare all devices on the same work"),
    "diagnose": ("ops.diagnosis.diagnose", "under torchrun: replay saved evidence, and say who is wrong"),
    "campaign": ("lab.campaign.command", "measure what faults do to a model, and what protections buy"),
    "bench": ("lab.bench.command", "measure what protection costs, against plain steps of the same run"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        exit_with(f"{message}; see {self.prog} --help")


def _run(options: argparse.Namespace) -> int:
    if not options.command:
        raise SDCError("run needs a script: megatron-sdc run [--cpu] SCRIPT ARGS...")
    script = Path(options.command[0])
    if not script.is_file():
        raise SDCError(f"there is no script at {str(script)!r}")
    # Set these as Python would for the script, and first: a checkout holds Megatron beside the script.
    sys.argv = options.command
    sys.path.insert(0, str(script.resolve().parent))
    if options.cpu:
        from megatron_sdc.lab.cpu import mode as cpu_mode

        cpu_mode.enable()
    megatron_sdc.install()
    runpy.run_path(str(script), run_name="__main__")
    return 0


def _patch(options: argparse.Namespace) -> int:
    from megatron_sdc.ops.patch_script import Script

    script = Script(options.script)
    if options.action == "check":
        print(f"{script.path} is {'patched' if script.is_patched() else 'not patched'}")
        return 0 if script.is_patched() else 1
    if options.action == "apply":
        print(f"{script.path} {'is now' if script.apply() else 'was already'} patched")
    else:
        print(f"{script.path} {'is no longer' if script.revert() else 'was not'} patched")
    return 0


def _demo(options: argparse.Namespace) -> int:
    from megatron_sdc.lab.demo.tour import run_demo

    return run_demo(options.dir)


def _parser(command: Sequence[str]) -> argparse.ArgumentParser:
    """Returns a parser that lists all commands, and imports only the module of the one in `command`."""
    parser = _Parser(prog="megatron-sdc", description="Protect Megatron-LM from silent data corruption.")
    parser.add_argument("--version", action="version", version=megatron_sdc.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="under torchrun: run an unmodified script, with the --sdc flags")
    run.add_argument("--cpu", action="store_true", help="run Megatron on CPU, over gloo")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")
    run.set_defaults(handler=_run)

    patch = commands.add_parser("patch", help="add the --sdc flags to pretrain_gpt.py itself")
    patch.add_argument("action", choices=("apply", "check", "revert"), help="check exits 1 if not patched")
    patch.add_argument("script", type=Path, help="the script, or the Megatron-LM checkout that holds it")
    patch.set_defaults(handler=_patch)

    demo = commands.add_parser("demo", help="see a fault repaired and a device named, on CPU, in a minute")
    demo.add_argument("--dir", type=Path, help="keep the logs and records here")
    demo.set_defaults(handler=_demo)

    for name, (path, purpose) in _COMMAND_MODULES.items():
        own = commands.add_parser(name, help=purpose)
        if name in command:
            module = importlib.import_module(f"megatron_sdc.{path}")
            module.add_arguments(own)
            own.set_defaults(handler=module.main)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    return _parser(words[:1]).parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    # Names and reasons from files may hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(options.handler(options))
    except SDCError as error:
        exit_with(error)
