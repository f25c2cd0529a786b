"""A gradient reduction that missed its checksum."""

import torch.distributed as dist

from megatron_sdc.checks.collective import CollectiveCheck
from megatron_sdc.checks.replay.tolerance import MARGIN
from megatron_sdc.core.hearings import gather_by_group
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.verdict import state
from megatron_sdc.verdict.types import Attribution
from megatron_sdc.verdict.votes import reached_by_most

_MOST_SLACK = 64


def hear_reduction(
    check: CollectiveCheck, step: int, outcome: Outcome, reporter: Reporter, *, observe: bool
) -> list[Attribution]:
    ranks_of = {group: tuple(dist.get_process_group_ranks(group)) for group in check.groups}
    own = [(ranks_of[group], (float(gap), check.slack[group])) for group, gap in check.groups.items()]
    attributions, wider = [], {}
    for ranks, found in gather_by_group(check.peers.world, own):
        if not (receivers := [rank for rank, (gap, _) in found if gap > 1]):
            continue
        attributions.append(state.damaged_sum(check.name, receivers, ranks))
        # Rounding shows on most ranks of a group. A miss on a few is damage, however small.
        # Dense and expert gradients may be reduced among the same ranks. Then a rank's larger gap counts.
        gaps = dict(sorted((rank, gap * slack) for rank, (gap, slack) in found)).values()
        room = MARGIN * (reached_by_most(gaps, len(gaps)) or 0)
        if max(gaps) <= min(room, _MOST_SLACK):
            wider[ranks] = room
    if len(wider) < len(attributions):
        return attributions
    # A near miss that comes back is how these groups' reductions round.
    if observe or check in outcome.held:
        outcome.held.pop(check, None)
        check.slack |= {group: wider[ranks] for group, ranks in ranks_of.items() if ranks in wider}
        text = f"The gradient reduction of {len(wider)} group(s) rounds more than expected."
        reporter.notice(step, check.name, f"{text} Their tolerance is raised.")
    else:
        outcome.held[check], outcome.is_void = attributions, True
    return []
