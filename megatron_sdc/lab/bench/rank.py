"""The benchmark's side of Megatron: its models, and the arms that train them."""

from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.lab.bench.suites import Effort, Trial
from megatron_sdc.lab.cpu import mode as cpu_mode
from megatron_sdc.mcore.compat import require_run_config


def run_trial(trial: Trial, effort: Effort, folder: Path, *, on_cpu: bool) -> dict[str, Any]:
    """In a rank's own process, with Megatron's flags in `sys.argv`."""
    try:
        if on_cpu:
            cpu_mode.enable()
        require_run_config("bench")
    except SDCError as error:
        exit_with(error)
    from megatron_sdc.lab.bench import arms, hashing, machine, trainer
    from megatron_sdc.lab.bench.suites import BASELINES
    from megatron_sdc.lab.bench.trial import measure
    from megatron_sdc.mcore.startup import world_group

    specs = (*BASELINES, *trial.arms) if trial.arms else BASELINES[:1]
    trainers, world = trainer.set_up(len(specs)), world_group()
    weights = [weight.data for weight in trainers[0].weights()]
    record: dict[str, Any] = {"parameters": sum(weight.numel() for weight in weights)}
    if trial.arms:
        made = [arms.make(spec, own, folder) for spec, own in zip(specs, trainers, strict=True)]
        record |= measure(made, effort, world, is_long=trial.is_long)
    else:
        record["hashes"] = hashing.compare_hashes(weights, trainers[0].hash_weights, effort, world)
    record |= machine.describe(world)
    dist.destroy_process_group()
    return record
