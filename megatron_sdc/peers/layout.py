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
        teams: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, stage in enumerate(stages):
            teams[stage][leader(rank)].append(rank)
        layout = Layout(tuple(tuple(map(tuple, teams[stage].values())) for stage in sorted(teams)))
        if len({(len(stage), len(team)) for stage in layout.stages for team in stage}) > 1:
            raise SDCError("--sdc needs the same parallel groups on every pipeline stage")
        return layout

    @property
    def replicas(self) -> int:
        return len(self.stages[0])

    @property
    def team_size(self) -> int:
        return len(self.stages[0][0])

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """Each rank's stage and replica."""
        return {
            rank: (stage, replica)
            for stage, teams in enumerate(self.stages)
            for replica, team in enumerate(teams)
            for rank in team
        }

    def counterpart(self, rank: int, other: int) -> int:
        """The rank that does the same as `rank`, in the replica of `other`."""
        stage, replica = self.places[rank]
        return self.stages[stage][self.places[other][1]][self.stages[stage][replica].index(rank)]

    def stage_ranks(self, stage: int) -> list[int]:
        return [rank for team in self.stages[stage] for rank in team]

    def are_most_of_a_stage(self, ranks: Collection[int]) -> bool:
        """Whether more than half of the ranks that run the same layers are among these."""
        counts = Counter(self.places[rank][0] for rank in ranks)
        return 2 * max(counts.values(), default=0) > self.replicas * self.team_size

    def shard_circles(self) -> tuple[Circle, ...]:
        """Single ranks that run each other's linears: a team, or if that is too few to vote, a stage."""
        groups: Sequence[Sequence[int]] = [team for stage in self.stages for team in stage]
        if self.team_size < _VOTERS:
            groups = [self.stage_ranks(stage) for stage in range(len(self.stages))]
        return tuple(tuple((rank,) for rank in group) for group in groups)
