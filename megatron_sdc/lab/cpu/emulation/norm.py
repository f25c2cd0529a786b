"""A norm for sequence parallelism, which Megatron's wrapper around torch's norms refuses."""

import copy
from typing import Any

import torch
from megatron.core.models import backends
from megatron.core.transformer import transformer_block

WrappedTorchNorm = backends.WrappedTorchNorm


def build_norm(config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
    """Builds torch's norm, which works on each token alone and so is right for any slice of the sequence."""
    unsliced = copy.copy(config)
    unsliced.sequence_parallel = False
    # It only chooses a GPU's kernel, and Bridge's models ask for it.
    unsliced.persist_layer_norm = False
    norm: torch.nn.Module = WrappedTorchNorm(unsliced, *args, **kwargs)
    if config.sequence_parallel:
        # Each rank's gradient covers only its slice. Megatron sums those that carry this mark.
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = True
    return norm


def enable() -> None:
    backends.WrappedTorchNorm = backends.LNImpl = build_norm
    # A block that is given one layer's spec takes its final norm from here.
    transformer_block.LayerNormImpl = build_norm
