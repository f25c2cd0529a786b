"""Each rank's slice of the update, redone by itself and by its peers."""

from dataclasses import replace

from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.core.hearings.audit import REPEATS
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.types import Attribution
from megatron_sdc.verdict.votes import ReplayResult

_AS_CLAIMED = 0


def hear_slices(check: OptimizerCheck) -> list[Attribution] | None:
    """None if most devices miss their own update, so that the redo itself is in doubt."""
    ring, world = check.ring, check.peers.world
    own = [(ring.neighbour(-check.offset), bool(check.disputed))]
    for distance in (0, *ring.offsets):
        buffer = check.send(distance)
        own += [(ring.neighbour(-distance), bool(check.disputes(buffer))) for _ in range(REPEATS)]
    said = world.gather([check.shard, own])
    attributions: list[Attribution] = []
    for replica_ring in ring.replica_rings:
        for group_ranks in zip(*replica_ring, strict=True):
            holders = dict.fromkeys(rank for rank in group_ranks if said[rank][0])
            trials = [
                ReplayResult(rank, rank, _AS_CLAIMED, said[rank][0], is_original=True) for rank in holders
            ]
            trials += [
                ReplayResult(origin, device, int(differs), said[origin][0])
                for device in group_ranks
                for origin, differs in said[device][1]
                if origin in holders
            ]
            unfaithful = {trial.origin for trial in trials if trial.origin == trial.device and trial.result}
            if 2 * len(unfaithful) > len(group_ranks) and (
                len(group_ranks) > 1 or not check.has_passed_a_slice
            ):
                return None
            attributions += judge.judge_replays(check.name, trials)
    return [
        replace(attribution, reason=f"In the optimizer's kernel: {attribution.reason}")
        for attribution in attributions
    ]
