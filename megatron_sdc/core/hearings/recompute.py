"""A forward and its recomputation ran on the same team, so only that team's ranks need telling apart."""

from megatron_sdc.checks.recompute_audit import RecomputeAudit
from megatron_sdc.core.hearings import gather_mismatches
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.suspects import trace
from megatron_sdc.verdict.types import Attribution


class RecomputeHearing:
    def __init__(self, check: RecomputeAudit) -> None:
        found = gather_mismatches(check.peers.world, check.mismatch())
        self.attributions: list[Attribution] = []
        self.is_widespread = False
        """Most devices of a stage have just differed."""
        self.is_rounding = False
        """Most have by now differed, by no more than rounding."""
        self.is_finite = not any(check.peers.world.gather(check.departs_by_nan_or_inf()).values())
        for stage in check.peers.layout.stages:
            mp_groups = {
                mp_group: {rank: found[rank] for rank in mp_group if rank in found} for mp_group in stage
            }
            suspect_sets = [
                trace(mismatches, mp_group) for mp_group, mismatches in mp_groups.items() if mismatches
            ]
            for suspects in suspect_sets:
                self.attributions += judge.wrong_once(check.name, suspects, "a forward or its recomputation")
                check.unsteady.update(suspects.ranks if suspects.size.is_small else ())
            ranks = {rank for mp_group in stage for rank in mp_group}
            self.is_widespread |= 2 * sum(len(suspects.ranks) for suspects in suspect_sets) > len(ranks)
            self.is_rounding |= 2 * len(check.unsteady & ranks) > len(ranks)
