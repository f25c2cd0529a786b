"""What the audits have in common: recorded work, replayed on a peer and compared tap by tap."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.taps import Taps
from megatron_sdc.job import Job, Tree
from megatron_sdc.peers.parcel import pack
from megatron_sdc.peers.ring import Ring


class Audit(Check):
    uses_gradient_buffer: ClassVar[bool] = False

    def __init__(self, job: Job, ring: Ring, interval: int) -> None:
        super().__init__(job, ring, interval)
        self.noisy_taps: set[str] = set()
        """Taps that do not repeat. Whatever is computed after one may depend on it, and is left out too."""
        self.offset = 0
        """The peer that replays this rank's work is this far ahead in the ring."""
        self.recording: Tree = None
        self.original = Taps(job, 0)
        self.replayed: Taps | None = None
        """This rank's replay of its peer's work."""

    @abstractmethod
    def run(self, attempt: Attempt, recording: Tree, taps: Taps) -> None:
        """Redo recorded work on this device."""

    def begin(self, attempt: Attempt, turn: int) -> None:
        offsets = self.ring.offsets or [0]
        self.offset = offsets[turn % len(offsets)]
        self.original = Taps(self.job, attempt.key)

    def release(self) -> None:
        self.recording = self.replayed = None

    def compares_everything(self) -> bool:
        return not (self.noisy_taps or self.job.unrepeatable_taps)

    def _repeats(self, tap: str) -> bool:
        return tap not in self.noisy_taps and not any(part in tap for part in self.job.unrepeatable_taps)

    def exact_readings(self) -> Tree:
        """The original's names and fingerprints, up to the first noisy tap."""
        readings = self.original.readings
        names = list(itertools.takewhile(self._repeats, readings))
        if not names:
            raise RuntimeError("no tensor was computed where it watches")
        return names, torch.stack([readings[name] for name in names])

    def send(self, offset: int, *, recording: bool, readings: bool) -> Tensor:
        """Pass this rank's work on, and return a peer's. A rank with nothing to send still takes part."""
        parcel = None
        with self.failing_softly():
            contents = [self.recording if recording else None, self.exact_readings() if readings else None]
            parcel = pack(contents, self.job.device)
        if parcel is None:
            parcel = pack([None, None], self.job.device)
        return self.ring.shift(parcel, offset, channel=f"{self.name} {recording} {readings}")

    def replay(self, attempt: Attempt, recording: Tree) -> Taps | None:
        taps = Taps(self.job, attempt.key)
        if recording is not None:
            with self.failing_softly():
                self.run(attempt, recording, taps)
                return taps
        return None

    def select(self, taps: Taps | None, names: Sequence[str]) -> Tensor | None:
        """A replay's fingerprints in the original's order, which autograd need not repeat."""
        if taps is None:
            return None
        missing = [name for name in names if name not in taps.readings]
        if missing:
            self.failure = f"a replay did not compute {missing[0]}"
            return None
        return torch.stack([taps.readings[name] for name in names])

    def differs_from(self, readings: Tree) -> Tensor:
        replayed = self.select(self.replayed, readings[0]) if readings else None
        if replayed is None:
            return torch.zeros((), dtype=torch.bool, device=self.job.device)
        return torch.ne(replayed, readings[1]).any()

    @contextlib.contextmanager
    def failing_softly(self) -> Iterator[None]:
        """An audit that cannot work, say for lack of memory, is switched off. It does not end training."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or f"{type(error).__name__}: {error}".splitlines()[0][:300]
