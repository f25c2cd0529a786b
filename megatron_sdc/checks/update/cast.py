"""The `cast` check: the weights that a rank writes must be its masters, rounded.

Every replica would accept a wrong cast alike, so no comparison of weights shows one.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Planning
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.update.local import LocalCheck
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.kernels.fingerprint import fingerprints
from megatron_sdc.kernels.shards import batches
from megatron_sdc.kernels.transfers import converted
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.workload import Capability, Workload

# For each 12 bytes of Adam's state, the check moves 10.
_SHARE_OF_STATE = 10 / 12
# It casts about this many bytes of weights at a time, and one more tensor.
_BATCH_BYTES = 256 << 20


class CastCheck(LocalCheck):
    name = "cast"
    purpose = "the weights that a rank writes must be its masters, rounded"
    work = "the cast from masters to weights"
    other_way = "most ranks write other weights than their rounded masters"
    requires = Capability.OPTIMIZER_STATE
    budget_share = WeightsCheck.budget_share
    budget_lead = WeightsCheck.name

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(_SHARE_OF_STATE * workload.state_bytes, workload)

    @staticmethod
    def why_not_applicable(workload: Workload) -> str:
        return "" if workload.has_sole_casts else "it needs 16-bit weights that only one rank casts"

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        is_off = planning.given_interval(WeightsCheck.name) == 0
        return "it goes with the weight check, which is off" if is_off else ""

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if planning.workload.has_sole_casts and not intervals[cls.name]:
            yield "The cast from masters to weights is not checked."

    def after_update(self, attempt: Attempt) -> Tensor:
        assert attempt.facts.update
        self._differs = torch.zeros(0, dtype=torch.bool, device=self.model.device)
        self._names, masters, weights = self.model.optimizer.casts()
        if weights and attempt.facts.update.is_applied:
            with self.failing_softly():
                runs = batches([*map(Tensor.numel, weights)], _BATCH_BYTES // weights[0].itemsize)
                casts = (converted(masters[own], weights[0].dtype) for own in runs)
                expected = torch.cat([*map(fingerprints, casts, itertools.repeat(attempt.key))])
                self._differs = expected != fingerprints(weights, attempt.key)
                # The `optimizer` check finds what the gather has done to them since.
                if (has_changed := self.context.rollback.fingerprints.changed_in_gather) is not None:
                    self._differs &= ~has_changed
        return self._differs.any()

    def confirmed(self, found: list[Attribution], attempt: Attempt) -> list[Attribution]:
        """Has the cast run again. The undo would cast wrongly too, which would look like a damaged gather."""
        if not self.context.can_retry:
            return found
        self.model.optimizer.cast_again()
        again = self.peers.world.gather(bool(self.after_update(attempt)))
        reason = "Rank {} rounds its masters to other weights than it should, and does so again."
        return [
            replace(a, verdict=Verdict.HARDWARE, proposed_action=Action.STOP, reason=reason.format(*a.ranks))
            if again[a.ranks[0]]
            else a
            for a in found
        ]

    def first_wrong(self) -> str | None:
        return next(itertools.compress(self._names, self._differs.tolist()), None)
