"""The extension's kernels that cast one rank's shard of a master weight, for recipes that scale blocks.

A shard is a stretch of the flattened matrix from element `start` on, and may begin and end inside a block.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_sdc.lab.cpu.engine import scaling
from megatron_sdc.lab.cpu.engine.memory import TORCH_TYPES, raw

_MX_TYPE = torch.float8_e4m3fn


def _note_amax(shard: Tensor, amax: Tensor, blocks: scaling.Blocks, shape: torch.Size, start: int) -> None:
    matrix = torch.zeros(shape)
    matrix.view(-1)[start : start + shard.numel()] = raw(shard).view(-1)
    found = blocks.amax(matrix)
    raw(amax)[: len(found), : found.shape[1]] = found


def _cast(shard: Tensor, output: Tensor, scales: Tensor, start: int, dtype: torch.dtype) -> None:
    """Fills `output` with the shard's bytes. `scales` has one for each element of the whole matrix."""
    own = scales.reshape(-1)[start : start + shard.numel()]
    raw(output).view(-1).copy_(scaling.encoded(raw(shard).view(-1).float() * own, dtype))


def fp8_block_scaling_compute_partial_amax(
    shard: Tensor, amax: Tensor, rows: int, columns: int, start: int, block: int
) -> None:
    _note_amax(shard, amax, scaling.Blocks(block, block), torch.Size((rows, columns)), start)


def fp8_block_scaling_partial_cast(
    shard: Tensor, output: Tensor, scales: Tensor, rows: int, columns: int, start: int, block: int, dtype: int
) -> None:
    spread = scaling.Blocks(block, block).spread(scales, torch.Size((rows, columns)))
    _cast(shard, output, spread, start, TORCH_TYPES[dtype])


def mxfp8_scaling_compute_partial_amax(
    shard: Tensor, rowwise_amax: Tensor, columnwise_amax: Tensor, rows: int, columns: int, start: int
) -> None:
    for amax, columnwise in ((rowwise_amax, False), (columnwise_amax, True)):
        _note_amax(shard, amax, scaling.mx_blocks(columnwise=columnwise), torch.Size((rows, columns)), start)


def multi_tensor_compute_scale_inv_e8m0(chunk: int, flag: None, lists: Sequence[Sequence[Tensor]]) -> None:
    for amax, exponents in zip(*lists, strict=True):
        if amax.dtype != torch.bfloat16:
            raise TypeError(f"the kernel would read an amax in {amax.dtype} as BF16")
        raw(exponents).copy_(scaling.mx_exponents(amax.float(), torch.finfo(_MX_TYPE).max))


def mxfp8_scaling_partial_cast(
    shard: Tensor,
    rowwise_output: Tensor,
    columnwise_output: Tensor,
    rowwise_exponents: Tensor,
    columnwise_exponents: Tensor,
    rows: int,
    columns: int,
    start: int,
) -> None:
    sides = (rowwise_output, rowwise_exponents, False), (columnwise_output, columnwise_exponents, True)
    for output, exponents, columnwise in sides:
        factors = scaling.mx_factors(exponents, torch.Size((rows, columns)), columnwise=columnwise)
        _cast(shard, output, factors.reciprocal(), start, _MX_TYPE)


KERNELS = (
    *(fp8_block_scaling_compute_partial_amax, fp8_block_scaling_partial_cast),
    *(mxfp8_scaling_compute_partial_amax, multi_tensor_compute_scale_inv_e8m0, mxfp8_scaling_partial_cast),
)
