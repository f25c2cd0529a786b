"""A linear checksum of a gradient buffer, and its norm, from one pass over it.

The buffer is a matrix with a row for each part that the reduction sends to other ranks. Element i of a row
falls into column i modulo `COLUMNS`, and each column gets a sum and a sum of squares. The sums of a correct
reduction's result are those of its inputs added up, but for rounding, which the squares bound.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_sdc.kernels import compiled

# It is a prime, so that errors in neighbouring or evenly spaced elements do not cancel.
COLUMNS = 127
ROW_BUCKETS = 32
"""Row i falls into row bucket i modulo this, which keeps the result small however many ranks there are."""
SUMS, SQUARES = range(2)
"""The indices of the result's first axis."""

# A CPU sums chunks of LINES lines of WIDTH elements: wide enough for vector instructions, and small enough
# for the cache.
WIDTH, LINES = 8 * COLUMNS, 128
_CHUNK = LINES * WIDTH


def column_sums(rows: Tensor) -> Tensor:
    """Returns the sums and sums of squares of a contiguous matrix, in FP64, on its device.

    The shape is (2, row buckets in use, COLUMNS). Chunks are summed in FP32. So, as in an FP32 norm, the
    squares can overflow where the values do not.
    """
    if rows.is_cuda:
        from megatron_sdc.kernels import checksum_triton

        return checksum_triton.column_sums(rows)
    return _on_cpu(rows.detach())


def _on_cpu(rows: Tensor) -> Tensor:
    totals = np.zeros((2, min(len(rows), ROW_BUCKETS), WIDTH))
    if rows.dtype == torch.float32 and (loops := compiled.loops()):
        # After `Tensor.numpy`, FSDP could no longer free the memory.
        loops.column_sums(np.from_dlpack(rows), totals)
    else:
        _add_up_in_numpy(rows, totals)
    return torch.from_numpy(totals).view(2, -1, WIDTH // COLUMNS, COLUMNS).sum(2)


def _add_up_in_numpy(rows: Tensor, totals: NDArray[np.float64]) -> None:
    """Adds the rows' sums and sums of squares to `totals`, whose shape is (2, row buckets, WIDTH)."""
    rows_per_chunk = max(_CHUNK // max(rows.shape[1], 1), 1)
    with np.errstate(all="ignore"):
        for row_bucket, (sums, squares) in enumerate(totals.swapaxes(0, 1)):
            for some_rows in rows[row_bucket::ROW_BUCKETS].split(rows_per_chunk):
                for chunk in some_rows.split(_CHUNK, dim=1):
                    values = np.from_dlpack(chunk.float())
                    rest = chunk.shape[1] % WIDTH
                    body, tail = np.split(values, [chunk.shape[1] - rest], axis=1)
                    body = body.reshape(-1, WIDTH)
                    sums += np.einsum("ij->j", body)
                    squares += np.einsum("ij,ij->j", body, body)
                    sums[:rest] += tail.sum(0, dtype=np.float64)
                    squares[:rest] += np.einsum("ij,ij->j", tail, tail)
