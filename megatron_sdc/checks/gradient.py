"""The `gradient` check: the loss and the gradients must be finite, before the reduction and after it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Planning
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.gather import gather_mismatches
from megatron_sdc.checks.grad_stats import Summed, local_norm, norm, summed_reductions
from megatron_sdc.checks.nan_tracer import NaNTracer
from megatron_sdc.checks.reread import reread_batches
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import ModelAdapter, Observers, Tree
from megatron_sdc.verdict import trial, vote_rules
from megatron_sdc.verdict.overflow import OverflowTracker
from megatron_sdc.verdict.suspects import FirstMismatch, Suspects, suspects_in_replica
from megatron_sdc.verdict.types import Action, Attribution, Resolution, Verdict
from megatron_sdc.verdict.votes import ReplayResult, Vote
from megatron_sdc.workload import Capability, Workload

# After a NaN that could not be traced to one rank, collectives are traced for this many steps.
_STEPS_OF_TRACING = 1000
# An overflow that is still there at this share of the loss scale is no matter of rounding. Nor is one that is
# gone at this multiple.
_SHARE_OF_SCALE = 1 / 16
_MULTIPLE_OF_SCALE = 2
# An incident names no more samples than this.
_MOST_SAMPLES = 256


class GradientCheck(Check):
    """Finds NaN and Inf in the loss and the gradients, and has `NonFinitePass` tell where they came from."""

    name = "gradient"
    purpose = "NaN, Inf or overflow in the loss and gradients, before and after the reduction"
    sees_only_gross_faults = True
    _tracer: NaNTracer
    _pass: "NonFinitePass"

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self.uses_gradient_buffer = True
        self._summed: Sequence[Summed] = ()
        replicas = self.peers.layout.replicas
        self._overflows = OverflowTracker(replicas if replicas > 1 else len(self.peers.world))
        self._left_to_scaler = 0
        """The latest step whose NaN or Inf has proved to follow the data, and which the loss scaler skips."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.gradient_bytes, workload)

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if planning.workload.mp_group_size > 1 and planning.can_replay:
            yield (
                "A one-off NaN between audits is recomputed, but often traced only to the ranks "
                "that share it."
            )
        if Capability.GRAD_BUCKETS in planning.workload.unsupported:
            yield "A one-off NaN that is not in a loss is traced to no rank."
        if Capability.STAGE_BOUNDARIES in planning.workload.unsupported and planning.workload.stages > 1:
            yield "A one-off NaN or a spike is traced to a whole pipeline, and not to one of its stages."
        if not intervals[cls.name]:
            yield "NaN and Inf are left to Megatron."
        yield "Damage to a batch is seen only if it gives a NaN or a spike, and not if the loader repeats it."

    def before_forward(self, attempt: Attempt) -> None:
        self._summed = summed_reductions(attempt.observers)
        self._tracer = NaNTracer(self.model, attempt.observers, is_traced=attempt.step <= self.alert_until)

    def after_backward(self, attempt: Attempt) -> Tensor:
        reduced_norms = map(norm, self.model.reduced_gradients())
        return _any_non_finite(
            [*attempt.work.losses, local_norm(self._summed, self.model.device), *reduced_norms]
        )

    def gather_finding(self, attempt: Attempt) -> bool:
        """Notes on which ranks the pass was not finite, and lets a routine FP16 overflow go."""
        attempt.facts.are_gradients_finite = False
        self._pass = NonFinitePass(self, attempt, self._tracer, self._own_failure(attempt.work.losses))
        if attempt.step == self._left_to_scaler or self._pass.is_routine_overflow(self._overflows):
            return False
        # Only a replay tells a fault from an overflow, and the loss scaler skips either until its floor.
        scaling = self.model.loss_scaling
        if self.context.why_no_replay and scaling and not (scaling.is_static or scaling.at_floor()):
            return False
        attempt.facts.non_finite_ranks = frozenset(self._pass.originals)
        return True

    def attribute(self, attempt: Attempt) -> Resolution:
        found = self.context.kernel_tests.refine_whole_step(self._pass.attributions(), attempt)
        if self._pass.is_for_the_loss_scaler():
            found = [a for a in found if a.verdict is not Verdict.REPRODUCIBLE]
        found = [
            new
            for a in found
            for new in (reread_batches(self, attempt, a) if a.verdict is Verdict.REPRODUCIBLE else [a])
        ]
        if any(a.candidates for a in found):
            self.alert_until = attempt.step + _STEPS_OF_TRACING
        found = self.context.on_reproducible.on_non_finite(
            attempt.step, found, loss_scaler_would_skip=self._pass.has_bad_scaled_loss
        )
        if any(a.is_already_fixed for a in found):
            self._left_to_scaler = attempt.step
        # The replays have overwritten the gradients.
        return Resolution(found, retry=True)

    def _own_failure(self, losses: Sequence[Tensor]) -> str | None:
        """Returns a name for the NaN or Inf, if this rank's loss or gradient had one before the reduction.

        The name is that of the first gradient that holds one now, which is after the reduction.
        """
        if not _any_non_finite([*losses, local_norm(self._summed, self.model.device)]):
            return None
        return _first_non_finite(self.model, losses) or "gradient norm"


