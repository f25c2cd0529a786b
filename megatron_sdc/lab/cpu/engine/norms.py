"""The extension's layer norm and RMS norm. They compute in FP32."""

from typing import Any

from torch import Tensor

from megatron_sdc.lab.cpu.engine import float8
from megatron_sdc.lab.cpu.engine.memory import TORCH_TYPES, raw, refuse


def _forward(
    rows: Tensor, shape: tuple[int, ...], weight: Tensor, bias: Tensor | None, eps: float, out: object,
    quantizer: Any, out_dtype: int,
) -> tuple[Any, Tensor]:  # fmt: skip
    """Returns the output, and each row's reciprocal deviation. A layer norm has centred the rows."""
    refuse("layernorm_fwd or rmsnorm_fwd", ln_out=out)
    dtype = TORCH_TYPES[out_dtype]
    rsigma = (rows.square().mean(1) + eps).rsqrt()
    y = rows * rsigma[:, None] * weight
    y = (y if bias is None else y + raw(bias)).view(shape)
    if quantizer is None:
        return y.to(dtype, copy=True), rsigma
    if float8.is_delayed(quantizer):
        # This cast is fused with the norm, and so starts from FP32.
        empty = float8.create_empty_quantized_tensor(quantizer, shape, dtype)
        return float8.cast_into(empty, y, quantizer), rsigma
    return float8.quantize(y.to(dtype), quantizer), rsigma


def layernorm_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: object, quantizer: Any, out_dtype: int,
    sm_margin: int, zero_centered: bool,
) -> list[Any]:  # fmt: skip
    rows, gain = raw(x).flatten(0, -2).float(), raw(weight).float() + zero_centered
    mean = rows.mean(1)
    y, rsigma = _forward(rows - mean[:, None], x.shape, gain, bias, eps, out, quantizer, out_dtype)
    return [y, mean, rsigma]


def rmsnorm_fwd(
    x: Tensor, weight: Tensor, eps: float, out: object, quantizer: Any, out_dtype: int, sm_margin: int,
    zero_centered: bool,
) -> list[Any]:  # fmt: skip
    rows, gain = raw(x).flatten(0, -2).float(), raw(weight).float() + zero_centered
    y, rsigma = _forward(rows, x.shape, gain, None, eps, out, quantizer, out_dtype)
    return [y, None, rsigma]


def _backward(
    dy: Tensor, x: Tensor, mean: Tensor | None, rsigma: Tensor, weight: Tensor, zero_centered: bool
) -> list[Tensor]:
    rows, dy = x.flatten(0, -2).float(), dy.flatten(0, -2).float()
    normed = (rows if mean is None else rows - mean[:, None]) * rsigma[:, None]
    scaled = dy * (weight.float() + zero_centered)
    dx = scaled - normed * (scaled * normed).mean(1, keepdim=True)
    dx = (dx if mean is None else dx - scaled.mean(1, keepdim=True)) * rsigma[:, None]
    return [dx.view(x.shape).to(x.dtype), (dy * normed).sum(0).to(weight.dtype), dy.sum(0).to(weight.dtype)]


def layernorm_bwd(
    dy: Tensor, x: Tensor, mean: Tensor, rsigma: Tensor, weight: Tensor, sm_margin: int, zero_centered: bool
) -> list[Tensor]:
    return _backward(dy, x, mean, rsigma, weight, zero_centered)


def rmsnorm_bwd(
    dy: Tensor, x: Tensor, rsigma: Tensor, weight: Tensor, sm_margin: int, zero_centered: bool
) -> list[Tensor]:
    return _backward(dy, x, None, rsigma, weight, zero_centered)[:2]


KERNELS = (layernorm_fwd, layernorm_bwd, rmsnorm_fwd, rmsnorm_bwd)
