"""Which checks run how often, what they cost and what they cannot see. The plan is the same on every rank."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron_sdc.checks import CHECKS, costs
from megatron_sdc.checks.base import Check, Planning
from megatron_sdc.checks.layer_audit import audited_share
from megatron_sdc.config import INTERVAL_FIELDS, SDCConfig, flag_of
from megatron_sdc.core.startup_block import Plan, PlannedCheck, in_words
from megatron_sdc.errors import SDCError
from megatron_sdc.workload import Capability, Workload

# These are shares of what the budget leaves for sampling. A snapshot of every step may take the larger one.
_SNAPSHOT_SHARE, _MOST_SHARE_FOR_EVERY_SNAPSHOT = 0.25, 0.5
# Where the budget is out of reach anyway, no undo or audit is given up to save this share of the other costs.
_NEGLIGIBLE = 0.1


class _Snapshots(NamedTuple):
    place: str
    interval: int = 1
    """The steps between two copies to the host."""
    cost: float = 0.0
    sampled_cost: float = 0.0
    """The part of the cost that follows the budget."""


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
    why_no_rescue = why_no_snapshot or workload.unsupported.get(Capability.RESCUE, "")
    if config.snapshot == "auto" and not why_no_rescue:
        why_no_rescue = _why_no_room(workload, copies=3)
    is_published = config.update_rule == "published" and any(check.name == "update" for check in running)
    if is_published and config.mode == "protect" and why_no_snapshot:
        raise SDCError(f"--sdc-update-rule published needs a snapshot, but {why_no_snapshot}")
    budget, host_cost = config.budget / 100, costs.cost_of_every_step(workload)
    fixed_cost = host_cost + sum(check.cost(workload) for check in running if not check.budget_share)
    snapshots = _Snapshots("off")
    if not why_no_snapshot:
        snapshots = _plan_snapshots(planning, fixed_cost, rescues=not why_no_rescue)
    fixed_cost += snapshots.cost - snapshots.sampled_cost
    intervals = {check.name: int(check in running) for check in checks}
    left = _left_for_sampling(budget, fixed_cost) - snapshots.sampled_cost
    intervals |= _sampling_intervals(running, planning, left, fixed_cost)
    blind_spots = [spot for c in checks for spot in c.blind_spots(planning, intervals, why_no_snapshot)]
    cost_of_checks = sum(_whole_cost(check, workload) / intervals[check.name] for check in running)
    return Plan(
        planning=planning,
        audited_share=audited_share(workload, intervals),
        checks=tuple(PlannedCheck(c.name, intervals[c.name], why_off[c] or c.purpose) for c in checks),
        estimated_cost=host_cost + snapshots.cost + cost_of_checks,
        estimated_for=costs.hardware_of(workload).name,
        blind_spots=(*blind_spots, *_snapshot_blind_spots(snapshots, workload), *workload.blind_spots),
        snapshot=snapshots.place,
        snapshot_interval=snapshots.interval,
        snapshot_cost=snapshots.cost,
        snapshot_bytes=workload.snapshot_bytes,
        why_no_rescue=why_no_rescue,
        why_no_replay=workload.unsupported.get(Capability.RERUN_STEP, ""),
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
    return _why_no_room(planning.workload, copies=1) if planning.config.snapshot == "auto" else ""


def _why_no_room(workload: Workload, copies: int) -> str:
    needed = copies * workload.snapshot_bytes
    if workload.host_bytes is None or needed <= workload.host_bytes:
        return ""
    spare = in_words(workload.host_bytes)
    return f"each rank would need {in_words(needed)} of host memory, and a host can spare {spare} for it"


def _plan_snapshots(planning: Planning, fixed_cost: float, *, rescues: bool) -> _Snapshots:
    """Returns where the snapshots go and how often. `fixed_cost` is that of all other work of every step."""
    config, workload = planning.config, planning.workload
    place = "device" if config.snapshot == "device" else "host"
    on_device = costs.cost_of_copy_on_device(workload) if place == "device" else 0
    # With `device`, the host gets only the rescue's snapshots. On CPU those are too rare to count.
    uses_host = place == "host" or (rescues and not workload.is_on_cpu)
    copy = costs.cost_of_copy_to_host(workload) if uses_host else 0
    is_every_step = config.snapshot == "host" or (place == "host" and config.update_rule == "published")
    if config.snapshot_interval or is_every_step or workload.is_on_cpu:
        interval = config.snapshot_interval or 1
        return _Snapshots(place, interval, on_device + copy / interval)
    left = _left_for_sampling(config.budget / 100, fixed_cost + on_device)
    if copy <= _MOST_SHARE_FOR_EVERY_SNAPSHOT * left:
        return _Snapshots(place, 1, on_device + copy, copy)
    if copy <= _NEGLIGIBLE * fixed_cost:
        return _Snapshots(place, 1, on_device + copy)
    interval = math.ceil(copy / (_SNAPSHOT_SHARE * left))
    return _Snapshots(place, interval, on_device + copy / interval, copy / interval)


def _snapshot_blind_spots(snapshots: _Snapshots, workload: Workload) -> Iterator[str]:
    if snapshots.place == "host" and snapshots.interval > 1:
        yield (
            "The update check decides early, and does not see what is written, so a finite one-off fault in "
            "the optimizer's kernel is applied."
        )
        yield (
            f"Only one update in {snapshots.interval} can be undone. A fault found in another stops the job, "
            "as does damage to optimizer state without a copy."
        )
        yield (
            "Both come from the snapshot's interval. --sdc-snapshot-interval 1 takes "
            f"{costs.cost_of_copy_to_host(workload):.1%} of step time, and --sdc-snapshot device takes the "
            "device's memory instead."
        )


def _left_for_sampling(budget: float, fixed_cost: float) -> float:
    # On short steps the checks that always run would use up the budget, and leave no audit at all. Where the
    # budget is out of reach anyway, thinning the audits further would save little.
    least = min(max(budget, fixed_cost) / 5, budget / 2)
    return max(budget - fixed_cost, least)


def _whole_cost(check: type[Check], workload: Workload) -> float:
    return check.cost(workload) + costs.cost_of_host(check.host_time, workload)


def _sampling_intervals(
    running: Sequence[type[Check]], planning: Planning, budget: float, fixed_cost: float
) -> dict[str, int]:
    """Returns the intervals of the checks that have a share of the budget."""
    workload, intervals, left = planning.workload, {}, budget
    leads = [check for check in CHECKS if check.budget_share and not check.budget_lead]
    # Intervals are whole numbers, which leaves some of the budget for the last check.
    for lead in sorted(leads, key=lambda check: check.takes_rest_of_budget):
        checks = [check for check in running if lead.name in (check.name, check.goes_with(workload))]
        cost = sum(_whole_cost(check, workload) for check in checks)
        on_device = sum(check.cost(workload) for check in checks)
        allowed = left if lead.takes_rest_of_budget else budget * lead.budget_share
        if cost <= budget * lead.most_share_for_every_step:
            allowed = max(allowed, cost)
        negligible = _NEGLIGIBLE * fixed_cost if fixed_cost > planning.config.budget / 100 else 0
        interval = math.ceil(max(cost / max(allowed, negligible), on_device / allowed, 1))
        for check in checks:
            given = planning.given_interval(check.name) or planning.given_interval(lead.name)
            intervals[check.name] = given or interval
        left -= min(allowed, sum(_whole_cost(check, workload) / intervals[check.name] for check in checks))
    return intervals
