"""Times steps: in rounds in which every arm takes one turn, and then section by section."""

import contextlib
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch

from megatron_sdc.comm.group import Group
from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.sampling import Estimate, Sample, estimate, orders
from megatron_sdc.lab.bench.suites import Effort, Record

# Each check has a section of its own name, beside these.
MEGATRON = "megatron"
SNAPSHOT = "snapshot"
REST = "rest"

# With fewer, a margin that is small by luck would end the trial.
_LEAST_ROUNDS_FOR_AN_EARLY_END = 16


class Clock:
    """Measures the time between marks on the device's main stream. A mark does not make the CPU wait."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._is_cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def laps(self) -> list[float]:
        torch.cuda.synchronize()
        pairs = itertools.pairwise(self._marks)
        return [a.elapsed_time(b) / 1000 if self._is_cuda else b - a for a, b in pairs]


def barrier(world: Group) -> None:
    """Returns when every rank has called it and its device is idle."""
    torch.cuda.synchronize()
    world.all_reduce_max(torch.zeros(1)).tolist()


def mean_over_ranks(world: Group, values: Sequence[float]) -> list[float]:
    """Returns the mean of each value. All ranks call it together."""
    return list((world.all_reduce_sum(torch.tensor(values, dtype=torch.float64)) / len(world)).tolist())


def untimed_steps(block: int, device: torch.device) -> int:
    """Returns the number of steps that come before the timed ones in a turn."""
    return int(block > 1 or device.type == "cuda")


def _turn(arm: Arm, round_: int, block: int, world: Group) -> list[tuple[int, float]]:
    """Runs one turn of the arm on all ranks. Returns the number and the seconds of each timed step.

    A step is timed from its start to where the next would start. After an untimed step, each runs beside its
    predecessor's snapshot copy, as in training. A step without one is timed until all ranks have ended it.
    """
    clock = Clock(world.device)
    numbers = []
    is_alone = not untimed_steps(block, world.device)
    with arm.turn():
        barrier(world)
        if not is_alone:
            arm.step(arm.steps.following())
        for _ in range(block):
            numbers.append(arm.steps.sample(round_))
            clock.mark()
            arm.step(numbers[-1])
        if is_alone:
            barrier(world)
        clock.mark()
        arm.drain()
    return list(zip(numbers, mean_over_ranks(world, clock.laps()), strict=True))


class TimedRounds:
    """Times arms against each other, in rounds.

    The first two arms are plain. The second is compared with the first, and the others with both.
    """

    def __init__(self, arms: Sequence[Arm], world: Group) -> None:
        self._arms = arms
        self._world = world
        self._turns: dict[Arm, list[list[tuple[int, float]]]] = {arm: [] for arm in arms}
        self.rounds = 0

    def run(self, effort: Effort) -> None:
        """Runs rounds until the effort is spent. All ranks call it together, and end after the same round."""
        deadline = time.monotonic() + effort.seconds
        for arm in self._arms:
            arm.steps.start_sampling()
        for order in orders(self._arms):
            for arm in order:
                self._turns[arm].append(_turn(arm, self.rounds, effort.block, self._world))
            self.rounds += 1
            if self.rounds % 2:
                # An order needs its reverse, which comes next.
                continue
            if self._world.all_reduce_max(torch.tensor(int(self._is_done(effort, deadline)))):
                return

    def metrics(self, arm: Arm) -> Record:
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


class Sections:
    """Splits the time of an instrumented step among named sections. Time belongs to the innermost one."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self.current: str | None = None
        """The innermost section, or None if no step is being recorded."""
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = 0.0

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, float]]:
        self._seconds = defaultdict(float)
        with self.inside(REST):
            yield self._seconds

    @contextlib.contextmanager
    def inside(self, name: str) -> Iterator[None]:
        outer = self.current
        self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function so that its time goes to the section, with both ends of a context it returns."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.current is None:
                return function(*args, **kwargs)
            with self.inside(name):
                result = function(*args, **kwargs)
            return self.at_both_ends(name, result) if isinstance(result, AbstractContextManager) else result

        return functools.update_wrapper(call, function, updated=())

    @contextlib.contextmanager
    def at_both_ends(self, name: str, manager: AbstractContextManager[Any]) -> Iterator[Any]:
        """Charges the section for entering and leaving `manager`, but not for the block between."""
        outer = self.current or REST
        with self.inside(name), manager as value, self.inside(outer):
            yield value

    def _switch(self, name: str | None) -> None:
        if self._is_cuda:
            # Only the main stream is awaited: a copy beside it costs nothing until something waits for it.
            torch.cuda.current_stream().synchronize()
        now = time.perf_counter()
        if self.current:
            self._seconds[self.current] += now - self._since
        self.current = name
        self._since = now


def breakdown(arm: Arm, least_steps: int, world: Group) -> Record:
    """Returns each section's time as a share of Megatron's own in the same steps. All ranks call it."""
    assert arm.plan
    names = [*(check.name for check in arm.plan.checks), SNAPSHOT, REST]
    own: list[tuple[int, dict[str, float]]] = []
    arm.steps.start_sampling()
    with arm.turn(), arm.instrumented():
        # On a GPU, this gives the first recorded step a copy to run beside.
        for _ in range(untimed_steps(1, world.device)):
            arm.step(arm.steps.following())
        while len(own) < least_steps or not arm.steps.is_sampled():
            number = arm.steps.sample(len(own))
            with arm.trainer.sections.recording() as seconds:
                arm.step(number)
            own.append((number, seconds))
        arm.drain()
    # Between two steps, the ranks' exchange would give the copy time that no section is charged with.
    sections = (*names, MEGATRON)
    rows = [
        (number, dict(zip(sections, mean_over_ranks(world, [seconds[s] for s in sections]), strict=True)))
        for number, seconds in own
    ]

    def share(*parts: str) -> Record:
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
