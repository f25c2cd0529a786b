"""All devices have done the same work several times. Which runs depart from what most devices got?

Sketches are too large for every rank to see every other's. So a few devices of each kind show one run,
and all compare their own runs with those.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import astuple, dataclass, replace

from megatron_sdc.checks.noise import Noise
from megatron_sdc.checks.readings import Comparison, Readings
from megatron_sdc.diagnosis.decision import Record, Tally, tally
from megatron_sdc.diagnosis.panel import Panel
from megatron_sdc.job import Kernels
from megatron_sdc.verdict.blame import Departure
from megatron_sdc.verdict.votes import reached_by_most

_MOST_SHOWN = 7


@dataclass(frozen=True)
class Yardstick:
    noise: Noise
    prefix: str

    def departure(self, one: Readings, other: Readings) -> Departure | None:
        # What is computed after a tap that does not repeat may depend on it.
        taps, follows_noise = [], False
        for tap in one.taps:
            follows_noise |= self.noise.is_noisy(tap.name)
            taps.append(tap._replace(is_noisy=tap.is_noisy or follows_noise))
        return Comparison(replace(one, taps=taps), other, self.noise).departure(self.prefix)


def compare(
    panel: Panel, runs: Sequence[Readings], kernels: Kernels, prefix: str, suspects: Set[int] = frozenset()
) -> tuple[list[Tally], Yardstick]:
    """A tally for each kind of device, the same on all ranks. `runs` are on the host."""
    yardstick = Yardstick(Noise(kernels), prefix)
    said = panel.world.gather(sorted({hash(tuple(sorted(run.fingerprints.tolist()))) for run in runs}))
    disputed = [ranks for ranks in panel.kinds if len({bits for r in ranks for bits in said[r]}) > 1]
    if not disputed:
        return [Tally(ranks=ranks) for ranks in panel.kinds], yardstick

    _learn_noise(panel, runs, yardstick.noise)
    own = []
    for ranks in disputed:
        for source in _shown(panel, ranks, suspects):
            theirs = Readings.from_tree(panel.announce(source, runs[0].as_tree()))
            if panel.rank in ranks:
                own.append(astuple(Record.of([yardstick.departure(run, theirs) for run in runs])))
    records = panel.world.gather(own)
    is_blurred = panel.world.gather(bool(yardstick.noise.useless))
    tallies = [
        replace(
            tally({rank: [Record(*row) for row in records[rank]] for rank in ranks}, suspects),
            is_blurred=is_blurred[ranks[0]],
        )
        if ranks in disputed
        else Tally(ranks=ranks)
        for ranks in panel.kinds
    ]
    return tallies, yardstick


def _learn_noise(panel: Panel, runs: Sequence[Readings], noise: Noise) -> None:
    """A tap is noisy if most devices of this kind disagree with themselves on it."""
    widest: dict[str, float] = {}
    for run in runs[1:]:
        for tap, gap in Comparison(runs[0], run, noise).distances().items():
            widest[tap] = max(gap, widest.get(tap, 0))
    said = panel.world.gather(widest)
    alike = [said[rank] for rank in panel.own_kind]
    for tap in {tap for gaps in alike for tap in gaps}:
        if usual := reached_by_most([gaps[tap] for gaps in alike if tap in gaps], len(alike)):
            noise.noisy.add(tap)
            noise.widen({tap: usual})


def _shown(panel: Panel, ranks: Sequence[int], suspects: Set[int]) -> list[int]:
    """From as many nodes as possible, since a node's devices may share a fault."""
    seats: dict[int, int] = {}
    taken: Counter[str] = Counter()
    for rank in ranks:
        seats[rank] = taken[panel.devices[rank].node]
        taken[panel.devices[rank].node] += 1
    return sorted(ranks, key=lambda rank: (seats[rank], rank in suspects))[:_MOST_SHOWN]
