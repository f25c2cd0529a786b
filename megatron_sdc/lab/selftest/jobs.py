"""Runs the self-test's programs, each in processes of its own and within a time limit."""

import contextlib
import faulthandler
import multiprocessing
import os
import resource
import runpy
import shlex
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_sdc.formats.io import JsonObject
from megatron_sdc.lab import gpus, launcher

_LINES_OF_A_LOG = 80
_LONGEST_LINE = 500
# The other ranks get this long to end by themselves after one has, as all do after a verdict.
_SECONDS_AFTER_AN_EXIT = 15
_DEFAULTS = {"OMP_NUM_THREADS": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1", "NCCL_DEBUG": "WARN"}
_FOR_THE_LOG = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


class FailedError(Exception):
    """Ends a part as failed. The message says why."""


class SkippedError(Exception):
    """Ends a part with no result. The message says why."""


@dataclass(frozen=True)
class Job:
    name: str
    """The name of the job and of its folder. Parts that ask for the same name share one run."""
    words: Sequence[str]
    """What follows `python -m`."""
    time_limit: float
    ranks: int | None = None
    """The number of ranks, or None for a single process that is no rank."""
    variables: Mapping[str, str] = field(default_factory=dict)
    exit_code: int = 0


class Runner:
    """Starts each job at most once. No job runs past the deadline, which is a time of `time.monotonic`."""

    def __init__(self, starter: launcher.Starter, folder: Path, deadline: float) -> None:
        self.folder = folder
        self.deadline = deadline
        self.gpus = 0
        self.has_stuck_processes = False
        self.awaited: list[Job] = []
        """The jobs that `run` was called for, oldest first."""
        self._starter = starter
        self._ports = contextlib.ExitStack()
        self._started: dict[str, tuple[launcher.Ranks, float]] = {}
        self._went_well: dict[str, bool] = {}

    def start(self, job: Job) -> None:
        """Starts the job without waiting for it."""
        if job.name in self._started:
            return
        (folder := self.folder / job.name).mkdir()
        ranks = launcher.Ranks(self._starter, self._ports.enter_context(launcher.held_port()))
        self._started[job.name] = ranks, time.monotonic()
        common = {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()} | _FOR_THE_LOG
        for rank in range(job.ranks or 1):
            own = launcher.rank_environment(rank, job.ranks, ranks.port) if job.ranks else {}
            if job.ranks and self.gpus:
                own |= gpus.placement(rank, job.ranks, self.gpus)
            log = folder / f"log-{rank}.txt"
            ranks.start(common | own | dict(job.variables), log, _run_module, job.words, bool(job.ranks))

    def run(self, job: Job) -> Path:
        """Returns the job's folder once all its ranks have ended with the job's exit code, or else raises."""
        if job.name in self._went_well:
            if not self._went_well[job.name]:
                raise SkippedError(f"it needs the job {job.name!r}, which did not end well")
            return self.folder / job.name
        self._went_well[job.name] = False
        self.awaited.append(job)
        self.start(job)
        ranks, began = self._started[job.name]
        end = min(began + job.time_limit, self.deadline)
        codes = launcher.wait(
            ranks.processes, time_limit=end - time.monotonic(), seconds_after_a_failure=_SECONDS_AFTER_AN_EXIT
        )
        now = time.monotonic()
        if None in codes:
            # Python's fault handler writes to the log where each process hangs.
            _signal(ranks, signal.SIGABRT)
            time.sleep(1)
        self._kill([ranks])
        if wrong := [code for code in codes if code not in (None, job.exit_code)]:
            raise FailedError(f"the job {job.name!r} ended with exit code {wrong[0]}, not {job.exit_code}")
        if None in codes and now >= end == self.deadline:
            raise SkippedError(f"time ran out after {now - began:.0f} s of the job {job.name!r}")
        if None in codes:
            raise FailedError(f"the job {job.name!r} had not ended after {now - began:.0f} s")
        self._went_well[job.name] = True
        return self.folder / job.name

    def end_all(self) -> None:
        """Kills what still runs of the jobs that were started and never awaited to their end."""
        self._kill([ranks for ranks, _ in self._started.values()])
        self._ports.close()

    def describe(self, job: Job, *, with_logs: bool) -> JsonObject:
        """Returns the job as the report has it."""
        found = {"name": job.name, "command": shlex.join(["python", "-m", *job.words]), "ranks": job.ranks}
        logs = sorted((self.folder / job.name).rglob("log-*.txt")) if with_logs else []
        tails = {str(log.relative_to(self.folder)): _tail(log) for log in logs}
        return found | {"variables": dict(job.variables), "logs": tails}

    def _kill(self, jobs: Sequence[launcher.Ranks]) -> None:
        processes = [process for ranks in jobs for process in ranks.processes]
        for process in processes:
            # A rank that has only just started has no group yet.
            if process.is_alive():
                process.kill()
        for ranks in jobs:
            _signal(ranks, signal.SIGKILL)
            # Their ids may go to other processes from now on.
            ranks.processes.clear()
        # A process that is stuck in the driver does not die, so the wait has an end.
        self.has_stuck_processes |= None in launcher.wait(processes, time_limit=5, seconds_after_a_failure=5)


def _tail(log: Path) -> list[str]:
    return [line[:_LONGEST_LINE] for line in log.read_text(errors="replace").splitlines()[-_LINES_OF_A_LOG:]]


def _signal(ranks: launcher.Ranks, number: int) -> None:
    """Sends the signal to each rank's process group, which holds all that the rank has started."""
    for process in ranks.processes:
        assert process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def _run_module(words: Sequence[str], is_rank: bool) -> None:
    """Does what `python -m` does, in a process group that ends with the self-test even if that is killed."""
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    if not is_rank:
        # Kubernetes' training operators set this for a whole pod, and `bench` would wait for its peers.
        os.environ.pop("RANK", None)
    sys.argv = list(words)
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
