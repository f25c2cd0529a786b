"""A forward and its recomputation ran on the same team, so only that team's ranks need telling apart."""

from megatron_sdc.checks.recompute_audit import RecomputeAudit
from megatron_sdc.step.hearings import gather_departures
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.blame import trace
from megatron_sdc.verdict.rulings import Ruling


class RecomputeHearing:
    def __init__(self, check: RecomputeAudit) -> None:
        found = gather_departures(check.peers.world, check.departure())
        self.rulings: list[Ruling] = []
        self.is_widespread = False
        """Most devices of a stage have just differed."""
        self.is_rounding = False
        """Most have by now differed, by no more than rounding."""
        self.is_finite = not any(check.peers.world.gather(check.departs_by_nan_or_inf()).values())
        for stage in check.peers.layout.stages:
            teams = {team: {rank: found[rank] for rank in team if rank in found} for team in stage}
            blames = [trace(departures, team) for team, departures in teams.items() if departures]
            for blame in blames:
                self.rulings += judge.wrong_once(check.name, blame, "a forward or its recomputation")
                check.unsteady.update(blame.ranks if blame.size.is_small else ())
            ranks = {rank for team in stage for rank in team}
            self.is_widespread |= 2 * sum(len(blame.ranks) for blame in blames) > len(ranks)
            self.is_rounding |= 2 * len(check.unsteady & ranks) > len(ranks)
