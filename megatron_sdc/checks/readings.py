"""What one run of audited work gave, and how two runs compare."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megatron_sdc.checks.noise import MARGIN, MOST_GROWTH, Noise
from megatron_sdc.fingerprint.sketch import distance
from megatron_sdc.job import Tree
from megatron_sdc.transfers import upload
from megatron_sdc.verdict.blame import Departure, Size

SENT = ">sent"
"""Ends the name of what a rank put into a collective, after the tap that the name starts with."""


class Tap(NamedTuple):
    name: str
    exchanges: int
    is_shared: bool
    is_noisy: bool


@dataclass(frozen=True)
class Readings:
    taps: list[Tap]
    """In the order in which the tensors were computed."""
    fingerprints: Tensor
    sketches: dict[str, Tensor]

    def as_tree(self) -> Tree:
        return [list(tap) for tap in self.taps], self.fingerprints, self.sketches

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return cls([Tap(*row) for row in tree[0]], tree[1], tree[2])

    def on_host(self) -> "Readings":
        return Readings(self.taps, self.fingerprints.cpu(), {n: s.cpu() for n, s in self.sketches.items()})

    def by_name(self) -> dict[str, int]:
        return dict(zip((tap.name for tap in self.taps), self.fingerprints.tolist(), strict=True))

    def lacks(self, other: "Readings", routed: Sequence[str] = ()) -> str | None:
        """The first tap of `other` that this run did not compute.

        A fault can leave an expert without tokens. That is for the comparison to find, at the router.
        """
        names, optional = {tap.name for tap in self.taps}, (*routed, SENT) if routed else ()
        missing = (tap.name for tap in other.taps if tap.name not in names)
        return next((name for name in missing if not any(part in name for part in optional)), None)

    def tensor_name(self, index: int) -> str:
        """For people. What was sent goes by the result that it became part of."""
        later = (tap.name for tap in self.taps[index:] if SENT not in tap.name and ".grad" not in tap.name)
        name = self.taps[index].name
        return next(later, name) if SENT in name else name


@dataclass(frozen=True)
class Comparison:
    """Two runs of the same work, by name of tap: autograd need not repeat its order."""

    one: Readings
    other: Readings
    noise: Noise
    is_tolerant: bool = False
    """One of the two devices rounds in its own way."""
    may_overflow: bool = False

    def differs(self, strictness: float = 1) -> Tensor:
        """A boolean scalar on the device. The host does not wait for it."""
        taps = list(self._taps())
        exact = [(own, theirs) for tap, own, theirs in taps if not self._tolerates(tap)]
        own, theirs = upload(exact, self.one.fingerprints.device, torch.int64).view(-1, 2).t()
        flags = [self.one.fingerprints[own] != self.other.fingerprints[theirs]]
        for tap, _, _ in taps:
            if self._tolerates(tap) and (gap := self._distance(tap)) is not None:
                flags.append((gap * strictness > self.noise.tolerance(tap.name)).view(1))
        return torch.cat(flags).any()

    def departure(self, prefix: str) -> Departure | None:
        changed = self._changed()
        for start, (tap, index, gap) in enumerate(changed):
            if not self._tolerates(tap) or (gap or 0) > self.noise.tolerance(tap.name):
                size = self._size(changed[start:])
                tensor = prefix + self.one.tensor_name(index)
                return Departure(tap.exchanges, tensor, tap.is_shared, size, tap.name, index)
        return None

    def distances(self) -> dict[str, float]:
        return {tap.name: gap for tap, _, gap in self._changed() if gap}

    def _taps(self) -> Iterator[tuple[Tap, int, int]]:
        theirs = {tap.name: index for index, tap in enumerate(self.other.taps)}
        for index, tap in enumerate(self.one.taps):
            if self.is_tolerant and self.noise.is_router(tap.name):
                return
            if tap.name in theirs:
                is_noisy = tap.is_noisy or self.other.taps[theirs[tap.name]].is_noisy
                yield tap._replace(is_noisy=is_noisy), index, theirs[tap.name]

    def _tolerates(self, tap: Tap) -> bool:
        return self.is_tolerant or tap.is_noisy

    def _distance(self, tap: Tap) -> Tensor | None:
        if tap.name not in self.one.sketches or tap.name not in self.other.sketches:
            return None
        return distance(
            self.one.sketches[tap.name], self.other.sketches[tap.name], may_overflow=self.may_overflow
        )

    def _changed(self) -> list[tuple[Tap, int, float | None]]:
        """The taps whose bits differ, as far as the runs can still be compared."""
        own, theirs = self.one.fingerprints.tolist(), self.other.fingerprints.tolist()
        changed: list[tuple[Tap, int, float | None]] = []
        for tap, index, their_index in self._taps():
            if own[index] != theirs[their_index]:
                gap = self._distance(tap)
                changed.append((tap, index, None if gap is None else float(gap)))
            if changed and self.noise.is_router(tap.name):
                break
        return changed

    def _size(self, changed: list[tuple[Tap, int, float | None]]) -> Size:
        (tap, _, gap), kernels = changed[0], self.noise.kernels
        if gap is None:
            return Size.UNKNOWN
        size, most = Size.ROUNDING, kernels.drift
        if self._tolerates(tap):
            size, most = Size.NOISE, MARGIN * self.noise.tolerance(tap.name)
        # A device that rounds in its own way can have a fault as well.
        grows = any(
            (later or 0) > max(MOST_GROWTH * kernels.drift, MARGIN * self.noise.tolerance(tap.name))
            for tap, _, later in changed
        )
        return Size.LARGE if gap > most or grows else size
