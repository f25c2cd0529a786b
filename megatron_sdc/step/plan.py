"""Which checks run how often, and what they cannot see. The same on every rank."""

import math
from collections.abc import Sequence

from megatron_sdc.checks import CHECKS
from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Check
from megatron_sdc.config import INTERVAL_FIELDS, SDCConfig, flag_of
from megatron_sdc.job import Workload
from megatron_sdc.report.startup import Plan, PlannedCheck

# On very small steps the checks that always run would use up the budget, and leave no audit at all.
_LEAST_SHARE_FOR_SAMPLING = 0.5


def make_plan(
    config: SDCConfig,
    workload: Workload,
    replicas: int,
    device_kinds: Sequence[str],
    unrepeatable_kernels: Sequence[str] = (),
) -> Plan:
    kinds = sorted(set(device_kinds))
    reasons = {check: _why_off(check, config, replicas, kinds) for check in CHECKS}
    fixed_cost = sum(
        check.cost(workload) for check in CHECKS if not reasons[check] and not check.budget_share
    )
    budget = config.budget / 100
    for_sampling = max(budget - fixed_cost, budget * _LEAST_SHARE_FOR_SAMPLING)

    def interval_of(check: type[Check]) -> int:
        if reasons[check]:
            return 0
        if not check.budget_share:
            return 1
        affordable = math.ceil(check.cost(workload) / (for_sampling * check.budget_share))
        return _given_interval(check, config) or affordable

    intervals = {check.name: interval_of(check) for check in CHECKS}
    return Plan(
        checks=tuple(PlannedCheck(c.name, intervals[c.name], reasons[c] or c.purpose) for c in CHECKS),
        estimated_cost=sum(c.cost(workload) / intervals[c.name] for c in CHECKS if intervals[c.name]),
        blind_spots=tuple(_blind_spots(intervals, workload, replicas, unrepeatable_kernels)),
    )


def _given_interval(check: type[Check], config: SDCConfig) -> int | None:
    return getattr(config, INTERVAL_FIELDS[check.name]) if check.name in INTERVAL_FIELDS else None


def _why_off(check: type[Check], config: SDCConfig, replicas: int, kinds: Sequence[str]) -> str | None:
    if config.checks is not None and check.name not in config.checks:
        return "not in --sdc-checks"
    if _given_interval(check, config) == 0:
        return f"{flag_of(INTERVAL_FIELDS[check.name])} is 0"
    if replicas < check.needs_replicas:
        return f"it needs {check.needs_replicas} replicas"
    if issubclass(check, Audit) and len(kinds) > 1:
        return f"healthy devices of different kinds round differently ({'; '.join(kinds)})"
    return None


def _blind_spots(
    intervals: dict[str, int], workload: Workload, replicas: int, unrepeatable: Sequence[str]
) -> list[str]:
    spots = []
    whole, one_layer = intervals["microbatch_audit"], intervals["layer_audit"] * workload.layers
    if not (whole or one_layer):
        spots.append("No audit is on, so a wrong but finite result goes unseen.")
    else:
        spots.append("Audits sample, so a finite one-off fault outside the audited work goes unseen.")
        if replicas > 1:
            delay = one_layer or whole
            spots.append(f"A permanent fault in one layer can last up to {delay} steps before it is seen.")
            spots.append("Audits are exact: a healthy device that always rounds differently looks faulty.")
        spots += [
            f"Audits end at {kernel}, which does not repeat. --sdc-deterministic lifts that."
            for kernel in unrepeatable
        ]
        if not whole:
            spots.append("Embedding, head and loss are not audited.")
    if replicas == 1:
        spots.append("With one replica, audits replay on the same device: they miss a fault that repeats.")
    if replicas == 2:
        spots.append("With two replicas, a permanent fault stops the job but is not pinned on one of them.")
    if not intervals["weights"]:
        spots.append("Weights are not compared on a schedule.")
    elif intervals["weights"] > 1:
        spots.append(
            f"A flip in a 16-bit weight lasts one step; 1 step in {intervals['weights']} is checked."
        )
    if not intervals["gradient"]:
        spots.append("NaN and Inf are left to Megatron.")
    spots.append(
        "The optimizer, its state, finite damage inside collectives, and checkpoints are not checked."
    )
    return spots
