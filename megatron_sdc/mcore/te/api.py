"""Finds Transformer Engine's classes, if Megatron has found the engine."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True)
class TransformerEngine:
    """The classes that the adapter starts from, under Transformer Engine's names."""

    Linear: Any
    LayerNormLinear: Any
    GroupedLinear: Any
    FP8GlobalStateManager: Any
    activation_recompute_forward: Any
    CheckpointFunction: Any

    @property
    def linear_classes(self) -> tuple[Any, ...]:
        return self.Linear, self.LayerNormLinear, self.GroupedLinear


@functools.cache
def installed() -> TransformerEngine | None:
    from megatron.core.extensions.transformer_engine import HAVE_TE

    if not HAVE_TE:
        return None
    from transformer_engine.pytorch import GroupedLinear, LayerNormLinear, Linear
    from transformer_engine.pytorch.distributed import _CheckpointFunction, activation_recompute_forward
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    return TransformerEngine(
        Linear=Linear,
        LayerNormLinear=LayerNormLinear,
        GroupedLinear=GroupedLinear,
        FP8GlobalStateManager=FP8GlobalStateManager,
        activation_recompute_forward=activation_recompute_forward,
        CheckpointFunction=_CheckpointFunction,
    )


def linear_class(module: nn.Module) -> Any:
    """Returns Transformer Engine's class below Megatron's wrapper, or None if `module` is no such linear."""
    te = installed()
    if not te:
        return None
    return next((kind for kind in te.linear_classes if isinstance(module, kind)), None)


def weight_names(module: Any) -> list[str]:
    """Returns the names of the matrices of one of Transformer Engine's linears."""
    return [f"weight{i}" for i in range(module.num_gemms)] if hasattr(module, "num_gemms") else ["weight"]
