"""The comparison of two traces of the same work: whether they differ, where, and by how much."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_sdc.checks.replay.tolerance import MARGIN, MAX_GROWTH, Tolerances, key_of
from megatron_sdc.checks.replay.trace import SENT, TensorTrace, TracePoint
from megatron_sdc.interfaces import Cast
from megatron_sdc.kernels.sketch import distances
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict.suspects import FirstMismatch, Severity

AGREED = 2**20 + 1
"""The outcome of a comparison that has reached its end.

Any other outcome is twice the number of routers that were passed, plus one if the next router's output ended
it. So a mismatch is even. Ranks that exchange tensors feel each other's routing, and their least outcome
holds for all of them.
"""


def is_mismatch(outcomes: Tensor) -> Tensor:
    """Returns whether any of these outcomes is a mismatch."""
    return (outcomes % 2 == 0).any()


class _Common(NamedTuple):
    """A point that both runs have."""

    point: TracePoint
    position: int
    their_position: int
    has_tolerance: bool
    is_router: bool
    routers: int
    """The number of routers before it."""


class _Change(NamedTuple):
    """A point whose bits differ between two runs."""

    common: _Common
    key: str
    """The key of its tolerance."""
    gap: float | None
    """The distance between the two sketches, or None if either run has none."""


@dataclass(frozen=True)
class Comparison:
    """Compares two runs of the same work. Points are matched by name, since autograd's order may vary.

    It ends at the first router whose output differs, since tokens may then have gone to other experts.
    """

    one: TensorTrace
    other: TensorTrace
    tolerances: Tolerances
    prefix: str = ""
    """The text that makes a point's name whole, by saying which layer it is in."""
    is_tolerant: bool = False
    """True if one of the two devices rounds in its own way, so that all points get a tolerance."""
    may_overflow: bool = False
    """True under FP16 loss scaling, where a value may be infinite in only one of two healthy runs."""
    last_router: float = math.inf
    """The least `first_differing_router` of the ranks that share this work, where it ends at the latest."""

    def outcome(self, strictness: float = 1) -> Tensor:
        """Returns the outcome, as an integer scalar on the device. Tolerances are divided by `strictness`.

        This is the test on a healthy step. The CPU does not wait for it, and launches as many operations for
        a long trace as for a short one.
        """
        common, changed = self._common, self._changed
        if not common:
            return torch.full((), AGREED, device=changed.device)
        outcomes = upload([2 * c.routers + (c.has_tolerance and c.is_router) for c in common], changed.device)
        measured = [c.has_tolerance and not c.is_router for c in common]
        if any(measured):
            # Where the bits alone decide, even a distance of zero is too much.
            limits = [
                [
                    self.tolerances.tolerance(key_of(c.point.name, is_amplified=is_amplified)) / strictness
                    if is_measured
                    else -1.0
                    for c, is_measured in zip(common, measured, strict=True)
                ]
                for is_amplified in ((False, True) if self.tolerances.kernels.casts else (False,))
            ]
            rows = upload(limits, changed.device, torch.float32)
            limit = rows[1].where(self._amplified, rows[0]) if len(limits) > 1 else rows[0]
            changed = changed & (self._gaps(measured) > limit)
        return outcomes.where(changed, AGREED).amin()

    def first_differing_router(self) -> float:
        """Returns the number of routers before the first whose output differs. It waits for the device."""
        pairs = zip(self._common, self._changed.tolist(), strict=True)
        return next((c.routers for c, is_changed in pairs if is_changed and c.is_router), math.inf)

    def mismatch(self) -> FirstMismatch | None:
        """Returns where the runs first differ, and by how much, or None. It waits for the device."""
        for start, (common, key, gap) in enumerate(self._changes):
            if not common.has_tolerance or (gap or 0) > self.tolerances.tolerance(key):
                point, position = common.point, common.position
                severity = self._severity(self._changes[start:])
                tensor = self.prefix + self.one.tensor_name(position)
                return FirstMismatch(
                    point.collectives, tensor, point.is_shared, severity, point.name, position
                )
        return None

    def distances(self) -> dict[str, float]:
        """Returns the distance at each point whose sketches differ, by the key of its tolerance."""
        return {change.key: change.gap for change in self._changes if change.gap}

    @cached_property
    def _common(self) -> list[_Common]:
        their_positions = {point.name: position for position, point in enumerate(self.other.points)}
        common, routers = [], 0
        for position, point in enumerate(self.one.points):
            if (theirs := their_positions.get(point.name)) is not None:
                has_tolerance = self.is_tolerant or point.is_noisy or self.other.points[theirs].is_noisy
                is_router = self.tolerances.is_router(point.name)
                common.append(_Common(point, position, theirs, has_tolerance, is_router, routers))
                routers += is_router
        return common

    @cached_property
    def _changed(self) -> Tensor:
        """Whether the bits differ, for each common point."""
        positions = [[c.position for c in self._common], [c.their_position for c in self._common]]
        own, theirs = upload(positions, self.one.fingerprints.device, torch.int64)
        return self.one.fingerprints[own] != self.other.fingerprints[theirs]

    @cached_property
    def _amplified(self) -> Tensor:
        """Whether a rounding difference can have passed through an FP8 cast, for each common point.

        Equal operands are cast alike. So a cast counts only if something before it has differed, or if the
        module rounds before it casts. What has once been amplified reaches all later points.
        """
        rows = []
        has_cast = False
        exact_collectives = 0
        for common in self._common:
            # What a rank sends is a part or an operand of the result that follows.
            name = self.one.tensor_name(common.position) if SENT in common.point.name else common.point.name
            is_cast, rounds_first = self._casts_for(name)
            has_cast |= is_cast
            if not common.has_tolerance:
                exact_collectives = common.point.collectives
            # This trace does not show what another rank has differed by, within its tolerance.
            is_from_others = has_cast and common.point.collectives > exact_collectives
            # Nothing later in the pass is computed from a weight gradient.
            rows.append([is_cast, rounds_first, is_from_others, ".grad" not in name])
        cast, rounding, from_others, spreads = upload(rows, self._changed.device, torch.bool).view(-1, 4).t()

        def follows(marked: Tensor) -> Tensor:
            spreading = (marked & spreads).long()
            return torch.gt(spreading.cumsum(0), spreading)

        sources: Tensor = (cast & follows(self._changed)) | (rounding & self._changed) | from_others
        return sources | follows(sources)

    def _casts_for(self, point: str) -> tuple[bool, bool]:
        """Returns whether a point is computed from FP8, and whether its module rounds before it casts."""
        module, _, result = (self.prefix + point).partition("#")[0].removesuffix(".grad").rpartition(".")
        cast = self.tolerances.kernels.casts.get(module)
        if cast is None or result in ("input", "output_grad"):
            return False, False
        return True, cast is Cast.INTERMEDIATES or (cast is Cast.NORMED_INPUT and result == "output")

    def _has_sketches(self, common: _Common) -> bool:
        return common.point.name in self.one.sketches and common.point.name in self.other.sketches

    def _gaps(self, wanted: Sequence[bool]) -> Tensor:
        """Returns the distance at each common point, or zero where it is not wanted or has no sketches."""
        gaps = torch.zeros(len(wanted), dtype=torch.float32, device=self._changed.device)
        names = {i: c.point.name for i, c in enumerate(self._common) if wanted[i] and self._has_sketches(c)}
        if names:
            ones, others = ([run.sketches[name] for name in names.values()] for run in (self.one, self.other))
            found = distances(ones, others, may_overflow=self.may_overflow)
            gaps.index_copy_(0, upload(list(names), gaps.device), found)
        return gaps

    @cached_property
    def _changes(self) -> list[_Change]:
        """The points whose bits differ, as far as the runs can still be compared."""
        changed = self._changed.tolist()
        if not any(changed):
            return []
        last_router = min(self.last_router, self.first_differing_router())
        rows = zip(self._common, changed, self._amplified.tolist(), self._gaps(changed).tolist(), strict=True)
        changes: list[_Change] = []
        for common, is_changed, is_amplified, gap in rows:
            # Rounding can move a token to another expert, so a router's distance does not tell its cause.
            is_explained = common.is_router and (common.has_tolerance or bool(changes))
            if is_changed and common.routers <= last_router and not is_explained:
                key = key_of(common.point.name, is_amplified=is_amplified)
                changes.append(_Change(common, key, gap if self._has_sketches(common) else None))
        return changes

    def _severity(self, changes: Sequence[_Change]) -> Severity:
        """Grades a mismatch, given the change at which it starts and all later ones."""
        first, tolerances = changes[0], self.tolerances
        if first.gap is None:
            return Severity.UNKNOWN
        # A device that rounds in its own way can have a fault as well, which a later point then shows.
        for _, key, gap in changes:
            if (gap or 0) > max(MAX_GROWTH * tolerances.drift(key), MARGIN * tolerances.tolerance(key)):
                return Severity.LARGE
        if first.common.has_tolerance:
            return Severity.LARGE if first.gap > MARGIN * tolerances.tolerance(first.key) else Severity.NOISE
        return Severity.LARGE if first.gap > tolerances.drift(first.key) else Severity.ROUNDING
