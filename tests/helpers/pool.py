"""Ranks that stay alive between jobs, with their process groups.

Each job still goes through `megatron-sdc run` and Megatron's `pretrain`, so it has a fresh model, optimizer,
data loader and protection. Afterwards the ranks put their modules back as they were.
"""

import collections
import contextlib
import datetime
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

from helpers import SCRIPTS, jobs, processes
from helpers.module_state import ModuleState
from megatron_sdc import cli
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.lab.cpu import engine
from megatron_sdc.lab.launcher import held_port

_MOST_POOLS = 5
# After any other end, the ranks may be in the middle of a collective.
_ORDERLY_EXITS = (0, EXIT_STOPPED)
# A module that a job imports first is dropped after it, so these would be imported again for each job.
_IMPORTED_BY_JOBS = (
    "train",
    *(f"megatron_sdc.mcore.{name}" for name in ("install", "flags", "callbacks", "trainers.megatron_lm")),
)


class Pools:
    """Keeps a pool for each number of ranks, with the engine or without, and closes the least recent ones."""

    def __init__(self):
        self._pools = {}

    def train(
        self, folder, flags, *, steps=6, faults=(), ranks=3, quirks="", time_limit=processes.TIME_LIMIT
    ):
        """Works like `jobs.launch`. The exit codes are those with which the ranks would have ended."""
        jobs.prepare(folder)
        # A rank that hangs early has not opened its log yet.
        for rank in range(ranks):
            (folder / f"log-{rank}.txt").touch()
        words = jobs.arguments(flags, steps, faults, ranks)
        kind = ranks, engine.is_asked_for(words)
        pool = self._pools.pop(kind, None) or _Pool(*kind)
        while len(self._pools) >= _MOST_POOLS:
            self._pools.pop(next(iter(self._pools))).close()
        is_reusable = False
        try:
            codes = pool.run((folder, words, quirks), time_limit)
            is_reusable = len(set(codes)) == 1 and codes[0] in _ORDERLY_EXITS and pool.is_alive()
        finally:
            if is_reusable:
                self._pools[kind] = pool
            else:
                pool.close()
        return jobs.finished(folder, codes)

    def processes(self, ranks):
        """Returns the process ids of the open pools with this many ranks."""
        return [p.pid for (size, _), pool in self._pools.items() if size == ranks for p in pool.processes]

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


class _Pool:
    def __init__(self, ranks, with_engine):
        self._stack = contextlib.ExitStack()
        self._pipes = []
        self.processes = []
        port = self._stack.enter_context(held_port())
        fork = processes.forker(with_engine)
        for rank in range(ranks):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self.processes.append(fork(_serve, theirs, jobs.environment(rank, ranks, port)))
            self._pipes.append(self._stack.enter_context(ours))

    def run(self, job, time_limit):
        """Returns each rank's exit code. That of a rank which hangs is the signal that killed it."""
        for pipe in self._pipes:
            pipe.send(job)
        codes = {}
        waiting = set(self._pipes)
        deadline = time.monotonic() + time_limit
        while waiting and (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    codes[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    deadline = min(deadline, time.monotonic() + processes.SECONDS_AFTER_A_FAILURE)
        if len(codes) == len(self._pipes):
            return [codes[pipe] for pipe in self._pipes]
        self._stack.close()
        ended = processes.wait(self.processes, deadline - time.monotonic())
        return [codes.get(pipe, code) for pipe, code in zip(self._pipes, ended, strict=True)]

    def is_alive(self):
        return all(process.is_alive() for process in self.processes)

    def close(self):
        processes.wait(self.processes, time_limit=0)
        self._stack.close()


def _serve(pipe, environment):
    """Runs one rank's part of each job that comes through the pipe, and sends back its exit code."""
    os.environ.update(environment)
    from megatron_sdc.lab.cpu import mode as cpu_mode

    cpu_mode.enable()
    for name in _IMPORTED_BY_JOBS:
        importlib.import_module(name)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=1))
    times_asked = _reuse_groups()
    state = ModuleState(_is_owned, patched=[torch, torch.Tensor, dist])
    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            code = _run(*pipe.recv())
            state.restore()
            if engine.is_loaded():
                # It keeps the scales of each job's modules, with the group over which to reduce them.
                sys.modules["transformer_engine.pytorch.quantization"].FP8GlobalStateManager.reset()
            times_asked.clear()
            torch.use_deterministic_algorithms(False)
            gc.enable()
            pipe.send(code)


def _run(folder, words, quirks):
    os.chdir(folder)
    processes.log_to(f"log-{os.environ['RANK']}.txt")
    with mock.patch.dict(os.environ, QUIRKS=quirks), mock.patch.object(sys, "path", [*sys.path]):
        try:
            code = cli.main(["run", "--cpu", str(jobs.SCRIPT), *jobs.for_this_rank(words)])
        except SystemExit as stop:
            if (code := stop.code or 0) not in _ORDERLY_EXITS:
                raise
    sys.stdout.flush()
    sys.stderr.flush()
    return code


def _is_owned(module):
    package = module.partition(".")[0]
    return package in ("megatron", "megatron_sdc", "transformer_engine") or package in _scripts()


@functools.cache
def _scripts():
    return {path.stem for path in SCRIPTS.glob("*.py")}


def _reuse_groups():
    """Gives a job the groups that earlier ones made. Returns a counter that must be cleared between jobs."""
    new_group = dist.new_group
    groups = {}
    times_asked = collections.Counter()

    def earlier_or_new(ranks=None, **options):
        asked = repr((ranks, options))
        times_asked[asked] += 1
        if (key := (asked, times_asked[asked])) not in groups:
            groups[key] = new_group(ranks, **options)
        return groups[key]

    dist.new_group = earlier_or_new
    return times_asked
