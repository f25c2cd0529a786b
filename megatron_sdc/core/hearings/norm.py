"""Each replica finds the gradient norm, and an overflow, for itself. All must have found the same."""

import math
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.interfaces import Update
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Action, Attribution, Verdict

_ROUNDING = 1e-3
_OVERFLOW = -1.0
_TENSOR = "gradient norm"


class NormHearing:
    def __init__(self, check: UpdateCheck, reporter: Reporter, *, compares: bool) -> None:
        self._check, self._world, self._reporter = check, check.peers.world, reporter
        self._compares = compares
        self._has_agreed = False
        self.begin_step()

    def begin_step(self) -> None:
        self._disputed: dict[int, float] = {}

    def share(self, update: Update) -> Tensor:
        """Whether the norm is finite, not finite or lost to an overflow; then it, and its square."""
        device, norm = self._world.device, update.gradient_norm
        if norm is None or not update.is_applied:
            return upload([0, 0, not update.is_applied, 0, 0], device, torch.float64)
        own = norm.double() if isinstance(norm, Tensor) else torch.tensor(norm, dtype=torch.float64)
        own = own.reshape(())
        finite = own.where(own.isfinite(), 0)
        values = torch.stack([own.isfinite(), ~own.isfinite(), finite * 0, finite, finite**2])
        return upload(values, device) if values.is_cpu else values

    def agreed(self, update: Update, totals: Tensor, step: int, outcome: Outcome) -> Update | None:
        """The update as all ranks see it, so that they may branch on it. None if they see different ones."""
        if (common := _common(*totals.tolist())) is not None:
            highest, minus_lowest = common, -common
        else:
            own = _own_norm(update)
            # A rank that trains nothing has no norm.
            ends = torch.tensor([-math.inf] * 2 if own is None else [own, -own], dtype=torch.float64)
            highest, minus_lowest = self._world.maximum(ends).tolist()
        if highest == -math.inf:
            return update
        before, self._disputed = self._disputed, {}
        if self._compares and not _are_alike(highest, -minus_lowest):
            said = self._world.gather(_own_norm(update))
            norms = {rank: norm for rank, norm in said.items() if norm is not None}
            self._hear(norms, step, outcome, is_again=bool(before))
            return None
        if ranks := tuple(rank for rank, norm in before.items() if not _are_alike(norm, highest)):
            suspects = Suspects(ranks, _TENSOR, is_certain=len(ranks) == 1)
            attributions = judge.wrong_once(self._check.name, suspects, "the gradient norm")
            outcome.attributions += [
                replace(attribution, is_already_fixed=True) for attribution in attributions
            ]
        self._has_agreed = True
        return replace(update, is_applied=-minus_lowest != _OVERFLOW, gradient_norm=highest)

    def _hear(self, norms: dict[int, float], step: int, outcome: Outcome, *, is_again: bool) -> None:
        name, outcome.is_void = self._check.name, True
        usual, count = Counter(norms.values()).most_common(1)[0]
        has_majority = 2 * count > len(norms)
        are_finite = all(0 <= norm < math.inf for norm in norms.values())
        if not is_again:
            self._disputed = norms
        elif are_finite and not (self._has_agreed or has_majority):
            self._compares = False
            why = "they differ from the start"
            self._reporter.switched_off(step, name, why, part="the comparison of the ranks' gradient norms")
        else:
            odd = [rank for rank, norm in norms.items() if not _are_alike(norm, usual)]
            ranks = tuple(odd if has_majority else norms)
            outcome.attributions.append(
                Attribution(
                    verdict=Verdict.HARDWARE if len(ranks) == 1 else Verdict.INCONCLUSIVE,
                    check=name,
                    reason="The ranks got different norms from the same gradients, in the recompute too.",
                    ranks=ranks,
                    tensor=_TENSOR,
                    proposed_action=Action.STOP,
                )
            )


def _own_norm(update: Update) -> float | None:
    own = update.gradient_norm if update.is_applied else _OVERFLOW
    return None if own is None else math.inf if math.isnan(own) else float(own)


def _common(finite: float, not_finite: float, overflows: float, total: float, squares: float) -> float | None:
    """What all ranks have, if the totals prove that they are alike."""
    if not finite:
        return (
            None
            if not_finite and overflows
            else math.inf
            if not_finite
            else _OVERFLOW
            if overflows
            else -math.inf
        )
    mean = total / finite
    # No two values are further apart than the root of twice this.
    squared_deviations = squares - total * mean
    return None if not_finite or overflows or 4 * squared_deviations > (_ROUNDING * mean) ** 2 else mean


def _are_alike(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING)
