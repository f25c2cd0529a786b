"""Where a NaN or Inf came from. Whole replicas redo the whole step."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.gradient import GradientCheck, non_finite_loss, non_finite_microbatches
from megatron_sdc.checks.trail import Trail
from megatron_sdc.job import Observers, Tree
from megatron_sdc.peers.parcel import pack, unpack
from megatron_sdc.step.hearings import gather_departures
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.blame import Blame, Departure, trace_pipeline
from megatron_sdc.verdict.overflow import OverflowWatch
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict
from megatron_sdc.verdict.votes import Trial

# An overflow that is still there at this share of the loss scale is no matter of rounding.
_SHARE_OF_SCALE = 1 / 16
_MOST_SAMPLES = 256


class NonFiniteHearing:
    """Create it before anything overwrites the step's gradients."""

    def __init__(self, check: GradientCheck, attempt: Attempt) -> None:
        self._check = check
        self._work = attempt.work
        self._world, self._layout = check.peers.world, check.peers.layout
        self._scaling = check.job.loss_scaling
        loss = non_finite_loss(attempt.work.losses)
        # Under loss scaling, gradients may overflow anywhere, and say nothing about a bad forward.
        self.is_skipped_by_the_scaler = bool(self._scaling) and any(self._world.gather(loss).values())
        """The loss is not finite. Without the plugin, Megatron would take that for an overflow."""
        self._is_overflow = bool(self._scaling) and not self.is_skipped_by_the_scaler
        self._originals = self._departures(check.trail, check.local_failure(attempt.work.losses))
        self._microbatches = non_finite_microbatches(attempt.work.losses)
        self._after_reduction = None if self._scaling else check.first_non_finite([])

    @property
    def ranks(self) -> set[int]:
        """Those whose own pass has given NaN or Inf."""
        return set(self._originals)

    def is_routine_overflow(self, watch: OverflowWatch) -> bool:
        if not (self._scaling and self._is_overflow):
            return False
        parties = set(self._originals)
        if self._layout.replicas > 1:
            parties = {self._layout.places[rank][1] for rank in parties}
        is_static, at_floor = self._scaling.is_static, self._scaling.at_floor()
        return not watch.is_suspicious(self._work.step, parties, is_static=is_static, at_floor=at_floor)

    def rulings(self) -> list[Ruling]:
        check, ring = self._check, self._check.ring
        if not self._originals:
            return [] if self._scaling else [self._damaged_in_reduction()]
        recording = self._work.whole_step()
        redone = self._redo(0, recording)
        again = {trial.origin for trial in redone if trial.result == judge.NON_FINITE}
        originals = self._trials(0, self._originals, is_original=True)
        trials = [trial for trial in originals if trial.origin in again or not self._is_overflow] + redone
        # A whole step is costly, so witnesses are called only if the origin fails again.
        if again:
            parcel = None
            with contextlib.suppress(TypeError, torch.OutOfMemoryError):
                parcel = pack(recording, check.job.device)
            for offset in ring.offsets:
                received = ring.shift(parcel, offset, channel=check.name)
                if received is None:
                    return [] if self._is_overflow else [self._without_witnesses(trials)]
                trials += self._redo(offset, unpack(received))
        rulings = judge.judge_non_finite(check.name, self._with_counterparts(trials))
        return [
            replace(r, samples=self._samples(again)) if r.verdict is Verdict.REPRODUCIBLE else r
            for r in rulings
        ]

    def without_the_scalers(self, rulings: Sequence[Ruling]) -> list[Ruling]:
        """An overflow that follows the data is left to the loss scaler, as long as that can back off."""
        if self._scaling and self._is_overflow and not self._scaling.at_floor():
            return [ruling for ruling in rulings if ruling.verdict is not Verdict.REPRODUCIBLE]
        return list(rulings)

    def _samples(self, origins: set[int]) -> tuple[int, ...]:
        """Of the microbatches whose loss is not finite; if only gradients are not, of all."""
        rank, places = self._world.rank, self._layout.places
        is_struck = rank in self._originals and places[rank][1] in {places[origin][1] for origin in origins}
        own = self._work.samples(self._microbatches) if is_struck else []
        said = self._world.gather([bool(self._microbatches), own[:_MOST_SAMPLES]]).values()
        chosen = [row for by_loss, row in said if by_loss and row] or [row for _, row in said]
        return tuple(sorted({sample for row in chosen for sample in row})[:_MOST_SAMPLES])

    def _redo(self, offset: int, recording: Tree) -> list[Trial]:
        observers = Observers()
        trail = Trail(self._check.job, observers, is_traced=True)
        factor = 0 if self.is_skipped_by_the_scaler else _SHARE_OF_SCALE if self._is_overflow else 1
        self._work.replay_step(recording, observers, factor)
        return self._trials(offset, self._departures(trail, self._check.first_non_finite(self._work.losses)))

    def _departures(self, trail: Trail, failure: str | None) -> dict[int, Departure]:
        if self.is_skipped_by_the_scaler:
            failure = non_finite_loss(self._work.losses)
        return gather_departures(
            self._world, trail.departure(failure, forward_only=self.is_skipped_by_the_scaler)
        )

    def _trials(self, offset: int, found: Mapping[int, Departure], is_original: bool = False) -> list[Trial]:
        replicas, trials = list(zip(*self._layout.stages, strict=True)), []
        for position, teams in enumerate(replicas):
            origin, blame = replicas[(position - offset) % len(replicas)][0][0], trace_pipeline(found, teams)
            result, tensor = (judge.NON_FINITE, blame.tensor) if blame else (judge.FINITE, None)
            trials.append(Trial(origin, teams[0][0], result, tensor, is_original, blame=blame))
        return trials

    def _with_counterparts(self, trials: Sequence[Trial]) -> list[Trial]:
        """If no majority is found, the other candidates are the ranks that did the same part of the work."""
        blames = {trial.origin: trial.blame for trial in trials if trial.blame}

        def counterparts(trial: Trial) -> Blame:
            return Blame(tuple(self._layout.counterpart(r, trial.device) for r in blames[trial.origin].ranks))

        return [t if t.blame or t.origin not in blames else replace(t, blame=counterparts(t)) for t in trials]

    def _damaged_in_reduction(self) -> Ruling:
        seen = {rank: name for rank, name in self._world.gather(self._after_reduction).items() if name}
        return Ruling(
            verdict=Verdict.TRANSPORT,
            check=self._check.name,
            reason=f"Gradients were finite before the reduction, but not on {len(seen)} rank(s) after it.",
            tensor=next(iter(seen.values()), None),
        )

    def _without_witnesses(self, trials: Sequence[Trial]) -> Ruling:
        blames = [trial.blame for trial in trials if trial.blame]
        return Ruling(
            verdict=Verdict.INCONCLUSIVE,
            check=self._check.name,
            reason="The NaN or Inf repeats, and the batches cannot be sent to a witness.",
            ranks=tuple(sorted({rank for blame in blames for rank in blame.ranks})),
            tensor=blames[0].tensor,
            remedy=Action.STOP,
        )
