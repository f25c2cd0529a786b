"""An update whose gradient norm, masters or moments are not finite. It never stands."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.finite import are_finite, first_non_finite
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.core.rollback import StateRollback
from megatron_sdc.interfaces import Update
from megatron_sdc.verdict import judge, state
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Attribution

_NORM = "gradient norm"


class FiniteUpdateHearing:
    """All ranks make each call together."""

    def __init__(
        self, update: UpdateCheck, gradient: GradientCheck, rollback: StateRollback, *, observe: bool
    ) -> None:
        self._update, self._gradient, self._rollback, self._observe = update, gradient, rollback, observe
        self._job, self._world = update.job, update.peers.world
        running = [check for check in (update, gradient, rollback.check) if check.interval]
        self._is_on = bool(running)
        self.dating_check = running[0] if running else update
        """The check whose last pass dates a finding."""
        self.is_reported = False
        """In observe mode, what is left in the state would be found again on every step."""
        self.begin_step()

    def begin_step(self) -> None:
        self._first: Suspects | None = None
        self._last_pass: int | None = None

    def share(self) -> Tensor:
        """For the tally after the update: whether this rank's masters or moments are not finite."""
        if not self._is_on:
            return torch.zeros((), dtype=torch.bool, device=self._job.device)
        if self._job.optimizer.unsupported_reason:
            # Reading what is offloaded to the host would slow every step, so that waits for a save.
            return ~are_finite(self._job.optimizer.readable_state(on=self._job.device), self._job.device)
        return ~self._update.written.is_finite()

    def holds(self, update: Update, total: Tensor) -> bool:
        """`update` is the one that all ranks agree on, and `total` that of their shares."""
        return not self._is_on or (not total and math.isfinite(update.gradient_norm or 0))

    def attributions(self) -> list[Attribution]:
        """For an update that is not finite. There are none if it is to be tried once more."""
        if self._observe:
            is_known, self.is_reported = self.is_reported, True
            return (
                []
                if is_known
                else [state.non_finite_update(self._update.name, self._suspects(), "is applied")]
            )
        suspects = self._suspects()
        if not self._rollback.can_undo:
            return [
                state.non_finite_update(self._update.name, suspects, "cannot be undone without a snapshot")
            ]
        if self._first:
            attribution = state.non_finite_update(
                self._update.name, suspects, "is the same when it is recomputed"
            )
            return [state.made_by_the_formula(attribution) if self._is_the_formula(suspects) else attribution]
        self._first, self._last_pass = suspects, self.dating_check.last_pass("")
        if place := self._update.written.first_non_finite_place():
            self._rollback.check.place = place
        self._rollback.check.is_asked = True
        return []

    def vanished(self) -> list[Attribution]:
        """For a finite update: the rulings on an earlier attempt of this step whose update was not."""
        suspects, self._first = self._first, None
        attributions = judge.wrong_once(self._update.name, suspects, "the update") if suspects else []
        return [
            replace(attribution, is_already_fixed=True, last_pass=self._last_pass)
            for attribution in attributions
        ]

    def _suspects(self) -> Suspects:
        said = self._world.gather(first_non_finite(self._job.optimizer.readable_state()))
        struck = {rank: name for rank, name in said.items() if name}
        # Only the gradient check shows that the NaN did not come from another rank's gradient.
        is_certain = len(struck) == 1 and bool(self._gradient.interval)
        return Suspects(tuple(struck or said), next(iter(struck.values()), _NORM), is_certain=is_certain)

    def _is_the_formula(self, suspects: Suspects) -> bool:
        """Whether each struck rank had finite gradients in the slice that a peer has just not disputed."""
        slices = self._rollback.check
        given = slices.recording["given"]["gradient"] if slices.shard else None
        said = self._world.gather(given is not None and bool(given.isfinite().all()))
        return suspects.tensor != _NORM and all(said[rank] for rank in suspects.ranks)
