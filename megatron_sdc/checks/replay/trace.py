"""The trace of one run of audited work.

A trace point is a place in the forward or backward pass where a tensor is read: a module's output, an input
gradient, a weight gradient, or what a rank puts into a collective. A trace holds a fingerprint for each
point, and a sketch for those that may have to be compared with a tolerance. trace_hooks.py records it,
and comparison.py compares two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megatron_sdc.interfaces import Tree

SENT = ">sent"
"""What a rank puts into a collective is named after the latest point before it, with this suffix."""
ACCUMULATED = ".grad#accumulated"
"""A gradient's buffer is named after its parameter, with this suffix."""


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
        """Returns the trace in the form that evidence bundles store."""
        return [list(point) for point in self.points], self.fingerprints, self.sketches

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        """Reverses `as_tree`."""
        points, fingerprints, sketches = tree
        return cls([TracePoint(*row) for row in points], fingerprints, sketches)

    def as_message(self) -> Tree:
        """Returns the trace with its sketches in one tensor, since packing takes operations for each."""
        widths = {name: sketch.shape[1] for name, sketch in self.sketches.items()}
        joined = torch.cat(list(self.sketches.values()), 1) if widths else None
        return [list(point) for point in self.points], self.fingerprints, list(widths.items()), joined

    @classmethod
    def from_message(cls, message: Tree) -> Self:
        """Reverses `as_message`."""
        points, fingerprints, widths, joined = message
        sketches = joined.split([width for _, width in widths], 1) if widths else ()
        named = {name: sketch for (name, _), sketch in zip(widths, sketches, strict=True)}
        return cls.from_tree((points, fingerprints, named))

    def to_cpu(self) -> "TensorTrace":
        """Returns the trace with its tensors on the CPU."""
        fingerprints = self.fingerprints.cpu()
        sketches = {name: sketch.cpu() for name, sketch in self.sketches.items()}
        return TensorTrace(self.points, fingerprints, sketches)

    def without(self, part: str) -> "TensorTrace":
        """Returns the trace without the points that have `part` in their names."""
        kept = [index for index, point in enumerate(self.points) if part not in point.name]
        sketches = {name: sketch for name, sketch in self.sketches.items() if part not in name}
        return TensorTrace([self.points[index] for index in kept], self.fingerprints[kept], sketches)

    def is_finite(self) -> bool:
        """Returns whether no sketch shows a NaN or Inf. It waits for the device."""
        return not self.sketches or bool(
            torch.cat([own[0] for own in self.sketches.values()]).isfinite().all()
        )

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
