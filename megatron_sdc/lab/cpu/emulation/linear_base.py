"""What the emulated linears share: their scales, their weight cache and the casts of one pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.lab.cpu.emulation.float8_casts import (
    Quantized,
    Recipe,
    amax_of,
    cast_by_own_amax,
    cast_whole,
)
from megatron_sdc.lab.cpu.emulation.float8_state import DelayedScales, FP8GlobalStateManager, forward_scales

# The columns of one GEMM's scales. Forward: input, weight, output. Backward: both gradients.
_COLUMNS = {"scaling_fwd": 3, "scaling_bwd": 2}


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One forward pass of a linear, and its backward pass. With FP8 off, casts change nothing."""

    recipe: Recipe | None
    forward_scales: DelayedScales | None
    backward_scales: DelayedScales | None
    workspaces: dict[str, Quantized]
    is_first_microbatch: bool | None
    is_fused: bool
    updates_scales: bool

    @property
    def accumulates(self) -> bool:
        return self.is_fused and not self.is_first_microbatch

    def cast_input(self, matrix: Tensor, gemm: int = 0) -> Quantized | Tensor:
        return self._cast(matrix, 3 * gemm, forward=True)

    def cast_gradient(self, matrix: Tensor, gemm: int = 0) -> Quantized | Tensor:
        return self._cast(matrix, 2 * gemm, forward=False)

    def cast_weight(self, weight: Tensor, gemm: int = 0) -> Quantized | Tensor:
        cached = self.workspaces.get(name := f"weight{gemm}")
        if self.recipe and cached and self.is_first_microbatch is False:
            return cached
        cast = self._cast(weight, 3 * gemm + 1, forward=True, is_weight=True)
        if isinstance(cast, Tensor) or self.is_first_microbatch is None:
            return cast
        # In place, so a backward pass that is still waiting sees it too.
        cached = self.workspaces.setdefault(name, cast)
        cached.rowwise, cached.columnwise = cast.rowwise, cast.columnwise
        return cached

    def gradient_target(self, weight: Tensor) -> Tensor:
        target: Tensor = vars(weight)["main_grad"] if self.is_fused else torch.empty_like(weight)
        return target

    def reported_gradient(self, weight: Tensor, target: Tensor) -> Tensor | None:
        if not self.is_fused:
            return target
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        # Megatron's DDP needs a gradient for its hook to run, and ignores the values.
        weight.grad_added_to_main_grad = True
        return torch.zeros_like(weight)

    def end_backward(self) -> None:
        if self.updates_scales:
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)

    def _cast(
        self, matrix: Tensor, column: int, *, forward: bool, is_weight: bool = False
    ) -> Quantized | Tensor:
        matrix = matrix.detach()
        if not self.recipe:
            return matrix
        dtype = self.recipe.dtype(forward=forward)
        scales = self.forward_scales if forward else self.backward_scales
        if not scales:
            return cast_by_own_amax(matrix, self.recipe, dtype, is_weight=is_weight)
        scales.amax_history[0, column] = torch.fmax(scales.amax_history[0, column], amax_of(matrix))
        return cast_whole(matrix, scales.scale[column], dtype)


class EmulatedModule(nn.Module):
    def __init__(self, *, use_bias: bool, return_bias: bool, fuse_wgrad_accumulation: bool) -> None:
        super().__init__()
        self.use_bias = use_bias
        self.return_bias = return_bias and use_bias
        self.apply_bias = use_bias and not return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.parallel_mode: str | None = None
        self.tp_group: Any = None
        self.tp_size = 1
        self.sequence_parallel = False
        self.save_original_input = False
        self.fp8 = False
        self.fp8_meta: dict[str, Any] = {}
        self._fp8_workspaces: dict[str, Quantized] = {}

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        state = FP8GlobalStateManager.quantization_state
        self.fp8 = state.fp8_recipe is not None
        if not (recipe := state.fp8_recipe):
            return
        self.fp8_meta.update(recipe=recipe, fp8_group=state.fp8_distributed_group)
        if recipe.delayed() and "scaling_fwd" not in self.fp8_meta:
            for key, columns in _COLUMNS.items():
                history = torch.zeros(recipe.amax_history_len, columns * num_gemms)
                self.fp8_meta[key] = DelayedScales(torch.ones(columns * num_gemms), history)

    def begin_pass(self, is_first_microbatch: bool | None, num_gemms: int = 1) -> Pass:
        self.init_fp8_metadata(num_gemms)
        recipe = self.fp8_meta["recipe"] if self.fp8 else None
        is_delayed = recipe is not None and recipe.delayed()
        return Pass(
            recipe=recipe,
            forward_scales=forward_scales(self.fp8_meta) if is_delayed else None,
            backward_scales=self.fp8_meta["scaling_bwd"] if is_delayed else None,
            workspaces=self._fp8_workspaces,
            is_first_microbatch=is_first_microbatch,
            is_fused=self.fuse_wgrad_accumulation,
            updates_scales=self.fp8
            and torch.is_grad_enabled()
            and FP8GlobalStateManager.claim_backward_update(),
        )

    def get_extra_state(self) -> Tensor:
        """Returns the scales in the first row and the history below, with the forward columns first."""
        states = [self.fp8_meta[key] for key in _COLUMNS if key in self.fp8_meta]
        tables = [torch.vstack([state.scale, state.amax_history]) for state in states]
        return torch.hstack(tables) if tables else torch.empty(0)

    def set_extra_state(self, state: Tensor | None) -> None:
        if state is None or not state.numel():
            return
        gemms = state.shape[1] // sum(_COLUMNS.values())
        tables = state.split([columns * gemms for columns in _COLUMNS.values()], dim=1)
        for key, table in zip(_COLUMNS, tables, strict=True):
            own = self.fp8_meta.setdefault(key, DelayedScales(table[0].clone(), table[1:].contiguous()))
            own.scale.copy_(table[0])
            own.amax_history.copy_(table[1:])
