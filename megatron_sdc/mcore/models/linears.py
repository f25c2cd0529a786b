"""Megatron's own column- and row-parallel linears, and torch's, as a `Linear`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from megatron_sdc.interfaces import Linear, Tree
from megatron_sdc.mcore import te
from megatron_sdc.mcore.te.api import linear_class

_RESULTS = ("output", "input_grad", "weight.grad")


def is_linear(module: nn.Module) -> bool:
    is_local = isinstance(module, ColumnParallelLinear | RowParallelLinear)
    return is_local or type(module) is nn.Linear or bool(linear_class(module))


def linear_of(module: Any, model: Any, layer_number: int) -> Linear | None:
    """Returns the adapter for a module of `model`, or None if it is none of Megatron's linears."""
    if not isinstance(module, ColumnParallelLinear | RowParallelLinear):
        # A vision encoder or a hybrid's layer has a config of its own, which may differ in its precision.
        return te.linear_of(module, getattr(module, "config", model.config), layer_number)
    weight = module.weight
    if weight is None and hasattr(model, "shared_embedding_or_output_weight"):
        weight = model.shared_embedding_or_output_weight()
    return None if weight is None else LocalLinear(module, weight)


class TorchLinear:
    """Implements `Linear` for torch's own, which no rank splits."""

    def __init__(self, module: nn.Linear) -> None:
        self.module: nn.Module = module
        self.weight: Tensor = module.weight
        self.is_fp8 = False

    def operands(self, args: Sequence[Any], output_gradient: Tensor) -> Tree:
        return args[0].detach(), self.weight.detach(), output_gradient.detach().clone()

    def run(self, operands: Tree) -> Mapping[str, Tensor]:
        return dict(zip(_RESULTS, self.multiply(*operands), strict=True))

    def multiply(
        self, inputs: Tensor, weight: Tensor, output_gradient: Tensor, accumulated: float = 0.0
    ) -> Sequence[Tensor]:
        leaves = [tensor.detach().to(self.weight.dtype).requires_grad_() for tensor in (inputs, weight)]
        with torch.enable_grad():
            output = nn.functional.linear(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, output_gradient.to(output.dtype))


class LocalLinear:
    """Implements `Linear`. A tied output layer has no weight of its own, so the caller gives it."""

    def __init__(self, module: Any, weight: Tensor) -> None:
        self.module: nn.Module = module
        self.weight = weight
        self.is_fp8 = False
        self._linear = module

    def operands(self, args: Sequence[Any], output_gradient: Tensor) -> Tree:
        linear = self._linear
        shards = linear.tp_group.size() if linear.sequence_parallel and not linear.explicit_expert_comm else 1
        # Made-up operands have the whole sequence on both sides.
        shards = 1 if len(args[0]) == len(output_gradient) else shards
        # A linear may be given, or give, all ranks' features.
        outputs, inputs = self.weight.shape
        given = args[0][..., :inputs]
        gradient = output_gradient.detach()[..., :outputs]
        # Only one side is a shard of the sequence. `cat` also copies the other side.
        if isinstance(linear, ColumnParallelLinear):
            return torch.cat([given] * shards), self.weight.detach(), torch.cat([gradient])
        return torch.cat([given]), self.weight.detach(), torch.cat([gradient] * shards)

    def run(self, operands: Tree) -> Mapping[str, Tensor]:
        return dict(zip(_RESULTS, self.multiply(*operands), strict=True))

    def multiply(
        self, inputs: Tensor, weight: Tensor, output_gradient: Tensor, accumulated: float = 0.0
    ) -> Sequence[Tensor]:
        inputs = inputs.detach().requires_grad_()
        scratch = weight.detach().requires_grad_()
        is_fused = self._linear.gradient_accumulation_fusion and hasattr(self.weight, "main_grad")
        if is_fused:
            vars(scratch)["main_grad"] = torch.full_like(vars(self.weight)["main_grad"], accumulated)
        with torch.enable_grad():
            output = self._linear._forward_impl(
                input=inputs,
                weight=scratch,
                bias=None,
                gradient_accumulation_fusion=is_fused,
                allreduce_dgrad=False,
                sequence_parallel=False,
                tp_group=self._linear.tp_group,
            )
        output.backward(output_gradient.to(output.dtype))
        weight_gradient = vars(scratch)["main_grad"] if is_fused else scratch.grad
        assert inputs.grad is not None and weight_gradient is not None
        return output.detach(), inputs.grad, weight_gradient
