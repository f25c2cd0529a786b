"""The linears alone of a part that is no GPT's layer, as JSON and as modules that are made from it."""

from collections.abc import Mapping
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from torch import nn

from megatron_sdc.interfaces import Linear
from megatron_sdc.mcore.te.api import linear_class


def describe(linear: Linear) -> dict[str, Any]:
    """Returns what decides the linear's kernels. Its `kind` is a name that `_build` knows."""
    module = linear.module
    if engine_class := linear_class(module):
        kind = engine_class.__name__
    else:
        kind = "torch" if type(module) is nn.Linear else "local"
    return {
        "kind": kind,
        "shape": list(linear.weight.shape),
        "experts": getattr(module, "num_gemms", 0),
        "bias": bool(getattr(module, "use_bias", False)),
        "skip_bias_add": bool(getattr(module, "te_return_bias", False)),
    }


def rebuild(described: Mapping[str, Any], config: Any) -> nn.Module:
    """Returns a module with the linears at their paths. The empty path stands for the module itself."""
    if "" in described:
        return _build(described[""], config)
    root = nn.Module()
    for path, linear in described.items():
        *steps, name = path.split(".")
        parent = root
        for step in steps:
            if step not in parent._modules:
                parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        parent.add_module(name, _build(linear, config))
    return root


def _build(linear: Mapping[str, Any], config: Any) -> nn.Module:
    """A shard runs with no collective, so it does not matter how the job had split it."""
    outputs, inputs = linear["shape"]
    options = {"config": config, "init_method": config.init_method, "gather_output": False}
    options |= {"bias": linear["bias"], "skip_bias_add": linear["skip_bias_add"], "is_expert": False}
    module: nn.Module
    match linear["kind"]:
        case "torch":
            module = nn.Linear(inputs, outputs, bias=False)
        case "local":
            module = tensor_parallel.ColumnParallelLinear(inputs, outputs, **options)
        case "Linear":
            module = transformer_engine.TEColumnParallelLinear(inputs, outputs, **options)
        case "LayerNormLinear":
            module = transformer_engine.TELayerNormColumnParallelLinear(inputs, outputs, **options)
        case "GroupedLinear":
            del options["gather_output"]
            options["is_expert"] = True
            module = transformer_engine.TEColumnParallelGroupedLinear(
                linear["experts"], inputs, outputs, **options
            )
        case unknown:
            raise ValueError(f"unknown kind of linear {unknown}")
    return module
