"""Runs each trial on fresh ranks: all of them, or under torchrun or srun the one that this process is."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch.distributed.rendezvous import rendezvous

from megatron_sdc.errors import SDCError
from megatron_sdc.lab import gpus, launcher
from megatron_sdc.lab.bench.suites import Effort, Record, Trial
from megatron_sdc.lab.cpu import engine
from megatron_sdc.ops.diagnosis.devices import find_ranks

_LINES_OF_A_LOG = 30


class TrialRunner:
    """Under torchrun or srun, every process of the job makes one, and runs the same trials in order."""

    def __init__(self, *, on_cpu: bool) -> None:
        self.gpus = 0 if on_cpu else torch.cuda.device_count()
        self.rank = 0
        self.given_ranks = 0
        """The size of the job that this process is a rank of, or 0 if there is none."""
        self._store: Any = None
        self._trials = 0
        if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
            find_ranks()
            self._store, self.rank, self.given_ranks = next(rendezvous("env://"))

    def run(self, trial: Trial, effort: Effort, flags: list[str], ranks: int, folder: Path) -> Record:
        """Returns what the trial measured. Raises `SDCError` as soon as a rank of this process fails."""
        folder.mkdir(parents=True, exist_ok=True)
        with launcher.running(self._starter(flags)) as job:
            environments = self._environments(ranks, job.port)
            for rank, environment in environments.items():
                arguments = (_result_path(folder, rank), flags, trial, effort, not self.gpus)
                job.start(environment, _log_path(folder, rank), _run_rank, *arguments)
            codes = launcher.wait(job.processes)
        for rank, code in zip(environments, codes, strict=True):
            if code:
                raise _failure(folder, rank, code)
        return dict(json.loads(_result_path(folder, self.rank).read_text()))

    def _starter(self, flags: list[str]) -> launcher.Starter:
        # Ranks inherit these variables, which must be set before they import torch.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        if not self.gpus:
            os.environ["PYTHONWARNINGS"] = "ignore"
        # The engine must be loaded before Megatron, so with it each rank imports both by itself.
        with_engine = engine.is_asked_for(flags) or engine.would_be_imported()
        preload = ["torch._dynamo", *["megatron.training"] * (not with_engine)]
        return launcher.starter_for(on_gpu=bool(self.gpus), preload=preload)

    def _environments(self, ranks: int, port: int) -> dict[int, dict[str, str]]:
        """Returns the variables of each rank that this process must start."""
        # Slurm may show each task only its own GPU, and does not set this variable.
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if self._store else ranks

        def device_of(local_rank: int) -> dict[str, str]:
            return gpus.placement(local_rank, on_node, self.gpus or ranks)

        if not self._store:
            return {r: launcher.rank_environment(r, ranks, port) | device_of(r) for r in range(ranks)}
        # Each trial meets at a port of its own: the job's store holds the last trial's addresses.
        self._trials += 1
        key = f"megatron_sdc/bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self._trials}"
        if self.rank == 0:
            self._store.set(key, str(port))
        environment = {
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            "MASTER_PORT": self._store.get(key).decode(),
            "RANK": str(self.rank),
        }
        return {self.rank: environment | device_of(int(os.environ["LOCAL_RANK"]))}


def _log_path(folder: Path, rank: int) -> Path:
    return folder / f"log-{rank}.txt"


def _result_path(folder: Path, rank: int) -> Path:
    return folder / f"{rank}-result.json"


def _run_rank(result: Path, flags: list[str], trial: Trial, effort: Effort, on_cpu: bool) -> None:
    sys.argv = ["bench", *flags]
    from megatron_sdc.lab.bench.trial import run_trial

    result.write_text(json.dumps(run_trial(trial, effort, result.parent, on_cpu=on_cpu)))


def _failure(folder: Path, rank: int, exit_code: int) -> SDCError:
    """Returns the error that the rank reported. If it reported none, this prints the end of its log."""
    path = _log_path(folder, rank)
    log = path.read_text(errors="replace") if path.exists() else ""
    if reported := re.search(r"^(?:megatron_sdc|bench): error: (.*)", log, re.M):
        return SDCError(reported[1])
    print(*log.splitlines()[-_LINES_OF_A_LOG:], sep="\n", file=sys.stderr)
    return SDCError(f"rank {rank} ended with exit code {exit_code}; the end of its log is above")
