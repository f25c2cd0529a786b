"""What the audits have in common: recorded work, replayed on a peer and compared tap by tap."""

import functools
from abc import abstractmethod

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, Contribution
from megatron_sdc.checks.replay.tolerance import MARGIN, Tolerances
from megatron_sdc.checks.replay.trace import Comparison, TensorTrace
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.checks.replay.transfer import Opener, PeerTransfer
from megatron_sdc.comm.group import all_arrive
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Tree

_SECONDS_TO_FAIL_TOGETHER = 15


class Audit(Check):
    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.noise = Tolerances(job.kernels)
        self.offset = 0
        """The peer that replays this rank's work is this far ahead in the ring."""
        self.recording: Tree = None
        self.original: TensorTrace | None = None
        self.replayed: TensorTrace | None = None
        """This rank's replay of its peer's work."""
        self.self_replayed: TensorTrace | None = None
        """On the audit's first run, its replay of its own."""
        self.is_calibrating = True
        """Until the end of its first run."""
        self._replays = 0
        # The first run's parcels hold sketches of everything, and later ones need not be padded to that.
        self._first_handover, self._handover = (
            PeerTransfer(self, "first run"),
            PeerTransfer(self, "later runs"),
        )

    @abstractmethod
    def run(self, attempt: Attempt, recording: Tree, points: TraceHooks) -> None:
        """Redo recorded work on this device."""

    def begin(self, turn: int) -> None:
        self.offset = self.ring.audit_offsets[turn % len(self.ring.audit_offsets)]
        self.recording = self.original = self.replayed = self.self_replayed = None

    def release(self) -> None:
        self.begin(0)
        self.is_calibrating = False

    def replaying_peer(self) -> int:
        return self.ring.neighbour(self.offset)

    def compares_everything(self) -> bool:
        return self.noise.is_exact()

    def new_tracer(
        self, attempt: Attempt, *, sketch_all: bool = False, reference: TensorTrace | None = None
    ) -> TraceHooks:
        sketch_all |= (
            self.is_calibrating or bool(self.noise.tolerant_ranks) or attempt.step <= self.alert_until
        )
        return TraceHooks(self.job, attempt.key, self.noise, sketch_all=sketch_all, reference=reference)

    def keep_original(self, points: TraceHooks) -> None:
        with self.failing_softly():
            readings = points.readings()
            if self.job.layers and not readings.points:
                raise RuntimeError("no tensor was computed where it watches")
            # What failed to be recorded cannot be replayed.
            self.original = None if self.failure and not self.uses_gradient_buffer else readings

    def send(self, offset: int, *, recording: bool, readings: bool) -> Tensor | None:
        """Pass this rank's work on, and return a peer's. None on all ranks, if any has nothing to send."""
        buffer = None
        if self.original or not readings:
            with self.failing_softly():
                original = self.original.as_tree() if self.original and readings else None
                buffer = pack([self.recording if recording else None, original], self.job.device)
        return self.ring.send_recv(buffer, offset, channel=f"{self.name} {recording} {readings}")

    def replay(
        self, attempt: Attempt, buffer: Tensor | None, points: TraceHooks | None = None
    ) -> TensorTrace | None:
        """None if it failed. The parcel is unpacked afresh, since a replay may change what it is given."""
        return None if buffer is None else self._replay(attempt, lambda: unpack(buffer), points)

    def _replay(
        self, attempt: Attempt, opened: Opener, points: TraceHooks | None = None
    ) -> TensorTrace | None:
        self._replays += 1
        points = points or self.new_tracer(attempt)
        try:
            self.run(attempt, opened()[0], points)
        except Exception as error:
            if not self.may_abandon_replay(f"{attempt.key} {self.name} {self._replays} {points.collectives}"):
                raise
            self.fail(error)
            return None
        with self.failing_softly():
            return points.readings()
        return None

    def may_abandon_replay(self, place: str) -> bool:
        """Only if all ranks that share its collectives fail in the same place. Otherwise they would hang."""
        mp_groups = self.ring.replica_ring if self.job.layers_span_replicas else (self.ring.mp_group,)
        ranks = len(mp_groups) * len(mp_groups[0])
        return ranks == 1 or all_arrive(f"{place} {mp_groups[0][0]}", ranks, _SECONDS_TO_FAIL_TOGETHER)

    def comparison(self, one: TensorTrace, other: TensorTrace, offsets: tuple[int, int]) -> Comparison:
        """Of two runs, by the teams that are so far ahead of this one."""
        ranks = {rank for offset in offsets for rank in self.ring.mp_group_at(offset)}
        is_tolerant = offsets[0] != offsets[1] and not self.noise.tolerant_ranks.isdisjoint(ranks)
        return Comparison(one, other, self.noise, is_tolerant, may_overflow=bool(self.job.loss_scaling))

    def faithful(self, replay: TensorTrace | None, original: TensorTrace | None) -> TensorTrace | None:
        if replay and original and (missing := replay.lacks(original, self.job.kernels.routed)):
            self.failure = self.failure or f"a replay did not compute {missing}"
            return None
        return replay

    def hand_over(self, attempt: Attempt, *, with_recording: bool = True) -> Contribution:
        """Send this rank's readings on, and compare a peer's with this rank's replay of that peer's work."""
        tree = [self.recording if with_recording else None, self.original and self.original.as_tree()]

        def look(opener: Opener | None) -> Tensor:
            opened = functools.cache(opener) if opener else None
            if with_recording:
                self.replayed = self._replay(attempt, opened) if opened else None
            theirs = opened()[1] if opened and self.replayed else None
            self.has_compared = bool(theirs)
            return self._finding(attempt, theirs and TensorTrace.from_tree(theirs))

        handover = self._first_handover if self.is_calibrating else self._handover
        return handover.share(tree, self.offset, look, is_whole=bool(self.original))

    def _finding(self, attempt: Attempt, theirs: TensorTrace | None) -> Tensor:
        flags = [torch.zeros((), dtype=torch.bool, device=self.job.device)]
        # On the first run a hearing sets the tolerances, unless they have room to spare.
        strictness = MARGIN if self.is_calibrating else 1
        if theirs and (replayed := self.faithful(self.replayed, theirs)):
            flags.append(self.comparison(theirs, replayed, (-self.offset, 0)).differs(strictness))
        if self.is_calibrating and not self.uses_gradient_buffer:
            own = self.replay(attempt, self.send(0, recording=True, readings=True))
            self.self_replayed = self.faithful(own, self.original)
            if self.original and self.self_replayed:
                flags.append(self.comparison(self.original, self.self_replayed, (0, 0)).differs(strictness))
        return torch.stack(flags).any()
