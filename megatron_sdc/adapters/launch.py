"""From a built and loaded model to a guard that is ready for its first step."""

import torch

from megatron_sdc.adapters import survey
from megatron_sdc.adapters.model import MegatronJob
from megatron_sdc.adapters.saving import rescue_hindrance
from megatron_sdc.adapters.startup import on_all_ranks_or_none
from megatron_sdc.checkpoints.records import Record
from megatron_sdc.config import SDCConfig
from megatron_sdc.errors import SDCError
from megatron_sdc.peers.group import Group
from megatron_sdc.peers.ring import Peers
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.report.startup import count, in_words
from megatron_sdc.step.guard import Guard
from megatron_sdc.step.history import DeviceHistory
from megatron_sdc.step.memory import free_host_bytes
from megatron_sdc.step.plan import make_plan
from megatron_sdc.step.windows import Launch


def start_guard(
    job: MegatronJob,
    world: Group,
    history: DeviceHistory,
    config: SDCConfig,
    reporter: Reporter,
    first_step: int,
    record: Record | None,
) -> Guard:
    devices = history.devices
    with on_all_ranks_or_none(world):
        layout = survey.find_layout(job, world)
        if config.update_rule == "published" and job.optimizer.hindrance:
            raise SDCError(f"--sdc-update-rule published needs a snapshot, but {job.optimizer.hindrance}")
    job.optimizer.number_slots(world)
    workload = survey.measure_workload(job, layout, world, rescue_hindrance(job.host.storage))
    nodes = [device.node for device in devices]
    plan = make_plan(config, workload, layout.replicas, [device.kind for device in devices])
    # All ranks look before any allocates.
    with on_all_ranks_or_none(world):
        _require_room(
            nodes[world.rank], nodes.count(nodes[world.rank]) * plan.host_copies * plan.snapshot_bytes
        )
    launch = Launch(
        first_step=first_step,
        inherited_doubt=record.doubt_from if record else None,
        took_part=not record or devices[world.rank].place in record.devices,
    )
    with on_all_ranks_or_none(world):
        try:
            guard = Guard(job, Peers(layout, world, nodes), plan, config, reporter, launch, history)
        except torch.OutOfMemoryError as error:
            size = in_words(plan.snapshot_bytes)
            raise SDCError(
                f"--sdc-snapshot {plan.snapshot}: rank {world.rank} has no room for {size}"
            ) from error
    if record:
        guard.update.rule.load(record.update_guard)
    description = (
        f"{survey.describe(job.config, layout.replicas)} on {count(len(set(nodes)), 'node')} "
        f"({devices[0].kind}), {count(job.config.num_layers, 'layer')}, "
        f"microbatches per step: {workload.microbatches}"
    )
    reporter.start(first_step, plan, description)
    return guard


def _require_room(node: str, needed: int) -> None:
    if needed and (free := free_host_bytes()) is not None and needed > free:
        raise SDCError(
            f"--sdc-snapshot: the ranks on {node} need {in_words(needed)} of host memory, and "
            f"{in_words(free)} is free. Use --use-distributed-optimizer, more memory, or --sdc-snapshot off"
        )
