"""What one run of audited work gave, and how two runs compare."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megatron_sdc.checks.replay.tolerance import MARGIN, MOST_GROWTH, Tolerances
from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.sketch import distance
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict.suspects import FirstMismatch, Severity

SENT = ">sent"
"""Ends the name of what a rank put into a collective, after the tap that the name starts with."""


class TracePoint(NamedTuple):
    name: str
    collectives: int
    is_shared: bool
    is_noisy: bool


@dataclass(frozen=True)
class TensorTrace:
    points: list[TracePoint]
    """In the order in which the tensors were computed."""
    fingerprints: Tensor
    sketches: dict[str, Tensor]

    def as_tree(self) -> Tree:
        return [list(point) for point in self.points], self.fingerprints, self.sketches

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return cls([TracePoint(*row) for row in tree[0]], tree[1], tree[2])

    def on_host(self) -> "TensorTrace":
        return TensorTrace(
            self.points, self.fingerprints.cpu(), {n: s.cpu() for n, s in self.sketches.items()}
        )

    def by_name(self) -> dict[str, int]:
        return dict(zip((point.name for point in self.points), self.fingerprints.tolist(), strict=True))

    def lacks(self, other: "TensorTrace", routed: Sequence[str] = ()) -> str | None:
        """The first tap of `other` that this run did not compute.

        A fault can leave an expert without tokens. That is for the comparison to find, at the router.
        """
        names, optional = {point.name for point in self.points}, (*routed, SENT) if routed else ()
        missing = (point.name for point in other.points if point.name not in names)
        return next((name for name in missing if not any(part in name for part in optional)), None)

    def tensor_name(self, index: int) -> str:
        """For people. What was sent goes by the result that it became part of."""
        later = (
            point.name
            for point in self.points[index:]
            if SENT not in point.name and ".grad" not in point.name
        )
        name = self.points[index].name
        return next(later, name) if SENT in name else name


@dataclass(frozen=True)
class Comparison:
    """Two runs of the same work, by name of tap: autograd need not repeat its order."""

    one: TensorTrace
    other: TensorTrace
    noise: Tolerances
    is_tolerant: bool = False
    """One of the two devices rounds in its own way."""
    may_overflow: bool = False

    def differs(self, strictness: float = 1) -> Tensor:
        """A boolean scalar on the device. The host does not wait for it."""
        points = list(self._points())
        exact = [(own, theirs) for point, own, theirs in points if not self._tolerates(point)]
        own, theirs = upload(exact, self.one.fingerprints.device, torch.int64).view(-1, 2).t()
        flags = [self.one.fingerprints[own] != self.other.fingerprints[theirs]]
        for point, _, _ in points:
            if self._tolerates(point) and (gap := self._distance(point)) is not None:
                flags.append((gap * strictness > self.noise.tolerance(point.name)).view(1))
        return torch.cat(flags).any()

    def mismatch(self, prefix: str) -> FirstMismatch | None:
        changed = self._changed()
        for start, (point, index, gap) in enumerate(changed):
            if not self._tolerates(point) or (gap or 0) > self.noise.tolerance(point.name):
                size = self._size(changed[start:])
                tensor = prefix + self.one.tensor_name(index)
                return FirstMismatch(point.collectives, tensor, point.is_shared, size, point.name, index)
        return None

    def distances(self) -> dict[str, float]:
        return {point.name: gap for point, _, gap in self._changed() if gap}

    def _points(self) -> Iterator[tuple[TracePoint, int, int]]:
        theirs = {point.name: index for index, point in enumerate(self.other.points)}
        for index, point in enumerate(self.one.points):
            if self.is_tolerant and self.noise.is_router(point.name):
                return
            if point.name in theirs:
                is_noisy = point.is_noisy or self.other.points[theirs[point.name]].is_noisy
                yield point._replace(is_noisy=is_noisy), index, theirs[point.name]

    def _tolerates(self, point: TracePoint) -> bool:
        return self.is_tolerant or point.is_noisy

    def _distance(self, point: TracePoint) -> Tensor | None:
        if point.name not in self.one.sketches or point.name not in self.other.sketches:
            return None
        return distance(
            self.one.sketches[point.name], self.other.sketches[point.name], may_overflow=self.may_overflow
        )

    def _changed(self) -> list[tuple[TracePoint, int, float | None]]:
        """The taps whose bits differ, as far as the runs can still be compared."""
        own, theirs = self.one.fingerprints.tolist(), self.other.fingerprints.tolist()
        changed: list[tuple[TracePoint, int, float | None]] = []
        for point, index, their_index in self._points():
            if own[index] != theirs[their_index]:
                gap = self._distance(point)
                changed.append((point, index, None if gap is None else float(gap)))
            if changed and self.noise.is_router(point.name):
                break
        return changed

    def _size(self, changed: list[tuple[TracePoint, int, float | None]]) -> Severity:
        (point, _, gap), kernels = changed[0], self.noise.kernels
        if gap is None:
            return Severity.UNKNOWN
        size, most = Severity.ROUNDING, kernels.drift
        if self._tolerates(point):
            size, most = Severity.NOISE, MARGIN * self.noise.tolerance(point.name)
        # A device that rounds in its own way can have a fault as well.
        grows = any(
            (later or 0) > max(MOST_GROWTH * kernels.drift, MARGIN * self.noise.tolerance(point.name))
            for point, _, later in changed
        )
        return Severity.LARGE if gap > most or grows else size
