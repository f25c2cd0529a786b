"""The extension's GEMMs. They sum in FP32 and round once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.lab.cpu.engine.float8 import decoded, is_quantized
from megatron_sdc.lab.cpu.engine.memory import TORCH_TYPES, raw, refuse


def _operand(tensor: Any, *, columnwise: bool) -> tuple[Tensor, float]:
    return decoded(tensor, columnwise=columnwise) if is_quantized(tensor) else (raw(tensor).float(), 1.0)


def _product(a: Any, transa: bool, b: Any, transb: bool) -> tuple[Tensor, Tensor]:
    """Returns op(B) @ op(A), which is how cuBLAS's column-major call reads in torch, and B as a matrix."""
    if is_quantized(a) != is_quantized(b) or (not is_quantized(a) and a.dtype != b.dtype):
        raise TypeError("cuBLAS has no GEMM for operands of different precisions")
    (a, a_scale), (b, b_scale) = _operand(a, columnwise=not transa), _operand(b, columnwise=transb)
    right, left = a.flatten(0, -2), b.flatten(0, -2)
    product = (left.t() if transb else left) @ (right.t() if transa else right)
    if a_scale != 1 or b_scale != 1:
        product, left = product * (a_scale * b_scale), left * b_scale
    return product if transb else product.view(*b.shape[:-1], product.shape[-1]), left


def _store(out: Tensor, product: Tensor, beta: float) -> None:
    if out.shape != product.shape:
        raise ValueError(f"the GEMM's output has shape {tuple(out.shape)}, not {tuple(product.shape)}")
    raw(out).copy_(product.add_(out, alpha=beta) if beta else product)


def generic_gemm(
    a: Any, transa: bool, b: Any, transb: bool, out: Tensor | None, quantizer: Any, out_dtype: int | None,
    bias: Tensor | None, bias_type: int, gelu: bool, gelu_in: Tensor | None, grad: bool, workspace: Tensor,
    workspace_size: int, accumulate: bool, split_accumulator: bool, comm_overlap: object = None,
    comm_type: object = None, extra_output: Tensor | None = None, bulk_overlap: bool = False,
    alpha: float = 1.0, beta: float | None = None,
) -> list[Tensor | None]:  # fmt: skip
    refuse("generic_gemm", gelu=gelu, comm_overlap=comm_overlap, output_quantizer=quantizer)
    product, b_values = _product(a, transa, b, transb)
    if alpha != 1:
        product *= alpha
    if bias is not None and not grad:
        product += bias
    dtype = a.dtype if out_dtype is None else TORCH_TYPES[out_dtype]
    if out is None:
        out = torch.empty(product.shape, dtype=dtype)
    elif out_dtype is not None and out.dtype != dtype:
        raise TypeError(f"the GEMM's output is {out.dtype}, not {dtype}")
    _store(out, product, (1.0 if beta is None else beta) * accumulate)
    return [out, b_values.sum(0).to(out.dtype) if bias is not None and grad else None, None, extra_output]


def te_general_grouped_gemm(
    a: Sequence[Any], transa: bool, b: Sequence[Any], transb: bool, out: Sequence[Tensor], out_dtype: int,
    rows: Sequence[int], biases: Sequence[Tensor], bias_type: int, single_output: bool,
    pre_gelu: Sequence[Tensor], grad: bool, workspaces: Sequence[Tensor], workspace_size: int,
    accumulate: bool, split_accumulator: bool, sm_count: int,
) -> Sequence[Tensor]:  # fmt: skip
    refuse("te_general_grouped_gemm", gelu=any(tensor.numel() for tensor in pre_gelu))
    start = 0
    for index, bias in enumerate(biases):
        if 0 in (*a[index].size(), *b[index].size()):
            # This expert has no tokens.
            if not single_output and not accumulate:
                raw(out[index]).zero_()
            if grad:
                raw(bias).zero_()
            continue
        product, b_values = _product(a[index], transa, b[index], transb)
        if bias.numel() and grad:
            raw(bias).copy_(b_values.sum(0))
        elif bias.numel():
            product += bias
        target = raw(out[0]).flatten(0, -2)[start : start + len(product)] if single_output else out[index]
        start += len(product)
        _store(target, product, float(accumulate))
    return biases


KERNELS = (generic_gemm, te_general_grouped_gemm)
