"""Each replica computes the gradient norm, and finds an overflow, by itself. All must have found the same."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution
from megatron_sdc.interfaces import Update
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict import vote_rules
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Action, Attribution, Resolution, Verdict
from megatron_sdc.verdict.votes import is_majority
from megatron_sdc.workload import Workload

# Replicas may sum the squares in different orders, so their norms may be this share apart.
_ROUNDING = 1e-3
# These stand for a norm where there is none.
_OVERFLOW = -1.0
_NO_NORM = -math.inf
_TENSOR = "gradient norm"


class GradNormCheck(Check):
    """Has all ranks agree on the update's gradient norm, and on whether Megatron skipped it for an overflow.

    Ranks may branch on the update only once they agree on it, so this part runs on every step, whatever
    `--sdc-checks` says. A disagreement is a finding in any job that takes snapshots.
    """

    name = "update"
    is_part = True

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval=1)
        self._compares = context.rollback.has_snapshots
        self._has_agreed = False
        self._disputed: dict[int, float] = {}
        """Each rank's norm in the previous attempt at this step, if they differed."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return 0

    def begin_step(self) -> None:
        super().begin_step()
        self._disputed = {}

    def after_update(self, attempt: Attempt) -> Contribution:
        update = attempt.facts.update
        assert update

        def evaluate(totals: Tensor) -> bool:
            attempt.facts.update = self._agreed(update, totals)
            return attempt.facts.update is None

        return Contribution(self._own_values(update), evaluate)

    def attribute(self, attempt: Attempt) -> Resolution:
        gathered = self.peers.world.gather(self._own_norm)
        norms = {rank: norm for rank, norm in gathered.items() if norm != _NO_NORM}
        if not self._disputed and self.context.can_retry:
            self._disputed = norms
            return Resolution(retry=True)
        self._disputed = {}
        usual, count = Counter(norms.values()).most_common(1)[0]
        has_majority = is_majority(count, len(norms))
        if all(0 <= norm < math.inf for norm in norms.values()) and not (self._has_agreed or has_majority):
            self._compares = False
            part = "the comparison of the ranks' gradient norms"
            self.context.reporter.switched_off(
                attempt.step, self.name, "they differ from the start", part=part
            )
            return Resolution(retry=True)
        ranks = tuple(rank for rank, norm in norms.items() if not (has_majority and _are_alike(norm, usual)))
        if not self.context.can_retry:
            reason = "The ranks got different norms from the same gradients."
            return Resolution(
                [
                    Attribution(
                        verdict=Verdict.TRANSIENT,
                        check=self.name,
                        reason=reason,
                        candidates=ranks,
                        tensor=_TENSOR,
                    )
                ]
            )
        attribution = Attribution(
            verdict=Verdict.HARDWARE if len(ranks) == 1 else Verdict.INCONCLUSIVE,
            check=self.name,
            reason="The ranks got different norms from the same gradients, in the recompute too.",
            ranks=ranks,
            tensor=_TENSOR,
            proposed_action=Action.STOP,
        )
        return Resolution([attribution], retry=True)

    def dated(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        """Opens no suspect window, since the norms were compared on every earlier step."""
        return list(attributions)

    def _own_values(self, update: Update) -> Tensor:
        """Returns flags for a finite norm, one that is not, and an overflow; then the norm and its square."""
        device, norm = self.peers.world.device, update.gradient_norm
        if norm is None or not update.is_applied:
            return upload([0, 0, not update.is_applied, 0, 0], device, torch.float64)
        if not isinstance(norm, Tensor) or norm.device != device:
            value = float(norm)
            values = [1, 0, 0, value, value * value] if math.isfinite(value) else [0, 1, 0, 0, 0]
            return upload(values, device, torch.float64)
        own = norm.double().reshape(())
        finite = own.nan_to_num(0, 0, 0)
        is_finite = finite == own
        return torch.stack([is_finite, ~is_finite, finite * 0, finite, finite**2])

    def _agreed(self, update: Update, totals: Tensor) -> Update | None:
        """Returns the update as all ranks see it, or None if they see different ones."""
        if (common := _common_norm(*totals.tolist())) is not None:
            highest = lowest = common
        else:
            self._own_norm = own = _norm_of(update)
            ends = torch.tensor([own, own if own == _NO_NORM else -own], dtype=torch.float64)
            highest, minus_lowest = self.peers.world.all_reduce_max(ends).tolist()
            lowest = -minus_lowest
        if highest == _NO_NORM:
            return update
        if self._compares and not _are_alike(highest, lowest):
            return None
        if ranks := tuple(rank for rank, norm in self._disputed.items() if not _are_alike(norm, highest)):
            suspects = Suspects(ranks, _TENSOR, is_certain=len(ranks) == 1)
            self.pending = vote_rules.attribute_one_off(self.name, suspects, "the gradient norm")
        self._disputed = {}
        self._has_agreed = True
        return replace(update, is_applied=lowest != _OVERFLOW, gradient_norm=highest)


def _norm_of(update: Update) -> float:
    if not update.is_applied:
        return _OVERFLOW
    # A rank that trains nothing has no norm.
    if update.gradient_norm is None:
        return _NO_NORM
    return math.inf if math.isnan(update.gradient_norm) else float(update.gradient_norm)


def _common_norm(
    finite: float, not_finite: float, overflows: float, total: float, squares: float
) -> float | None:
    """Returns the norm that all ranks have, if the totals prove that they are alike."""
    if sum(map(bool, (finite, not_finite, overflows))) > 1:
        return None
    if not_finite:
        return math.inf
    if overflows:
        return _OVERFLOW
    if not finite:
        return _NO_NORM
    mean = total / finite
    # No two values are further apart than the root of twice this.
    squared_deviations = squares - total * mean
    return None if 4 * squared_deviations > (_ROUNDING * mean) ** 2 else mean


def _are_alike(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING)
