"""One trial, on every rank: from Megatron's set-up to the record, with the hardware and the versions."""

import contextlib
import gc
import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_sdc import __version__
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.identity import identify
from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.lab.bench import hashing, memory
from megatron_sdc.lab.bench.arm import Arm
from megatron_sdc.lab.bench.suites import BASELINES, GROWTH, Effort, Record, Trial
from megatron_sdc.lab.bench.timing import TimedRounds, breakdown, untimed_steps
from megatron_sdc.lab.cpu import mode as cpu_mode
from megatron_sdc.mcore.compat import require_run_config

_PLAIN_STEPS_AT_FIRST = 2
_PACKAGES = ("megatron-core", "numpy", "numba", "triton", "transformer-engine", "apex", "lm-resiliency")


def run_trial(trial: Trial, effort: Effort, folder: Path, *, on_cpu: bool) -> Record:
    """Returns the trial's record. Each rank calls it in a new process, with the flags in `sys.argv`."""
    try:
        if on_cpu:
            cpu_mode.enable()
        require_run_config("bench")
    except SDCError as error:
        exit_with(error)
    # These need CPU mode to be on already, and a release of Megatron that has the run config.
    from megatron_sdc.lab.bench import arms, trainer
    from megatron_sdc.mcore.startup import world_group

    specs = (*BASELINES, *trial.arms) if trial.arms else BASELINES[:1]
    trainers = trainer.set_up(len(specs))
    world = world_group()
    weights = [weight.data for weight in trainers[0].weights()]
    record: Record = {"parameters": sum(weight.numel() for weight in weights)}
    if trial.arms:
        made = [arms.make(spec, own, folder) for spec, own in zip(specs, trainers, strict=True)]
        record |= _measure(made, effort, world, is_long=trial.is_long)
    else:
        record["hashes"] = hashing.compare_hashes(weights, trainers[0].hash_weights, effort, world)
    record |= _describe_machine(world)
    dist.destroy_process_group()
    return record


def _measure(arms: Sequence[Arm], effort: Effort, world: Group, *, is_long: bool) -> Record:
    for arm in arms:
        # Now the optimizer's state exists, so it is not taken for what an arm adds.
        with arm.turn():
            for number in range(1, _PLAIN_STEPS_AT_FIRST + 1):
                arm.trainer.step(number)
    # Otherwise a full collection, over all the arms' objects, would land on whichever arm runs.
    gc.collect()
    gc.freeze()
    record: Record = {"memory": _start(arms, world, measures_memory=effort.measures_memory)}
    for arm in arms:
        # Measuring memory gives pages back to the system. No timed step should pay for fetching them again.
        with arm.turn():
            arm.step(arm.steps.following())
            arm.drain()

    metrics: dict[Arm, Record] = {arm: {"name": arm.name, "overhead": None, "samples": []} for arm in arms}
    record |= {"rounds": 0, "plain_seconds": None}
    if effort.rounds != 0:
        timed = TimedRounds(arms, world)
        if is_long:
            timed.run(replace(effort, seconds=effort.seconds / 2, within=0))
        else:
            timed.run(effort)
        metrics = {arm: own | timed.metrics(arm) for arm, own in metrics.items()}
        record |= {"rounds": timed.rounds, "plain_seconds": timed.plain_seconds()}
        if is_long:
            record["long_run"] = _run_on(arms, timed, effort, world)
    for arm, own in metrics.items():
        if arm.plan:
            own["estimated"] = arm.plan.estimated_cost
            own["intervals"] = {check.name: check.interval for check in arm.plan.checks}
            own["snapshot"] = {
                "place": arm.plan.snapshot,
                "interval": arm.plan.snapshot_interval,
                "estimated": arm.plan.snapshot_cost,
            }
            own["breakdown"] = None
            if effort.breakdown_steps:
                own["breakdown"] = breakdown(arm, effort.breakdown_steps, world)
    for arm, own in metrics.items():
        own["runs"], own["problems"] = arm.finish()
    return record | {"arms": list(metrics.values())}


def _start(arms: Sequence[Arm], world: Group, *, measures_memory: bool) -> Record | None:
    """Takes each arm past its first step and through every check once more. Returns the memory's record."""
    if not measures_memory:
        for arm in arms:
            arm.attach()
            with arm.turn():
                arm.step(arm.steps.following())
                arm.step(arm.steps.busiest())
                arm.drain()
        return None

    def largest(size: int) -> int:
        return int(world.all_reduce_max(torch.tensor(size)))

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


def _run_on(arms: Sequence[Arm], early: TimedRounds, effort: Effort, world: Group) -> list[Record]:
    """Trains the last arm on alone, and times as many rounds again. Returns the early and the late stage."""
    arm = arms[-1]

    def stage(timed: TimedRounds) -> Record:
        levels = memory.levels(world.device)
        return {"steps": arm.steps.due[1], "overhead": timed.metrics(arm)["overhead"], **levels}

    stages = [stage(early)]
    in_a_turn = effort.block + untimed_steps(effort.block, world.device)
    in_late_rounds = early.rounds * in_a_turn
    with arm.turn():
        for _ in range(GROWTH * arm.steps.due[1] - arm.steps.due[1] - in_late_rounds):
            arm.step(arm.steps.following())
        arm.drain()
    late = TimedRounds(arms, world)
    late.run(replace(effort, rounds=early.rounds))
    return [*stages, stage(late)]


def _describe_machine(world: Group) -> Record:
    """Returns the hardware and the versions. All ranks call it together."""
    versions = {"megatron-sdc": __version__, "python": platform.python_version(), "torch": torch.__version__}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    own = identify(world.device)
    is_cuda = world.device.type == "cuda"
    places = world.gather([own.node, own.place]).values()
    hardware = {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "threads_per_rank": torch.get_num_threads(),
        "load": os.getloadavg()[0],
        "gpu": torch.cuda.get_device_name() if is_cuda else None,
        "gpus": len({place for _, place in places}) if is_cuda else 0,
        "nodes": len({node for node, _ in places}),
        "backend": str(dist.get_backend()),
    }
    return {"hardware": hardware, "versions": versions}