class NonFinitePass:
    """Tells where a NaN or Inf came from, by running the whole step again.

    First each replica replays its own batches. If all come out finite, the fault was a one-off on the rank
    where it first showed. If it comes back, peers replay the same batches. A NaN that stays on a device is
    `hardware`, and one that follows the batches is `reproducible`. All ranks make each call together.
    """

    def __init__(self, check: Check, attempt: Attempt, tracer: NaNTracer, own_failure: str | None) -> None:
        """Gathers what the real pass has left, so it must run before any replay overwrites the gradients."""
        self._check = check
        self._work = attempt.work
        self._world = check.peers.world
        self._layout = check.peers.layout
        self._scaling = check.model.loss_scaling
        losses = attempt.work.losses
        self.has_bad_scaled_loss = bool(self._scaling) and any(
            self._world.gather(_non_finite_loss(losses)).values()
        )
        """Whether the loss itself is not finite under loss scaling, which Megatron takes for an overflow."""
        self._is_overflow = bool(self._scaling) and not self.has_bad_scaled_loss
        self.originals = self._gather_first(tracer, own_failure)
        """For each rank whose real pass was not finite, the first thing that was not."""
        self._microbatches = _non_finite_microbatches(losses)
        self._after_reduction = None if self._scaling else _first_non_finite(check.model, [])

    def is_routine_overflow(self, watch: OverflowTracker) -> bool:
        if not (self._scaling and self._is_overflow):
            return False
        parties = set(self.originals)
        if self._layout.replicas > 1:
            parties = {self._layout.stage_and_replica[rank][1] for rank in parties}
        return not watch.is_suspicious(
            self._work.step,
            parties,
            is_static=self._scaling.is_static,
            at_floor=self._scaling.at_floor(),
            can_retry=self._check.context.can_retry,
        )

    def is_for_the_loss_scaler(self) -> bool:
        """Returns whether it is an overflow that a lower scale may cure, if it follows the data."""
        return self._scaling is not None and self._is_overflow and not self._scaling.at_floor()

    def attributions(self) -> list[Attribution]:
        check = self._check
        if not self.originals and (self._scaling or Capability.GRAD_BUCKETS not in check.model.unseen):
            return [] if self._scaling else [self._damaged_in_reduction()]
        if check.context.why_no_replay:
            return [vote_rules.attribute_without_replay(check.name, self._suspects(), "The pass")]
        recording = self._work.whole_step()
        replayed = self._replay(0, recording)
        again = _non_finite_origins(replayed)
        if not (self.originals or again):
            return vote_rules.attribute_one_off(check.name, self._suspects(), "the pass or its reduction")
        originals = self._results(0, self.originals, is_original=True)
        if Capability.GRAD_BUCKETS in check.model.unseen:
            # A finite loss does not show that the backward pass was finite too.
            originals = [result for result in originals if result.suspects]
        if self._is_overflow and (cured := _non_finite_origins(originals) - again):
            # An overflow that goes with the scale was no fault.
            cured &= _non_finite_origins(self._replay(0, recording, _MULTIPLE_OF_SCALE))
            originals = [result for result in originals if result.origin not in cured]
        results = originals + replayed
        # A whole step is costly, so peers replay it only if it has failed again where it came from.
        if again:
            if (of_peers := self._replay_on_peers(recording)) is None:
                return [] if self._is_overflow else [self._without_peers(results)]
            results += of_peers
        found = [
            replace(a, samples=self._samples(again)) if a.verdict is Verdict.REPRODUCIBLE else a
            for a in vote_rules.attribute_non_finite_runs(check.name, self._with_counterparts(results))
        ]
        if not check.ring.offsets:
            return found

        def redo() -> Vote:
            runs = [*self._replay(0, recording), *(self._replay_on_peers(recording) or ())]
            return vote_rules.vote_on_finiteness(runs)

        return trial.try_suspects(
            found,
            step=self._work.step,
            strikes=check.context.strikes,
            redo=redo,
            device_of=self._layout.first_of_replica,
            effort=trial.FOR_WHOLE_STEPS,
        )

    def _suspects(self) -> Suspects:
        """Returns the ranks on which the real pass may have begun to fail. If none has shown it, all."""
        found = [result.suspects for result in self._results(0, self.originals) if result.suspects]
        if not found:
            return Suspects(tuple(self._world.ranks), "gradient norm", is_certain=False)
        return Suspects(tuple(rank for one in found for rank in one.ranks), found[0].tensor)

    def _replay_on_peers(self, recording: Tree) -> list[ReplayResult] | None:
        """Returns the results of all peers, or None if the batches cannot be sent."""
        check, buffer, results = self._check, None, []
        with contextlib.suppress(TypeError, torch.OutOfMemoryError):
            buffer = pack(recording, check.model.device)
        for offset in check.ring.offsets:
            if (received := check.ring.send_recv(buffer, offset, channel=check.name)) is None:
                return None
            results += self._replay(offset, unpack(received))
        return results

    def _replay(self, offset: int, recording: Tree, of_scale: float = _SHARE_OF_SCALE) -> list[ReplayResult]:
        """Runs the batches of the replica that is `offset` behind, and returns every replica's result."""
        observers = Observers()
        tracer = NaNTracer(self._check.model, observers, is_traced=True)
        loss_factor = 1.0
        if self.has_bad_scaled_loss:
            loss_factor = 0
        elif self._is_overflow:
            loss_factor = of_scale
        self._work.replay_step(recording, observers, loss_factor)
        failure = _first_non_finite(self._check.model, self._work.losses)
        return self._results(offset, self._gather_first(tracer, failure))

    def _gather_first(self, tracer: NaNTracer, failure: str | None) -> dict[int, FirstMismatch]:
        # Under loss scaling, gradients may overflow anywhere, and say nothing about a bad forward.
        if self.has_bad_scaled_loss:
            failure = _non_finite_loss(self._work.losses)
        found = gather_mismatches(
            self._world, tracer.first_non_finite(failure, forward_only=self.has_bad_scaled_loss)
        )
        if not tracer.has_seen_boundaries and len(self._layout.stages) > 1:
            # Any stage may have sent it to the one that shows it.
            for mp_groups in self._layout.by_replica():
                ranks = [rank for mp_group in mp_groups for rank in mp_group]
                if first := next((found[rank] for rank in ranks if rank in found), None):
                    found |= dict.fromkeys(ranks, replace(first, is_shared=True, is_received=True))
        return found

    def _results(
        self, offset: int, found: Mapping[int, FirstMismatch], is_original: bool = False
    ) -> list[ReplayResult]:
        """Returns a result for each replica. The vote takes a replica for one device, its first rank."""
        replicas, results = self._layout.by_replica(), []
        for position, mp_groups in enumerate(replicas):
            origin = replicas[(position - offset) % len(replicas)][0][0]
            suspects = suspects_in_replica(found, mp_groups)
            value, tensor = (
                (vote_rules.NON_FINITE, suspects.tensor) if suspects else (vote_rules.FINITE, None)
            )
            results.append(
                ReplayResult(origin, mp_groups[0][0], value, tensor, is_original, suspects=suspects)
            )
        return results

    def _with_counterparts(self, results: Sequence[ReplayResult]) -> list[ReplayResult]:
        """Gives each finite result the ranks that did the disputed part, in case no majority is found."""
        by_origin = {result.origin: result.suspects for result in results if result.suspects}

        def counterparts(result: ReplayResult) -> Suspects:
            return Suspects(
                tuple(self._layout.counterpart(r, result.device) for r in by_origin[result.origin].ranks)
            )

        return [
            r if r.suspects or r.origin not in by_origin else replace(r, suspects=counterparts(r))
            for r in results
        ]

    def _samples(self, origins: set[int]) -> tuple[int, ...]:
        """Returns the samples of the microbatches whose loss is not finite, or else those of all."""
        rank, places = self._world.rank, self._layout.stage_and_replica
        has_failed = rank in self.originals or not self.originals
        is_struck = has_failed and places[rank][1] in {places[origin][1] for origin in origins}
        own = self._work.samples(self._microbatches) if is_struck else []
        gathered = self._world.gather([bool(self._microbatches), own[:_MOST_SAMPLES]]).values()
        chosen = [row for by_loss, row in gathered if by_loss and row] or [row for _, row in gathered]
        return tuple(sorted({sample for row in chosen for sample in row})[:_MOST_SAMPLES])

    def _damaged_in_reduction(self) -> Attribution:
        seen = {rank: name for rank, name in self._world.gather(self._after_reduction).items() if name}
        return Attribution(
            verdict=Verdict.TRANSPORT,
            check=self._check.name,
            reason=f"Gradients were finite before the reduction, but not on {len(seen)} rank(s) after it.",
            tensor=next(iter(seen.values()), None),
        )

    def _without_peers(self, results: Sequence[ReplayResult]) -> Attribution:
        found = [result.suspects for result in results if result.suspects]
        return Attribution(
            verdict=Verdict.INCONCLUSIVE,
            check=self._check.name,
            reason="The NaN or Inf repeats, and the batches cannot be sent to a peer.",
            ranks=tuple(sorted({rank for suspects in found for rank in suspects.ranks})),
            tensor=found[0].tensor,
            proposed_action=Action.STOP,
        )


def _any_non_finite(values: Iterable[Tensor]) -> Tensor:
    return ~torch.cat([value.reshape(-1).float() for value in values]).isfinite().all()


def _non_finite_origins(results: Iterable[ReplayResult]) -> set[int]:
    return {result.origin for result in results if result.result == vote_rules.NON_FINITE}


def _non_finite_microbatches(losses: Sequence[Tensor]) -> list[int]:
    return [index for index, loss in enumerate(losses) if _any_non_finite([loss])]


def _non_finite_loss(losses: Sequence[Tensor]) -> str | None:
    return next((f"loss of microbatch {index + 1}" for index in _non_finite_microbatches(losses)), None)


def _first_non_finite(model: ModelAdapter, losses: Sequence[Tensor]) -> str | None:
    """Returns the name of the first loss or gradient that is not finite, in the order of the backward."""
    if loss := _non_finite_loss(losses):
        return loss
    norms = {name: norm(gradient) for name, gradient in reversed(list(model.gradients().items()))}
    for name, size in norms.items():
        if _any_non_finite([size]):
            return f"{name}.grad"
    total = norm(torch.stack([size.float() for size in norms.values()]))
    return "gradient norm" if _any_non_finite([total]) else None
