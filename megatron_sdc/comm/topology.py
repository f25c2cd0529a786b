"""Which ranks work together, and which can redo each other's work."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from megatron_sdc.errors import SDCError

type Team = tuple[int, ...]
"""The ranks that a layer's collectives join: its tensor, context and expert groups. They replay together."""
type Circle = tuple[Team, ...]
"""Teams that can redo each other's work, seat by seat."""

_VOTERS = 3


@dataclass(frozen=True)
class Layout:
    stages: tuple[Circle, ...]
    """For each pipeline stage, its team in each replica."""

    @staticmethod
    def of(stages: Sequence[int], partners: Sequence[Sequence[int]]) -> "Layout":
        """From each rank's stage, and the first rank of each of the groups that its layers use."""
        leaders = list(range(len(stages)))

        def leader(rank: int) -> int:
            while leaders[rank] != rank:
                rank = leaders[rank]
            return rank

        for rank, others in enumerate(partners):
            for other in others:
                low, high = sorted((leader(rank), leader(other)))
                leaders[high] = low
        mp_groups: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, stage in enumerate(stages):
            mp_groups[stage][leader(rank)].append(rank)
        layout = Layout(tuple(tuple(map(tuple, mp_groups[stage].values())) for stage in sorted(mp_groups)))
        if len({(len(stage), len(mp_group)) for stage in layout.stages for mp_group in stage}) > 1:
            raise SDCError("--sdc needs the same parallel groups on every pipeline stage")
        return layout

    @property
    def replicas(self) -> int:
        return len(self.stages[0])

    @property
    def mp_group_size(self) -> int:
        return len(self.stages[0][0])

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """Each rank's stage and replica."""
        return {
            rank: (stage, replica)
            for stage, mp_groups in enumerate(self.stages)
            for replica, mp_group in enumerate(mp_groups)
            for rank in mp_group
        }

    def counterpart(self, rank: int, other: int) -> int:
        """The rank that does the same as `rank`, in the replica of `other`."""
        stage, replica = self.places[rank]
        return self.stages[stage][self.places[other][1]][self.stages[stage][replica].index(rank)]

    def stage_ranks(self, stage: int) -> list[int]:
        return [rank for mp_group in self.stages[stage] for rank in mp_group]

    def are_most_of_a_stage(self, ranks: Collection[int]) -> bool:
        """Whether more than half of the ranks that run the same layers are among these."""
        counts = Counter(self.places[rank][0] for rank in ranks)
        return 2 * max(counts.values(), default=0) > self.replicas * self.mp_group_size

    def shard_rings(self) -> tuple[Circle, ...]:
        """Single ranks that run each other's linears: a team, or if that is too few to vote, a stage."""
        groups: Sequence[Sequence[int]] = [mp_group for stage in self.stages for mp_group in stage]
        if self.mp_group_size < _VOTERS:
            groups = [self.stage_ranks(stage) for stage in range(len(self.stages))]
        return tuple(tuple((rank,) for rank in group) for group in groups)


# NCCL keeps buffers for every peer that a rank has ever talked to, so the peers are few and fixed.
PEERS = 3


def on_same_node(offset: int, rings: Sequence[Sequence[str]]) -> int:
    """How many ranks have the peer at this distance on their own node."""
    return sum(node == nodes[(i + offset) % len(nodes)] for nodes in rings for i, node in enumerate(nodes))


def ring_offsets(*rings: Sequence[str]) -> list[int]:
    """Distances around rings of one size, given each rank's node, that leave the node where possible."""
    size = len(rings[0])
    per_node = max(count for nodes in rings for count in Counter(nodes).values())
    # The first three reach three different nodes, and share no divisor, so they connect the whole ring.
    wishes = [per_node, 2 * per_node + 1, 3 * per_node + 2]
    wishes += [per_node + 1, per_node - 1, per_node + 2, 1, 2, 3]
    offsets = [offset for offset in dict.fromkeys(wish % size for wish in wishes) if offset]
    offsets.sort(key=lambda offset: on_same_node(offset, rings))
    return offsets[:PEERS]
