"""Which rank of a team a wrong result started on.

A team's ranks exchange tensors, so one fault soon shows on all of them. It started on those that departed
before the first exchange that carried it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Size(StrEnum):
    """Of a difference, from the most harmless to the gravest."""

    NOISE = "noise"
    """A little above the tolerance, on a tensor that is known not to repeat."""
    ROUNDING = "rounding"
    UNKNOWN = "unknown"
    """One of the two runs left a fingerprint and no sketch."""
    LARGE = "large"

    @property
    def is_small(self) -> bool:
        return self in (Size.NOISE, Size.ROUNDING)


def largest(sizes: Sequence[Size]) -> Size:
    """An unknown size counts only if none is known."""
    known = [size for size in sizes if size != Size.UNKNOWN]
    return max(known, key=list(Size).index, default=Size.UNKNOWN)


@dataclass(frozen=True)
class Departure:
    """Where one rank's part of a run first goes wrong."""

    exchanges: int
    """How many of the team's exchanges came before it."""
    tensor: str
    is_shared: bool = False
    """The tensor may hold another rank's arithmetic, which no tap has seen."""
    size: Size = Size.LARGE
    tap: str = ""
    index: int = 0
    """The tap's place among all taps."""
    is_received: bool = False
    """It came wrong from another pipeline stage."""

    def __post_init__(self) -> None:
        # It travels between ranks as JSON.
        object.__setattr__(self, "size", Size(self.size))


@dataclass(frozen=True)
class Blame:
    ranks: tuple[int, ...]
    tensor: str | None = None
    is_certain: bool = True
    """If not, `ranks` are only the candidates."""
    size: Size = Size.LARGE


def earliest(departures: Mapping[int, Departure]) -> dict[int, Departure]:
    """The departures that no other one can have caused."""
    first = min((departure.exchanges for departure in departures.values()), default=0)
    return {rank: departure for rank, departure in departures.items() if departure.exchanges == first}


def trace(departures: Mapping[int, Departure], team: Sequence[int]) -> Blame:
    """Given the departure of each rank of `team` that has one."""
    first = earliest(departures)
    own = {rank: departure for rank, departure in first.items() if not departure.is_shared}
    # A whole team does not fail in the same place at once: it was handed something wrong.
    is_certain = len(team) == 1 or 0 < len(own) < len(team)
    sources = own if own and is_certain else first
    return Blame(
        ranks=tuple(sorted(sources if is_certain else team)),
        tensor=min(sources.values(), key=lambda departure: departure.index).tensor,
        is_certain=is_certain,
        size=largest([departure.size for departure in sources.values()]),
    )


def trace_pipeline(departures: Mapping[int, Departure], teams: Sequence[Sequence[int]]) -> Blame | None:
    """The same for one replica's team on each stage. None if none of their ranks has a departure."""
    stages = [(team, {rank: departures[rank] for rank in team if rank in departures}) for team in teams]
    stages = [(team, found) for team, found in stages if found]
    sources = [(t, found) for t, found in stages if not any(d.is_received for d in earliest(found).values())]
    blames = [trace(found, team) for team, found in sources or stages]
    if not blames:
        return None
    ranks = tuple(sorted(rank for blame in blames for rank in blame.ranks))
    return Blame(ranks, blames[0].tensor, bool(sources) and all(blame.is_certain for blame in blames))
