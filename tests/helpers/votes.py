"""Made-up replay results and attributions."""

import itertools

from megatron_sdc.comm.topology import ring_offsets
from megatron_sdc.verdict.types import Attribution, Verdict
from megatron_sdc.verdict.votes import ReplayResult


def results_in_ring(size, result, per_node=1):
    """Returns the results of all replays in a ring, where `result(origin, device, run)` gives each one."""
    offsets = ring_offsets([str(rank // per_node) for rank in range(size)])
    results = []
    for origin in range(size):
        results.append(ReplayResult(origin, origin, result(origin, origin, 0), is_original=True))
        for offset, run in itertools.product((0, *offsets), (1, 2)):
            device = (origin + offset) % size
            results.append(ReplayResult(origin, device, result(origin, device, run)))
    return results


def outcomes(attributions):
    """Returns each attribution's verdict and ranks, sorted."""
    return sorted((str(attribution.verdict), attribution.ranks) for attribution in attributions)


def one_off(rank, check="gradient"):
    """Returns a `transient` attribution that names one rank."""
    return Attribution(verdict=Verdict.TRANSIENT, check=check, reason="", ranks=(rank,))
