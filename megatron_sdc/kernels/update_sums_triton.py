"""`update_sums.tile_sums` on a GPU, in Triton: one launch for all shards, through a table of addresses."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_sdc.interfaces import Shard
from megatron_sdc.kernels import update_sums
from megatron_sdc.kernels.shards import Shards
from megatron_sdc.kernels.transfers import upload

TILE = tl.constexpr(update_sums.TILE)
PUBLISHED_EPSILON = tl.constexpr(update_sums.PUBLISHED_EPSILON)


@triton.jit
def tile_kernel(owners: tl.tensor, table: tl.tensor, factors: tl.tensor, sums: tl.tensor) -> None:
    """Writes one tile's row of sums in each program.

    `owners` gives each tile's shard. A shard's row in `table` is that of `Shards.address_table`, and
    then the number of its first tile. Its row in `factors` is that of `update_sums.divisor_terms`.
    """
    tile = tl.program_id(0).to(tl.int64)
    shard = tl.load(owners + tile)
    row = table + 5 * shard
    masters, exp_avg, exp_avg_sq = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    positions = (tile - tl.load(row + 4)) * TILE + tl.arange(0, TILE)
    inside = positions < tl.load(row + 3)
    weights = tl.load(masters.to(tl.pointer_type(tl.float32)) + positions, mask=inside, other=0.0)
    steps = tl.zeros((TILE,), tl.float32)
    if exp_avg != 0:
        steps = tl.load(exp_avg.to(tl.pointer_type(tl.float32)) + positions, mask=inside, other=0.0)
    ratios = steps
    if exp_avg_sq != 0:
        root = tl.sqrt(
            tl.load(exp_avg_sq.to(tl.pointer_type(tl.float32)) + positions, mask=inside, other=1.0)
        )
        # An infinite second moment gives a step of zero, so it must show in another way.
        ratios = steps / (root + PUBLISHED_EPSILON) + 0.0 * root
        steps = steps / (root * tl.load(factors + 2 * shard) + tl.load(factors + 2 * shard + 1))
    result = sums + 5 * tile
    tl.store(result, tl.sum(weights, axis=0))
    tl.store(result + 1, tl.sum(tl.abs(weights), axis=0))
    tl.store(result + 2, tl.sum(steps, axis=0))
    tl.store(result + 3, tl.sum(steps * steps, axis=0))
    tl.store(result + 4, tl.sum(ratios * ratios, axis=0))


def tile_sums(shards: Sequence[Shard]) -> Tensor:
    """Returns a row of five sums for each tile, without making the CPU wait."""
    shards = Shards.of(shards)
    device, owners = shards.device, update_sums.tile_owners(shards)
    table = _table(shards.address_table.tobytes(), device)
    factors = upload(update_sums.divisor_terms(shards), device)
    sums = torch.empty(len(owners), 5, device=device)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        tile_kernel[(len(owners),)](owners, table, factors, sums)
    return sums


@functools.lru_cache(maxsize=1024)
def _table(address_table: bytes, device: torch.device) -> Tensor:
    """Uploads the table. Those of the state and of the gradients mostly stay the same from step to step."""
    rows = np.frombuffer(address_table, np.int64).reshape(-1, 4)
    counts = -(-rows[:, 3] // update_sums.TILE)
    return upload(np.column_stack([rows, counts.cumsum() - counts]), device)
