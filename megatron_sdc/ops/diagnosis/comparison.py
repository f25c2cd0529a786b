"""All devices have done the same work several times. Which runs depart from what most devices got?

Sketches are too large for every rank to see every other's. So a few devices of each kind show one run,
and all compare their own runs with those.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import astuple, dataclass, replace

from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace import Comparison, TensorTrace
from megatron_sdc.interfaces import Kernels
from megatron_sdc.ops.diagnosis.decision import Record, Tally, tally
from megatron_sdc.ops.diagnosis.devices import DeviceSet
from megatron_sdc.verdict.suspects import FirstMismatch
from megatron_sdc.verdict.votes import reached_by_most

_MOST_SHOWN = 7


@dataclass(frozen=True)
class Comparator:
    noise: Tolerances
    prefix: str

    def mismatch(self, one: TensorTrace, other: TensorTrace) -> FirstMismatch | None:
        # What is computed after a tap that does not repeat may depend on it.
        points, follows_noise = [], False
        for point in one.points:
            follows_noise |= self.noise.is_noisy(point.name)
            points.append(point._replace(is_noisy=point.is_noisy or follows_noise))
        return Comparison(replace(one, points=points), other, self.noise).mismatch(self.prefix)


def compare(
    panel: DeviceSet,
    runs: Sequence[TensorTrace],
    kernels: Kernels,
    prefix: str,
    suspects: Set[int] = frozenset(),
) -> tuple[list[Tally], Comparator]:
    """A tally for each kind of device, the same on all ranks. `runs` are on the host."""
    comparator = Comparator(Tolerances(kernels), prefix)
    said = panel.world.gather(sorted({hash(tuple(sorted(run.fingerprints.tolist()))) for run in runs}))
    disputed = [ranks for ranks in panel.kinds if len({bits for r in ranks for bits in said[r]}) > 1]
    if not disputed:
        return [Tally(ranks=ranks) for ranks in panel.kinds], comparator

    _learn_noise(panel, runs, comparator.noise)
    own = []
    for ranks in disputed:
        for source in _shown(panel, ranks, suspects):
            theirs = TensorTrace.from_tree(panel.announce(source, runs[0].as_tree()))
            if panel.rank in ranks:
                own.append(astuple(Record.of([comparator.mismatch(run, theirs) for run in runs])))
    records = panel.world.gather(own)
    is_blurred = panel.world.gather(bool(comparator.noise.uncomparable))
    tallies = [
        replace(
            tally({rank: [Record(*row) for row in records[rank]] for rank in ranks}, suspects),
            is_blurred=is_blurred[ranks[0]],
        )
        if ranks in disputed
        else Tally(ranks=ranks)
        for ranks in panel.kinds
    ]
    return tallies, comparator


def _learn_noise(panel: DeviceSet, runs: Sequence[TensorTrace], noise: Tolerances) -> None:
    """A tap is noisy if most devices of this kind disagree with themselves on it."""
    widest: dict[str, float] = {}
    for run in runs[1:]:
        for point, gap in Comparison(runs[0], run, noise).distances().items():
            widest[point] = max(gap, widest.get(point, 0))
    said = panel.world.gather(widest)
    alike = [said[rank] for rank in panel.own_kind]
    for point in {point for gaps in alike for point in gaps}:
        if usual := reached_by_most([gaps[point] for gaps in alike if point in gaps], len(alike)):
            noise.noisy.add(point)
            noise.widen({point: usual})


def _shown(panel: DeviceSet, ranks: Sequence[int], suspects: Set[int]) -> list[int]:
    """From as many nodes as possible, since a node's devices may share a fault."""
    group_ranks: dict[int, int] = {}
    taken: Counter[str] = Counter()
    for rank in ranks:
        group_ranks[rank] = taken[panel.devices[rank].node]
        taken[panel.devices[rank].node] += 1
    return sorted(ranks, key=lambda rank: (group_ranks[rank], rank in suspects))[:_MOST_SHOWN]
