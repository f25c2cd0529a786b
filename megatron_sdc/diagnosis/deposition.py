"""What the job's own devices make of an exhibit: each rank runs its own, and so does a neighbour."""

import contextlib
from dataclasses import dataclass

import torch

from megatron_sdc.checks.base import Check
from megatron_sdc.checks.noise import Noise
from megatron_sdc.checks.readings import Readings
from megatron_sdc.diagnosis import bundle
from megatron_sdc.diagnosis.comparison import Yardstick
from megatron_sdc.diagnosis.exhibit import Exhibit, run
from megatron_sdc.peers.parcel import pack, unpack

_REPEATS = 2
# A parcel is padded, received and unpacked.
_COPIES_IN_TRANSIT = 3


@dataclass(frozen=True)
class Result:
    rank: int
    readings: Readings
    is_original: bool = False


def depose(check: Check, exhibit: Exhibit | None, key: int) -> list[Result] | None:
    """None on all ranks, if any has no exhibit, or one that is too large."""
    job, ring, world = check.job, check.peers.shards, check.peers.world
    parcel = None
    if exhibit:
        with contextlib.suppress(Exception):
            parcel = pack(exhibit.operands, job.device)
    size = int(world.maximum(torch.tensor([bundle.MOST_BYTES + 1 if parcel is None else len(parcel)])))
    if size > bundle.MOST_BYTES or exhibit is None:
        return None
    try:
        # A rank that ran out of memory in the middle of the exchange would leave its neighbours waiting.
        torch.empty(_COPIES_IN_TRANSIT * size, dtype=torch.uint8, device=job.device)
    except RuntimeError:
        parcel = None

    results = []
    for offset in dict.fromkeys((0, ring.audit_offsets[0])):
        if (received := ring.shift(parcel, offset, channel=f"evidence {key} {exhibit.form}")) is None:
            return None
        answer = pack([], job.device)
        with contextlib.suppress(Exception):
            runs = [run(job, exhibit.form, exhibit.part, unpack(received), key) for _ in range(_REPEATS)]
            answer = pack([readings.as_tree() for readings in runs], job.device)
        del received
        returned = ring.shift(answer, -offset, channel="evidence results")
        assert returned is not None
        results += [Result(ring.neighbour(offset), Readings.from_tree(tree)) for tree in unpack(returned)]
    return results


def show_dispute(results: list[Result], noise: Noise) -> bool:
    return any(Yardstick(noise, "").departure(results[0].readings, other.readings) for other in results[1:])
