"""FP8's global state: the autocast, the update of delayed scales, and what a recomputation needs."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.lab.cpu.emulation.float8_casts import Recipe, scale_for

_STASH_POSITION = "global_fp8_buffer_pos_fwd_recompute"


@dataclass
class DelayedScales:
    """One column for each tensor. Casts record their amax in the history's first row."""

    scale: Tensor
    amax_history: Tensor

    def update(self, reduced_amax: Tensor, recipe: Recipe, dtype: torch.dtype) -> None:
        history = self.amax_history
        history[0] = reduced_amax
        amax = history.amax(0) if recipe.amax_compute_algo == "max" else reduced_amax
        self.scale.copy_(scale_for(amax * 2**recipe.margin, dtype, otherwise=self.scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0


@dataclass
class GlobalState:
    fp8_recipe: Recipe | None = None
    """The recipe in force, or None where FP8 is off."""
    fp8_distributed_group: Any = None
    is_first_fp8_module: bool = False
    autocast_depth: int = 0
    autocast_arguments: dict[str, tuple[Recipe, Any]] = field(default_factory=dict)
    global_amax_buffer: dict[tuple[bool, str], list[DelayedScales]] = field(default_factory=dict)
    """The delayed scales by direction and autocast, in the order of the modules' first forward passes."""
    fp8_tensors_recompute_buffer: list[deque[DelayedScales]] = field(default_factory=list)


def _autocast_key(recipe: Recipe, group: Any) -> str:
    return f"{recipe} {id(group)}"


class FP8GlobalStateManager:
    quantization_state = GlobalState()

    @classmethod
    def add_fp8_tensors_to_global_buffer(cls, fp8_meta: dict[str, Any]) -> None:
        if "buffer_index_and_autocast_key" not in fp8_meta:
            key = _autocast_key(fp8_meta["recipe"], fp8_meta["fp8_group"])
            fp8_meta["buffer_index_and_autocast_key"] = key
            buffers = cls.quantization_state.global_amax_buffer
            buffers.setdefault((True, key), []).append(fp8_meta["scaling_fwd"])
            buffers.setdefault((False, key), []).append(fp8_meta["scaling_bwd"])

    @classmethod
    def reduce_and_update_fp8_tensors(cls, forward: bool = True) -> None:
        """Updates every module that has ever run, not only those of the pass that just ended."""
        state = cls.quantization_state
        for (is_forward, key), members in state.global_amax_buffer.items():
            if is_forward != forward:
                continue
            recipe, group = state.autocast_arguments[key]
            amaxes = torch.cat([member.amax_history[0] for member in members])
            if dist.is_initialized() and dist.get_world_size(group) > 1:
                dist.all_reduce(amaxes, op=dist.ReduceOp.MAX, group=group)
            for member, amax in zip(members, amaxes.split([len(m.scale) for m in members]), strict=True):
                member.update(amax, recipe, recipe.dtype(forward=forward))

    @classmethod
    def claim_backward_update(cls) -> bool:
        """Returns whether the caller is the first module of its autocast.

        That module is the last of the backward pass, so it updates the scales.
        """
        state = cls.quantization_state
        is_first = state.is_first_fp8_module
        state.is_first_fp8_module = is_first and activation_recompute_forward.is_recomputing
        return is_first


@contextlib.contextmanager
def autocast(recipe: Recipe | None, group: Any = None) -> Iterator[None]:
    state = FP8GlobalStateManager.quantization_state
    before = state.fp8_recipe, state.fp8_distributed_group, state.is_first_fp8_module
    state.fp8_recipe, state.fp8_distributed_group = recipe, group
    if recipe:
        state.autocast_arguments[_autocast_key(recipe, group)] = recipe, group
    state.is_first_fp8_module |= state.autocast_depth == 0
    state.autocast_depth += 1
    try:
        yield
    finally:
        state.fp8_recipe, state.fp8_distributed_group, state.is_first_fp8_module = before
        state.autocast_depth -= 1
        if recipe and state.autocast_depth == 0 and torch.is_grad_enabled():
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=True)


class activation_recompute_forward:
    """The context around both forward passes of a checkpointed region."""

    _is_first_fp8_module: ClassVar[list[bool]] = []
    is_stashing = False
    is_recomputing = False

    def __init__(self, *, recompute_phase: bool) -> None:
        self._recompute_phase = recompute_phase

    def __enter__(self) -> None:
        shared, state = activation_recompute_forward, FP8GlobalStateManager.quantization_state
        if self._recompute_phase:
            state.is_first_fp8_module = shared._is_first_fp8_module.pop(0)
        else:
            shared._is_first_fp8_module.append(state.is_first_fp8_module)
        shared.is_stashing, shared.is_recomputing = not self._recompute_phase, self._recompute_phase

    def __exit__(self, *exception: object) -> None:
        activation_recompute_forward.is_stashing = activation_recompute_forward.is_recomputing = False


def forward_scales(fp8_meta: dict[str, Any]) -> DelayedScales:
    """Returns the live scales or, in a recomputation, a copy of those that the first forward pass had."""
    live: DelayedScales = fp8_meta["scaling_fwd"]
    queues = FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer
    if activation_recompute_forward.is_recomputing:
        position: int = fp8_meta[_STASH_POSITION]
        return queues[position].popleft()
    FP8GlobalStateManager.add_fp8_tensors_to_global_buffer(fp8_meta)
    if activation_recompute_forward.is_stashing:
        if _STASH_POSITION not in fp8_meta:
            fp8_meta[_STASH_POSITION] = len(queues)
            queues.append(deque())
        queues[fp8_meta[_STASH_POSITION]].append(DelayedScales(live.scale.clone(), live.amax_history.clone()))
    return live
