"""The fingerprint of a model's parameters, against Megatron's weight hash and against a plain copy."""

import itertools
import time
from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.kernels.fingerprint import derive_key, fingerprints
from megatron_sdc.lab.bench.sampling import Sample, estimate, orders
from megatron_sdc.lab.bench.suites import Effort, Record
from megatron_sdc.lab.bench.timing import Clock, barrier, mean_over_ranks

_LEAST_ROUNDS, _MOST_ROUNDS = 4, 100
# A GPU's calls are queued, so that the CPU prepares one while the device runs the one before.
_QUEUED_CALLS = 10


def compare_hashes(
    tensors: Sequence[Tensor], weight_hash: Callable[[], object], effort: Effort, world: Group
) -> Record:
    """Times all three on the same tensors, and returns their speeds. All ranks call it together."""
    size = sum(tensor.nbytes for tensor in tensors)
    keys = map(derive_key, itertools.count())
    source, target = (torch.ones(size, dtype=torch.uint8, device=world.device) for _ in range(2))
    queued = _QUEUED_CALLS if world.device.type == "cuda" else 1
    methods: dict[str, tuple[Callable[[], object], int]] = {
        "fingerprint": (lambda: fingerprints(tensors, next(keys)), queued),
        "weight_hash": (weight_hash, 1),
        "copy": (lambda: target.copy_(source), queued),
    }
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for call, _ in methods.values():
        call()
    deadline = time.monotonic() + effort.seconds
    for rounds, order in enumerate(orders(list(methods)), 1):
        for name in order:
            call, times = methods[name]
            clock = Clock(world.device)
            barrier(world)
            clock.mark()
            for _ in range(times):
                call()
            clock.mark()
            seconds[name] += mean_over_ranks(world, [clock.laps()[0] / times])
        is_late = not effort.rounds and world.all_reduce_max(torch.tensor(int(time.monotonic() >= deadline)))
        if rounds >= _LEAST_ROUNDS and (is_late or rounds >= (effort.rounds or _MOST_ROUNDS)):
            break

    def speed_against(method: str) -> dict[str, float]:
        pairs = zip(seconds[method], seconds["fingerprint"], strict=True)
        ratio = estimate([Sample(index, 1, *pair) for index, pair in enumerate(pairs)])
        return {"ratio": ratio.share, "margin": ratio.margin}

    return {
        "tensors": len(tensors),
        "bytes": size,
        "rounds": rounds,
        "seconds": {name: fmean(times) for name, times in seconds.items()},
        "speed_against": {method: speed_against(method) for method in ("weight_hash", "copy")},
    }
