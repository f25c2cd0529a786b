"""Starts processes for the tests, and ends them within a time limit.

Importing Megatron is most of a launch, so a server process imports it once and ranks are forked from there.
"""

import ctypes
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import platform
import struct
import subprocess
import sys
from unittest import mock

from helpers import SCRIPTS
from megatron_sdc.lab import launcher
from megatron_sdc.lab.launcher import log_to  # noqa: F401

TIME_LIMIT = 300
SECONDS_AFTER_A_FAILURE = 30
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def schedule_in_long_slices():
    """Asks Linux for long time slices, which later children inherit. If it refuses, tests are only slower.

    With more ranks than cores, ranks would empty each other's caches at every switch. And gloo's threads
    would interrupt their own rank, and then spin on a lock that it holds.
    """
    if sched_setattr := {"x86_64": 314, "aarch64": 274}.get(platform.machine()):
        struct_size = 48
        nanoseconds = 50_000_000
        attributes = struct.pack("IIQiIQQQ", struct_size, os.SCHED_BATCH, 0, os.nice(0), 0, nanoseconds, 0, 0)
        ctypes.CDLL(None).syscall(sched_setattr, 0, attributes, 0)


def python_path(*folders):
    """Returns this process's PYTHONPATH, with these folders at its end."""
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, folders)]))


@functools.cache
def _fork_server(preload, site):
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload([preload])
    folders = [str(folder) for folder in (SCRIPTS.parents[1], SCRIPTS, site) if folder]
    # CUDA does not survive a fork, so importing Megatron must not start it.
    variables = {"PYTHONPATH": python_path(*folders), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    # Later releases of Python 3.12 give the server this process's path instead.
    with mock.patch.dict(os.environ, ENVIRONMENT | variables), mock.patch("sys.path", sys.path + folders):
        server.ensure_running()
    return server


def fork(target, *arguments, preload="helpers.preload", site=""):
    """Calls `target` in a new process that has imported `preload`. The folder `site` has more packages."""
    return launcher.fork(_fork_server(preload, site), _with_site, site, target, arguments)


def forker(with_engine):
    """Returns `fork`, from a server that has loaded Transformer Engine or from one that has not."""
    return functools.partial(fork, preload="helpers.preload_engine") if with_engine else fork


def _with_site(site, target, arguments):
    # multiprocessing has given this process the path of pytest's.
    sys.path += filter(None, map(str, [SCRIPTS, site]))
    target(*arguments)


def spawn(target, *arguments):
    """Calls `target` in a new process that imports everything itself."""
    return launcher.spawn(_with_site, "", target, arguments)


def wait(processes, time_limit=TIME_LIMIT):
    """Returns the exit codes. Processes that outlast the limit, or another's failure by long, are killed."""
    try:
        launcher.wait(processes, time_limit=time_limit, seconds_after_a_failure=SECONDS_AFTER_A_FAILURE)
    finally:
        launcher.kill(processes)
    return [process.exitcode for process in processes]


def run_command(command, time_limit=TIME_LIMIT, **options):
    """Runs the command to its end, within the time limit. Returns the exit code and the output."""
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            output = process.communicate(timeout=time_limit)[0]
        finally:
            # Unlike a kill, this lets torchrun end its ranks.
            process.terminate()
    return process.returncode, output
