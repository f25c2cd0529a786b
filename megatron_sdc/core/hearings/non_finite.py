"""Where a NaN or Inf came from. Whole replicas redo the whole step."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.gradient import GradientCheck, non_finite_loss, non_finite_microbatches
from megatron_sdc.checks.nan_tracer import NaNTracer
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.core.hearings import gather_mismatches
from megatron_sdc.interfaces import Observers, Tree
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.overflow import OverflowWatch
from megatron_sdc.verdict.suspects import FirstMismatch, Suspects, trace_pipeline
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import ReplayResult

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
        self._originals = self._mismatches(check.trail, check.local_failure(attempt.work.losses))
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

    def attributions(self) -> list[Attribution]:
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
            buffer = None
            with contextlib.suppress(TypeError, torch.OutOfMemoryError):
                buffer = pack(recording, check.job.device)
            for offset in ring.offsets:
                received = ring.send_recv(buffer, offset, channel=check.name)
                if received is None:
                    return [] if self._is_overflow else [self._without_witnesses(trials)]
                trials += self._redo(offset, unpack(received))
        attributions = judge.judge_non_finite(check.name, self._with_counterparts(trials))
        return [
            replace(r, samples=self._samples(again)) if r.verdict is Verdict.REPRODUCIBLE else r
            for r in attributions
        ]

    def without_the_scalers(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        """An overflow that follows the data is left to the loss scaler, as long as that can back off."""
        if self._scaling and self._is_overflow and not self._scaling.at_floor():
            return [
                attribution for attribution in attributions if attribution.verdict is not Verdict.REPRODUCIBLE
            ]
        return list(attributions)

    def _samples(self, origins: set[int]) -> tuple[int, ...]:
        """Of the microbatches whose loss is not finite; if only gradients are not, of all."""
        rank, places = self._world.rank, self._layout.places
        is_struck = rank in self._originals and places[rank][1] in {places[origin][1] for origin in origins}
        own = self._work.samples(self._microbatches) if is_struck else []
        said = self._world.gather([bool(self._microbatches), own[:_MOST_SAMPLES]]).values()
        chosen = [row for by_loss, row in said if by_loss and row] or [row for _, row in said]
        return tuple(sorted({sample for row in chosen for sample in row})[:_MOST_SAMPLES])

    def _redo(self, offset: int, recording: Tree) -> list[ReplayResult]:
        observers = Observers()
        trail = NaNTracer(self._check.job, observers, is_traced=True)
        factor = 0 if self.is_skipped_by_the_scaler else _SHARE_OF_SCALE if self._is_overflow else 1
        self._work.replay_step(recording, observers, factor)
        return self._trials(offset, self._mismatches(trail, self._check.first_non_finite(self._work.losses)))

    def _mismatches(self, trail: NaNTracer, failure: str | None) -> dict[int, FirstMismatch]:
        if self.is_skipped_by_the_scaler:
            failure = non_finite_loss(self._work.losses)
        return gather_mismatches(
            self._world, trail.mismatch(failure, forward_only=self.is_skipped_by_the_scaler)
        )

    def _trials(
        self, offset: int, found: Mapping[int, FirstMismatch], is_original: bool = False
    ) -> list[ReplayResult]:
        replicas, trials = list(zip(*self._layout.stages, strict=True)), []
        for position, mp_groups in enumerate(replicas):
            origin, suspects = (
                replicas[(position - offset) % len(replicas)][0][0],
                trace_pipeline(found, mp_groups),
            )
            result, tensor = (judge.NON_FINITE, suspects.tensor) if suspects else (judge.FINITE, None)
            trials.append(
                ReplayResult(origin, mp_groups[0][0], result, tensor, is_original, suspects=suspects)
            )
        return trials

    def _with_counterparts(self, trials: Sequence[ReplayResult]) -> list[ReplayResult]:
        """If no majority is found, the other candidates are the ranks that did the same part of the work."""
        suspect_sets = {trial.origin: trial.suspects for trial in trials if trial.suspects}

        def counterparts(trial: ReplayResult) -> Suspects:
            return Suspects(
                tuple(self._layout.counterpart(r, trial.device) for r in suspect_sets[trial.origin].ranks)
            )

        return [
            t if t.suspects or t.origin not in suspect_sets else replace(t, suspects=counterparts(t))
            for t in trials
        ]

    def _damaged_in_reduction(self) -> Attribution:
        seen = {rank: name for rank, name in self._world.gather(self._after_reduction).items() if name}
        return Attribution(
            verdict=Verdict.TRANSPORT,
            check=self._check.name,
            reason=f"Gradients were finite before the reduction, but not on {len(seen)} rank(s) after it.",
            tensor=next(iter(seen.values()), None),
        )

    def _without_witnesses(self, trials: Sequence[ReplayResult]) -> Attribution:
        suspect_sets = [trial.suspects for trial in trials if trial.suspects]
        return Attribution(
            verdict=Verdict.INCONCLUSIVE,
            check=self._check.name,
            reason="The NaN or Inf repeats, and the batches cannot be sent to a witness.",
            ranks=tuple(sorted({rank for suspects in suspect_sets for rank in suspects.ranks})),
            tensor=suspect_sets[0].tensor,
            proposed_action=Action.STOP,
        )
