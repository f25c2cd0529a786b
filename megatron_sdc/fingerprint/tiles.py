"""Sums over tiles of the optimizer's shards: all that the update guard needs, from one pass over them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_sdc.optimizer import Shard

TILE = 1024
PUBLISHED_EPSILON = 1e-8
WEIGHTS, MAGNITUDES, STEPS, SQUARED_STEPS, SQUARED_RATIOS = range(5)
"""The columns. A step is what the moments say was subtracted from a weight, over `rate`. A ratio is the
same without bias correction."""


def tile_counts(shards: Sequence[Shard]) -> list[int]:
    return [-(-len(shard.master) // TILE) for shard in shards]


@functools.lru_cache(maxsize=1)
def tile_owners(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """For each tile, the number of its shard."""
    return torch.repeat_interleave(torch.tensor(counts)).to(device)


def tile_sums(shards: Sequence[Shard]) -> Tensor:
    """A row for each tile, shard after shard."""
    if shards[0].master.is_cuda:
        from megatron_sdc.fingerprint import tile_kernel

        return tile_kernel.tile_sums(shards)
    return torch.cat([_sums(shard) for shard in shards])


def _sums(shard: Shard) -> Tensor:
    size = len(shard.master)
    values = torch.zeros(5, size + -size % TILE)
    weights, magnitudes, steps, squared_steps, squared_ratios = values[:, :size]
    weights.copy_(shard.master)
    torch.abs(weights, out=magnitudes)
    if shard.first is not None:
        steps.copy_(shard.first)
        squared_ratios.copy_(shard.first)
        if shard.second is not None:
            root = shard.second.sqrt()
            steps /= root * shard.coefficients.unbias + shard.coefficients.epsilon
            squared_ratios /= root + PUBLISHED_EPSILON
        torch.square(steps, out=squared_steps)
        squared_ratios.square_()
    return values.view(5, -1, TILE).sum(2).t()
