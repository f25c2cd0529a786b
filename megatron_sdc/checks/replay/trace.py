"""The trace of one run of audited work, and the comparison of two traces.

A trace point is a place in the forward or backward pass where a tensor is read: a module's output, an input
gradient, a weight gradient, or what a rank puts into a collective. A trace holds a fingerprint for each
point, and a sketch for those that may have to be compared with a tolerance. trace_hooks.py records it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megatron_sdc.checks.replay.tolerance import MARGIN, MAX_GROWTH, Tolerances
from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.sketch import distance
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict.suspects import FirstMismatch, Severity

SENT = ">sent"
"""What a rank puts into a collective is named after the latest point before it, with this suffix."""


class TracePoint(NamedTuple):
    """One place in a run where a tensor was read. Evidence bundles store the fields in this order."""

    name: str
    collectives: int
    """The number of the model-parallel group's collectives that came before it."""
    is_shared: bool
    """True if the tensor may hold arithmetic of another rank that was not traced there."""
    is_noisy: bool
    """True if it comes from or after a nondeterministic kernel, and so is compared with a tolerance."""


@dataclass(frozen=True)
class TensorTrace:
    """What one rank computed in one run of audited work."""

    points: list[TracePoint]
    """The points, in the order in which their tensors were computed."""
    fingerprints: Tensor
    """One int64 for each point."""
    sketches: dict[str, Tensor]
    """The sketches of some or all points, by name."""

    def as_tree(self) -> Tree:
        """Returns the trace in a form that can be packed and sent."""
        return [list(point) for point in self.points], self.fingerprints, self.sketches

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        """Reverses `as_tree`."""
        points, fingerprints, sketches = tree
        return cls([TracePoint(*row) for row in points], fingerprints, sketches)

    def to_cpu(self) -> "TensorTrace":
        """Returns the trace with its tensors on the CPU."""
        fingerprints = self.fingerprints.cpu()
        sketches = {name: sketch.cpu() for name, sketch in self.sketches.items()}
        return TensorTrace(self.points, fingerprints, sketches)

    def fingerprints_by_name(self) -> dict[str, int]:
        return dict(zip((point.name for point in self.points), self.fingerprints.tolist(), strict=True))

    def first_missing_point(self, other: "TensorTrace", routed: Sequence[str] = ()) -> str | None:
        """Returns the first point of `other` that this run did not compute, or None if it has them all.

        `routed` holds parts of the names of the experts' points. Those may be absent, and so may collectives
        in such a model: a fault can leave an expert without tokens, which the comparison finds at the router.
        """
        names = {point.name for point in self.points}
        optional = (*routed, SENT) if routed else ()
        for point in other.points:
            if point.name not in names and not any(part in point.name for part in optional):
                return point.name
        return None

    def tensor_name(self, index: int) -> str:
        """Returns a point's name for a message. What was sent goes by the result that it became part of."""
        name = self.points[index].name
        if SENT in name:
            for later in self.points[index:]:
                if SENT not in later.name and ".grad" not in later.name:
                    return later.name
        return name


class _Change(NamedTuple):
    """A point whose bits differ between two runs."""

    point: TracePoint
    position: int
    """The point's position in the first run's trace."""
    gap: float | None
    """The distance between the two sketches, or None if either run has none."""


@dataclass(frozen=True)
class Comparison:
    """Compares two runs of the same work. Points are matched by name, since autograd's order may vary."""

    one: TensorTrace
    other: TensorTrace
    tolerances: Tolerances
    is_tolerant: bool = False
    """True if one of the two devices rounds in its own way, so that all points get a tolerance."""
    may_overflow: bool = False
    """True under FP16 loss scaling, where a value may be infinite in only one of two healthy runs."""

    def differs(self, strictness: float = 1) -> Tensor:
        """Returns whether the runs differ, as a boolean scalar on the device. The CPU does not wait for it.

        This is the test on a healthy step. The tolerances are divided by `strictness`.
        """
        common = list(self._common_points())
        exact = [(own, theirs) for point, own, theirs in common if not self._has_tolerance(point)]
        own, theirs = upload(exact, self.one.fingerprints.device, torch.int64).view(-1, 2).t()
        flags = [self.one.fingerprints[own] != self.other.fingerprints[theirs]]
        for point, _, _ in common:
            if self._has_tolerance(point) and (gap := self._distance(point)) is not None:
                flags.append((gap * strictness > self.tolerances.tolerance(point.name)).view(1))
        return torch.cat(flags).any()

    def mismatch(self, prefix: str) -> FirstMismatch | None:
        """Returns where the runs first differ, and by how much, or None. It waits for the device.

        `prefix` is put before the tensor's name, to say which layer it is in.
        """
        changes = self._changes()
        for start, (point, position, gap) in enumerate(changes):
            if not self._has_tolerance(point) or (gap or 0) > self.tolerances.tolerance(point.name):
                severity = self._severity(changes[start:])
                tensor = prefix + self.one.tensor_name(position)
                return FirstMismatch(
                    point.collectives, tensor, point.is_shared, severity, point.name, position
                )
        return None

    def distances(self) -> dict[str, float]:
        """Returns the distance at each point whose sketches differ, whatever its tolerance."""
        return {change.point.name: change.gap for change in self._changes() if change.gap}

    def _common_points(self) -> Iterator[tuple[TracePoint, int, int]]:
        """Yields each point that both runs have, with its position in each."""
        their_positions = {point.name: position for position, point in enumerate(self.other.points)}
        for position, point in enumerate(self.one.points):
            # A device that rounds in its own way also routes tokens in its own way.
            if self.is_tolerant and self.tolerances.is_router(point.name):
                return
            if point.name in their_positions:
                their_position = their_positions[point.name]
                is_noisy = point.is_noisy or self.other.points[their_position].is_noisy
                yield point._replace(is_noisy=is_noisy), position, their_position

    def _has_tolerance(self, point: TracePoint) -> bool:
        return self.is_tolerant or point.is_noisy

    def _distance(self, point: TracePoint) -> Tensor | None:
        if point.name not in self.one.sketches or point.name not in self.other.sketches:
            return None
        return distance(
            self.one.sketches[point.name], self.other.sketches[point.name], may_overflow=self.may_overflow
        )

    def _changes(self) -> list[_Change]:
        """Returns the points whose bits differ, as far as the runs can still be compared."""
        own, theirs = self.one.fingerprints.tolist(), self.other.fingerprints.tolist()
        changes = []
        for point, position, their_position in self._common_points():
            if own[position] != theirs[their_position]:
                gap = self._distance(point)
                changes.append(_Change(point, position, None if gap is None else float(gap)))
            # After any difference, the next router may send tokens to other experts.
            if changes and self.tolerances.is_router(point.name):
                break
        return changes

    def _severity(self, changes: Sequence[_Change]) -> Severity:
        """Grades a mismatch, given the change at which it starts and all later ones."""
        first = changes[0]
        if first.gap is None:
            return Severity.UNKNOWN
        drift = self.tolerances.kernels.drift
        # A device that rounds in its own way can have a fault as well, which a later point then shows.
        for point, _, gap in changes:
            if (gap or 0) > max(MAX_GROWTH * drift, MARGIN * self.tolerances.tolerance(point.name)):
                return Severity.LARGE
        if self._has_tolerance(first.point):
            is_large = first.gap > MARGIN * self.tolerances.tolerance(first.point.name)
            return Severity.LARGE if is_large else Severity.NOISE
        return Severity.LARGE if first.gap > drift else Severity.ROUNDING
