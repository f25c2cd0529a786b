"""An update whose gradient norm, masters or moments are not finite is never committed."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.update.spikes import UpdateCheck
from megatron_sdc.state.finite import are_finite, first_non_finite
from megatron_sdc.verdict import state_rules, vote_rules
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Attribution, Resolution
from megatron_sdc.workload import Workload

_NORM = "gradient norm"


class FiniteUpdateCheck(Check):
    """Finds NaN and Inf after the update. It runs if any of `update`, `gradient` and `optimizer` does."""

    name = "update"
    is_part = True

    def __init__(self, context: CheckContext, interval: int) -> None:
        self._gradient = context.find(GradientCheck)
        self._optimizer = context.find(OptimizerCheck)
        running = [c for c in (context.find(UpdateCheck), self._gradient, self._optimizer) if c.interval]
        super().__init__(context, interval=1 if running else 0)
        self._dating_check = running[0] if running else self
        """The check whose last pass dates a finding."""
        # A peer that gets another result from a slice says more than the NaN itself does.
        self.is_last_resort = True
        self._times_found = 0

    @staticmethod
    def cost(workload: Workload) -> float:
        return 0

    def after_update(self, attempt: Attempt) -> Contribution:
        optimizer, device = self.model.optimizer, self.model.device
        if optimizer.unsupported_reason:
            # Reading what is offloaded to the host would slow every step, so that waits for a save.
            is_finite = are_finite(optimizer.readable_state(on=device), device)
        else:
            is_finite = self.context.rollback.update_stats.is_finite()

        def evaluate(ranks_not_finite: Tensor) -> bool:
            facts = attempt.facts
            assert facts.update
            facts.is_update_finite = not ranks_not_finite and math.isfinite(facts.update.gradient_norm or 0)
            if not facts.is_update_finite:
                self._times_found += 1
            return not facts.is_update_finite

        return Contribution(~is_finite, evaluate)

    def attribute(self, attempt: Attempt) -> Resolution:
        if not self.context.protects:
            # What is left in the state is found again on every step, and is reported once.
            if self._times_found > 1:
                return Resolution(retry=True)
            return Resolution(
                [state_rules.attribute_non_finite_update(self.name, self._suspects(), "is applied")]
            )
        suspects = self._suspects()
        if not self.context.rollback.can_undo:
            return Resolution(
                [
                    state_rules.attribute_non_finite_update(
                        self.name, suspects, "cannot be undone without a snapshot"
                    )
                ]
            )
        if self.context.why_no_replay:
            return Resolution([vote_rules.attribute_without_replay(self.name, suspects, "The update")])
        if self.pending is not None:
            attribution = state_rules.attribute_non_finite_update(
                self.name, suspects, "is the same when it is recomputed"
            )
            return Resolution(
                [
                    state_rules.reattribute_to_optimizer_settings(attribution)
                    if self._is_formula(suspects)
                    else attribution
                ]
            )
        last_pass = self._dating_check.last_pass("")
        self.pending = [
            replace(a, last_pass=last_pass)
            for a in vote_rules.attribute_one_off(self.name, suspects, "the update")
        ]
        self._optimizer.request_slice(self.context.rollback.update_stats.first_non_finite_place())
        return Resolution(retry=True)

    def dated(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        return self.context.windows.dated(attributions, self._dating_check)

    def _suspects(self) -> Suspects:
        gathered = self.peers.world.gather(first_non_finite(self.model.optimizer.readable_state()))
        struck = {rank: name for rank, name in gathered.items() if name}
        # Only the gradient check shows that the NaN did not come from another rank's gradient.
        is_certain = len(struck) == 1 and bool(self._gradient.interval)
        return Suspects(tuple(struck or gathered), next(iter(struck.values()), _NORM), is_certain=is_certain)

    def _is_formula(self, suspects: Suspects) -> bool:
        """Returns whether each struck rank had finite gradients in the slice that a peer has replayed."""
        gathered = self.peers.world.gather(self._optimizer.has_finite_gradient_in_slice())
        return suspects.tensor != _NORM and all(gathered[rank] for rank in suspects.ranks)
