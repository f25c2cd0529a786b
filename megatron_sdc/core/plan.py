"""Which checks run how often, and what they cannot see. The same on every rank."""

import math
from collections.abc import Iterator, Mapping, Sequence

from megatron_sdc.checks import CHECKS
from megatron_sdc.checks.base import Check
from megatron_sdc.checks.costs import cost_of_keeping, hardware_of
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.config import INTERVAL_FIELDS, SDCConfig, flag_of
from megatron_sdc.core.startup_block import Plan, PlannedCheck
from megatron_sdc.interfaces import Capability, Workload


def blind_spots(intervals: Mapping[str, int], workload: Workload, replicas: int) -> Iterator[str]:
    yield from _of_audits(intervals, workload, replicas)
    if workload.mp_group_size > 1:
        yield "A one-off NaN between audits is recomputed, but often traced only to the ranks that share it."
    if not intervals["weights"]:
        yield "Weights are not compared on a schedule."
    elif intervals["weights"] > 1:
        yield f"A flip in a 16-bit weight lasts one step; 1 step in {intervals['weights']} is checked."
    if not intervals["gradient"]:
        yield "NaN and Inf are left to Megatron."
    yield from workload.blind_spots


def of_updates(intervals: Mapping[str, int], snapshot: str, why_no_snapshot: str) -> Iterator[str]:
    if not intervals["update"]:
        yield "A finite one-off fault between audits is applied, however large it is."
    elif snapshot == "off":
        yield f"The update guard decides early, and does not see what is written: {why_no_snapshot}."
    if not intervals["optimizer"]:
        yield "The optimizer's state is not checked."
    elif snapshot == "off" and "observe" not in why_no_snapshot:
        yield "The optimizer's kernel is not checked, and damage to state without a copy stops the job."


def _of_audits(intervals: Mapping[str, int], workload: Workload, replicas: int) -> Iterator[str]:
    whole = intervals["microbatch_audit"]
    one_layer, shards = (intervals.get(name, 0) * workload.layers for name in ("layer_audit", "shard_audit"))
    if not (whole or one_layer or shards):
        yield "No audit is on, so a wrong but finite result goes unseen."
        return
    yield "Audits sample, so a small one-off fault outside the audited work goes unseen."
    if delay := (replicas > 1 and (one_layer or whole)) or shards:
        yield f"A permanent fault in one layer can last up to {delay} steps before it is seen."
    if not whole:
        yield "Embedding, head and loss are not audited."
    if replicas == 1 and shards:
        yield "With one replica, a fault that repeats is seen only in the layers' linears: not in attention."
    elif replicas == 1:
        yield "With one replica, audits replay on the same device: they miss a fault that repeats."
    elif replicas == 2:
        where = " outside the linears" * (workload.mp_group_size > 1)
        yield f"With two replicas, a permanent fault{where} stops the job but is not pinned on one of them."


# To audit a layer on every step is worth some of the microbatch audit's share.
_MOST_SHARE_FOR_EVERY_STEP = 0.8
_REPLICAS_FOR_A_MAJORITY = 3
# In the order in which they draw on the budget. The shard audit goes with the layer audit, on one share.
_SPENDERS: list[tuple[type[Check], ...]] = [
    *((c,) for c in CHECKS if c.budget_share and c not in (LayerAudit, ShardAudit, MicrobatchAudit)),
    (LayerAudit, ShardAudit),
    (MicrobatchAudit,),
]


def make_plan(config: SDCConfig, workload: Workload, replicas: int, device_kinds: Sequence[str]) -> Plan:
    """A check that has nothing to look at in this job is left out, unless it was asked for."""
    checks = [check for check in CHECKS if not check.lacks(workload) or _is_asked_for(check, config)]
    reasons = {c: _why_off(c, config, workload, replicas, sorted(set(device_kinds))) for c in checks}
    running = [check for check in checks if not reasons[check]]
    why_no_snapshot = _why_no_snapshot(config, workload, running)
    snapshot = "off" if why_no_snapshot else config.snapshot
    keeping = cost_of_keeping(workload, has_snapshot=snapshot != "off")
    fixed_cost = keeping + sum(check.cost(workload) for check in running if not check.budget_share)
    spaced = _spaced(running, config, workload, _left_for_sampling(config.budget / 100, fixed_cost))
    intervals = {check.name: spaced.get(check, int(check in running)) for check in checks}
    return Plan(
        checks=tuple(PlannedCheck(c.name, intervals[c.name], reasons[c] or c.purpose) for c in checks),
        estimated_cost=keeping + sum(check.cost(workload) / intervals[check.name] for check in running),
        estimated_for=hardware_of(workload).name,
        blind_spots=(
            *blind_spots(intervals, workload, replicas),
            *of_updates(intervals, snapshot, why_no_snapshot),
        ),
        snapshot=snapshot,
        snapshot_bytes=workload.snapshot_bytes,
        why_no_rescue=why_no_snapshot or workload.unsupported.get(Capability.RESCUE, ""),
    )


