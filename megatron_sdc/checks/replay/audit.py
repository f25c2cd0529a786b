"""What the audits have in common: work is recorded, replayed on a peer, and compared tensor by tensor."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from megatron_sdc.checks.base import LATER, Attempt, Check, CheckContext, Contribution, Planning
from megatron_sdc.checks.replay.calibration import Calibration
from megatron_sdc.checks.replay.comparison import AGREED, Comparison, is_mismatch
from megatron_sdc.checks.replay.tolerance import MARGIN, Tolerances
from megatron_sdc.checks.replay.trace import TensorTrace
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.checks.replay.transfer import PeerTransfer, Unpack
from megatron_sdc.comm.group import timed_barrier
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.config import SDCConfig
from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.workload import Capability, Workload

# A rank whose replay has raised an error waits this long for the others that share its collectives.
_SECONDS_TO_FAIL_TOGETHER = 15
_OF_REAL_PASS = Capability.MODULE_HOOKS | Capability.STAGE_BOUNDARIES


def _may_take_later(config: SDCConfig, workload: Workload) -> bool:
    is_seen = not any(needed in workload.unsupported for needed in _OF_REAL_PASS)
    return is_seen and config.microbatches == "any" and not workload.has_own_casts


class Audit(Check):
    """A check in which a peer replays real work.

    A subclass puts the work's inputs in `recording`, and traces the real run with `new_tracer`. After the
    backward pass it calls `keep_original` and `send_and_compare`. The peer replays the recording through
    `run`, and compares the two traces. Where no hook sees the real run, `replay_original` takes its place.
    """

    requires = Capability.RERUN_STEP
    is_audit = True
    tracer_class = TraceHooks
    alternates: ClassVar[bool] = False
    """Whether it calls `microbatch_in_turn`."""

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self.tolerances = Tolerances(self.model.kernels)
        self.offset = 0
        """How far ahead in the ring the peer is that replays this rank's work."""
        self.takes_later = _may_take_later(context.config, context.workload)
        """Whether every other run is of a later microbatch than the first."""
        self.is_later = False
        self.windows: Mapping[str, slice] | None = None
        """In a later microbatch, the parts of the gradient buffers that a replay can have right."""
        self.recording: Tree = None
        self.original: TensorTrace | None = None
        """The trace of this rank's real work."""
        self.replayed: TensorTrace | None = None
        """The trace of this rank's replay of its peer's work."""
        self.self_replayed: TensorTrace | None = None
        """The trace of this rank's replay of its own work, on the audit's first run."""
        self.is_calibrating = True
        """Whether this is the audit's first run, which learns the tolerances."""
        self.around_original: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        """A context through which another audit watches the next `replay_original`."""
        self.calibration = Calibration(self)
        self._replays = 0
        self._outcomes: list[Tensor] = []
        """The outcomes of the latest comparisons: with the peer's work, and of this rank with itself."""
        # Buffers are padded to the largest of their channel, and the first run's has sketches of everything.
        self._transfers = {kind: PeerTransfer(self, kind) for kind in ("first run", "first", "later")}

    @abstractmethod
    def run(self, attempt: Attempt, recording: Tree, tracer: TraceHooks) -> None:
        """Replays recorded work on this device, under `tracer`."""

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        if len(planning.device_kinds) > 1:
            kinds = "; ".join(planning.device_kinds)
            return f"devices of different kinds draw other dropout masks and round differently ({kinds})"
        return ""

    @functools.cached_property
    def routing_groups(self) -> list[list[int]]:
        """The groups of several ranks whose results depend on how each of them routes its tokens."""
        groups = [list(mp_group) for ring in self.ring.replica_rings for mp_group in ring]
        if self.model.layers_span_replicas:
            groups = [[rank for mp_group in ring for rank in mp_group] for ring in self.ring.replica_rings]
        return groups if self.model.kernels.routers and len(groups[0]) > 1 else []

    @staticmethod
    def rotates_microbatches(planning: Planning) -> bool:
        return _may_take_later(planning.config, planning.workload) and planning.workload.microbatches > 1

    @property
    def checked_work(self) -> str:
        return self.subject + LATER if self.is_later else self.subject

    @property
    def has_passed(self) -> bool:
        """Whether this work has ever passed, so that a replay is known to be true to the real pass."""
        # One device is most devices, so its faults must not look like an unfaithful replay for long.
        if self.is_later and self.peers.layout.replicas == 1:
            return any(work.endswith(LATER) for work in self.last_passes)
        return self.checked_work in self.last_passes

    def later_works(self) -> list[str]:
        return [subject + LATER for subject in self.subjects()] if self._has_later else []

    @property
    def _has_later(self) -> bool:
        return self.alternates and self.takes_later and self.context.workload.microbatches > 1

    def microbatch_in_turn(self, attempt: Attempt, turn: int) -> int:
        """Returns the number of the microbatch to audit, and sets `is_later`. All ranks give the same `turn`.

        Every other turn goes to the first, since only that shows whole weight gradients and their zeroing.
        """
        self.is_later = self._has_later and turn % 2 == 1 and not self.is_calibrating
        others = attempt.work.microbatches - 1
        return 1 + derive_key("microbatch", attempt.step) % others if self.is_later and others else 0

    def keep_to_first_microbatch(self, step: int, why: str) -> None:
        if self.takes_later:
            self.takes_later = False
            self.context.reporter.notice(
                step, self.name, f"{self.name} keeps to the first microbatch: {why}."
            )

    def switch_off(self, step: int, why: str) -> None:
        if self.is_later and not self.context.why_no_replay:
            self.keep_to_first_microbatch(step, why)
        else:
            super().switch_off(step, why)

    def begin_step(self) -> None:
        super().begin_step()
        self.calibration.retries_in_step = 0

    def end_step(self, *, is_committed: bool) -> None:
        self.tolerances.end_step()

    def attribute(self, attempt: Attempt) -> Resolution:
        resolution = self.calibration.attribute(attempt)
        # Replays in the gradient buffer have overwritten the step's gradients.
        return replace(resolution, retry=True) if self.uses_gradient_buffer else resolution

    def release(self) -> None:
        self.begin(0)
        self.is_calibrating = False

    def replaying_peer(self) -> int:
        return self.ring.peer_at(self.offset)

    def verifies_other_checks(self) -> bool:
        # With a tolerance, it leaves something out.
        return self.tolerances.is_exact()

    def begin(self, turn: int) -> None:
        """Drops the last run, and chooses the peer for the next by the number `turn`."""
        self.offset = self.ring.audit_offsets[turn % len(self.ring.audit_offsets)]
        self.recording = self.original = self.replayed = self.self_replayed = None
        self.around_original = contextlib.nullcontext()
        self.is_later, self.windows, self.extra_bytes = False, None, 0

    def new_tracer(
        self, attempt: Attempt, *, sketch_all: bool = False, reference: TensorTrace | None = None
    ) -> TraceHooks:
        """Returns hooks that fingerprint a run, and sketch it where the size of a difference may matter."""
        sketch_all |= (
            self.is_calibrating or bool(self.tolerances.tolerant_ranks) or attempt.step <= self.alert_until
        )
        return self.tracer_class(
            self.model,
            attempt.key,
            self.tolerances,
            sketch_all=sketch_all,
            reference=reference,
            windows=self.windows,
        )

    def keep_original(self, tracer: TraceHooks) -> None:
        with self.failing_softly():
            trace = tracer.get_trace()
            if self.model.layers and not trace.points:
                raise RuntimeError("no tensor was computed where it watches")
            # What failed to be recorded cannot be replayed.
            self.original = None if self.failure and not self.uses_gradient_buffer else trace

    @property
    def sees_real_pass(self) -> bool:
        return Capability.MODULE_HOOKS not in self.model.unseen

    def replay_original(self, attempt: Attempt, recording: Callable[[], Tree]) -> None:
        """Replays this rank's own work for the trace that the real pass could not give. All ranks call it."""
        tracer = self.new_tracer(attempt)
        with self.around_original:
            has_run = self._replay(attempt, lambda: [recording()], tracer)
        if has_run:
            self.keep_original(tracer)

    def send_and_compare(self, attempt: Attempt, *, with_recording: bool = True) -> Contribution:
        """Sends this rank's trace on, and compares a peer's with this rank's replay of that peer's work.

        All ranks call it together. Without the recording, that replay must already be in `replayed`.
        """
        tree = [self.recording if with_recording else None, self.original and self.original.as_message()]

        def compare(unpack_received: Unpack | None) -> Tensor:
            received = functools.cache(unpack_received) if unpack_received else None
            if with_recording:
                self.replayed = self._replay(attempt, received) if received else None
            theirs = received()[1] if received and self.replayed else None
            self.has_compared = bool(theirs)
            return self._differs(attempt, theirs and TensorTrace.from_message(theirs))

        transfer = self._transfers[
            "first run" if self.is_calibrating else "later" if self.is_later else "first"
        ]
        contribution = transfer.send_and_compare(tree, self.offset, compare, is_whole=bool(self.original))
        may_reroute = self.routing_groups and not self.tolerances.is_exact()
        return self._unless_rerouted(contribution) if may_reroute else contribution

    def send_recording(self, offset: int, *, with_trace: bool = False) -> Tensor | None:
        """Sends this rank's recording to the peer `offset` ahead, and returns that of the peer as far behind.

        All ranks call it together, and all get None if any has nothing to send.
        """
        buffer = None
        if self.original or not with_trace:
            with self.failing_softly():
                original = self.original.as_message() if self.original and with_trace else None
                buffer = pack([self.recording, original], self.model.device)
        return self.ring.send_recv(buffer, offset, channel=f"{self.name} recording {with_trace}")

    def replay(
        self,
        attempt: Attempt,
        buffer: Tensor | None,
        tracer: TraceHooks | None = None,
        cpu_part: Tensor | None = None,
    ) -> TensorTrace | None:
        """Replays what `send_recording` has returned, and returns its trace, or None if that failed."""
        # The buffer is unpacked afresh, since a replay may change what it is given.
        return None if buffer is None else self._replay(attempt, lambda: unpack(buffer, cpu_part), tracer)

    def may_abandon_replay(self, place: str) -> bool:
        """Returns whether all ranks that share a replay's collectives failed here, so that none hangs."""
        mp_groups = self.ring.replica_ring if self.model.layers_span_replicas else (self.ring.mp_group,)
        ranks = len(mp_groups) * len(mp_groups[0])
        return ranks == 1 or timed_barrier(f"{place} {mp_groups[0][0]}", ranks, _SECONDS_TO_FAIL_TOGETHER)

    def comparison(self, one: TensorTrace, other: TensorTrace, offsets: tuple[int, int]) -> Comparison:
        """Returns the comparison of two runs, by the peers that are `offsets` ahead of this rank."""
        ranks = {rank for offset in offsets for rank in self.ring.mp_group_at(offset)}
        is_tolerant = offsets[0] != offsets[1] and not self.tolerances.tolerant_ranks.isdisjoint(ranks)
        prefix = f"{self.subject}." if self.subject else ""
        return Comparison(
            one, other, self.tolerances, prefix, is_tolerant, may_overflow=bool(self.model.loss_scaling)
        )

    def if_complete(self, replay: TensorTrace | None, original: TensorTrace | None) -> TensorTrace | None:
        """Returns `replay`, unless it left out a tensor of the original. That is a failure of the audit."""
        if (
            replay
            and original
            and (missing := replay.first_missing_point(original, self.model.kernels.routed))
        ):
            self.failure = self.failure or f"a replay did not compute {missing}"
            return None
        return replay

    def _replay(
        self, attempt: Attempt, received: Unpack, tracer: TraceHooks | None = None
    ) -> TensorTrace | None:
        self._replays += 1
        tracer = tracer or self.new_tracer(attempt)
        try:
            self.run(attempt, received()[0], tracer)
        except Exception as error:
            if not self.may_abandon_replay(f"{attempt.key} {self.name} {self._replays} {tracer.collectives}"):
                raise
            self.fail(error)
            return None
        with self.failing_softly():
            return tracer.get_trace()
        return None

    def _differs(self, attempt: Attempt, theirs: TensorTrace | None) -> Tensor:
        outcomes = self._outcomes = [torch.full((), AGREED, device=self.model.device)] * 2
        # On the first run, a difference near its tolerance is a finding too, so that it is learned.
        strictness = MARGIN if self.is_calibrating else 1
        if theirs and (replayed := self.if_complete(self.replayed, theirs)):
            outcomes[0] = self.comparison(theirs, replayed, (-self.offset, 0)).outcome(strictness)
        if self.is_calibrating and not self.uses_gradient_buffer:
            own = self.replay(attempt, self.send_recording(0, with_trace=True))
            self.self_replayed = self.if_complete(own, self.original)
            if self.original and self.self_replayed:
                outcomes[1] = self.comparison(self.original, self.self_replayed, (0, 0)).outcome(strictness)
        return is_mismatch(torch.stack(outcomes))

    def _unless_rerouted(self, contribution: Contribution) -> Contribution:
        """Adds all ranks' outcomes, so that what follows from another rank's routing is no finding."""
        values, ranks = contribution.values, len(self.peers.layout.stage_and_replica)
        by_rank = torch.zeros(ranks, len(self._outcomes), dtype=torch.float64, device=values.device)
        by_rank[self.peers.world.rank] = torch.stack(self._outcomes)

        def evaluate(totals: Tensor) -> bool | Tensor | Contribution:
            answer = contribution.evaluate(totals[: len(values)])
            if isinstance(answer, Contribution):
                return self._unless_rerouted(answer)
            outcomes = totals[len(values) :].view(ranks, -1)
            return answer and bool(is_mismatch(outcomes[torch.tensor(self.routing_groups)].amin(1)))

        return Contribution(torch.cat([values.double(), by_rank.view(-1)]), evaluate)
