"""Looks for NaN and Inf in weights and optimizer state."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from megatron_sdc.interfaces import ModelAdapter


def are_finite(tensors: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """Returns a boolean scalar on the device that holds all the tensors. The host does not wait for it."""
    flags = [flags.all() for _, flags in _finite_flags(tensors)]
    return torch.stack([torch.ones((), dtype=torch.bool, device=device), *flags]).all()


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """Returns the name of the first tensor with a NaN or Inf. The host waits, so no healthy step calls it."""
    is_finite: dict[str, bool] = {}
    for names, flags in _finite_flags(tensors):
        is_finite |= zip(names, flags.tolist(), strict=True)
    return next((name for name in tensors if not is_finite.get(name, True)), None)


def _finite_flags(tensors: Mapping[str, Tensor]) -> Iterator[tuple[list[str], Tensor]]:
    """Yields the names and the flags of the tensors of each device and type, which one kernel reads."""
    kinds = defaultdict(list)
    for name, tensor in tensors.items():
        # Quantized values come as bytes, and have no Inf.
        if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
            kinds[tensor.device, tensor.dtype].append(name)
    for names in kinds.values():
        # The maximum passes NaN on, in torch's CUDA kernel too.
        largest = torch._foreach_norm([tensors[name].detach() for name in names], math.inf)
        yield names, torch.stack(largest).isfinite()


def trained_weights(model: ModelAdapter) -> dict[str, Tensor]:
    """Returns the weights that training changes. A frozen parameter may be a mask that holds Inf."""
    trained = {name for name, parameter in model.parameters.items() if parameter.requires_grad}
    return {name: t for weights in model.weights() for name, t in weights.tensors.items() if name in trained}
