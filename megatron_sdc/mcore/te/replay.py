"""FP8's state around a replay: the scales, the weight caches and Transformer Engine's global records."""

import contextlib
import dataclasses
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core import fp8_utils
from torch import nn

from megatron_sdc.interfaces import Tree
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.te.api import installed

_STASH_POSITION = "global_fp8_buffer_pos_fwd_recompute"
# Each step reads the scales, and to walk through all modules would take longer than that.
_metas: weakref.WeakKeyDictionary[nn.Module, dict[str, dict[str, Any]]] = weakref.WeakKeyDictionary()


def delayed_states(root: nn.Module) -> dict[str, Any]:
    """Returns the delayed-scaling states below `root`, by module and direction.

    A module has none before its first forward pass, and none under any other recipe.
    """
    if not installed():
        return {}
    if root not in _metas:
        _metas[root] = {name: m.fp8_meta for name, m in root.named_modules() if "fp8_meta" in vars(m)}
    return {
        f"{name}:{direction}": meta[direction]
        for name, meta in _metas[root].items()
        for direction in ("scaling_fwd", "scaling_bwd")
        if direction in meta and hasattr(meta[direction], "amax_history")
    }


def _flat_views(states: list[Any]) -> list[torch.Tensor]:
    return [tensor.view(-1) for state in states for tensor in (state.scale, state.amax_history)]


def scales(root: nn.Module) -> Tree:
    """Returns a copy of the delayed-scaling state of the modules in `root`, or None if there is none."""
    states = delayed_states(root)
    return (list(states), torch.cat(_flat_views(list(states.values())))) if states else None


def set_scales(root: nn.Module, saved: Tree) -> None:
    """Loads what `scales` has returned, and resets the states that did not exist then.

    It writes in place, because quantizers and the global amax buffers hold views of these tensors.
    """
    states = delayed_states(root)
    # A checkpoint brings its delayed scales into a job of another recipe, whose first forward drops them.
    has_other_recipe = not states and any("scaling_fwd" in meta for meta in _metas.get(root, {}).values())
    if saved is not None and not has_other_recipe:
        names, values = saved
        if absent := [name for name in names if name not in states]:
            raise ValueError(f"there are saved scales for {absent[0]}, which has none here")
        targets = _flat_views([states.pop(name) for name in names])
        torch._foreach_copy_(targets, values.split([len(target) for target in targets]))
    if created_since := list(states.values()):
        torch._foreach_zero_(_flat_views(created_since))
        torch._foreach_add_([state.scale for state in created_since], 1.0)


def _skip(*args: Any, **kwargs: Any) -> None:
    return None


@contextlib.contextmanager
def replaying(root: nn.Module, *, is_first: bool = True) -> Iterator[None]:
    """Makes `root` run as on a first or a later microbatch, with no scale reduced or updated.

    A later one needs the real pass's cached weights, and so must follow it. No weight gradient is delayed.
    Enter `autocast` inside this, since leaving it is what starts an update. Passes still record their
    amaxes, so the caller puts the scales back.
    """
    te = installed()
    if not te:
        yield
        return
    manager = te.FP8GlobalStateManager
    live = manager.quantization_state
    scratch = dataclasses.replace(
        live,
        autocast_arguments=dict(live.autocast_arguments),
        # A replay's recomputation must not take what a microbatch in flight has stashed.
        fp8_tensors_recompute_buffer=[deque() for _ in live.fp8_tensors_recompute_buffer],
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            patched(
                manager,
                quantization_state=scratch,
                reduce_and_update_fp8_tensors=_skip,
                # Amaxes are reduced by position, so modules must join in the real pass's order on all ranks.
                add_fp8_tensors_to_global_buffer=_skip,
            )
        )
        stack.enter_context(patched(te.activation_recompute_forward, _is_first_fp8_module=[]))
        for module in root.modules():
            own = vars(module)
            if "is_first_microbatch" in own:
                stack.enter_context(patched(module, is_first_microbatch=is_first))
            # A scratch copy of a linear shares this queue with the real one.
            if getattr(own.get("wgrad_store"), "enabled", False):
                stack.enter_context(patched(own["wgrad_store"], enabled=False))
                # DDP has no hook on these that would take the gradient away.
                for parameter in module.parameters(recurse=False):
                    stack.callback(setattr, parameter, "grad", None)
            if "fp8_meta" in own:
                # A cast rewrites the cached weight in place, and a backward pass may be waiting to read it.
                only_reads = not is_first and not own.get("disable_parameter_transpose_cache")
                casts = dict(own["_fp8_workspaces"]) if only_reads else {}
                stack.enter_context(patched(module, _fp8_workspaces=casts))
                if _STASH_POSITION not in own["fp8_meta"]:
                    stack.callback(own["fp8_meta"].pop, _STASH_POSITION, None)
        yield


@contextlib.contextmanager
def with_scratch_caches(root: nn.Module) -> Iterator[None]:
    """Makes the passes inside leave the cached FP8 weights below `root` as and where they are."""
    with contextlib.ExitStack() as stack:
        for module in root.modules():
            if "_fp8_workspaces" in vars(module):
                stack.enter_context(patched(module, _fp8_workspaces={}))
        yield


def autocast(config: Any, layer_number: int) -> AbstractContextManager[object]:
    """Returns the FP8 context that the enclosing block gives this layer, which is counted from 1."""
    if not config.fp8:
        return contextlib.nullcontext()
    context: AbstractContextManager[object] = fp8_utils.get_fp8_context(config, layer_number - 1)
    return context
