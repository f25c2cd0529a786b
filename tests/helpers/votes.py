"""Made-up trials and rulings."""

import itertools

from megatron_sdc.peers.offsets import ring_offsets
from megatron_sdc.verdict.rulings import Ruling, Verdict
from megatron_sdc.verdict.votes import Trial


def hearing(size, result, per_node=1):
    """The trials of a cross-examination, where `result(origin, device, run)` says what each gave."""
    offsets = ring_offsets([str(rank // per_node) for rank in range(size)])
    trials = []
    for origin in range(size):
        trials.append(Trial(origin, origin, result(origin, origin, 0), is_original=True))
        for offset, run in itertools.product((0, *offsets), (1, 2)):
            device = (origin + offset) % size
            trials.append(Trial(origin, device, result(origin, device, run)))
    return trials


def outcomes(rulings):
    return sorted((str(ruling.verdict), ruling.ranks) for ruling in rulings)


def one_off(rank, check="gradient"):
    return Ruling(verdict=Verdict.TRANSIENT, check=check, reason="", ranks=(rank,))
