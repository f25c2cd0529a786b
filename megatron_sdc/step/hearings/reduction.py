"""A gradient reduction that missed its checksum."""

from collections import defaultdict

import torch.distributed as dist

from megatron_sdc.checks.collective import CollectiveCheck
from megatron_sdc.checks.noise import MARGIN
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.step.outcome import Outcome
from megatron_sdc.verdict import state
from megatron_sdc.verdict.rulings import Ruling

_MOST_SLACK = 64


def hear_reduction(
    check: CollectiveCheck, step: int, outcome: Outcome, reporter: Reporter, *, observe: bool
) -> list[Ruling]:
    own = [
        (dist.get_process_group_ranks(group), float(gap)) for group, gap in check.groups.items() if gap > 1
    ]
    receivers: dict[tuple[int, ...], list[int]] = defaultdict(list)
    widest = 0.0
    for rank, rows in check.peers.world.gather(own).items():
        for group, gap in rows:
            receivers[tuple(group)].append(rank)
            widest = max(widest, gap * check.slack)
    rulings = [state.damaged_sum(check.name, ranks, group) for group, ranks in receivers.items()]
    if widest > _MOST_SLACK:
        return rulings
    # A near miss that comes back is how this job's reductions round.
    if observe or check in outcome.held:
        outcome.held.pop(check, None)
        check.slack = MARGIN * widest
        reporter.notice(
            step, check.name, "The gradient reduction rounds more than expected. Its tolerance is raised."
        )
    else:
        outcome.held[check], outcome.is_void = rulings, True
    return []