def _left_for_sampling(budget: float, fixed_cost: float) -> float:
    """On short steps the checks that always run would use up the budget, and leave no audit at all."""
    # Where the budget is out of reach anyway, thinning the audits further would save little.
    least = min(max(budget, fixed_cost) / 5, budget / 2)
    return max(budget - fixed_cost, least)


def _spaced(
    running: Sequence[type[Check]], config: SDCConfig, workload: Workload, budget: float
) -> dict[type[Check], int]:
    """The intervals of the checks that sample. Whole numbers leave some budget, which the last one gets."""
    intervals, left = {}, budget
    for together in _SPENDERS:
        checks, lead = [check for check in together if check in running], together[0]
        cost = sum(check.cost(workload) for check in checks)
        allowed = left if lead is MicrobatchAudit else budget * lead.budget_share
        if lead is LayerAudit and cost <= budget * _MOST_SHARE_FOR_EVERY_STEP:
            allowed = max(allowed, cost)
        for check in checks:
            given = _given_interval(check, config) or _given_interval(lead, config)
            intervals[check] = given or max(math.ceil(cost / allowed), 1)
        left -= min(allowed, sum(check.cost(workload) / intervals[check] for check in checks))
    return intervals


def _why_no_snapshot(config: SDCConfig, workload: Workload, running: Sequence[type[Check]]) -> str:
    if config.mode == "observe":
        return "observe mode undoes nothing"
    if config.snapshot == "off":
        return "--sdc-snapshot is off"
    if UpdateCheck not in running and OptimizerCheck not in running:
        return (
            workload.unsupported.get(Capability.OPTIMIZER_STATE, "")
            or "neither update nor optimizer is in --sdc-checks"
        )
    return workload.unsupported.get(Capability.OPTIMIZER_STATE, "")


def _given_interval(check: type[Check], config: SDCConfig) -> int | None:
    return getattr(config, INTERVAL_FIELDS[check.name]) if check.name in INTERVAL_FIELDS else None


def _is_asked_for(check: type[Check], config: SDCConfig) -> bool:
    return bool(_given_interval(check, config)) or check.name in (config.checks or ())


def _why_off(
    check: type[Check], config: SDCConfig, workload: Workload, replicas: int, kinds: Sequence[str]
) -> str | None:
    if config.checks is not None and check.name not in config.checks:
        return "not in --sdc-checks"
    if _given_interval(check, config) == 0:
        return f"{flag_of(INTERVAL_FIELDS[check.name])} is 0"
    if lack := check.lacks(workload):
        return lack
    if check.needs_hooks and workload.unsupported.get(Capability.MODULE_HOOKS, ""):
        return workload.unsupported.get(Capability.MODULE_HOOKS, "")
    if check is OptimizerCheck and workload.unsupported.get(Capability.OPTIMIZER_STATE, ""):
        return workload.unsupported.get(Capability.OPTIMIZER_STATE, "")
    if check is WeightsCheck and max(replicas, workload.weight_copies) < 2 and not workload.has_tied_weights:
        return "it needs 2 replicas"
    if max(replicas, workload.weight_copies) < check.needs_copies:
        return f"it needs {check.needs_copies} replicas"
    if issubclass(check, Audit) and len(kinds) > 1:
        return (
            f"devices of different kinds draw other dropout masks and round differently ({'; '.join(kinds)})"
        )
    if check is ShardAudit and not _is_asked_for(check, config) and replicas >= _REPLICAS_FOR_A_MAJORITY:
        return "the replicas can outvote each other; it runs when a cross-examination needs it"
    if check is ShardAudit and not _given_interval(check, config) and config.layer_audit_interval == 0:
        return "it goes with the layer audit, which is off"
    return None
