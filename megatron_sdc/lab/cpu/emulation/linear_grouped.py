"""The float8 linears of several experts, with the interface of Transformer Engine's GroupedLinear."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.lab.cpu.emulation.float8_casts import general_grouped_gemm
from megatron_sdc.lab.cpu.emulation.linear_base import EmulatedModule, Pass


class _EmulatedGroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, splits: list[int], this_pass: Pass, *parameters: Tensor) -> Tensor:
        weights, biases = parameters[: len(splits)], list(parameters[len(splits) :])
        ctx.this_pass, ctx.splits, ctx.weights, ctx.has_bias = this_pass, splits, weights, bool(biases)
        ctx.cast_inputs = [this_pass.cast_input(rows, i) for i, rows in enumerate(inputs.split(splits))]
        ctx.cast_weights = [this_pass.cast_weight(weight, i) for i, weight in enumerate(weights)]
        output = inputs.new_empty(len(inputs), len(weights[0]))
        general_grouped_gemm(ctx.cast_weights, ctx.cast_inputs, [output], m_splits=splits, bias=biases)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        this_pass: Pass = ctx.this_pass
        parts = gradient.split(ctx.splits)
        cast = [this_pass.cast_gradient(rows, i) for i, rows in enumerate(parts)]
        input_grad = gradient.new_empty(len(gradient), ctx.weights[0].shape[1])
        general_grouped_gemm(ctx.cast_weights, cast, [input_grad], layout="NN", m_splits=ctx.splits)
        weight_grads: list[Tensor | None] = [None] * len(parts)
        if ctx.weights[0].requires_grad:
            out = [this_pass.gradient_target(weight) for weight in ctx.weights]
            general_grouped_gemm(ctx.cast_inputs, cast, out, layout="NT", accumulate=this_pass.accumulates)
            weight_grads = list(map(this_pass.reported_gradient, ctx.weights, out))
        this_pass.end_backward()
        return input_grad, None, None, *weight_grads, *(rows.sum(0) for rows in parts if ctx.has_bias)


class EmulatedGroupedLinear(EmulatedModule):
    """A grouped linear. It has no collective: the token dispatcher does the communicating."""

    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        biases: Sequence[nn.Parameter] = (),
        *,
        return_bias: bool = False,
        fuse_wgrad_accumulation: bool = False,
    ) -> None:
        super().__init__(
            use_bias=bool(biases), return_bias=return_bias, fuse_wgrad_accumulation=fuse_wgrad_accumulation
        )
        self.num_gemms = len(weights)
        for stem, parameters in (("weight", weights), ("bias", biases)):
            for i, parameter in enumerate(parameters):
                self.register_parameter(f"{stem}{i}", parameter)

    def forward(self, inp: Tensor, m_splits: list[int], is_first_microbatch: bool | None = None) -> Any:
        weights = [getattr(self, f"weight{i}") for i in range(self.num_gemms)]
        biases = [getattr(self, f"bias{i}") for i in range(self.num_gemms) if self.use_bias]
        this_pass = self.begin_pass(is_first_microbatch, self.num_gemms)
        added = biases if self.apply_bias else []
        function: Any = _EmulatedGroupedLinear
        output = function.apply(inp, list(m_splits), this_pass, *weights, *added)
        return (output, biases) if self.return_bias else output
