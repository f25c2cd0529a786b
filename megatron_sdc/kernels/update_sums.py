"""Sums over tiles of the optimizer's state: all that the `update` check needs, from one pass over it.

A shard is this rank's part of one parameter: its FP32 masters and their moments. An update is linear in the
masters, so each tile's sum before and after it shows whether they moved as the moments say, with no copy of
them. The same pass gives the size of the update, and shows any NaN or Inf.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_sdc.interfaces import Coefficients, Shard
from megatron_sdc.kernels import compiled
from megatron_sdc.kernels.shards import Shards
from megatron_sdc.kernels.transfers import upload

type Floats = NDArray[np.float32]

TILE = 1024
"""The number of elements in a tile. A shard's last tile may be shorter."""
# NumPy works on so many tiles at a time, which fit in the cache.
_BATCH = 48
PUBLISHED_EPSILON = 1e-8
"""The epsilon in the published update rule's R, whatever the optimizer's own is."""
WEIGHTS, MAGNITUDES, STEPS, SQUARED_STEPS, SQUARED_RATIOS = range(5)
"""The result's columns: the sums of the masters, their magnitudes, steps, squared steps and squared ratios.

A master's step is what its moments say was subtracted from it, divided by the rate:
`exp_avg / (sqrt(exp_avg_sq) * unbias + epsilon)`. Its ratio is the same with no bias correction and with
PUBLISHED_EPSILON. With no second moment, as in SGD, both are `exp_avg`.
"""


def tile_counts(shards: Shards) -> NDArray[np.int64]:
    """Returns the number of tiles in each shard."""
    return -(-shards.lengths // TILE)


def tile_owners(shards: Shards) -> Tensor:
    """Returns, on the shards' device, the index of each tile's shard."""
    return _owners(tile_counts(shards).tobytes(), shards.device)


# State that is not in FP32 comes in batches, each with owners of its own.
@functools.lru_cache(maxsize=1024)
def _owners(counts: bytes, device: torch.device) -> Tensor:
    return upload(torch.repeat_interleave(torch.tensor(np.frombuffer(counts, np.int64))), device)


def divisor_terms(shards: Shards) -> Floats:
    """Returns for each shard the two coefficients in the divisor of its steps."""
    return np.stack([shards.coefficient("unbias"), shards.coefficient("epsilon")], 1, dtype=np.float32)


def tile_sums(shards: Sequence[Shard]) -> Tensor:
    """Returns a row of five FP32 sums for each tile, shard after shard, on the shards' device.

    A row is finite only if all of its tile's masters and moments are.
    """
    shards = Shards.of(shards)
    if not shards.is_fp32:
        return torch.cat([*map(tile_sums, shards.in_fp32())])
    if shards.masters[0].is_cuda:
        from megatron_sdc.kernels import update_sums_triton

        return update_sums_triton.tile_sums(shards)
    if loops := compiled.loops():
        sums = torch.empty(int(tile_counts(shards).sum()), 5, dtype=torch.float32)
        loops.tile_sums(shards.address_table, divisor_terms(shards), sums.numpy())
        return sums
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.concatenate([_sums(*batch) for batch in _batches(shards)]))


def plain_sums(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the sum and the sum of magnitudes of each tile of contiguous tensors."""
    count = len(tensors)
    shards = Shards(
        names=[""] * count,
        slots=[0] * count,
        masters=tensors,
        exp_avg=[None] * count,
        exp_avg_sq=[None] * count,
        groups=np.zeros(count, np.int64),
        formulas=[Coefficients(1, 0, 1, 0, 0)],
        is_fp32={*map(operator.attrgetter("dtype"), tensors)} == {torch.float32},
    )
    return tile_sums(shards)[:, :STEPS]


def _batches(shards: Sequence[Shard]) -> Iterator[tuple[Floats, Floats]]:
    """Yields batches of whole tiles of the masters and moments, with each tile's `unbias` and `epsilon`.

    Padding and absent moments get values that add nothing to any sum. All batches share the same memory.
    """
    values = np.empty((3, _BATCH * TILE), np.float32)
    factors = np.empty((2, _BATCH, 1), np.float32)
    used = 0
    for shard in shards:
        arrays = [None if t is None else t.numpy() for t in (shard.master, shard.exp_avg, shard.exp_avg_sq)]
        unbias, epsilon = shard.coefficients.unbias, shard.coefficients.epsilon
        if shard.exp_avg_sq is None:
            unbias, epsilon = 1, 0
        size = shard.master.numel()
        start = 0
        while start < size:
            length = min(size - start, (_BATCH - used) * TILE)
            tiles = -(-length // TILE)
            for row, array, absent in zip(values[:, used * TILE :], arrays, (0, 0, 1), strict=True):
                row[:length] = absent if array is None else array[start : start + length]
                row[length : tiles * TILE] = absent
            factors[0, used : used + tiles] = unbias
            factors[1, used : used + tiles] = epsilon
            start += length
            used += tiles
            if used == _BATCH:
                yield values.reshape(3, -1, TILE), factors
                used = 0
    yield values.reshape(3, -1, TILE)[:, :used], factors[:, :used]


def _sums(values: Floats, factors: Floats) -> Floats:
    """Returns the rows of sums for one batch. It overwrites `values`, so as to stay within the cache."""
    weights, exp_avg, exp_avg_sq = values
    unbias, epsilon = factors
    sums = np.empty((5, len(weights)), np.float32)
    sums[WEIGHTS] = torch.from_numpy(weights).sum(1).numpy()
    sums[MAGNITUDES] = np.einsum("tj->t", np.abs(weights, out=weights))
    roots = np.sqrt(exp_avg_sq, out=exp_avg_sq)
    divisors = np.add(np.multiply(roots, unbias, out=weights), epsilon, out=weights)
    steps = np.divide(exp_avg, divisors, out=divisors)
    # An infinite second moment gives a step of zero, so it must show in another way.
    zeros = 0 * np.einsum("tj->t", roots)
    ratios = np.divide(exp_avg, np.add(roots, np.float32(PUBLISHED_EPSILON), out=roots), out=roots)
    sums[STEPS] = np.einsum("tj->t", steps)
    sums[SQUARED_STEPS] = np.einsum("tj,tj->t", steps, steps)
    sums[SQUARED_RATIOS] = np.einsum("tj,tj->t", ratios, ratios) + zeros
    return sums.T
