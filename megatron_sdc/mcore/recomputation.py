"""Reaches every function that Megatron or Transformer Engine runs twice, to save its activations."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron.core.tensor_parallel.random import CheckpointFunction, CheckpointWithoutOutput
from torch import nn

from megatron_sdc.interfaces import Recomputed
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.te.api import installed

# A function is wrapped this often at most, before Megatron hands it over.
_MOST_WRAPPERS = 3


@contextlib.contextmanager
def watching(wrap: Callable[[str, str, Recomputed], Recomputed], names: Mapping[Any, str]) -> Iterator[None]:
    """Implements `ModelAdapter.watching_recomputation`. `names` has the name of each module."""

    def wrapping(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(first: Any, function: Recomputed, *args: Any, **kwargs: Any) -> Any:
            name = _owner_name(function, names, _MOST_WRAPPERS) or "a recomputed function"
            kind = f"{re.sub(r'\d+', 'N', name)} ({getattr(function, '__name__', 'forward')})"
            return original(first, wrap(name, kind, function), *args, **kwargs)

        return run

    te = installed()
    with contextlib.ExitStack() as stack:
        for kind in (CheckpointFunction, *([te.CheckpointFunction] if te else [])):
            stack.enter_context(patched(kind, forward=staticmethod(wrapping(kind.forward))))
        discarding = wrapping(CheckpointWithoutOutput.checkpoint)
        stack.enter_context(patched(CheckpointWithoutOutput, checkpoint=discarding))
        yield


def _owner_name(function: Any, names: Mapping[Any, str], depth: int) -> str | None:
    """Returns the name of the module that a function is, belongs to or refers to."""
    if isinstance(function, nn.Module):
        return names.get(function)
    if not (depth and callable(function)):
        return None
    inside = [getattr(function, "__self__", None)]
    if isinstance(function, functools.partial):
        inside += [function.func, *function.args]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            inside.append(cell.cell_contents)
    return next(filter(None, (_owner_name(value, names, depth - 1) for value in inside)), None)


def output_bytes(config: Any, layers: int, tokens: int) -> float:
    """Returns the bytes of output that one step computes twice in this many layers."""
    if not config.recompute_granularity:
        return 0.0
    is_selective = config.recompute_granularity == "selective"
    choices = config.recompute_modules or ["core_attn"] if is_selective else ["layer"]
    width = sum(_width(choice, config) for choice in choices)
    shards = config.tensor_model_parallel_size if config.sequence_parallel or is_selective else 1
    return float(layers * tokens * width * config.params_dtype.itemsize / shards)


def _width(choice: str, config: Any) -> int:
    """Returns the values that a choice of --recompute-modules gives for each token and layer."""
    match choice:
        case "layernorm":
            return int(2 * config.hidden_size)
        case "moe_act":
            return int(config.moe_router_topk * (config.moe_ffn_hidden_size or config.ffn_hidden_size))
        case "mla_up_proj":
            of_keys = config.qk_head_dim + config.qk_pos_emb_head_dim
            return int(config.num_attention_heads * (2 * of_keys + config.v_head_dim))
    return int(config.hidden_size)
