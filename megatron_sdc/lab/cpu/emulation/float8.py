"""Gives Megatron emulated FP8 linears in CPU mode. Megatron still finds Transformer Engine absent."""

import contextlib
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import fp8_utils, parallel_state, tensor_parallel
from megatron.core.extensions import transformer_engine as extension
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import transformer_config
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP

from megatron_sdc.errors import exit_with
from megatron_sdc.lab.cpu.emulation.float8_casts import Recipe
from megatron_sdc.lab.cpu.emulation.float8_state import (
    FP8GlobalStateManager,
    activation_recompute_forward,
    autocast,
)
from megatron_sdc.lab.cpu.emulation.linear import EmulatedLayerNormLinear, EmulatedLinear
from megatron_sdc.lab.cpu.emulation.linear_experts import grouped_experts
from megatron_sdc.lab.cpu.emulation.linear_grouped import EmulatedGroupedLinear
from megatron_sdc.lab.cpu.emulation.linear_wrappers import (
    EmulatedColumnParallelLinear,
    EmulatedLayerNormColumnParallelLinear,
    EmulatedRowParallelLinear,
)
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.te import api

ENGINE = api.TransformerEngine(
    Linear=EmulatedLinear,
    LayerNormLinear=EmulatedLayerNormLinear,
    GroupedLinear=EmulatedGroupedLinear,
    FP8GlobalStateManager=FP8GlobalStateManager,
    activation_recompute_forward=activation_recompute_forward,
)
_NOT_EMULATED = {
    "fp8_param": "--fp8-param-gather",
    "fp8_quantizer_factory": "--fp8-recipe custom",
    "fp8_output_proj": "--fp8-output-proj",
}


def get_fp8_context(config: Any, layer_no: int = -1, is_init: bool = False) -> AbstractContextManager[None]:
    if is_init or not config.fp8 or fp8_utils.is_first_last_bf16_layer(config, layer_no):
        return contextlib.nullcontext()
    recipe = Recipe(
        getattr(config.fp8_recipe, "value", config.fp8_recipe),
        backward_dtype=torch.float8_e5m2 if config.fp8 == "hybrid" else torch.float8_e4m3fn,
        margin=config.fp8_margin,
        amax_history_len=config.fp8_amax_history_len,
        amax_compute_algo=config.fp8_amax_compute_algo,
    )
    if not parallel_state.model_parallel_is_initialized():
        return autocast(recipe)
    group = parallel_state.get_amax_reduction_group(
        with_context_parallel=True, tp_only_amax_red=config.tp_only_amax_red
    )
    return autocast(recipe, group)


def checkpoint(
    function: Callable[..., Any], distribute: bool, tracker: Any, tp_group: Any, *args: Any, **kwargs: Any
) -> Any:
    """Runs Megatron's checkpoint, with the contexts that Transformer Engine's puts around both passes."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    recipe = FP8GlobalStateManager.quantization_state.fp8_recipe

    def either_pass(*inputs: Any) -> Any:
        is_second = torch.is_grad_enabled()
        with (
            activation_recompute_forward(recompute_phase=is_second),
            autocast(recipe) if is_second else contextlib.nullcontext(),
        ):
            return function(*inputs, **kwargs)

    return tensor_parallel.checkpoint(either_pass, distribute, *args)


def _experts(provider: Any, moe_use_grouped_gemm: bool) -> Any:
    if moe_use_grouped_gemm:
        return grouped_experts
    linears = MLPSubmodules(linear_fc1=EmulatedColumnParallelLinear, linear_fc2=EmulatedRowParallelLinear)
    return functools.partial(SequentialMLP, submodules=linears)


@functools.cache
def _announce() -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("megatron_sdc: FP8 is emulated on the CPU, without Transformer Engine.", flush=True)


def _with_fused_norms(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Builds a layer spec in which each norm that feeds a single linear moves into it.

    The Transformer Engine spec does the same.
    """
    _announce()
    layer = build(*args, **kwargs)
    if hasattr(attention := layer.self_attention.submodules, "linear_qkv"):
        layer.input_layernorm, attention.linear_qkv = IdentityOp, EmulatedLayerNormColumnParallelLinear
    if isinstance(mlp := layer.mlp.keywords["submodules"], MLPSubmodules):
        layer.pre_mlp_layernorm, mlp.linear_fc1 = IdentityOp, EmulatedLayerNormColumnParallelLinear
    return layer


@functools.cache
def _install() -> None:
    api.stand_in = ENGINE
    extension.te_checkpoint = checkpoint
    LocalSpecProvider.column_parallel_linear = lambda provider: EmulatedColumnParallelLinear
    LocalSpecProvider.row_parallel_linear = lambda provider: EmulatedRowParallelLinear
    LocalSpecProvider.grouped_mlp_modules = _experts
    build = gpt_layer_specs.get_gpt_layer_local_submodules
    gpt_layer_specs.get_gpt_layer_local_submodules = functools.partial(_with_fused_norms, build)
    # Many of Megatron's modules have imported it by name.
    without_fp8 = fp8_utils.get_fp8_context
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("get_fp8_context") is without_fp8:
            vars(module)["get_fp8_context"] = get_fp8_context


@functools.cache
def enable() -> None:
    """Installs the emulation of FP8. Megatron stays as it is until a config asks for FP8."""
    validate = transformer_config.TransformerConfig.__post_init__

    def validate_and_emulate(config: Any) -> None:
        if not config.fp8:
            validate(config)
            return
        for name, flag in _NOT_EMULATED.items():
            if getattr(config, name):
                exit_with(f"--cpu does not emulate {flag}")
        _install()
        with patched(transformer_config, is_te_min_version=lambda *args, **kwargs: True):
            validate(config)

    transformer_config.TransformerConfig.__post_init__ = validate_and_emulate
