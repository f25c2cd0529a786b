"""A `Linear` whose weights are on this rank only while its layer runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.interfaces import Linear, Tree
from megatron_sdc.mcore.data_parallel.base import working
from megatron_sdc.mcore.te.linear import plain_copy

_USUAL_SCALE = 0.02


class GatheredLinear:
    """Implements `Linear` around another, which it keeps from reading memory that FSDP has freed."""

    def __init__(
        self,
        linear: Any,
        is_gathered: Callable[[nn.Parameter], bool],
        gradient_type: torch.dtype | None = None,
    ) -> None:
        self.module: nn.Module = linear.module
        self.weight: Tensor = working(linear.weight)
        self.is_fp8: bool = linear.is_fp8
        self._linear: Linear = linear
        self._is_gathered = is_gathered
        self._parameters = {name: working(p) for name, p in self.module.named_parameters(recurse=False)}
        linear.weight = self._placeholder = _without_values(self.weight, self.weight.dtype)
        # Under FSDP, only the engine's linears have the same kernel for a weight gradient as without.
        if gradient_type and "fuse_wgrad_accumulation" in vars(self.module):
            vars(self._placeholder)["main_grad"] = _without_values(self.weight, gradient_type)

    def operands(self, args: Sequence[Any], output_gradient: Tensor) -> Tree:
        copies = {p: self._copy(p) for p in {self.weight, *self._parameters.values()}}
        own = vars(self.module)
        live = own["_parameters"]
        own["_parameters"] = live | {name: copies[p] for name, p in self._parameters.items()}
        self._linear.weight = copies[self.weight]
        try:
            return self._linear.operands(args, output_gradient)
        finally:
            own["_parameters"], self._linear.weight = live, self._placeholder

    def run(self, operands: Tree) -> Mapping[str, Tensor]:
        return self._linear.run(operands)

    def multiply(
        self, inputs: Tensor, weight: Tensor, output_gradient: Tensor, accumulated: float = 0.0
    ) -> Sequence[Tensor]:
        return self._linear.multiply(inputs, weight, output_gradient, accumulated)

    def _copy(self, parameter: Any) -> Tensor:
        """Returns a parameter's values if they are here, and else random ones."""
        if self._is_gathered(parameter):
            # FSDP replaces methods of the parameter itself, which MXFP8's dequantization calls.
            return plain_copy(parameter.detach())
        values = torch.empty(parameter.shape, dtype=self.weight.dtype, device=parameter.device)
        return values.normal_(0, _USUAL_SCALE, generator=torch.Generator(values.device))


def _without_values(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device=like.device).expand(like.shape)
