"""One trial, on every rank, from built models to its record."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from megatron_sdc.comm.group import Group
from megatron_sdc.lab.bench import memory
from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.suites import GROWTH, Effort
from megatron_sdc.lab.bench.timing import Race, breakdown

_PLAIN_STEPS_AT_FIRST = 2


def measure(arms: Sequence[Arm], effort: Effort, world: Group, *, is_long: bool) -> dict[str, Any]:
    for arm in arms:
        # Now the optimizer's state exists, so it is not taken for what an arm adds.
        with arm.turn():
            for number in range(1, _PLAIN_STEPS_AT_FIRST + 1):
                arm.trainer.step(number)
    # Or a full collection, over all the arms' objects, would land on whichever arm runs.
    gc.collect()
    gc.freeze()
    record: dict[str, Any] = {"memory": _start(arms, world, measures_memory=effort.measures_memory)}
    for arm in arms:
        # Measuring memory gives pages back to the system. No timed step should pay for fetching them again.
        with arm.turn():
            arm.step(arm.steps.following())
            arm.drain()

    figures: dict[Arm, dict[str, Any]] = {
        arm: {"name": arm.name, "overhead": None, "samples": []} for arm in arms
    }
    record |= {"rounds": 0, "plain_seconds": None}
    if effort.rounds != 0:
        race = Race(arms, world)
        race.run(replace(effort, seconds=effort.seconds / 2, within=0) if is_long else effort)
        figures = {arm: own | race.figures(arm) for arm, own in figures.items()}
        record |= {"rounds": race.rounds, "plain_seconds": race.plain_seconds()}
        if is_long:
            record["long_run"] = _run_on(arms, race, effort, world)
    for arm, own in figures.items():
        if arm.plan:
            own["estimated"] = arm.plan.estimated_cost
            own["intervals"] = {check.name: check.interval for check in arm.plan.checks}
            own["breakdown"] = (
                breakdown(arm, effort.breakdown_steps, world) if effort.breakdown_steps else None
            )
    for arm, own in figures.items():
        own["runs"], own["problems"] = arm.finish()
    return record | {"arms": list(figures.values())}


def _start(arms: Sequence[Arm], world: Group, *, measures_memory: bool) -> dict[str, Any] | None:
    """Takes each arm past its first step, and through every check once more."""
    if not measures_memory:
        for arm in arms:
            arm.attach()
            with arm.turn():
                arm.step(arm.steps.following())
                arm.step(arm.steps.busiest())
                arm.drain()
        return None

    def largest(size: int) -> int:
        return int(world.maximum(torch.tensor(size)))

    meter = memory.TensorMeter(world.device)
    layer = largest(memory.one_layer(arms[1], meter))
    peaks = {arm.name: memory.start_and_measure(arm, meter) for arm in (arms[0], *arms[2:])}
    plain = peaks[arms[0].name]
    return {
        "one_layer": layer,
        "model": largest(arms[0].trainer.state_bytes()),
        "peak": {name: {key: largest(own[key]) for key in own} for name, own in peaks.items()},
        "extra": {name: {key: largest(own[key] - plain[key]) for key in own} for name, own in peaks.items()},
    }


def _run_on(arms: Sequence[Arm], early: Race, effort: Effort, world: Group) -> list[dict[str, Any]]:
    """The last arm trains on alone, and then the same race is run again."""
    arm = arms[-1]

    def stage(race: Race) -> dict[str, Any]:
        levels = memory.levels(world.device)
        return {"steps": arm.steps.due[1], "overhead": race.figures(arm)["overhead"], **levels}

    stages = [stage(early)]
    in_a_race = early.rounds * (effort.block + (effort.block > 1))
    with arm.turn():
        for _ in range(GROWTH * arm.steps.due[1] - arm.steps.due[1] - in_a_race):
            arm.step(arm.steps.following())
        arm.drain()
    late = Race(arms, world)
    late.run(replace(effort, rounds=early.rounds))
    return [*stages, stage(late)]
