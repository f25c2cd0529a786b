"""SCOUT, from the package lm-resiliency: its replay on every step, with its checkpointing off."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lm_resiliency.integrations.megatron import enable_resiliency

from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.trainer import BenchTrainer
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.startup import world_group


class _HostEvent:
    """Stands in for the CUDA events with which SCOUT times a replay."""

    def __init__(self, **_: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._seconds - self._seconds)


class ScoutArm(Arm):
    def __init__(self, name: str, trainer: BenchTrainer) -> None:
        super().__init__(name, trainer)
        self._device = world_group().device
        self._collectives: dict[str, Any] = {}
        self._replays = self._alarms = 0

    def attach(self) -> None:
        own = self.trainer
        before = dict(vars(dist))
        own.skipped = 0
        self._scout = enable_resiliency(
            own.chunks,
            own.optimizer,
            own.scheduler,
            interval=1,
            enable_checkpoint=False,
            device=self._device,
            fault_callback=self._note,
        )
        # It wraps torch's collectives for the whole process. The other arms must not pay for that.
        self._collectives = {
            name: new for name, new in vars(dist).items() if before.get(name, new) is not new
        }
        vars(dist).update({name: before[name] for name in self._collectives})

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        timers = {} if self._device.type == "cuda" else {"Event": _HostEvent}
        with super().turn(), patched(torch.cuda, **timers):
            yield

    def step(self, number: int) -> None:
        harness = self._scout._replay_harness
        earlier = harness.last_result
        # The patch is not for the whole turn, which holds the benchmark's own collectives.
        with patched(dist, **self._collectives):
            super().step(number)
        result = harness.last_result
        if result is not earlier and "hidden" in result.checked_recipe_ids:
            self._replays += 1

    def finish(self) -> tuple[dict[str, int], list[str]]:
        self._scout.close()
        due = self.steps.due[1] - self.trainer.skipped
        problems = []
        if self._replays < due:
            problems.append(f"it replayed a layer {self._replays} times in {due} steps")
        if self._alarms:
            problems.append(f"{self._alarms} alarms")
        return {self.name: self._replays}, problems

    def _note(self, result: Any) -> None:
        """Counts SCOUT's alarms of corruption. A straggler is no reason to doubt the metrics."""
        if any(result.sdc_bitmap):
            self._alarms += 1
