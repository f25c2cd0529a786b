"""What the audits have in common: recorded work, replayed on a peer and compared tap by tap."""

import functools
from abc import abstractmethod

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, Share
from megatron_sdc.checks.handover import Handover, Opener
from megatron_sdc.checks.noise import MARGIN, Noise
from megatron_sdc.checks.readings import Comparison, Readings
from megatron_sdc.checks.taps import Taps
from megatron_sdc.job import Job, Tree
from megatron_sdc.peers.group import all_arrive
from megatron_sdc.peers.parcel import pack, unpack
from megatron_sdc.peers.ring import Peers

_SECONDS_TO_FAIL_TOGETHER = 15


class Audit(Check):
    def __init__(self, job: Job, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.noise = Noise(job.kernels)
        self.offset = 0
        """The peer that replays this rank's work is this far ahead in the ring."""
        self.recording: Tree = None
        self.original: Readings | None = None
        self.replayed: Readings | None = None
        """This rank's replay of its peer's work."""
        self.self_replayed: Readings | None = None
        """On the audit's first run, its replay of its own."""
        self.is_calibrating = True
        """Until the end of its first run."""
        self._replays = 0
        # The first run's parcels hold sketches of everything, and later ones need not be padded to that.
        self._first_handover, self._handover = Handover(self, "first run"), Handover(self, "later runs")

    @abstractmethod
    def run(self, attempt: Attempt, recording: Tree, taps: Taps) -> None:
        """Redo recorded work on this device."""

    def begin(self, turn: int) -> None:
        self.offset = self.ring.audit_offsets[turn % len(self.ring.audit_offsets)]
        self.recording = self.original = self.replayed = self.self_replayed = None

    def release(self) -> None:
        self.begin(0)
        self.is_calibrating = False

    def witness(self) -> int:
        return self.ring.neighbour(self.offset)

    def compares_everything(self) -> bool:
        return self.noise.is_exact()

    def new_taps(
        self, attempt: Attempt, *, sketch_all: bool = False, reference: Readings | None = None
    ) -> Taps:
        sketch_all |= self.is_calibrating or bool(self.noise.odd_ranks) or attempt.step <= self.alert_until
        return Taps(self.job, attempt.key, self.noise, sketch_all=sketch_all, reference=reference)

    def keep_original(self, taps: Taps) -> None:
        with self.failing_softly():
            readings = taps.readings()
            if self.job.layers and not readings.taps:
                raise RuntimeError("no tensor was computed where it watches")
            # What failed to be recorded cannot be replayed.
            self.original = None if self.failure and not self.uses_gradient_buffer else readings

    def send(self, offset: int, *, recording: bool, readings: bool) -> Tensor | None:
        """Pass this rank's work on, and return a peer's. None on all ranks, if any has nothing to send."""
        parcel = None
        if self.original or not readings:
            with self.failing_softly():
                original = self.original.as_tree() if self.original and readings else None
                parcel = pack([self.recording if recording else None, original], self.job.device)
        return self.ring.shift(parcel, offset, channel=f"{self.name} {recording} {readings}")

    def replay(self, attempt: Attempt, parcel: Tensor | None, taps: Taps | None = None) -> Readings | None:
        """None if it failed. The parcel is unpacked afresh, since a replay may change what it is given."""
        return None if parcel is None else self._replay(attempt, lambda: unpack(parcel), taps)

    def _replay(self, attempt: Attempt, opened: Opener, taps: Taps | None = None) -> Readings | None:
        self._replays += 1
        taps = taps or self.new_taps(attempt)
        try:
            self.run(attempt, opened()[0], taps)
        except Exception as error:
            if not self.may_abandon_replay(f"{attempt.key} {self.name} {self._replays} {taps.exchanges}"):
                raise
            self.fail(error)
            return None
        with self.failing_softly():
            return taps.readings()
        return None

    def may_abandon_replay(self, place: str) -> bool:
        """Only if all ranks that share its collectives fail in the same place. Otherwise they would hang."""
        teams = self.ring.circle if self.job.layers_span_replicas else (self.ring.team,)
        ranks = len(teams) * len(teams[0])
        return ranks == 1 or all_arrive(f"{place} {teams[0][0]}", ranks, _SECONDS_TO_FAIL_TOGETHER)

    def comparison(self, one: Readings, other: Readings, offsets: tuple[int, int]) -> Comparison:
        """Of two runs, by the teams that are so far ahead of this one."""
        ranks = {rank for offset in offsets for rank in self.ring.team_at(offset)}
        is_tolerant = offsets[0] != offsets[1] and not self.noise.odd_ranks.isdisjoint(ranks)
        return Comparison(one, other, self.noise, is_tolerant, may_overflow=bool(self.job.loss_scaling))

    def faithful(self, replay: Readings | None, original: Readings | None) -> Readings | None:
        if replay and original and (missing := replay.lacks(original, self.job.kernels.routed)):
            self.failure = self.failure or f"a replay did not compute {missing}"
            return None
        return replay

    def hand_over(self, attempt: Attempt, *, with_recording: bool = True) -> Share:
        """Send this rank's readings on, and compare a peer's with this rank's replay of that peer's work."""
        tree = [self.recording if with_recording else None, self.original and self.original.as_tree()]

        def look(opener: Opener | None) -> Tensor:
            opened = functools.cache(opener) if opener else None
            if with_recording:
                self.replayed = self._replay(attempt, opened) if opened else None
            theirs = opened()[1] if opened and self.replayed else None
            self.has_compared = bool(theirs)
            return self._finding(attempt, theirs and Readings.from_tree(theirs))

        handover = self._first_handover if self.is_calibrating else self._handover
        return handover.share(tree, self.offset, look, is_whole=bool(self.original))

    def _finding(self, attempt: Attempt, theirs: Readings | None) -> Tensor:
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
