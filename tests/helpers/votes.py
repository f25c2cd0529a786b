"""Made-up trials and rulings."""

import itertools

from megatron_sdc.comm.topology import ring_offsets
from megatron_sdc.verdict.types import Attribution, Verdict
from megatron_sdc.verdict.votes import ReplayResult


def hearing(size, result, per_node=1):
    """The trials of a cross-examination, where `result(origin, device, run)` says what each gave."""
    offsets = ring_offsets([str(rank // per_node) for rank in range(size)])
    trials = []
    for origin in range(size):
        trials.append(ReplayResult(origin, origin, result(origin, origin, 0), is_original=True))
        for offset, run in itertools.product((0, *offsets), (1, 2)):
            device = (origin + offset) % size
            trials.append(ReplayResult(origin, device, result(origin, device, run)))
    return trials


def outcomes(attributions):
    return sorted((str(attribution.verdict), attribution.ranks) for attribution in attributions)


def one_off(rank, check="gradient"):
    return Attribution(verdict=Verdict.TRANSIENT, check=check, reason="", ranks=(rank,))
