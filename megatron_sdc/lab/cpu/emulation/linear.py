"""Float8 linears with the interface of Transformer Engine's Linear and LayerNormLinear."""

from typing import Any

import torch
from megatron.core.tensor_parallel import mappings
from torch import Tensor, nn
from torch.nn import functional

from megatron_sdc.lab.cpu.emulation.float8_casts import general_gemm
from megatron_sdc.lab.cpu.emulation.linear_base import EmulatedModule, Pass


class _EmulatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, this_pass: Pass) -> Tensor:
        ctx.this_pass, ctx.weight = this_pass, weight
        ctx.cast_input, ctx.cast_weight = this_pass.cast_input(inputs), this_pass.cast_weight(weight)
        return general_gemm(ctx.cast_weight, ctx.cast_input, inputs.dtype, bias=bias)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        this_pass: Pass = ctx.this_pass
        cast = this_pass.cast_gradient(gradient)
        input_grad = general_gemm(ctx.cast_weight, cast, gradient.dtype, layout="NN")[0]
        weight_grad = None
        if ctx.needs_input_grad[1]:
            out = this_pass.gradient_target(ctx.weight)
            general_gemm(
                ctx.cast_input, cast, out.dtype, layout="NT", out=out, accumulate=this_pass.accumulates
            )
            weight_grad = this_pass.reported_gradient(ctx.weight, out)
        this_pass.end_backward()
        return input_grad, weight_grad, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


class _EmulatedLayerNormLinear(torch.autograd.Function):
    """As in Transformer Engine, each linear has a function of its own, named after it."""

    forward = staticmethod(_EmulatedLinear.forward)
    backward = staticmethod(_EmulatedLinear.backward)


class _EmulatedShard(EmulatedModule):
    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        *,
        return_bias: bool = False,
        fuse_wgrad_accumulation: bool = False,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__(
            use_bias=bias is not None,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
        )
        self.weight, self.bias = weight, bias
        self.parallel_mode, self.tp_group = parallel_mode, tp_group
        self.tp_size = tp_group.size() if parallel_mode else 1
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        # Added before the reduction, a bias would be counted once for each rank.
        self.gemm_bias_unfused_add = parallel_mode == "row" and self.apply_bias

    def _multiply(self, function: Any, inputs: Tensor, is_first_microbatch: bool | None) -> Any:
        mode = self.parallel_mode if self.tp_size > 1 else None
        if mode == "column" and self.sequence_parallel:
            inputs = mappings.gather_from_sequence_parallel_region(inputs, group=self.tp_group)
        elif mode == "column":
            inputs = mappings.copy_to_tensor_model_parallel_region(inputs, group=self.tp_group)
        bias = self.bias if self.apply_bias and not self.gemm_bias_unfused_add else None
        rows = function.apply(inputs.flatten(0, -2), self.weight, bias, self.begin_pass(is_first_microbatch))
        output = rows.unflatten(0, inputs.shape[:-1])
        if mode == "row" and self.sequence_parallel:
            output = mappings.reduce_scatter_to_sequence_parallel_region(output, group=self.tp_group)
        elif mode == "row":
            output = mappings.reduce_from_tensor_model_parallel_region(output, group=self.tp_group)
        if self.gemm_bias_unfused_add:
            output = output + self.bias
        return (output, self.bias) if self.return_bias else output


class EmulatedLinear(_EmulatedShard):
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        return self._multiply(_EmulatedLinear, inp, is_first_microbatch)


class EmulatedLayerNormLinear(_EmulatedShard):
    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        *,
        normalization: str = "LayerNorm",
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(weight, bias, **options)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        zeros = weight.new_zeros(weight.shape[1])
        self.layer_norm_weight = nn.Parameter(zeros + (0 if zero_centered_gamma else 1))
        self.layer_norm_bias = nn.Parameter(zeros) if normalization == "LayerNorm" else None
        for parameter in (self.layer_norm_weight, self.layer_norm_bias):
            if parameter is not None:
                # Tells Megatron to sum its gradient over the shards of the sequence.
                vars(parameter)["sequence_parallel"] = self.sequence_parallel

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        gamma = self.layer_norm_weight.float() + self.zero_centered_gamma
        if self.layer_norm_bias is None:
            normed = functional.rms_norm(inp.float(), list(gamma.shape), gamma, self.eps)
        else:
            normed = functional.layer_norm(
                inp.float(), gamma.shape, gamma, self.layer_norm_bias.float(), self.eps
            )
        return self._multiply(_EmulatedLayerNormLinear, normed.to(self.weight.dtype), is_first_microbatch)
