"""Runs `selftest` in this process, with each of its child processes prepared by a test's function."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from helpers import processes
from megatron_sdc import cli
from megatron_sdc.lab import launcher
from megatron_sdc.lab.cpu import engine


def run(folder, *words, prepare=None):
    """Returns the exit code and the report's parts. The jobs run Megatron's own layers."""
    with (
        mock.patch.object(launcher, "starter_for", _starter_for(prepare)),
        mock.patch.object(engine, "is_present", lambda: False),
    ):
        code = cli.main(["selftest", "--report", str(folder / "report.json"), "--dir", str(folder), *words])
    return code, json.loads((folder / "report.json").read_text())["parts"]


def _starter_for(prepare):
    return lambda **_: functools.partial(processes.fork, _prepared, prepare)


def _prepared(prepare, target, environment, log, *arguments):
    # The benchmark starts ranks of its own.
    launcher.starter_for = _starter_for(prepare)
    os.environ.update(environment)
    if prepare:
        prepare(log.parent)
    target(environment, log, *arguments)


def on_one_gpu(folder):
    """Puts the process on the strict stand-in, whose one small GPU all ranks share."""
    from helpers import strict
    from helpers.strict import frames
    from megatron_sdc.lab.cpu import mode as cpu_mode
    from megatron_sdc.ops.diagnosis import exercises

    cpu_mode.enable()
    strict.install(folder)
    gpu = SimpleNamespace(
        name="small", uuid="0", major=9, minor=0, multi_processor_count=1, total_memory=1 << 27
    )
    frames.answer_plugin(torch.cuda, "get_device_properties", lambda device=None: gpu)
    exercises._ON_GPU = exercises._ON_CPU


def with_a_wrong_kernel(folder):
    """Makes Numba's checksum leave out the last element of each row."""
    from megatron_sdc.kernels import numba_loops

    whole = numba_loops.column_sums
    numba_loops.column_sums = lambda rows, totals: whole(rows[:, :-1].copy(), totals)


def with_a_plugin_that_draws(folder):
    """Makes the checks draw from the generator that dropout uses, once, as they start."""
    from megatron_sdc.core.reporter import Reporter

    start = Reporter.start
    Reporter.start = lambda *args, **kwargs: (torch.rand(1), start(*args, **kwargs))[1]


def with_a_crash_and_a_hang(folder):
    from megatron_sdc.kernels import checksum
    from megatron_sdc.ops.diagnosis import preflight

    checksum.column_sums = lambda rows: 1 / 0
    preflight.main = functools.partial(hang_with_a_child, folder)


def hang_with_a_child(folder, options):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    (folder / f"pids-{os.environ['RANK']}").write_text(f"{os.getpid()} {child.pid}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(300)


def hung_processes(folder):
    """Returns the ids of the processes that `hang_with_a_child` has noted under the folder."""
    return [int(pid) for path in folder.rglob("pids-*") for pid in path.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


if __name__ == "__main__":
    from helpers import selftest

    sys.exit(run(Path(sys.argv[1]), *sys.argv[2:], prepare=selftest.with_a_crash_and_a_hang)[0])
