"""`columns.column_sums` in Triton. It uses no atomic addition, so its result repeats."""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_sdc.kernels import checksum

COLUMNS = tl.constexpr(checksum.COLUMNS)
LANES = tl.constexpr(128)
LINES = 16
PROGRAMS = 2048


@triton.jit(do_not_specialize=["rows", "length"])
def column_kernel(
    data: tl.tensor, parts: tl.tensor, rows: tl.int64, length: tl.int64, LINES: tl.constexpr
) -> None:
    """The programs of a band take turns with the blocks of its rows."""
    band, bands = tl.program_id(1), tl.num_programs(1)
    lanes = tl.arange(0, LANES)
    positions = tl.arange(0, LINES)[:, None] * COLUMNS + lanes[None, :]
    blocks = tl.cdiv(length.to(tl.int64), LINES * COLUMNS)
    turn, end = tl.program_id(0).to(tl.int64), tl.cdiv(rows - band, bands) * blocks
    sums = tl.zeros((LINES, LANES), tl.float32)
    lost = tl.zeros((LINES, LANES), tl.float32)
    squares = tl.zeros((LINES, LANES), tl.float32)
    while turn < end:
        row, start = band + turn // blocks * bands, turn % blocks * (LINES * COLUMNS)
        left = tl.minimum(length - start, LINES * COLUMNS).to(tl.int32)
        inside = (lanes[None, :] < COLUMNS) & (positions < left)
        values = tl.load(data + (row * length + start) + positions, mask=inside, other=0.0).to(tl.float32)
        # Kahan's sum: a large bucket's own rounding must stay below that of the reduction it checks.
        added = values - lost
        new_sums = sums + added
        lost, sums = (new_sums - sums) - added, new_sums
        squares += values * values
        turn += tl.num_programs(0)
    own = parts + (tl.program_id(0) * 2 * bands + band) * COLUMNS + lanes
    tl.store(own, tl.sum(sums, axis=0), mask=lanes < COLUMNS)
    tl.store(own + bands * COLUMNS, tl.sum(squares, axis=0), mask=lanes < COLUMNS)


def column_sums(rows: Tensor, lines: int = LINES, programs: int = PROGRAMS, warps: int = 4) -> Tensor:
    bands = min(len(rows), checksum.BANDS)
    for_each = max(min(programs, triton.cdiv(rows.numel(), lines * checksum.COLUMNS)) // bands, 1)
    parts = torch.empty(for_each, 2, bands, checksum.COLUMNS, device=rows.device)
    with torch.cuda.device(rows.device) if rows.is_cuda else contextlib.nullcontext():
        column_kernel[for_each, bands](rows, parts, *rows.shape, lines, num_warps=warps)
    return parts.sum(0, dtype=torch.float64)
