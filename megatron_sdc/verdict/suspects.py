"""Which rank of a team a wrong result started on.

A team's ranks exchange tensors, so one fault soon shows on all of them. It started on those that departed
before the first exchange that carried it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    """Of a difference, from the most harmless to the gravest."""

    NOISE = "noise"
    """A little above the tolerance, on a tensor that is known not to repeat."""
    ROUNDING = "rounding"
    UNKNOWN = "unknown"
    """One of the two runs left a fingerprint and no sketch."""
    LARGE = "large"

    @property
    def is_small(self) -> bool:
        return self in (Severity.NOISE, Severity.ROUNDING)


def largest(sizes: Sequence[Severity]) -> Severity:
    """An unknown size counts only if none is known."""
    known = [size for size in sizes if size != Severity.UNKNOWN]
    return max(known, key=list(Severity).index, default=Severity.UNKNOWN)


@dataclass(frozen=True)
class FirstMismatch:
    """Where one rank's part of a run first goes wrong."""

    collectives: int
    """How many of the team's exchanges came before it."""
    tensor: str
    is_shared: bool = False
    """The tensor may hold another rank's arithmetic, which no tap has seen."""
    size: Severity = Severity.LARGE
    point: str = ""
    index: int = 0
    """The tap's place among all taps."""
    is_received: bool = False
    """It came wrong from another pipeline stage."""

    def __post_init__(self) -> None:
        # It travels between ranks as JSON.
        object.__setattr__(self, "size", Severity(self.size))


@dataclass(frozen=True)
class Suspects:
    ranks: tuple[int, ...]
    tensor: str | None = None
    is_certain: bool = True
    """If not, `ranks` are only the candidates."""
    size: Severity = Severity.LARGE


def earliest(mismatches: Mapping[int, FirstMismatch]) -> dict[int, FirstMismatch]:
    """The departures that no other one can have caused."""
    first = min((mismatch.collectives for mismatch in mismatches.values()), default=0)
    return {rank: mismatch for rank, mismatch in mismatches.items() if mismatch.collectives == first}


def trace(mismatches: Mapping[int, FirstMismatch], mp_group: Sequence[int]) -> Suspects:
    """Given the departure of each rank of `mp_group` that has one."""
    first = earliest(mismatches)
    own = {rank: mismatch for rank, mismatch in first.items() if not mismatch.is_shared}
    # A whole team does not fail in the same place at once: it was handed something wrong.
    is_certain = len(mp_group) == 1 or 0 < len(own) < len(mp_group)
    sources = own if own and is_certain else first
    return Suspects(
        ranks=tuple(sorted(sources if is_certain else mp_group)),
        tensor=min(sources.values(), key=lambda mismatch: mismatch.index).tensor,
        is_certain=is_certain,
        size=largest([mismatch.size for mismatch in sources.values()]),
    )


def trace_pipeline(
    mismatches: Mapping[int, FirstMismatch], mp_groups: Sequence[Sequence[int]]
) -> Suspects | None:
    """The same for one replica's team on each stage. None if none of their ranks has a departure."""
    stages = [
        (mp_group, {rank: mismatches[rank] for rank in mp_group if rank in mismatches})
        for mp_group in mp_groups
    ]
    stages = [(mp_group, found) for mp_group, found in stages if found]
    sources = [(t, found) for t, found in stages if not any(d.is_received for d in earliest(found).values())]
    suspect_sets = [trace(found, mp_group) for mp_group, found in sources or stages]
    if not suspect_sets:
        return None
    ranks = tuple(sorted(rank for suspects in suspect_sets for rank in suspects.ranks))
    return Suspects(
        ranks, suspect_sets[0].tensor, bool(sources) and all(suspects.is_certain for suspects in suspect_sets)
    )
