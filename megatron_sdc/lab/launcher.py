"""Starts ranks on this machine, for the benchmark, campaigns and the tests.

`running` holds a port and ends the ranks. `Ranks.start` gives each its environment and its log, in a process
that a `Starter` makes. `wait` returns their exit codes.
"""

import contextlib
import functools
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.forkserver import ForkServer
from multiprocessing.process import BaseProcess
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.mcore.patch import patched

type Starter = Callable[..., BaseProcess]
"""A starter takes a function and its arguments, and returns a new process that is calling it."""


def spawn(target: Callable[..., object], *arguments: object) -> BaseProcess:
    """Calls `target` in a new interpreter, which imports everything itself."""
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    return process


def fork(server: ForkServer, target: Callable[..., object], *arguments: object) -> BaseProcess:
    """Calls `target` in a copy of the fork server, with the environment that the server was started in."""
    process = multiprocessing.get_context("forkserver").Process(target=target, args=arguments)
    # multiprocessing itself has only one server.
    with patched(multiprocessing.forkserver, connect_to_new_process=server.connect_to_new_process):
        process.start()
    return process


@functools.cache
def fork_server(*preload: str) -> ForkServer:
    """Returns the server that imports these modules. It starts when it is first used."""
    server = ForkServer()
    server.set_forkserver_preload(list(preload))
    return server


def starter_for(*, on_gpu: bool, preload: Sequence[str]) -> Starter:
    """Returns the quickest way to start ranks. For ranks on CPU, it changes this process's environment.

    Importing Megatron is most of a start, so on CPU a fork server imports the modules in `preload` once.
    """
    if on_gpu:
        # CUDA does not survive a fork.
        return spawn
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    return functools.partial(fork, fork_server(*preload))


def rank_environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    """Returns the variables that torchrun would give this rank of a job on one machine."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
    }


class Ranks:
    """The processes of one job, in the order of their start, and the port at which they can meet."""

    def __init__(self, starter: Starter, port: int) -> None:
        self._starter = starter
        self.port = port
        self.processes: list[BaseProcess] = []

    def start(
        self, environment: Mapping[str, str], log: Path, target: Callable[..., object], *arguments: object
    ) -> None:
        """Starts one more rank, which adds `environment` to its own, appends to `log` and calls `target`."""
        self.processes.append(self._starter(_run_rank, environment, log, target, arguments))


@contextlib.contextmanager
def running(starter: Starter) -> Iterator[Ranks]:
    """Yields a job with no ranks yet. None of its ranks outlives the block, however the block ends."""
    with held_port() as port:
        ranks = Ranks(starter, port)
        try:
            yield ranks
        finally:
            kill(ranks.processes)


def wait(
    processes: Sequence[BaseProcess], *, time_limit: float = math.inf, seconds_after_a_failure: float = 0
) -> list[int | None]:
    """Waits until all have ended, or until a limit. Returns the exit codes, with None for those that run."""
    deadline = time.monotonic() + time_limit
    while True:
        codes = [process.exitcode for process in processes]
        if any(codes):
            deadline = min(deadline, time.monotonic() + seconds_after_a_failure)
        alive = [process.sentinel for process, code in zip(processes, codes, strict=True) if code is None]
        seconds_left = deadline - time.monotonic()
        if not alive or seconds_left <= 0:
            return codes
        multiprocessing.connection.wait(alive, None if math.isinf(seconds_left) else seconds_left)


def kill(processes: Sequence[BaseProcess]) -> None:
    """Kills the processes that still run, and returns when all have ended."""
    for process in processes:
        if process.is_alive():
            process.kill()
    for process in processes:
        process.join()


def log_to(path: Path | str) -> None:
    """Appends all later output of this process to the file, that of native code too."""
    with Path(path).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


@contextlib.contextmanager
def log_folder(prefix: str, keep_in: Path | None) -> Iterator[Path]:
    """Yields a new folder for logs and records. It is kept only if the user's `--dir` gives `keep_in`."""
    if keep_in is None:
        with tempfile.TemporaryDirectory(prefix=prefix) as temporary:
            yield Path(temporary)
        return
    try:
        keep_in.mkdir(parents=True, exist_ok=True)
        kept = tempfile.mkdtemp(prefix=prefix, dir=keep_in)
    except OSError as error:
        raise SDCError(f"--dir: cannot write to {str(keep_in)!r}: {error.strerror}") from error
    yield Path(kept)


def _run_rank(
    environment: Mapping[str, str], log: Path, target: Callable[..., object], arguments: Sequence[object]
) -> None:
    os.environ.update(environment)
    log_to(log)
    target(*arguments)


@contextlib.contextmanager
def held_port() -> Iterator[int]:
    """Yields a port that the kernel hands to no other socket, and on which torch's store can still listen.

    A port that was only free a moment ago may go to any new connection while the ranks start.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield int(holder.getsockname()[1])
