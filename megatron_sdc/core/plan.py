"""Which checks run how often, what they cost and what they cannot see. The plan is the same on every rank."""

import math
from collections.abc import Sequence

from megatron_sdc.checks import CHECKS
from megatron_sdc.checks.base import Check, Planning
from megatron_sdc.checks.costs import fixed_cost_of_core, hardware_of
from megatron_sdc.config import INTERVAL_FIELDS, SDCConfig, flag_of
from megatron_sdc.core.startup_block import Plan, PlannedCheck
from megatron_sdc.interfaces import Capability, Workload


def make_plan(config: SDCConfig, workload: Workload, replicas: int, device_kinds: Sequence[str]) -> Plan:
    """Returns the plan. A check with nothing to look at in this job gets no row, unless it was asked for."""
    planning = Planning(
        config=config, workload=workload, replicas=replicas, device_kinds=sorted(set(device_kinds))
    )
    known = [check for check in CHECKS if not check.is_part]
    checks = [c for c in known if planning.is_asked_for(c.name) or not c.why_not_applicable(workload)]
    why_off = {check: _why_off(check, planning) for check in checks}
    running = [check for check in checks if not why_off[check]]
    why_no_snapshot = _why_no_snapshot(planning, running)
    core_cost = fixed_cost_of_core(workload, has_snapshot=not why_no_snapshot)
    fixed_cost = core_cost + sum(check.cost(workload) for check in running if not check.budget_share)
    intervals = {check.name: int(check in running) for check in checks}
    intervals |= _sampling_intervals(running, planning, _left_for_sampling(config.budget / 100, fixed_cost))
    blind_spots = [spot for c in checks for spot in c.blind_spots(planning, intervals, why_no_snapshot)]
    return Plan(
        checks=tuple(PlannedCheck(c.name, intervals[c.name], why_off[c] or c.purpose) for c in checks),
        estimated_cost=core_cost + sum(check.cost(workload) / intervals[check.name] for check in running),
        estimated_for=hardware_of(workload).name,
        blind_spots=(*blind_spots, *workload.blind_spots),
        snapshot="off" if why_no_snapshot else config.snapshot,
        snapshot_bytes=workload.snapshot_bytes,
        why_no_rescue=why_no_snapshot or workload.unsupported.get(Capability.RESCUE, ""),
    )


def _why_off(check: type[Check], planning: Planning) -> str:
    wanted, unsupported = planning.config.checks, planning.workload.unsupported
    if wanted is not None and check.name not in wanted:
        return "not in --sdc-checks"
    if planning.given_interval(check.name) == 0:
        return f"{flag_of(INTERVAL_FIELDS[check.name])} is 0"
    if why := check.why_not_applicable(planning.workload):
        return why
    for capability in check.requires:
        if capability in unsupported:
            return unsupported[capability]
    return check.why_off(planning)


def _why_no_snapshot(planning: Planning, running: Sequence[type[Check]]) -> str:
    if planning.config.mode == "observe":
        return "observe mode undoes nothing"
    if planning.config.snapshot == "off":
        return "--sdc-snapshot is off"
    if why := planning.workload.unsupported.get(Capability.OPTIMIZER_STATE):
        return why
    if not any(check.uses_snapshot for check in running):
        names = [check.name for check in reversed(CHECKS) if check.uses_snapshot]
        return f"neither {' nor '.join(names)} is in --sdc-checks"
    return ""


def _left_for_sampling(budget: float, fixed_cost: float) -> float:
    # On short steps the checks that always run would use up the budget, and leave no audit at all. Where the
    # budget is out of reach anyway, thinning the audits further would save little.
    least = min(max(budget, fixed_cost) / 5, budget / 2)
    return max(budget - fixed_cost, least)


def _sampling_intervals(running: Sequence[type[Check]], planning: Planning, budget: float) -> dict[str, int]:
    """Returns the intervals of the checks that have a share of the budget."""
    workload, intervals, left = planning.workload, {}, budget
    leads = [check for check in CHECKS if check.budget_share and not check.budget_lead]
    # Intervals are whole numbers, which leaves some of the budget for the last check.
    for lead in sorted(leads, key=lambda check: check.takes_rest_of_budget):
        checks = [check for check in running if lead.name in (check.name, check.budget_lead)]
        cost = sum(check.cost(workload) for check in checks)
        allowed = left if lead.takes_rest_of_budget else budget * lead.budget_share
        if cost <= budget * lead.most_share_for_every_step:
            allowed = max(allowed, cost)
        for check in checks:
            given = planning.given_interval(check.name) or planning.given_interval(lead.name)
            intervals[check.name] = given or max(math.ceil(cost / allowed), 1)
        left -= min(allowed, sum(check.cost(workload) / intervals[check.name] for check in checks))
    return intervals
