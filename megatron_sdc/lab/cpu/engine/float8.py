"""The extension's FP8 tensors and casts: delayed, current and block scaling as on Hopper, and MXFP8."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.lab.cpu.engine import scaling, shards
from megatron_sdc.lab.cpu.engine.memory import TORCH_TYPES, raw, unsupported

_PER_TENSOR = ("Float8Quantizer", "Float8CurrentScalingQuantizer")
_PER_BLOCK = ("Float8BlockQuantizer", "MXFP8Quantizer")


def is_quantized(operand: object) -> bool:
    return hasattr(operand, "_fp8_dtype")


def _has_blocks(quantizer: Any) -> bool:
    if (name := type(quantizer).__name__) not in (*_PER_TENSOR, *_PER_BLOCK):
        raise unsupported(f"quantize with a {name}")
    return name in _PER_BLOCK


def decoded(tensor: Any, *, columnwise: bool) -> tuple[Tensor, float]:
    """Returns the values of one of the tensor's two copies in the logical shape, and a factor for all."""
    side = "columnwise" if columnwise else "rowwise"
    if has_blocks := hasattr(tensor, "_rowwise_data"):
        stored = getattr(tensor, f"_{side}_data")
    else:
        stored = (None if tensor._transpose_invalid else tensor._transpose) if columnwise else tensor._data
    if stored is None:
        raise RuntimeError(f"the FP8 operand has no {side} data")
    values = raw(stored).view(TORCH_TYPES[tensor._fp8_dtype]).float()
    if has_blocks:
        inverses = getattr(tensor, f"_{side}_scale_inv")
        if inverses.dtype == torch.uint8:
            # MXFP8's columnwise copy is not transposed.
            matrix = values.flatten(0, -2)
            matrix *= scaling.mx_factors(inverses, matrix.shape, columnwise=columnwise)
            return values, 1.0
        matrix = values.flatten(1) if columnwise else values.flatten(0, -2)
        matrix *= scaling.block_factors(inverses, tensor._is_2D_scaled, matrix.shape)
    values = values.movedim(0, -1).contiguous() if columnwise else values
    return values, 1.0 if has_blocks else tensor._scale_inv.item()


def dequantize(tensor: Any, dtype: int) -> Tensor:
    rowwise = tensor._rowwise_data if hasattr(tensor, "_rowwise_data") else tensor._data
    values, factor = decoded(tensor, columnwise=rowwise is None)
    return (values * factor).to(TORCH_TYPES[dtype])


def _new_tensor(quantizer: Any, shape: Sequence[int], dtype: torch.dtype, **parts: object) -> Any:
    import transformer_engine.pytorch as te

    name = "Float8Tensor"
    if hasattr(quantizer, "block_scaling_dim"):
        name, parts["is_2D_scaled"] = "Float8BlockwiseQTensor", quantizer.block_scaling_dim == 2
    elif _has_blocks(quantizer):
        name, parts["with_gemm_swizzled_scales"] = "MXFP8Tensor", quantizer.optimize_for_gemm
    parts |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if quantizer.internal:
        return getattr(te, f"{name}Storage")(fake_dtype=dtype, **parts)
    return getattr(te, name)(shape=tuple(shape), dtype=dtype, device=torch.device("cpu"), **parts)


def _quantize_blocks(tensor: Tensor, quantizer: Any, output: Any) -> Any:
    matrix, dtype = tensor.flatten(0, -2).float(), TORCH_TYPES[quantizer.dtype]
    parts: dict[str, Tensor | None] = {}
    for side, columnwise in (("rowwise", False), ("columnwise", True)):
        codes, inverses, shape = None, None, tuple(tensor.shape)
        if getattr(quantizer, f"{side}_usage"):
            if hasattr(quantizer, "block_scaling_dim"):
                codes, inverses = scaling.cast_blocks(matrix.t() if columnwise else matrix, dtype, quantizer)
                shape = (shape[-1], *shape[:-1]) if columnwise else shape
            else:
                codes, inverses = scaling.cast_mx(matrix, dtype, columnwise=columnwise)
            # FSDP demands a tensor that is no view.
            codes = codes.contiguous().view(shape).clone()
        parts |= {f"{side}_data": codes, f"{side}_scale_inv": inverses}
    if output is None:
        return _new_tensor(quantizer, tensor.shape, tensor.dtype, **parts)
    for name, new in parts.items():
        if new is None or (old := getattr(output, f"_{name}")) is None:
            setattr(output, f"_{name}", new)
        else:
            raw(old).copy_(new)
    if not hasattr(quantizer, "block_scaling_dim"):
        output._fp8_dtype, output._with_gemm_swizzled_scales = quantizer.dtype, quantizer.optimize_for_gemm
    return output


