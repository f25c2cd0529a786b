"""Finds the runs that differ from what most devices got, after all have done the same work several times.

Sketches are too large for every rank to see every other's. So a few devices of each kind broadcast one run,
and all devices of that kind compare their own runs with those.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import astuple, dataclass, replace

from megatron_sdc.checks.replay.comparison import Comparison
from megatron_sdc.checks.replay.tolerance import Tolerances, point_of
from megatron_sdc.checks.replay.trace import TensorTrace
from megatron_sdc.interfaces import Kernels
from megatron_sdc.ops.diagnosis.decision import MismatchCounts, Vote, count_votes
from megatron_sdc.ops.diagnosis.devices import DeviceSet
from megatron_sdc.verdict.suspects import FirstMismatch
from megatron_sdc.verdict.votes import reached_by_most

_MOST_BROADCASTERS = 7


@dataclass(frozen=True)
class Comparator:
    tolerances: Tolerances
    prefix: str
    """The text that goes before a trace point's name in a message."""

    def mismatch(self, one: TensorTrace, other: TensorTrace) -> FirstMismatch | None:
        # What is computed after a trace point that does not repeat may depend on it.
        points = []
        follows_noise = False
        for point in one.points:
            follows_noise |= self.tolerances.is_noisy(point.name)
            points.append(point._replace(is_noisy=point.is_noisy or follows_noise))
        return Comparison(replace(one, points=points), other, self.tolerances, self.prefix).mismatch()


def compare(
    devices: DeviceSet,
    runs: Sequence[TensorTrace],
    kernels: Kernels,
    prefix: str,
    candidates: Set[int] = frozenset(),
) -> tuple[list[Vote], Comparator]:
    """Votes on one piece of work. All ranks call this together, each with its own runs in host memory.

    Returns a vote for each kind of device, the same on all ranks, and a comparator with the tolerances that
    were learned for this rank's kind.
    """
    comparator = Comparator(Tolerances(kernels), prefix)
    hashes = devices.world.gather(sorted({hash(tuple(sorted(run.fingerprints.tolist()))) for run in runs}))
    disputed = [ranks for ranks in devices.kinds if len({own for rank in ranks for own in hashes[rank]}) > 1]
    if not disputed:
        return [Vote(ranks=ranks) for ranks in devices.kinds], comparator

    _learn_tolerances(devices, runs, comparator)
    own_counts = []
    for ranks in disputed:
        for source in _broadcasters(devices, ranks, candidates):
            theirs = TensorTrace.from_tree(devices.broadcast(source, runs[0].as_tree()))
            if devices.rank in ranks:
                mismatches = [comparator.mismatch(run, theirs) for run in runs]
                own_counts.append(astuple(MismatchCounts.of(mismatches)))
    all_counts = devices.world.gather(own_counts)
    is_uncomparable = devices.world.gather(bool(comparator.tolerances.uncomparable))

    votes = []
    for ranks in devices.kinds:
        if ranks in disputed:
            counts = {rank: [MismatchCounts(*row) for row in all_counts[rank]] for rank in ranks}
            votes.append(replace(count_votes(counts, candidates), is_uncomparable=is_uncomparable[ranks[0]]))
        else:
            votes.append(Vote(ranks=ranks))
    return votes, comparator


def _learn_tolerances(devices: DeviceSet, runs: Sequence[TensorTrace], comparator: Comparator) -> None:
    """Tolerates the trace points that most devices of this rank's kind do not repeat. All ranks call this."""
    tolerances = comparator.tolerances
    widest: dict[str, float] = {}
    for run in runs[1:]:
        for key, gap in Comparison(runs[0], run, tolerances, comparator.prefix).distances().items():
            widest[key] = max(gap, widest.get(key, 0))
    by_rank = devices.world.gather(widest)
    alike = [by_rank[rank] for rank in devices.own_kind]
    for key in {key for gaps in alike for key in gaps}:
        if usual := reached_by_most([gaps[key] for gaps in alike if key in gaps], len(alike)):
            tolerances.noisy.add(point_of(key))
            tolerances.widen({key: usual})


def _broadcasters(devices: DeviceSet, ranks: Sequence[int], candidates: Set[int]) -> list[int]:
    """Chooses a few ranks from as many nodes as possible, since a node's devices may share a fault."""
    position_on_node: dict[int, int] = {}
    taken: Counter[str] = Counter()
    for rank in ranks:
        node = devices.identities[rank].node
        position_on_node[rank] = taken[node]
        taken[node] += 1
    return sorted(ranks, key=lambda rank: (position_on_node[rank], rank in candidates))[:_MOST_BROADCASTERS]
