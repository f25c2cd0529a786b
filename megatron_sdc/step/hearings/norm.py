"""Each replica finds the gradient norm, and an overflow, for itself. All must have found the same."""

import math
from collections import Counter
from dataclasses import replace

import torch

from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.optimizer import Update
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.step.outcome import Outcome
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.blame import Blame
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict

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

    def agreed(self, update: Update, step: int, outcome: Outcome) -> Update | None:
        """The update as all ranks see it, so that they may branch on it. None if they see different ones."""
        own = update.gradient_norm if update.is_applied else _OVERFLOW
        own = math.inf if own is not None and math.isnan(own) else own
        # A rank that trains nothing has no norm.
        ends = torch.tensor([-math.inf] * 2 if own is None else [own, -own], dtype=torch.float64)
        highest, minus_lowest = self._world.maximum(ends).tolist()
        if highest == -math.inf:
            return update
        before, self._disputed = self._disputed, {}
        if self._compares and not _are_alike(highest, -minus_lowest):
            norms = {rank: norm for rank, norm in self._world.gather(own).items() if norm is not None}
            self._hear(norms, step, outcome, is_again=bool(before))
            return None
        if ranks := tuple(rank for rank, norm in before.items() if not _are_alike(norm, highest)):
            blame = Blame(ranks, _TENSOR, is_certain=len(ranks) == 1)
            rulings = judge.wrong_once(self._check.name, blame, "the gradient norm")
            outcome.rulings += [replace(ruling, is_remedied=True) for ruling in rulings]
        self._has_agreed = True
        return replace(update, is_applied=-minus_lowest != _OVERFLOW, gradient_norm=highest)

    def _hear(self, norms: dict[int, float], step: int, outcome: Outcome, *, is_again: bool) -> None:
        name, outcome.is_void = self._check.name, True
        if not is_again:
            self._disputed = norms
        elif not self._has_agreed:
            self._compares = False
            why = "they differ from the start"
            self._reporter.switched_off(step, name, why, part="the comparison of the ranks' gradient norms")
        else:
            usual, count = Counter(norms.values()).most_common(1)[0]
            odd = [rank for rank, norm in norms.items() if not _are_alike(norm, usual)]
            ranks = tuple(odd if 2 * count > len(norms) else norms)
            outcome.rulings.append(
                Ruling(
                    verdict=Verdict.HARDWARE if len(ranks) == 1 else Verdict.INCONCLUSIVE,
                    check=name,
                    reason="The ranks got different norms from the same gradients, in the recompute too.",
                    ranks=ranks,
                    tensor=_TENSOR,
                    remedy=Action.STOP,
                )
            )


def _are_alike(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING)
