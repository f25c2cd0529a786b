"""Rounds in which every arm takes one turn, and the instrumented steps that come after them."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch

from megatron_sdc.comm.group import Group
from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.estimates import Estimate, Sample, estimate
from megatron_sdc.lab.bench.schedule import orders
from megatron_sdc.lab.bench.sections import MEGATRON, REST, SNAPSHOT
from megatron_sdc.lab.bench.suites import Effort

# With fewer, a margin that is small by luck would end the trial.
_LEAST_ROUNDS_FOR_AN_EARLY_END = 16


class Clock:
    """Laps of the device's main stream. Taking one does not make the host wait."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._marks: list[Any] = []

    def mark(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._is_cuda else time.perf_counter())
        if self._is_cuda:
            self._marks[-1].record()

    def laps(self) -> list[float]:
        torch.cuda.synchronize()
        pairs = itertools.pairwise(self._marks)
        return [a.elapsed_time(b) / 1000 if self._is_cuda else b - a for a, b in pairs]


def meet(world: Group) -> None:
    torch.cuda.synchronize()
    world.maximum(torch.zeros(1)).tolist()


def mean_over_ranks(world: Group, values: Sequence[float]) -> list[float]:
    return list((world.total(torch.tensor(values, dtype=torch.float64)) / len(world)).tolist())


def _turn(arm: Arm, round_: int, block: int, world: Group) -> list[tuple[int, float]]:
    """The number and the seconds of each timed step.

    A step alone is timed until all that it began has ended, on all ranks. A block begins with an untimed
    step, so that each timed one runs beside its predecessor's asynchronous work, as in training.
    """
    clock, numbers = Clock(world.device), []
    with arm.turn():
        meet(world)
        if block > 1:
            arm.step(arm.steps.following())
        for _ in range(block):
            numbers.append(arm.steps.sample(round_))
            clock.mark()
            arm.step(numbers[-1])
        if block == 1:
            arm.drain()
            meet(world)
        clock.mark()
        arm.drain()
    return list(zip(numbers, mean_over_ranks(world, clock.laps()), strict=True))


class Race:
    """The first two arms are plain. The second is compared with the first, and the others with both."""

    def __init__(self, arms: Sequence[Arm], world: Group) -> None:
        self._arms, self._world = arms, world
        self._turns: dict[Arm, list[list[tuple[int, float]]]] = {arm: [] for arm in arms}
        self.rounds = 0

    def run(self, effort: Effort) -> None:
        deadline = time.monotonic() + effort.seconds
        for arm in self._arms:
            arm.steps.start_sampling()
        for order in orders(self._arms):
            for arm in order:
                self._turns[arm].append(_turn(arm, self.rounds, effort.block, self._world))
            self.rounds += 1
            # Only after an order's mirror image.
            if self.rounds % 2 == 0 and self._world.maximum(
                torch.tensor(int(self._is_done(effort, deadline)))
            ):
                return

    def figures(self, arm: Arm) -> dict[str, Any]:
        timed = [[round_, *step] for round_, turn in enumerate(self._turns[arm]) for step in turn]
        return {"overhead": None if arm is self._arms[0] else asdict(self._estimate(arm)), "samples": timed}

    def plain_seconds(self) -> float:
        return fmean(seconds for arm in self._arms[:2] for turn in self._turns[arm] for _, seconds in turn)

    def _is_done(self, effort: Effort, deadline: float) -> bool:
        if not all(arm.steps.is_sampled() for arm in self._arms):
            return False
        if effort.rounds:
            return self.rounds >= effort.rounds
        return time.monotonic() >= deadline or (
            self.rounds >= _LEAST_ROUNDS_FOR_AN_EARLY_END
            and all(self._estimate(arm).margin <= effort.within for arm in self._arms[2:])
        )

    def _estimate(self, arm: Arm) -> Estimate:
        baselines = [other for other in self._arms[:2] if other is not arm]
        samples = []
        for round_, turn in enumerate(self._turns[arm]):
            plain = fmean(seconds for other in baselines for _, seconds in self._turns[other][round_])
            samples += [Sample(round_, step, seconds - plain, plain) for step, seconds in turn]
        return estimate(samples, arm.steps.intervals)


def breakdown(arm: Arm, least_steps: int, world: Group) -> dict[str, Any]:
    """Each section's time, as a share of Megatron's own in the same steps."""
    assert arm.plan
    names = [*(check.name for check in arm.plan.checks), SNAPSHOT, REST]
    rows: list[tuple[int, dict[str, float]]] = []
    arm.steps.start_sampling()
    with arm.turn(), arm.instrumented():
        while len(rows) < least_steps or not arm.steps.is_sampled():
            number = arm.steps.sample(len(rows))
            with arm.trainer.sections.recording() as seconds:
                arm.step(number)
            means = mean_over_ranks(world, [seconds[name] for name in (*names, MEGATRON)])
            rows.append((number, dict(zip((*names, MEGATRON), means, strict=True))))
        arm.drain()

    def share(*parts: str) -> dict[str, Any]:
        samples = [
            Sample(index, number, sum(row[part] for part in parts), row[MEGATRON])
            for index, (number, row) in enumerate(rows)
        ]
        return asdict(estimate(samples, arm.steps.intervals))

    used = [name for name in names if any(row[name] for _, row in rows)]
    return {
        "steps": len(rows),
        "megatron_seconds": fmean(row[MEGATRON] for _, row in rows),
        "parts": {name: share(name) for name in used},
        "total": share(*names),
    }
