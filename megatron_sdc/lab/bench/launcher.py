"""Starts fresh ranks for each trial: all of them, or under torchrun or srun the one that this process is."""

import functools
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.rendezvous import rendezvous

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.bench.suites import Effort, Trial
from megatron_sdc.lab.ports import held_port
from megatron_sdc.ops.diagnosis.devices import find_ranks

_RESULT = "result.json"
_LINES_OF_A_LOG = 30


def _rank(
    folder: Path, environment: dict[str, str], flags: list[str], trial: Trial, effort: Effort, on_cpu: bool
) -> None:
    os.environ.update(environment)
    log = os.open(folder / f"log-{environment['RANK']}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["bench", *flags]
    from megatron_sdc.lab.bench.rank import run_trial

    record = run_trial(trial, effort, folder, on_cpu=on_cpu)
    (folder / f"{environment['RANK']}-{_RESULT}").write_text(json.dumps(record))


class Launcher:
    def __init__(self, *, on_cpu: bool) -> None:
        self.gpus = 0 if on_cpu else torch.cuda.device_count()
        self.rank, self.given_ranks = 0, 0
        """`given_ranks` is the size of the job that this process is a rank of, if there is one."""
        self._store: Any = None
        self._trials = 0
        if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
            find_ranks()
            self._store, self.rank, self.given_ranks = next(rendezvous("env://"))

    def shares_gpus(self, ranks: int) -> bool:
        # Slurm may show each task only its own GPU, and does not set this variable.
        return self.gpus < (int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if self._store else ranks)

    def run(self, trial: Trial, effort: Effort, flags: list[str], ranks: int, folder: Path) -> dict[str, Any]:
        folder.mkdir(parents=True, exist_ok=True)
        processes = []
        with held_port() as port:
            environments = self._environments(ranks, str(port))
            try:
                for environment in environments:
                    arguments = (folder, environment, flags, trial, effort, not self.gpus)
                    process = self._starter.Process(target=_rank, args=arguments)
                    process.start()
                    processes.append(process)
                failed = _first_to_fail(processes)
            finally:
                for process in processes:
                    process.kill()
                    process.join()
        if failed is not None:
            raise _failure(folder, environments[failed]["RANK"], processes[failed].exitcode)
        return dict(json.loads((folder / f"{self.rank}-{_RESULT}").read_text()))

    @functools.cached_property
    def _starter(self) -> Any:
        """Ranks inherit these variables, which must be set before they import torch."""
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        if not self._store:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # CUDA does not survive a fork. On CPU, Megatron is imported once for all ranks and trials.
        if self.gpus:
            return multiprocessing.get_context("spawn")
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", PYTHONWARNINGS="ignore")
        multiprocessing.set_forkserver_preload(["megatron.training", "torch._dynamo"])
        return multiprocessing.get_context("forkserver")

    def _environments(self, ranks: int, port: str) -> list[dict[str, str]]:
        self._trials += 1
        places = [(rank, rank) for rank in range(ranks)]
        shared = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": str(ranks)}
        if self._store:
            # Each trial meets at a port of its own: the launcher's store holds the last one's addresses.
            key = f"megatron_sdc/bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self._trials}"
            if self.rank == 0:
                self._store.set(key, port)
            port, places = self._store.get(key).decode(), [(self.rank, int(os.environ["LOCAL_RANK"]))]
            shared = {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        return [
            shared | {"MASTER_PORT": port, "RANK": str(rank), "LOCAL_RANK": str(local % (self.gpus or ranks))}
            for rank, local in places
        ]


def _first_to_fail(processes: Sequence[Any]) -> int | None:
    while True:
        codes = [process.exitcode for process in processes]
        if any(codes):
            return next(index for index, code in enumerate(codes) if code)
        if None not in codes:
            return None
        multiprocessing.connection.wait(
            [p.sentinel for p, c in zip(processes, codes, strict=True) if c is None]
        )


def _failure(folder: Path, rank: str, exit_code: int) -> SDCError:
    path = folder / f"log-{rank}.txt"
    log = path.read_text(errors="replace") if path.exists() else ""
    if said := re.search(r"^(?:megatron_sdc|bench): error: (.*)", log, re.M):
        return SDCError(said[1])
    print(*log.splitlines()[-_LINES_OF_A_LOG:], sep="\n", file=sys.stderr)
    return SDCError(f"rank {rank} ended with exit code {exit_code}; the end of its log is above")
