"""Finds the rank of a model-parallel group on which a wrong result started.

The ranks of a group exchange tensors in collectives, so one rank's fault soon shows on all of them. It
started on the ranks whose results were already wrong before the first collective that spread it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from megatron_sdc.python310 import StrEnum


class Severity(StrEnum):
    """How large the difference between two runs is. The members go from the mildest to the gravest."""

    NOISE = "noise"
    """The difference is a little above the tolerance, on a tensor that is known to be nondeterministic."""
    ROUNDING = "rounding"
    """The tensor should repeat exactly, but rounding could explain a difference of this size."""
    UNKNOWN = "unknown"
    """One of the runs kept only a hash of the tensor, which cannot tell how large the difference is."""
    LARGE = "large"
    """Rounding cannot explain the difference."""

    @property
    def is_small(self) -> bool:
        """Whether healthy devices could differ by this much."""
        return self in (Severity.NOISE, Severity.ROUNDING)


def worst_severity(severities: Iterable[Severity]) -> Severity:
    """Returns the gravest of the known severities, or UNKNOWN if none is known."""
    known = [severity for severity in severities if severity != Severity.UNKNOWN]
    return max(known, key=list(Severity).index, default=Severity.UNKNOWN)


@dataclass(frozen=True)
class FirstMismatch:
    """The first tensor at which one rank's part of a run differs from another run, or is not finite."""

    collectives: int
    """How many collectives came before the tensor. For a NaN, pipeline transfers count too."""
    tensor: str
    """The tensor's name, as messages give it."""
    is_shared: bool = False
    """Whether the tensor may hold arithmetic of another rank that was not traced there."""
    severity: Severity = Severity.LARGE
    point: str = ""
    """The name of the trace point, which is the place in the pass where the tensor was read."""
    index: int = 0
    """The position of that trace point in the run's trace."""
    is_received: bool = False
    """Whether the tensor was already wrong when it arrived from another pipeline stage."""

    def __post_init__(self) -> None:
        # Instances travel between ranks as JSON, which turns the enum into a plain string.
        object.__setattr__(self, "severity", Severity(self.severity))


@dataclass(frozen=True)
class Suspects:
    """The ranks on which a wrong result started, or may have started."""

    ranks: tuple[int, ...]
    tensor: str | None = None
    """The first tensor that was wrong."""
    is_certain: bool = True
    """Whether each of `ranks` was wrong itself. If not, they are only candidates."""
    severity: Severity = Severity.LARGE


def earliest_mismatches(mismatches: Mapping[int, FirstMismatch]) -> dict[int, FirstMismatch]:
    """Returns the mismatches with the fewest collectives before them, which no other one can have caused."""
    fewest = min((mismatch.collectives for mismatch in mismatches.values()), default=0)
    return {rank: mismatch for rank, mismatch in mismatches.items() if mismatch.collectives == fewest}


def suspects_in_mp_group(mismatches: Mapping[int, FirstMismatch], mp_group: Sequence[int]) -> Suspects:
    """Returns the ranks of a model-parallel group on which its wrong result started.

    `mismatches` holds the first mismatch of each rank of the group that has one, and must not be empty.
    If they single out no rank, all ranks of the group are returned as candidates.
    """
    earliest = earliest_mismatches(mismatches)
    own = {rank: mismatch for rank, mismatch in earliest.items() if not mismatch.is_shared}
    # A whole group does not fail in the same place at once: it was handed something wrong.
    is_certain = len(mp_group) == 1 or 0 < len(own) < len(mp_group)
    sources = own if own and is_certain else earliest
    return Suspects(
        ranks=tuple(sorted(sources if is_certain else mp_group)),
        tensor=min(sources.values(), key=lambda mismatch: mismatch.index).tensor,
        is_certain=is_certain,
        severity=worst_severity(mismatch.severity for mismatch in sources.values()),
    )


def suspects_in_replica(
    mismatches: Mapping[int, FirstMismatch], mp_groups: Sequence[Sequence[int]]
) -> Suspects | None:
    """Returns the ranks of a replica on which its wrong result started, or None if none has a mismatch.

    `mp_groups` holds the replica's model-parallel group on each pipeline stage. A stage that received a wrong
    tensor is a candidate only if no stage went wrong by itself.
    """
    affected, sources = [], []
    for mp_group in mp_groups:
        of_stage = {rank: mismatches[rank] for rank in mp_group if rank in mismatches}
        if not of_stage:
            continue
        suspects = suspects_in_mp_group(of_stage, mp_group)
        affected.append(suspects)
        if not any(mismatch.is_received for mismatch in earliest_mismatches(of_stage).values()):
            sources.append(suspects)
    if not affected:
        return None
    stages = sources or affected
    return Suspects(
        ranks=tuple(sorted(rank for stage in stages for rank in stage.ranks)),
        tensor=stages[0].tensor,
        is_certain=bool(sources) and all(stage.is_certain for stage in sources),
    )