def _fit_buffers(
    quantizer: Any, shape: Sequence[int], data: Tensor | None = None, transpose: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the copies that the quantizer's usage asks for, and reuses those that exist."""
    if data is None:
        data = torch.empty(shape, dtype=torch.uint8)
    if transpose is None:
        transpose = torch.empty((*shape[-1:], *shape[:-1]), dtype=torch.uint8)
    return data if quantizer.rowwise_usage else None, transpose if quantizer.columnwise_usage else None


def create_empty_quantized_tensor(
    quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: object = None, pin_memory: bool = False
) -> Any:
    if _has_blocks(quantizer):
        return _quantize_blocks(torch.zeros(shape, dtype=dtype), quantizer, None)
    data, transpose = _fit_buffers(quantizer, shape)
    return _new_tensor(
        quantizer, shape, dtype, data=data, data_transpose=transpose, fp8_scale_inv=torch.empty(1)
    )


def is_delayed(quantizer: Any) -> bool:
    return type(quantizer).__name__ == "Float8Quantizer"


def _amax(values: Tensor) -> Tensor:
    return scaling.magnitudes(values).max().reshape(1)


def cast_into(output: Any, values: Tensor, quantizer: Any) -> Any:
    """Fills a tensor that has one scale. Delayed scaling records the amax, and current scaling uses it."""
    if not values.numel():
        return output
    values, dtype = values.float(), TORCH_TYPES[quantizer.dtype]
    amax, limit = _amax(values), torch.finfo(dtype).max
    if is_delayed(quantizer):
        scale = quantizer.scale.reshape(1)
        quantizer.amax.data.copy_(torch.fmax(quantizer.amax, amax).reshape(quantizer.amax.shape))
    else:
        if quantizer.with_amax_reduction:
            # On the group itself, as from C++: wrappers of torch.distributed's functions do not see it.
            quantizer._canonicalized_amax_reduction_group().allreduce([amax], dist.ReduceOp.MAX).wait()
        scale = scaling.scale_for(amax, limit, quantizer.force_pow_2_scales, quantizer.amax_epsilon)
    codes = scaling.encoded(values * scale, dtype)
    if output._data is not None:
        raw(output._data).view(-1).copy_(codes.reshape(-1))
    if output._transpose is not None:
        raw(output._transpose).view(-1).copy_(codes.movedim(-1, 0).reshape(-1))
    raw(output._scale_inv).view(-1).copy_(scale.reciprocal())
    return output


def quantize(tensor: Tensor, quantizer: Any, output: Any = None, noop: Tensor | None = None) -> Any:
    if is_quantized(tensor):
        raise TypeError("quantize would read a quantized tensor as a plain one")
    # Under CUDA graphs, this flag on the device keeps a cached weight.
    if noop is not None and noop.item():
        return output
    if _has_blocks(quantizer):
        return _quantize_blocks(tensor, quantizer, output)
    if output is None:
        output = create_empty_quantized_tensor(quantizer, tensor.shape, tensor.dtype)
    else:
        output._data, output._transpose = _fit_buffers(
            quantizer, tensor.shape, output._data, output._transpose
        )
        output._transpose_invalid, output._fp8_dtype = output._transpose is None, quantizer.dtype
    return cast_into(output, tensor, quantizer)


def split_quantize(
    tensor: Tensor, sections: Sequence[int], quantizers: Sequence[Any], disable_bulk_allocation: bool = False
) -> list[Any]:
    parts = tensor.split([int(size) for size in sections])
    return [quantize(part, quantizer) for part, quantizer in zip(parts, quantizers, strict=True)]


def bgrad_quantize(gradient: Tensor, quantizer: Any) -> list[Any]:
    bias_gradient = gradient.flatten(0, -2).float().sum(0).to(gradient.dtype)
    return [bias_gradient, gradient.contiguous() if quantizer is None else quantize(gradient, quantizer)]


def compute_amax(tensor: Tensor, amax: Tensor) -> None:
    raw(amax).copy_(_amax(tensor.float()).reshape(amax.shape))


def fp8_transpose(data: Tensor, dtype: int, out: Tensor | None = None) -> Tensor:
    turned = raw(data).movedim(-1, 0).clone(memory_format=torch.contiguous_format)
    if out is None:
        return turned
    raw(out).view(-1).copy_(turned.view(-1))
    return out


def fused_amax_and_scale_update_after_reduction(
    reduced: Tensor,
    histories: Sequence[Tensor],
    scales: Sequence[Tensor],
    algorithm: str,
    dtype: int,
    margin: float,
) -> None:
    limit = torch.finfo(TORCH_TYPES[dtype]).max / 2**margin
    parts = reduced.split([len(scale) for scale in scales])
    for newest, history, scale in zip(parts, map(raw, histories), map(raw, scales), strict=True):
        newest = newest.where(newest != 0, history[0])
        # A column that saw no tensor keeps its history and its scale.
        was_used = newest != 0
        window = torch.cat([history[1:], newest[None]])
        amax = {"max": scaling.magnitudes(window).amax(0), "most_recent": newest}[algorithm]
        window[0] = 0
        history.copy_(window.where(was_used, history))
        scale.copy_(scaling.scale_for(amax, limit).where(was_used & amax.isfinite() & (amax > 0), scale))


def multi_tensor_compute_scale_and_scale_inv(
    chunk: int,
    flag: Tensor,
    lists: Sequence[Sequence[Tensor]],
    limit: float,
    power_of_two: bool,
    epsilon: float,
) -> None:
    for amax, scale, inverse in zip(*lists, strict=True):
        raw(scale).copy_(scaling.scale_for(amax, limit, power_of_two, epsilon))
        raw(inverse).copy_(scale.reciprocal())


def fused_multi_row_padding(source: Tensor, target: Tensor, rows: list[int], padded_rows: list[int]) -> None:
    raw(target).zero_()
    for part, place in zip(source.split(list(rows)), raw(target).split(list(padded_rows)), strict=True):
        place[: len(part)] = part


def fused_multi_row_unpadding(
    source: Tensor, target: Tensor, padded_rows: list[int], rows: list[int]
) -> None:
    for part, place in zip(source.split(list(padded_rows)), raw(target).split(list(rows)), strict=True):
        place.copy_(part[: len(place)])


KERNELS = (
    *(create_empty_quantized_tensor, quantize, dequantize, split_quantize, bgrad_quantize, fp8_transpose),
    *(fused_amax_and_scale_update_after_reduction, multi_tensor_compute_scale_and_scale_inv),
    *(compute_amax, fused_multi_row_padding, fused_multi_row_unpadding),
    *shards.KERNELS,
)
