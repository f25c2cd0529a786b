"""Starts processes for the tests, and ends them within a time limit.

Importing Megatron is most of a launch, so a server process imports it once and ranks are forked from there.
"""

import ctypes
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import platform
import struct
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from helpers import SCRIPTS

TIME_LIMIT = 300
SECONDS_AFTER_A_FAILURE = 30
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def schedule_in_long_slices():
    """All later children inherit it. Where Linux refuses, the tests are only slower.

    With more ranks than cores, they would empty each other's caches at every switch. And gloo's threads would
    interrupt their own rank, and then spin on a lock that it holds.
    """
    if sched_setattr := {"x86_64": 314, "aarch64": 274}.get(platform.machine()):
        size, nice, nanoseconds = 48, os.nice(0), 50_000_000
        attributes = struct.pack("IIQiIQQQ", size, os.SCHED_BATCH, 0, nice, 0, nanoseconds, 0, 0)
        ctypes.CDLL(None).syscall(sched_setattr, 0, attributes, 0)


def python_path(*folders):
    """A PYTHONPATH with these folders after those that it has."""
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
    """Returns a new process, in which the module `preload` is imported. `site` has more packages."""
    process = multiprocessing.get_context("forkserver").Process(
        target=_with_site, args=(site, target, arguments)
    )
    # multiprocessing itself has only one server.
    connect = _fork_server(preload, site).connect_to_new_process
    with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
        process.start()
    return process


def _with_site(site, target, arguments):
    # multiprocessing has given this process the path of pytest's.
    sys.path += filter(None, map(str, [SCRIPTS, site]))
    target(*arguments)


def spawn(target, *arguments):
    """Like `fork`, for a process that imports everything itself."""
    process = multiprocessing.get_context("spawn").Process(target=_with_site, args=("", target, arguments))
    process.start()
    return process


def log_to(path):
    """Sends all later output of this process to the file."""
    with Path(path).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def wait(processes, time_limit=TIME_LIMIT):
    """Returns the exit codes. Processes that outlast the limit, or another's failure by long, are killed."""
    deadline = time.monotonic() + time_limit
    try:
        while (alive := [p for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            multiprocessing.connection.wait([p.sentinel for p in alive], deadline - time.monotonic())
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
            process.join()
    return [process.exitcode for process in processes]


def run_command(command, time_limit=TIME_LIMIT, **options):
    """Run to the end, within the time limit. Returns the exit code and the output."""
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            output = process.communicate(timeout=time_limit)[0]
        finally:
            # Unlike a kill, this lets torchrun end its ranks.
            process.terminate()
    return process.returncode, output
