"""Weights and optimizer state must be finite."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_sdc.job import Job


def first_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of the first tensor with a NaN or Inf. The host waits for it: no healthy step calls it."""
    # Quantized weights come as bytes, and have no Inf.
    readable = {name: t for name, t in tensors.items() if t.is_floating_point() and t.numel()}
    flags = [
        torch.stack(torch.aminmax(tensor.detach())).isfinite().all().cpu() for tensor in readable.values()
    ]
    return next((name for name, is_finite in zip(readable, flags, strict=True) if not is_finite), None)


def trained_weights(job: Job) -> dict[str, Tensor]:
    """A frozen parameter is left out, since it may be a mask that holds Inf."""
    trained = {name for name, parameter in job.parameters.items() if parameter.requires_grad}
    return {name: t for weights in job.weights() for name, t in weights.tensors.items() if name in trained}
