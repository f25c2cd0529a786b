"""An update whose gradient norm, masters or moments are not finite. It never stands."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.finite import are_finite, first_non_finite
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.optimizer import Update
from megatron_sdc.step.keeper import Keeper
from megatron_sdc.verdict import judge, state
from megatron_sdc.verdict.blame import Blame
from megatron_sdc.verdict.rulings import Ruling

_NORM = "gradient norm"


class FiniteUpdateHearing:
    """All ranks make each call together."""

    def __init__(
        self, update: UpdateCheck, gradient: GradientCheck, keeper: Keeper, *, observe: bool
    ) -> None:
        self._update, self._gradient, self._keeper, self._observe = update, gradient, keeper, observe
        self._job, self._world = update.job, update.peers.world
        running = [check for check in (update, gradient, keeper.check) if check.interval]
        self._is_on = bool(running)
        self.dating_check = running[0] if running else update
        """The check whose last pass dates a finding."""
        self.is_reported = False
        """In observe mode, what is left in the state would be found again on every step."""
        self.begin_step()

    def begin_step(self) -> None:
        self._first: Blame | None = None
        self._last_pass: int | None = None

    def share(self) -> Tensor:
        """For the tally after the update: whether this rank's masters or moments are not finite."""
        if not self._is_on:
            return torch.zeros((), dtype=torch.bool, device=self._job.device)
        if self._job.optimizer.hindrance:
            # Reading what is offloaded to the host would slow every step, so that waits for a save.
            return ~are_finite(self._job.optimizer.readable_state(on=self._job.device), self._job.device)
        return ~self._update.written.is_finite()

    def holds(self, update: Update, total: Tensor) -> bool:
        """`update` is the one that all ranks agree on, and `total` that of their shares."""
        return not self._is_on or (not total and math.isfinite(update.gradient_norm or 0))

    def rulings(self) -> list[Ruling]:
        """For an update that is not finite. There are none if it is to be tried once more."""
        if self._observe:
            is_known, self.is_reported = self.is_reported, True
            return (
                [] if is_known else [state.non_finite_update(self._update.name, self._blame(), "is applied")]
            )
        blame = self._blame()
        if not self._keeper.can_undo:
            return [state.non_finite_update(self._update.name, blame, "cannot be undone without a snapshot")]
        if self._first:
            ruling = state.non_finite_update(self._update.name, blame, "is the same when it is recomputed")
            return [state.made_by_the_formula(ruling) if self._is_the_formula(blame) else ruling]
        self._first, self._last_pass = blame, self.dating_check.last_pass("")
        if place := self._update.written.first_non_finite_place():
            self._keeper.check.place = place
        self._keeper.check.is_asked = True
        return []

    def vanished(self) -> list[Ruling]:
        """For a finite update: the rulings on an earlier attempt of this step whose update was not."""
        blame, self._first = self._first, None
        rulings = judge.wrong_once(self._update.name, blame, "the update") if blame else []
        return [replace(ruling, is_remedied=True, last_pass=self._last_pass) for ruling in rulings]

    def _blame(self) -> Blame:
        said = self._world.gather(first_non_finite(self._job.optimizer.readable_state()))
        struck = {rank: name for rank, name in said.items() if name}
        # Only the gradient check shows that the NaN did not come from another rank's gradient.
        is_certain = len(struck) == 1 and bool(self._gradient.interval)
        return Blame(tuple(struck or said), next(iter(struck.values()), _NORM), is_certain=is_certain)

    def _is_the_formula(self, blame: Blame) -> bool:
        """Whether each struck rank had finite gradients in the slice that a peer has just not disputed."""
        slices = self._keeper.check
        given = slices.recording["given"]["gradient"] if slices.shard else None
        said = self._world.gather(given is not None and bool(given.isfinite().all()))
        return blame.tensor != _NORM and all(said[rank] for rank in blame.ranks)
