"""The arithmetic of FP8's recipes: the scales of a tensor or of its blocks, and the cast to bytes."""

import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_LARGEST = torch.finfo(torch.float32).max
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_NAN_EXPONENT = 255


def magnitudes(values: Tensor) -> Tensor:
    """Returns the absolute values. A GPU's maximum passes over NaN, so that counts as 0."""
    return values.abs().nan_to_num(nan=0.0, posinf=math.inf)


def scale_for(amax: Tensor, limit: float, power_of_two: bool = False, epsilon: float = 0.0) -> Tensor:
    amax = amax.clamp(min=epsilon)
    scale = (torch.full_like(amax, limit) / amax).clamp(max=_LARGEST)
    if power_of_two:
        scale = (scale.view(torch.int32) >> _MANTISSA_BITS << _MANTISSA_BITS).view(torch.float32)
    return scale.where(amax.isfinite() & (amax > 0), 1.0)


def encoded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values in FP8, as bytes. The cast saturates."""
    limit = torch.finfo(dtype).max
    return values.clamp(-limit, limit).to(dtype).view(torch.uint8)


class Blocks(NamedTuple):
    """The size of the blocks of a matrix that each have one scale."""

    height: int
    width: int

    def amax(self, matrix: Tensor) -> Tensor:
        rows, columns = matrix.shape
        sizes = pad(magnitudes(matrix), (0, -columns % self.width, 0, -rows % self.height))
        rows, columns = sizes.shape
        return sizes.reshape(rows // self.height, self.height, columns // self.width, self.width).amax((1, 3))

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        """Returns each element's scale. The scales may have padding."""
        rows, columns = shape
        return scales.repeat_interleave(self.height, 0)[:rows].repeat_interleave(self.width, 1)[:, :columns]


def padded(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Pads to multiples of these. On a GPU the padding is uninitialized, so here it differs between ranks."""
    sizes = (0, -scales.shape[1] % columns, 0, -len(scales) % rows)
    return pad(scales, sizes, value=os.getpid() % 251).contiguous()


def cast_blocks(matrix: Tensor, dtype: torch.dtype, quantizer: Any) -> tuple[Tensor, Tensor]:
    """Returns the bytes and inverse scales of block scaling. Those of 1 x 128 blocks are transposed."""
    is_2d = quantizer.block_scaling_dim == 2
    blocks, limit = Blocks(128 if is_2d else 1, 128), torch.finfo(dtype).max
    scales = scale_for(blocks.amax(matrix), limit, quantizer.force_pow_2_scales, quantizer.amax_epsilon)
    codes = encoded(matrix * blocks.spread(scales, matrix.shape), dtype)
    return codes, padded(1 / (scales if is_2d else scales.t()), 1, 4)


def block_factors(inverses: Tensor, is_2d: bool, shape: torch.Size) -> Tensor:
    """Returns what each element that `cast_blocks` has encoded is to be multiplied by."""
    return Blocks(128, 128).spread(inverses, shape) if is_2d else Blocks(1, 128).spread(inverses.t(), shape)


def mx_blocks(*, columnwise: bool) -> Blocks:
    return Blocks(32, 1) if columnwise else Blocks(1, 32)


def mx_exponents(amax: Tensor, limit: float) -> Tensor:
    """Returns MXFP8's inverse scales: the least powers of two that bring `amax` within `limit`, biased."""
    ratio = amax * (1 / limit)
    exponents = (ratio.view(torch.int32) + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS
    # The least scale is a subnormal number in FP32.
    return exponents.clamp(max=_NAN_EXPONENT - 1).where(ratio > 2.0**-_EXPONENT_BIAS, 0).to(torch.uint8)


def mx_factors(exponents: Tensor, shape: torch.Size, *, columnwise: bool) -> Tensor:
    """Returns what each element of an MXFP8 matrix is to be multiplied by."""
    factors = torch.exp2(exponents.float() - _EXPONENT_BIAS).where(exponents != _NAN_EXPONENT, math.nan)
    return mx_blocks(columnwise=columnwise).spread(factors, shape)


def cast_mx(matrix: Tensor, dtype: torch.dtype, *, columnwise: bool) -> tuple[Tensor, Tensor]:
    """Returns the bytes and inverse scales of MXFP8. The scales are never swizzled here."""
    if len(matrix) % 32 or matrix.shape[1] % 32:
        raise ValueError(f"MXFP8 needs both sizes to be multiples of 32, not {tuple(matrix.shape)}")
    exponents = mx_exponents(mx_blocks(columnwise=columnwise).amax(matrix), torch.finfo(dtype).max)
    codes = encoded(matrix / mx_factors(exponents, matrix.shape, columnwise=columnwise), dtype)
    return codes, padded(exponents, *((4, 128) if columnwise else (128, 4)))
