"""Sums and sums of squares over interleaved columns: a linear checksum and a norm, from one pass."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_sdc.kernels import compiled

# A prime, so that errors in neighbouring or evenly spaced elements do not cancel.
COLUMNS = 127
BANDS = 32
"""Rows that are so far apart are added up, which keeps the result small however many ranks there are."""
SUMS, SQUARES = range(2)

# Wide enough for vector instructions, and few enough for the cache.
WIDTH, LINES = 8 * COLUMNS, 128
_CHUNK = LINES * WIDTH


def column_sums(rows: Tensor) -> Tensor:
    """Of a contiguous matrix, in FP64, with the shape (2, bands in use, COLUMNS).

    Each part is summed in FP32. So, like a norm in FP32, squares can overflow where values do not.
    """
    if rows.is_cuda:
        from megatron_sdc.kernels import checksum_triton

        return checksum_triton.column_sums(rows)
    return _on_cpu(rows.detach())


def _on_cpu(rows: Tensor) -> Tensor:
    totals = np.zeros((2, min(len(rows), BANDS), WIDTH))
    if rows.dtype == torch.float32 and (loops := compiled.loops()):
        loops.column_sums(rows.numpy(), totals)
    else:
        _add_up(rows, totals)
    return torch.from_numpy(totals).view(2, -1, WIDTH // COLUMNS, COLUMNS).sum(2)


def _add_up(rows: Tensor, totals: NDArray[np.float64]) -> None:
    with np.errstate(all="ignore"):
        for band, (sums, squares) in enumerate(totals.swapaxes(0, 1)):
            for some_rows in rows[band::BANDS].split(max(_CHUNK // max(rows.shape[1], 1), 1)):
                for chunk in some_rows.split(_CHUNK, dim=1):
                    values, rest = chunk.float().numpy(), chunk.shape[1] % WIDTH
                    body, tail = np.split(values, [chunk.shape[1] - rest], axis=1)
                    body = body.reshape(-1, WIDTH)
                    sums += np.einsum("ij->j", body)
                    squares += np.einsum("ij,ij->j", body, body)
                    sums[:rest] += tail.sum(0, dtype=np.float64)
                    squares[:rest] += np.einsum("ij,ij->j", tail, tail)
