"""Casts to float8 under each recipe, and the matmul of cast tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

type Block = tuple[int, int]
"""The rows and columns that share a scale."""


@dataclass(frozen=True)
class Recipe:
    name: str
    backward_dtype: torch.dtype
    forward_dtype: torch.dtype = torch.float8_e4m3fn
    margin: int = 0
    amax_history_len: int = 1
    amax_compute_algo: str = "most_recent"

    def delayed(self) -> bool:
        return self.name == "delayed"

    def dtype(self, *, forward: bool) -> torch.dtype:
        return self.forward_dtype if forward else self.backward_dtype


@dataclass
class Scaled:
    data: Tensor
    inverse_scale: Tensor

    def values(self) -> Tensor:
        return self.data.float() * self.inverse_scale


@dataclass
class Quantized:
    """A matrix, cast once for sums along its rows and once for sums along its columns."""

    rowwise: Scaled
    columnwise: Scaled

    @property
    def _rowwise_data(self) -> Tensor:
        """The row-wise data, under Transformer Engine's name."""
        return self.rowwise.data


def amax_of(matrix: Tensor) -> Tensor:
    return matrix.abs().max().float() if matrix.numel() else torch.zeros(())


def scale_for(amax: Tensor, dtype: torch.dtype, otherwise: Tensor | float = 1.0) -> Tensor:
    """Returns the scale that takes `amax` to the largest value of `dtype`."""
    # Not `number / amax`, which torch computes with a rounded reciprocal.
    scale = torch.full_like(amax, torch.finfo(dtype).max) / amax
    return torch.where(
        (amax > 0) & amax.isfinite(), scale.clamp(max=torch.finfo(torch.float32).max), otherwise
    )


def _cast(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Scaled:
    largest = torch.finfo(dtype).max
    return Scaled((matrix.float() * scale).clamp(-largest, largest).to(dtype), scale.reciprocal())


def cast_whole(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Quantized:
    scaled = _cast(matrix, scale, dtype)
    return Quantized(scaled, scaled)


def _cast_blocks(matrix: Tensor, block: Block, dtype: torch.dtype) -> Scaled:
    (rows, columns), (height, width) = matrix.shape, block
    padded = functional.pad(matrix.abs().float(), (0, -columns % width, 0, -rows % height))
    amax = padded.view(len(padded) // height, height, padded.shape[1] // width, width).amax((1, 3))
    power_of_two = torch.ldexp(torch.ones_like(amax), scale_for(amax, dtype).frexp().exponent - 1)
    scale = power_of_two.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    return _cast(matrix, scale, dtype)


def cast_by_own_amax(matrix: Tensor, recipe: Recipe, dtype: torch.dtype, *, is_weight: bool) -> Quantized:
    """Casts the matrix with scales from its own amax, as every recipe but delayed scaling does."""
    if recipe.name == "tensorwise":
        return cast_whole(matrix, scale_for(amax_of(matrix), dtype), dtype)
    height, width = (1, 32) if recipe.name == "mxfp8" else (128 if is_weight else 1, 128)
    return Quantized(
        _cast_blocks(matrix, (height, width), dtype), _cast_blocks(matrix, (width, height), dtype)
    )


def _values(matrix: Quantized | Tensor, *, rowwise: bool) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.float()
    return (matrix.rowwise if rowwise else matrix.columnwise).values()


def general_gemm(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    out_dtype: torch.dtype,
    *,
    layout: str = "TN",
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> tuple[Tensor, None, None, None]:
    """Returns `b @ a`, each transposed if its letter in `layout` is T. It sums in FP32 and rounds once."""
    a_is_transposed, b_is_transposed = (letter == "T" for letter in layout)
    right, left = _values(a, rowwise=a_is_transposed), _values(b, rowwise=not b_is_transposed)
    product = (left.t() if b_is_transposed else left) @ (right.t() if a_is_transposed else right)
    if bias is not None:
        product += bias
    if out is None:
        return product.to(out_dtype), None, None, None
    return out.copy_(product + out if accumulate else product), None, None, None


def general_grouped_gemm(
    a: list[Any],
    b: list[Any],
    out: list[Tensor],
    *,
    layout: str = "TN",
    m_splits: list[int] | None = None,
    bias: list[Tensor] | None = None,
    accumulate: bool = False,
) -> tuple[list[Tensor], None, None]:
    """Runs one GEMM for each pair of operands.

    With `m_splits`, `out` is one tensor, and each product fills that many of its rows.
    """
    for i, part in enumerate(out if m_splits is None else out[0].split(m_splits)):
        own_bias = bias[i] if bias else None
        general_gemm(a[i], b[i], part.dtype, layout=layout, bias=own_bias, out=part, accumulate=accumulate)
    return out, None, None
