"""A view of the model in which each layer is only its attention, or a hybrid's mixer in its place."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from megatron.core.tensor_parallel import get_expert_parallel_rng_tracker_name
from torch import nn

from megatron_sdc.checks.hooks import is_bias
from megatron_sdc.interfaces import ModelAdapter, Tree

_PATHS = ("self_attention", "mixer")


class AttentionOnly:
    """Implements `ModelAdapter.attention_only`. All that it does not define is the whole model's."""

    layers_span_replicas = False

    def __init__(self, model: ModelAdapter) -> None:
        self._model = model
        self.layers = {
            f"{name}.{path}": module
            for name, layer in model.layers.items()
            for path, module in layer.named_children()
            # A hybrid's other layers have an identity in this place.
            if path in _PATHS and next(module.parameters(), None) is not None
        }
        self.kernels = dataclasses.replace(model.kernels, routers=(), routed=())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def state(self, layer: nn.Module) -> Tree:
        # The experts' stream differs between these peers, and only alike states travel with no wait.
        (cpu, device, streams), *rest = self._model.state(layer)
        of_experts = get_expert_parallel_rng_tracker_name()
        return (cpu, device, {name: own for name, own in streams.items() if name != of_experts}), *rest

    def watching_accumulation(
        self, root: nn.Module, observer: Callable[[str, nn.Parameter], None]
    ) -> AbstractContextManager[None]:
        # The layer adds the last bias, so a replay of the attention computes no gradient for it.
        return self._model.watching_accumulation(
            root, lambda name, parameter: None if is_bias(name) else observer(name, parameter)
        )
