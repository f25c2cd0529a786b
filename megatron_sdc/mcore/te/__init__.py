"""What the adapters need of Transformer Engine. Without it, all this does next to nothing.

`tests/external/test_engine_source.py` checks every name that this package uses against its source.
"""

from typing import Any

from torch import Tensor

from megatron_sdc.mcore.te.extra_state import explain_refusal, refusal_warning
from megatron_sdc.mcore.te.linear import linear_of
from megatron_sdc.mcore.te.replay import autocast, replaying, scales, set_scales
from megatron_sdc.mcore.te.weights import FP8Weights, scales_reader, stored_values

__all__ = [
    "FP8Weights",
    "autocast",
    "explain_refusal",
    "hidden_collectives",
    "linear_of",
    "optimizer_state",
    "refusal_warning",
    "replaying",
    "scales",
    "scales_reader",
    "set_scales",
    "stored_values",
]


def optimizer_state(optimizer: Any) -> list[Tensor]:
    """Returns the state of torch's, Transformer Engine's or Apex's optimizer, as plain tensors.

    Their order is fixed. A step count that is a Python integer is left out: no device computes it.
    """
    precision_aware_scales = getattr(optimizer, "_scales", {})
    found = []
    for group in optimizer.param_groups:
        found.append(group.get("step"))
        for parameter in group["params"]:
            for state in (optimizer.state.get(parameter, {}), precision_aware_scales.get(parameter, {})):
                for key in sorted(state):
                    found += [state[key], getattr(state[key], "_scale_inv", None)]
    for group in getattr(optimizer, "param_groups_master", ()):
        found += group["params"]
    return [stored_values(value) for value in found if isinstance(value, Tensor)]


def hidden_collectives(config: Any) -> tuple[str, ...]:
    """Returns parts of the names of the trace points whose results may have crossed ranks unseen.

    The collective hooks see only torch.distributed's collectives that are called from Python, one at a time.
    """
    hidden: list[str] = []
    uses_te = config.transformer_impl != "local"
    if config.tensor_model_parallel_size > 1:
        # Block recipes coalesce their gathers, and current scaling reduces a shard's amax from C++.
        casts_shards = config.sequence_parallel and config.fp8 and config.fp8_recipe != "delayed"
        if uses_te and (config.tp_comm_overlap or casts_shards):
            hidden += ["linear_", "_proj."]
        elif uses_te and config.symmetric_ar_type:
            hidden += ["linear_proj", "linear_fc2", "out_proj."]
    if uses_te and config.context_parallel_size > 1:
        ways = config.cp_comm_type if isinstance(config.cp_comm_type, list) else [config.cp_comm_type]
        if any(way not in ("all_gather", "a2a") for way in ways):
            hidden.append("core_attention")
    if config.num_moe_experts and config.moe_token_dispatcher_type == "flex":
        hidden.append("mlp.")
    return tuple(hidden)
