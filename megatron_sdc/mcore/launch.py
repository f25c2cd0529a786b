"""Goes from a built and loaded model to a manager that is ready for its first step."""

import torch

from megatron_sdc.checks.settings import SettingsCheck, compare_values
from megatron_sdc.checks.suspect_window import Launch
from megatron_sdc.comm.connections import open_connections
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.ring import Peers
from megatron_sdc.comm.topology import Layout
from megatron_sdc.config import SDCConfig
from megatron_sdc.core.device_history import DeviceHistory
from megatron_sdc.core.manager import SDCManager
from megatron_sdc.core.plan import make_plan
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.startup_block import count, in_words
from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.records import CheckpointRecord
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.startup import on_all_ranks_or_none
from megatron_sdc.mcore.workload import describe, find_layout, measure_workload
from megatron_sdc.state.snapshots import free_host_bytes
from megatron_sdc.verdict import settings_rules
from megatron_sdc.workload import Capability


def start_manager(
    model: MegatronModel,
    world: Group,
    history: DeviceHistory,
    config: SDCConfig,
    reporter: Reporter,
    record: CheckpointRecord | None,
) -> SDCManager:
    """Plans the checks, prints the start-up block and returns the manager. All ranks call it together.

    `record` is that of the checkpoint which training goes on from.
    """
    devices = history.devices
    with on_all_ranks_or_none(world):
        layout = find_layout(model, world)
    if config.checks is None or SettingsCheck.name in config.checks:
        _compare_constants(model, world, layout, config, reporter)
    model.optimizer.number_slots(world)
    nodes = [device.node for device in devices]
    workload = measure_workload(model, layout, world, nodes.count(nodes[world.rank]))
    with on_all_ranks_or_none(world):
        plan = make_plan(config, workload, layout.replicas, [device.kind for device in devices])
    peers = Peers(layout, world, nodes)
    # An audit that cannot see the transfers between stages relays its own.
    relay_groups = [model.groups.pp] if Capability.STAGE_BOUNDARIES in workload.unsupported else []
    open_connections(peers, model, *relay_groups)
    # All ranks look before any allocates.
    with on_all_ranks_or_none(world):
        node = nodes[world.rank]
        _require_room(node, nodes.count(node) * plan.host_copies * plan.snapshot_bytes)
    launch = Launch(
        first_step=model.trainer.steps_done() + 1,
        inherited_doubt=record.doubt_from if record else None,
        took_part=not record or devices[world.rank].place in record.devices,
    )
    with on_all_ranks_or_none(world):
        try:
            manager = SDCManager(model, peers, plan, config, reporter, launch, history)
        except torch.OutOfMemoryError as error:
            size = in_words(plan.snapshot_bytes)
            raise SDCError(
                f"--sdc-snapshot {plan.snapshot}: rank {world.rank} has no room for {size}"
            ) from error
    description = (
        f"{describe(model.config, layout.replicas)} on {count(len(set(nodes)), 'node')} "
        f"({devices[0].kind}), {count(model.config.num_layers, 'layer')}, "
        f"microbatches per step: {workload.microbatches}"
    )
    reporter.start(launch.first_step, plan, description, saves_on_request=model.trainer.saves)
    return manager


def _compare_constants(
    model: MegatronModel, world: Group, layout: Layout, config: SDCConfig, reporter: Reporter
) -> None:
    """Refuses ranks whose arguments describe different trainings, and reports any other difference."""
    differences = compare_values(model.constants(), world, layout)
    with on_all_ranks_or_none(world):
        if config.mode == "protect" and (decisive := [d for d in differences if model.is_decisive(d.name)]):
            raise SDCError(f"the ranks' arguments differ: {settings_rules.describe(decisive)}")
    if others := [one for one in differences if one.odd_ranks]:
        text = f"The ranks are not set up alike: {settings_rules.describe(others)}."
        reporter.notice(0, SettingsCheck.name, f"{text} Their devices cannot be blamed for other results.")


def _require_room(node: str, needed: int) -> None:
    if needed and (free := free_host_bytes()) is not None and needed > free:
        raise SDCError(
            f"--sdc-snapshot: the ranks on {node} need {in_words(needed)} of host memory, and "
            f"{in_words(free)} is free. Use --use-distributed-optimizer, more memory, or --sdc-snapshot off"
        )
