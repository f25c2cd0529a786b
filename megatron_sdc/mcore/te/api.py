"""Finds the engine that runs the linear layers: Transformer Engine, a stand-in for it, or none."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The classes that the adapter starts from, under Transformer Engine's names."""

    Linear: Any
    LayerNormLinear: Any
    GroupedLinear: Any
    FP8GlobalStateManager: Any
    activation_recompute_forward: Any

    @property
    def linear_classes(self) -> tuple[Any, ...]:
        return self.Linear, self.LayerNormLinear, self.GroupedLinear


stand_in: Engine | None = None
"""Set by whatever takes Transformer Engine's place."""


@functools.cache
def _transformer_engine() -> Engine | None:
    from megatron.core.extensions.transformer_engine import HAVE_TE

    if not HAVE_TE:
        return None
    from transformer_engine.pytorch import GroupedLinear, LayerNormLinear, Linear
    from transformer_engine.pytorch.distributed import activation_recompute_forward
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    return Engine(
        Linear=Linear,
        LayerNormLinear=LayerNormLinear,
        GroupedLinear=GroupedLinear,
        FP8GlobalStateManager=FP8GlobalStateManager,
        activation_recompute_forward=activation_recompute_forward,
    )


def installed() -> Engine | None:
    return stand_in or _transformer_engine()


def linear_class(module: nn.Module) -> Any:
    """The engine's class below Megatron's wrapper, or None if `module` is none of the engine's linears."""
    engine = installed()
    return (
        next((kind for kind in engine.linear_classes if isinstance(module, kind)), None) if engine else None
    )


def weight_names(module: Any) -> list[str]:
    """The matrices of one of the engine's linears."""
    return [f"weight{i}" for i in range(module.num_gemms)] if hasattr(module, "num_gemms") else ["weight"]
