"""A part of the model as JSON, from which `rebuild` makes it again.

A layer spec holds no code, only names from fixed lists. It is stored in evidence bundles, so its keys and the
class names in it are part of that format.
"""

import enum
import sys
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from torch import Tensor, nn
from torch.nn import functional

from megatron_sdc.checks.shard_audit import linears_in
from megatron_sdc.kernels.switches import kernel_switches
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.models.gpt import GPT
from megatron_sdc.ops.diagnosis import linears

type LayerSpec = dict[str, Any]
"""The JSON object that `describe` returns."""

_CONFIGS = {kind.__name__: kind for kind in (TransformerConfig, MLATransformerConfig)}
_ACTIVATIONS = {
    "gelu": functional.gelu,
    "silu": functional.silu,
    "relu": functional.relu,
    "squared_relu": squared_relu,
    "quick_gelu": quick_gelu,
}
_KNOWN_PACKAGES = ("megatron.core.", "megatron_sdc.", "torch.", "transformer_engine.", "apex.")
_FOR_VALIDATION = ("hidden_size", "num_attention_heads", "fp8", "fp8_recipe")


def is_standard(model: MegatronModel, layer: Any) -> bool:
    """Returns whether Megatron alone can build the layer. A diagnosis lacks the script's own classes."""
    return (
        type(model.family) is GPT
        and type(layer.config) in _CONFIGS.values()
        and layer.config.activation_func in _ACTIVATIONS.values()
        and all(type(module).__module__.startswith(_KNOWN_PACKAGES) for module in layer.modules())
    )


def classes_in(root: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in root.named_modules()}


def describe(model: MegatronModel, part: str) -> LayerSpec:
    """Returns the spec of a layer or of a lone linear: its settings, classes and parameters' shapes."""
    parameters: Mapping[str, Tensor]
    if part in model.layers:
        module = model.layers[part]
        parameters = dict(module.named_parameters())
    else:
        module = model.linears[part].module
        parameters = {"weight": model.linears[part].weight}
    config = getattr(module, "config", None)
    config = config if isinstance(config, TransformerConfig) else model.config
    settings = {}
    for name, value in vars(config).items():
        try:
            settings[name] = _encoded(value)
        except TypeError:
            # These are initializers, timers and the schedule's callbacks. A layer's passes use none.
            continue
    is_latent = config.multi_latent_attention
    only_linears = None
    if type(model.family) is not GPT or part not in (*model.layers, model.family.output_layer):
        named = linears_in(model, part).items()
        only_linears = {name[len(part) + 1 :]: linears.describe(linear) for name, linear in named}
    return {
        "device": model.device.type,
        "switches": kernel_switches(),
        "config_class": "MLATransformerConfig" if is_latent else "TransformerConfig",
        "config": settings,
        "layer_number": getattr(module, "layer_number", None) or 0,
        "only_linears": only_linears,
        "token_shape": model.token_shape,
        "classes": classes_in(module),
        "parameters": {
            name: {
                "shape": list(parameter.shape),
                "dtype": _encoded(parameter.dtype),
                "requires_grad": parameter.requires_grad,
                "main_grad": _encoded(getattr(getattr(parameter, "main_grad", None), "dtype", None)),
            }
            for name, parameter in parameters.items()
        },
    }


def config_of(spec: LayerSpec) -> Any:
    """Returns Megatron's config, as the job had it."""
    settings = {name: decoded(value) for name, value in spec["config"].items()}
    # The job has validated the settings, and validation changes them. So the constructor gets only a few.
    config = _CONFIGS[spec["config_class"]](num_layers=1, **{n: settings[n] for n in _FOR_VALIDATION})
    vars(config).update(settings)
    return config


def decoded(value: Any) -> Any:
    """Returns the setting that a JSON value of a spec stands for."""
    match value:
        case list():
            return [decoded(item) for item in value]
        case {"tuple": items}:
            return tuple(decoded(items))
        case {"dtype": name} if isinstance(dtype := getattr(torch, name), torch.dtype):
            return dtype
        case {"activation": name}:
            return _ACTIVATIONS[name]
        case {"enum": [module, kind, member]} if isinstance(
            found := vars(sys.modules[module])[kind], enum.EnumType
        ):
            return found.__members__[member]
        case dict():
            raise ValueError(f"unknown setting {value}")
    return value


def _encoded(value: Any) -> Any:
    """Returns a setting as a JSON value. Raises TypeError if it has no such form."""
    match value:
        case enum.Enum() if type(value).__module__.startswith("megatron.core."):
            return {"enum": [type(value).__module__, type(value).__name__, value.name]}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_encoded(item) for item in value]
        case tuple():
            return {"tuple": _encoded(list(value))}
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
    for name, activation in _ACTIVATIONS.items():
        if value is activation:
            return {"activation": name}
    raise TypeError(type(value).__name__)
