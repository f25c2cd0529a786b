"""`checksum.column_sums` on a GPU, in Triton. It uses no atomic addition, so its result is deterministic."""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_sdc.kernels import checksum

COLUMNS = tl.constexpr(checksum.COLUMNS)
# Triton's ranges are powers of two, so a line of columns has one idle lane.
LANES = tl.constexpr(128)
# A program reads blocks of so many lines of columns.
LINES = 16
# Each program writes its own partial sums, so their number is capped.
PROGRAMS = 2048


@triton.jit(do_not_specialize=["rows", "length"])
def column_kernel(
    data: tl.tensor, parts: tl.tensor, rows: tl.int64, length: tl.int64, LINES: tl.constexpr
) -> None:
    """Writes each program's partial sums to `parts`, for a matrix of `rows` x `length` elements.

    The grid's second axis is the row bucket. The programs of one bucket take turns with its rows' blocks.
    """
    bucket, buckets = tl.program_id(1), tl.num_programs(1)
    lanes = tl.arange(0, LANES)
    positions = tl.arange(0, LINES)[:, None] * COLUMNS + lanes[None, :]
    blocks = tl.cdiv(length.to(tl.int64), LINES * COLUMNS)
    turn, end = tl.program_id(0).to(tl.int64), tl.cdiv(rows - bucket, buckets) * blocks
    sums = tl.zeros((LINES, LANES), tl.float32)
    lost = tl.zeros((LINES, LANES), tl.float32)
    squares = tl.zeros((LINES, LANES), tl.float32)
    while turn < end:
        row, start = bucket + turn // blocks * buckets, turn % blocks * (LINES * COLUMNS)
        left = tl.minimum(length - start, LINES * COLUMNS).to(tl.int32)
        inside = (lanes[None, :] < COLUMNS) & (positions < left)
        values = tl.load(data + (row * length + start) + positions, mask=inside, other=0.0).to(tl.float32)
        # This is Kahan's sum: the checksum's own rounding must stay below that of the reduction it checks.
        added = values - lost
        new_sums = sums + added
        lost, sums = (new_sums - sums) - added, new_sums
        squares += values * values
        turn += tl.num_programs(0)
    own = parts + (tl.program_id(0) * 2 * buckets + bucket) * COLUMNS + lanes
    tl.store(own, tl.sum(sums, axis=0), mask=lanes < COLUMNS)
    tl.store(own + buckets * COLUMNS, tl.sum(squares, axis=0), mask=lanes < COLUMNS)


def column_sums(rows: Tensor, lines: int = LINES, programs: int = PROGRAMS, warps: int = 4) -> Tensor:
    """Launches the kernel, and adds up its programs' partial sums in FP64."""
    buckets = min(rows.shape[0], checksum.ROW_BUCKETS)
    per_bucket = max(min(programs, -(-rows.numel() // (lines * checksum.COLUMNS))) // buckets, 1)
    parts = torch.empty(per_bucket, 2, buckets, checksum.COLUMNS, device=rows.device)
    with torch.cuda.device(rows.device) if rows.is_cuda else contextlib.nullcontext():
        column_kernel[per_bucket, buckets](rows, parts, *rows.shape, lines, num_warps=warps)
    return parts.sum(0, dtype=torch.float64)
