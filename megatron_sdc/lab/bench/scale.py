"""The real layout, ring and vote code in a simulated cluster: who is named, and what a healthy step costs.

The transport and the replayed arithmetic are simulated. So no time here includes a network or a GPU.
"""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.bench.scale_audit import Simulation
from megatron_sdc.lab.bench.scale_cluster import SCENARIOS, Cluster, Scenario
from megatron_sdc.lab.bench.scale_step import HealthySteps
from megatron_sdc.verdict.types import Verdict

RANKS = 16_384
FEW_RANKS = 64
FAULTY_SHARE = 0.01
LAYOUTS = ((1, 1), (8, 4))
"""The tensor-parallel size and the pipeline size of each layout."""
# Below this, 1% of the ranks is less than the largest scenario's one row of nodes.
_RANKS_COME_IN = 4096
_MOST_RANKS = 262_144
_ROUNDS = 41
_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class Naming:
    """The ranks that were named in one scenario, beside those that were faulty."""

    layout: str
    scenario: str
    struck: frozenset[int]
    """The ranks that gave a wrong result."""
    named: dict[Verdict, list[int]]
    """The ranks that each incident names, by its verdict."""
    gathered_bytes: int
    """The size of the largest gather, as each rank receives it."""
    seconds: float

    @property
    def blamed(self) -> set[int]:
        return {rank for v in (Verdict.HARDWARE, Verdict.TRANSIENT) for rank in self.named.get(v, ())}


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """The cost of one rank's healthy step. Each pair is for the small cluster and the large one."""

    layout: str
    bytes: tuple[int, ...]
    calls: tuple[int, ...]
    time_ratios: list[float]
    """The quartiles of the large cluster's time over the small one's, in rounds that alternate."""


def name_the_faulty(cluster: Cluster, scenario: Scenario, seed: int = 0) -> Naming:
    faults = scenario.faults(cluster, FAULTY_SHARE, seed)
    simulation = Simulation(cluster, faults, are_alike=scenario.are_alike, seed=seed)
    incidents = simulation.incidents()
    return Naming(
        layout=str(cluster),
        scenario=scenario.name,
        struck=frozenset(simulation.struck),
        named={incident.verdict: incident.ranks for incident in incidents},
        gathered_bytes=simulation.world.most_bytes,
        seconds=simulation.seconds,
    )


def cost_of_a_step(cluster: Cluster) -> StepCost:
    pair = [HealthySteps(Cluster(FEW_RANKS, cluster.tensor, cluster.pipeline)), HealthySteps(cluster)]
    for steps in pair:
        steps.run(_STEPS)
        steps.wire.calls = steps.wire.bytes = 0

    def seconds(steps: HealthySteps) -> float:
        started = time.perf_counter()
        steps.run(_STEPS)
        return time.perf_counter() - started

    rounds = [list(map(seconds, pair)) for _ in range(_ROUNDS)]
    return StepCost(
        layout=str(cluster),
        bytes=tuple(steps.wire.bytes // (_ROUNDS * _STEPS) for steps in pair),
        calls=tuple(steps.wire.calls // (_ROUNDS * _STEPS) for steps in pair),
        time_ratios=statistics.quantiles(large / small for small, large in rounds),
    )


def measure(ranks: int = RANKS, seed: int = 0) -> tuple[list[Naming], list[StepCost]]:
    if ranks % _RANKS_COME_IN or not 0 < ranks <= _MOST_RANKS:
        raise SDCError(f"the ranks must be a multiple of {_RANKS_COME_IN}, up to {_MOST_RANKS}, not {ranks}")
    clusters = [Cluster(ranks, *sizes) for sizes in LAYOUTS]
    namings = [name_the_faulty(cluster, scenario, seed) for cluster in clusters for scenario in SCENARIOS]
    return namings, [cost_of_a_step(cluster) for cluster in clusters]


def _print_table(*rows: Sequence[object]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _naming_row(naming: Naming) -> Sequence[object]:
    return (
        naming.layout,
        naming.scenario,
        len(naming.struck),
        len(naming.blamed & naming.struck),
        len(naming.blamed - naming.struck),
        ", ".join(naming.named),
        f"{naming.gathered_bytes / 2**20:.0f} MiB",
        f"{naming.seconds:.1f} s",
    )


def _cost_row(cost: StepCost) -> Sequence[object]:
    low, median, high = cost.time_ratios
    return (
        cost.layout,
        "{:,} / {:,}".format(*cost.bytes),
        "{} / {}".format(*cost.calls),
        f"{median:.2f} ({low:.2f} to {high:.2f})",
    )


def main() -> int:
    """Prints both tables. Returns 1 if a healthy rank was named, or a step sends more with more ranks."""
    print(f"{RANKS:,} ranks, up to {FAULTY_SHARE:.0%} faulty. Transport and arithmetic are simulated.\n")
    namings, costs = measure(RANKS)
    _print_table(
        ("layout", "faults", "faulty", "named", "healthy named", "verdicts", "gathered", "judged in"),
        *map(_naming_row, namings),
    )
    print(f"\nOne rank's healthy step, at {FEW_RANKS} ranks / at {RANKS:,}:\n")
    _print_table(("layout", "bytes sent", "calls", "ratio of time (quartiles)"), *map(_cost_row, costs))
    names_the_healthy = any(naming.blamed - naming.struck for naming in namings)
    sends_more = any(len(set(cost.bytes)) > 1 for cost in costs)
    return int(names_the_healthy or sends_more)
