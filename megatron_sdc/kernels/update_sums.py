"""Sums over tiles of the optimizer's shards: all that the update guard needs, from one pass over them."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_sdc.interfaces import Shard
from megatron_sdc.kernels import compiled

type Floats = NDArray[np.float32]

TILE = 1024
_BATCH = 48
PUBLISHED_EPSILON = 1e-8
WEIGHTS, MAGNITUDES, STEPS, SQUARED_STEPS, SQUARED_RATIOS = range(5)
"""The columns. A step is what the moments say was subtracted from a weight, over `rate`. A ratio is the
same without bias correction. A row is finite only if all of its tile's masters and moments are."""


def tile_counts(shards: Sequence[Shard]) -> list[int]:
    return [-(-shard.master.numel() // TILE) for shard in shards]


@functools.lru_cache(maxsize=1)
def tile_owners(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """For each tile, the number of its shard."""
    return torch.repeat_interleave(torch.tensor(counts)).to(device)


def places(shards: Sequence[Shard]) -> list[tuple[int, ...]]:
    """The addresses of each one's masters and two moments, 0 if absent, and its length."""
    return [
        (*[0 if t is None else t.data_ptr() for t in (s.master, s.exp_avg, s.exp_avg_sq)], s.master.numel())
        for s in shards
    ]


def divisors(shards: Sequence[Shard]) -> list[tuple[float, float]]:
    return [(shard.coefficients.unbias, shard.coefficients.epsilon) for shard in shards]


def tile_sums(shards: Sequence[Shard]) -> Tensor:
    """A row for each tile, shard after shard."""
    if shards[0].master.is_cuda:
        from megatron_sdc.kernels import update_sums_triton

        return update_sums_triton.tile_sums(shards)
    if loops := compiled.loops():
        sums = torch.empty(sum(tile_counts(shards)), 5, dtype=torch.float32)
        loops.tile_sums(np.array(places(shards)), np.array(divisors(shards), np.float32), sums.numpy())
        return sums
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.concatenate([_sums(*batch) for batch in _batches(shards)]))


def _batches(shards: Sequence[Shard]) -> Iterator[tuple[Floats, Floats]]:
    """Masters and moments in whole tiles, as many as fit in the cache, and each tile's two coefficients."""
    values, factors = np.empty((3, _BATCH * TILE), np.float32), np.empty((2, _BATCH, 1), np.float32)
    used = 0
    for shard in shards:
        arrays = [None if t is None else t.numpy() for t in (shard.master, shard.exp_avg, shard.exp_avg_sq)]
        start, size = 0, shard.master.numel()
        while start < size:
            length = min(size - start, (_BATCH - used) * TILE)
            tiles = -(-length // TILE)
            for row, array, absent in zip(values[:, used * TILE :], arrays, (0, 0, 1), strict=True):
                row[:length] = absent if array is None else array[start : start + length]
                row[length : tiles * TILE] = absent
            factors[:, used : used + tiles] = (
                [[[1]], [[0]]] if shard.exp_avg_sq is None else [[[c]] for c in shard.coefficients[2:4]]
            )
            start, used = start + length, used + tiles
            if used == _BATCH:
                yield values.reshape(3, -1, TILE), factors
                used = 0
    yield values.reshape(3, -1, TILE)[:, :used], factors[:, :used]


def _sums(values: Floats, factors: Floats) -> Floats:
    """It overwrites `values`."""
    (weights, firsts, seconds), (unbias, epsilon) = values, factors
    sums = np.empty((5, len(weights)), np.float32)
    sums[WEIGHTS] = torch.from_numpy(weights).sum(1).numpy()
    sums[MAGNITUDES] = np.einsum("tj->t", np.abs(weights, out=weights))
    roots = np.sqrt(seconds, out=seconds)
    steps = np.divide(
        firsts, np.add(np.multiply(roots, unbias, out=weights), epsilon, out=weights), out=weights
    )
    # An infinite second moment gives a step of zero, so it must show in another way.
    zeros = 0 * np.einsum("tj->t", roots)
    ratios = np.divide(firsts, np.add(roots, np.float32(PUBLISHED_EPSILON), out=roots), out=roots)
    sums[STEPS] = np.einsum("tj->t", steps)
    sums[SQUARED_STEPS] = np.einsum("tj,tj->t", steps, steps)
    sums[SQUARED_RATIOS] = np.einsum("tj,tj->t", ratios, ratios) + zeros
    return sums.T
