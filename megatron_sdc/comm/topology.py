"""Which ranks work together, and which can redo each other's work.

The ranks that a layer's collectives join form a model-parallel group. The groups that hold the same layers,
one in each replica, form a replica ring. A group's peers are the groups at a few fixed offsets around its
ring, and each of their ranks redoes the work of the rank at the same position in the group.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from megatron_sdc.errors import SDCError
from megatron_sdc.verdict.votes import connected_components, is_majority

type MPGroup = tuple[int, ...]
"""A model-parallel group: the ranks that tensor, context and expert collectives join. It replays as one."""
type ReplicaRing = tuple[MPGroup, ...]
"""The model-parallel groups that can redo each other's work."""

# It takes three devices for two to outvote one.
MIN_VOTERS = 3
# NCCL keeps buffers for every rank that a rank has ever talked to, so the peers are few and fixed.
_MAX_PEERS = 3


def attention_needs_own_peers(replicas: int, attention_replicas: int) -> bool:
    """Returns whether whole layers have too few replicas for a vote, and their attention has more."""
    return replicas < min(attention_replicas, MIN_VOTERS)


@dataclass(frozen=True)
class Layout:
    """The job's ranks, arranged by pipeline stage, replica and position in the model-parallel group.

    A replica has one model-parallel group on each stage. Expert parallelism joins several of Megatron's
    data-parallel ranks into one group, so it leaves fewer replicas than the data-parallel size.
    """

    stages: tuple[ReplicaRing, ...]
    """For each pipeline stage, its model-parallel group in each replica."""
    of_attention: "Layout | None" = None
    """The same ranks as only tensor and context parallelism join them, if attention needs its own peers."""

    @staticmethod
    def of(stages: Sequence[int], partners: Sequence[Sequence[int]]) -> "Layout":
        """Builds the layout from each rank's stage, and the first rank of each process group its layers use.

        Raises SDCError unless all stages have as many model-parallel groups, of one size.
        """
        links = ((rank, other) for rank, others in enumerate(partners) for other in others)
        first_rank_of = connected_components(range(len(stages)), links)
        mp_groups: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, stage in enumerate(stages):
            mp_groups[stage][first_rank_of[rank]].append(rank)
        rings = tuple(tuple(map(tuple, mp_groups[stage].values())) for stage in sorted(mp_groups))
        if len({(len(ring), len(mp_group)) for ring in rings for mp_group in ring}) > 1:
            raise SDCError("--sdc needs the same parallel groups on every pipeline stage")
        return Layout(rings)

    def with_attention(self, partners: Sequence[Sequence[int]]) -> "Layout":
        """Returns the layout with `of_attention`, from the first rank of each group that attention uses."""
        own = Layout.of([self.stage_and_replica[rank][0] for rank in range(len(partners))], partners)
        is_needed = attention_needs_own_peers(self.replicas, own.replicas)
        return replace(self, of_attention=own) if is_needed else self

    @property
    def replicas(self) -> int:
        """The number of replicas."""
        return len(self.stages[0])

    @property
    def mp_group_size(self) -> int:
        return len(self.stages[0][0])

    @property
    def can_name(self) -> bool:
        """Whether a test of one rank alone may convict it. Two lone replicas give no second proof."""
        return self.mp_group_size > 1 or self.replicas >= MIN_VOTERS

    @cached_property
    def stage_and_replica(self) -> dict[int, tuple[int, int]]:
        """Maps each rank to the numbers of its stage and its replica."""
        return {
            rank: (stage, replica)
            for stage, mp_groups in enumerate(self.stages)
            for replica, mp_group in enumerate(mp_groups)
            for rank in mp_group
        }

    def by_replica(self) -> list[tuple[MPGroup, ...]]:
        """Returns for each replica its model-parallel group in each pipeline stage."""
        return list(zip(*self.stages, strict=True))

    def counterpart(self, rank: int, other: int) -> int:
        """Returns the rank that does the same part of the work as `rank`, in the replica of `other`."""
        stage, replica = self.stage_and_replica[rank]
        _, other_replica = self.stage_and_replica[other]
        group_rank = self.stages[stage][replica].index(rank)
        return self.stages[stage][other_replica][group_rank]

    def neighbour(self, rank: int, distance: int) -> int:
        """Returns the rank in the same place of the stage that is so far ahead, around the end."""
        stage, replica = self.stage_and_replica[rank]
        group_rank = self.stages[stage][replica].index(rank)
        return self.stages[(stage + distance) % len(self.stages)][replica][group_rank]

    def first_of_replica(self, rank: int) -> int:
        return self.stages[0][self.stage_and_replica[rank][1]][0]

    def stage_ranks(self, stage: int) -> list[int]:
        """Returns the ranks of one pipeline stage, in all replicas."""
        return [rank for mp_group in self.stages[stage] for rank in mp_group]

    def are_most_of_a_stage(self, ranks: Collection[int]) -> bool:
        """Returns whether these ranks include a majority of the ranks of some pipeline stage."""
        counts = Counter(self.stage_and_replica[rank][0] for rank in ranks)
        return is_majority(max(counts.values(), default=0), self.replicas * self.mp_group_size)

    def shard_rings(self) -> tuple[ReplicaRing, ...]:
        """Returns rings of single ranks that can run each other's shards of a linear, with no collective.

        Each ring is one model-parallel group or, if that has too few ranks for a vote, one whole stage.
        """
        rings: Sequence[Sequence[int]]
        if self.mp_group_size >= MIN_VOTERS:
            rings = [mp_group for stage in self.stages for mp_group in stage]
        else:
            rings = [self.stage_ranks(stage) for stage in range(len(self.stages))]
        return tuple(tuple((rank,) for rank in ring) for ring in rings)


def count_on_same_node(offset: int, rings: Sequence[Sequence[str]]) -> int:
    """Returns how many ranks share a node with their peer at this offset. A ring lists its ranks' nodes."""
    return sum(node == nodes[(i + offset) % len(nodes)] for nodes in rings for i, node in enumerate(nodes))


def ring_offsets(*rings: Sequence[str]) -> list[int]:
    """Chooses the offsets at which a rank's peers are, in rings of one size that list their ranks' nodes.

    Devices of one node may share a fault, so the offsets that leave the node most often come first.
    A ring of one rank has none.
    """
    size = len(rings[0])
    per_node = max(count for nodes in rings for count in Counter(nodes).values())
    # These reach three different nodes, and share no divisor, so they connect the whole ring.
    preferred = [per_node, 2 * per_node + 1, 3 * per_node + 2]
    # In a small ring, those wrap around onto each other or onto the rank's own node.
    fallbacks = [per_node + 1, per_node - 1, per_node + 2, 1, 2, 3]
    distinct = dict.fromkeys(offset % size for offset in preferred + fallbacks)
    offsets = [offset for offset in distinct if offset]
    offsets.sort(key=lambda offset: count_on_same_node(offset, rings))
    return offsets[:_MAX_PEERS]
