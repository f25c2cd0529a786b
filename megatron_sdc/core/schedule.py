"""Keeps the checks' intervals in step with the batch size, and shortens them while a device is watched."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_sdc.checks.base import Check, CheckContext
from megatron_sdc.comm.all_reduce import PiggybackedValues
from megatron_sdc.core.plan import make_plan
from megatron_sdc.core.startup_block import Plan
from megatron_sdc.verdict.watch import WATCH_SHARE

# A smaller change of the batch size, as a share of it, leaves the plan as it is.
_LEAST_CHANGE = 0.1


class Schedule:
    """All ranks make each call together. An interval that a flag has given stays as it is."""

    def __init__(self, plan: Plan, checks: Sequence[Check], context: CheckContext) -> None:
        self._first = plan.planning
        self._plan = self._current = plan
        """The plan for the present batch size, and that which is in force."""
        self._checks = checks
        self._context = context
        self._is_watching = False
        self.latest_microbatches = plan.planning.workload.microbatches
        world = context.peers.world
        # In a script's own loop, replicas may have different numbers.
        self.microbatches = PiggybackedValues(world, lambda: [self.latest_microbatches * (world.rank == 0)])

    def begin_step(self, step: int) -> None:
        context, planned = self._context, self._plan.planning.workload.microbatches
        context.watch.begin_step(step)
        if context.strikes.point_to_software():
            context.watch.ranks.clear()
        microbatches = int(self.microbatches.read()[0]) if self.microbatches.has_arrived else planned
        is_resized = abs(microbatches - planned) > _LEAST_CHANGE * planned
        if is_resized:
            self._resize(microbatches, step)
        if is_resized or bool(context.watch.ranks) != self._is_watching:
            self._is_watching = bool(context.watch.ranks)
            self._current = self._plan
            if self._is_watching:
                self._current = self._replanned(context.workload.microbatches, WATCH_SHARE)
            self._apply(self._current)
        context.watch.spend(max(self._current.estimated_cost - self._plan.estimated_cost, 0))

    def _resize(self, microbatches: int, step: int) -> None:
        context, old = self._context, self._plan
        self._plan = plan = self._replanned(microbatches, 0)
        context.workload = plan.planning.workload
        if self._first.workload.microbatches == 1 and not context.windows.first_later_step:
            # The number has arrived with the step before.
            context.windows.first_later_step = step - 1
        if plan.snapshot_interval != old.snapshot_interval:
            context.rollback.set_interval(plan.snapshot_interval)
            for check in self._checks:
                check.on_new_plan()
            context.rollback.update_stats.commit(is_stale=True)
        intervals = [
            (new.name, new.interval)
            for new, before in zip(plan.checks, old.checks, strict=True)
            if new != before
        ]
        if plan.snapshot_interval != old.snapshot_interval:
            intervals.append(("the snapshot", plan.snapshot_interval))
        if intervals:
            changes = ", ".join(f"{name} {interval}" for name, interval in intervals)
            text = f"Microbatches per step: {microbatches}. The intervals are now: {changes}."
            context.reporter.notice(step, "plan", text)

    def _replanned(self, microbatches: int, more_budget: float) -> Plan:
        first, workload = self._first, self._first.workload
        growth = microbatches / workload.microbatches
        workload = replace(
            workload,
            microbatches=microbatches,
            tokens=round(workload.tokens * growth),
            recomputed_bytes=workload.recomputed_bytes * growth,
            boundary_bytes=workload.boundary_bytes * growth,
        )
        config = replace(first.config, budget=min(first.config.budget + 100 * more_budget, 100), inject=())
        return make_plan(config, workload, first.replicas, first.device_kinds)

    def _apply(self, plan: Plan) -> None:
        intervals = {check.name: check.interval for check in plan.checks}
        for check in self._checks:
            if check.budget_share and check.interval:
                check.interval = intervals.get(check.name) or check.interval
