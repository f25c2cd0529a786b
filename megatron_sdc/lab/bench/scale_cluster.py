"""A simulated cluster: its layouts, and where and how its devices fail."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from megatron_sdc.comm.ring import Peers
from megatron_sdc.comm.topology import Layout
from megatron_sdc.formats.identity import Identity

RANKS_PER_NODE = 8
_NODES_IN_A_RACK = 5


class FaultKind(Enum):
    PERMANENT = auto()
    INTERMITTENT = auto()
    """The device is wrong on half of its runs."""
    ONE_OFF = auto()
    """The device is wrong in its training work, and in no replay."""


@dataclass(frozen=True)
class Cluster:
    """A cluster whose ranks are numbered in Megatron's default order: tensor, then data, then pipeline."""

    ranks: int
    tensor: int = 1
    pipeline: int = 1

    def __str__(self) -> str:
        sizes = {"TP": self.tensor, "PP": self.pipeline, "DP": self.layout.replicas}
        return " x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1)

    @cached_property
    def layout(self) -> Layout:
        ranks = range(self.ranks)
        per_stage = self.ranks // self.pipeline
        return Layout.of([r // per_stage for r in ranks], [[r - r % self.tensor] for r in ranks])

    @cached_property
    def devices(self) -> list[Identity]:
        return [Identity(f"node{r // RANKS_PER_NODE}", f"GPU-{r:036}", "") for r in range(self.ranks)]

    @cached_property
    def nodes(self) -> list[str]:
        return [device.node for device in self.devices]

    @cached_property
    def peers(self) -> Peers:
        """Returns rank 0's peers, with no transport."""
        world: Any = SimpleNamespace(rank=0)
        return Peers(self.layout, world, self.nodes)


type Placement = Callable[[Cluster, int, random.Random], list[int]]
"""A placement chooses the faulty ranks, up to the number that it is given."""


def scattered(cluster: Cluster, most: int, chance: random.Random) -> list[int]:
    return chance.sample(range(cluster.ranks), most)


def whole_nodes(cluster: Cluster, most: int, chance: random.Random) -> list[int]:
    firsts = chance.sample(range(0, cluster.ranks, RANKS_PER_NODE), most // RANKS_PER_NODE)
    return [first + local_rank for first in firsts for local_rank in range(RANKS_PER_NODE)]


def racks(cluster: Cluster, most: int, chance: random.Random) -> list[int]:
    """Chooses rows of nodes that cut one ring into equal parts.

    Each row is so long that no work is seen from both of its sides.
    """
    size = _NODES_IN_A_RACK * RANKS_PER_NODE
    count = most // size
    nodes = cluster.ranks // cluster.pipeline // RANKS_PER_NODE
    firsts = [rack * nodes // count * RANKS_PER_NODE for rack in range(count)]
    return [first + offset for first in firsts for offset in range(size)]


def ring_neighbours(cluster: Cluster, most: int, chance: random.Random) -> list[int]:
    """Chooses the ring neighbours of some healthy ranks: every device that redoes their work."""
    offsets = cluster.peers.replicas.offsets
    chosen = []
    for rank in scattered(cluster, most // len(offsets), chance):
        stage, replica = cluster.layout.stage_and_replica[rank]
        mp_groups = cluster.layout.stages[stage]
        chosen += [
            cluster.layout.counterpart(rank, mp_groups[(replica + o) % len(mp_groups)][0]) for o in offsets
        ]
    return chosen


@dataclass(frozen=True)
class Scenario:
    name: str
    place: Placement
    kinds: tuple[FaultKind, ...] = (FaultKind.PERMANENT,)
    are_alike: bool = False
    """Whether all faulty devices give the same wrong answer."""

    def faults(self, cluster: Cluster, share: float, seed: int) -> Mapping[int, FaultKind]:
        chosen = self.place(cluster, int(share * cluster.ranks), random.Random(seed))
        return {rank: self.kinds[index % len(self.kinds)] for index, rank in enumerate(chosen)}


SCENARIOS = (
    Scenario("scattered, permanent", scattered),
    Scenario("scattered, one-off", scattered, (FaultKind.ONE_OFF,)),
    Scenario("scattered, all kinds", scattered, tuple(FaultKind)),
    Scenario("whole nodes, alike", whole_nodes, are_alike=True),
    Scenario("five nodes in a row", racks),
    Scenario("ring neighbours, alike", ring_neighbours, are_alike=True),
    Scenario("the same, intermittent", ring_neighbours, (FaultKind.INTERMITTENT,), are_alike=True),
)
