"""Which of Megatron's options are refused, rather than half protected."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import nn

from megatron_sdc.errors import SDCError
from megatron_sdc.interfaces import Kernels
from megatron_sdc.mcore import te
from megatron_sdc.mcore.compat import FORMER_NAMES


def _above_one(value: int) -> bool:
    return value > 1


_LAYOUT = "a peer would not hold the same part of the work"
_PRECISION = "only FP32, BF16, FP16 and FP8 are supported"
_SHARDING = "the checks need Megatron's own DDP"
_GRAPHS = "hooks do not run inside CUDA graphs"
_STATE = "it keeps state that a replay would change"
_SCHEDULE = "it moves work out of the layer's own forward and backward"
_UNSEEN = "it runs linears in a way that the audits cannot follow"
_RECORDS = "it would record the replays along with the real pass"

# Argument, the test for a value that is refused, and why.
_REFUSED: tuple[tuple[str, Callable[[Any], bool], str], ...] = (
    ("gtp_weight_remat_size", _above_one, _LAYOUT),
    ("dynamic_context_parallel", bool, _LAYOUT),
    ("fp4", bool, _PRECISION),
    ("fp8_recipe", lambda value: value == "custom", _PRECISION),
    ("fp8_output_proj", bool, _UNSEEN),
    ("use_transformer_engine_op_fuser", bool, _UNSEEN),
    ("use_grouped_gemm_for_dense_mlp", bool, _UNSEEN),
    ("use_grouped_gemm_for_shared_expert", bool, _UNSEEN),
    ("batch_invariant_mode", bool, _UNSEEN),
    ("moe_use_grouped_tensor", bool, _UNSEEN),
    ("moe_single_grouped_weight", bool, _UNSEEN),
    ("moe_single_grouped_bias", bool, _UNSEEN),
    ("moe_megakernel_backend", bool, _UNSEEN),
    ("moe_virtual_expert_load_balance", bool, _LAYOUT),
    ("te_precision_config_file", bool, _PRECISION),
    ("kitchen_config_file", bool, _PRECISION),
    ("kitchen_recipe_number", bool, _PRECISION),
    # A model's config has these in place of the three above.
    ("quant_recipe", bool, _PRECISION),
    ("use_kitchen", bool, _PRECISION),
    ("use_torch_fsdp2", bool, _SHARDING),
    ("use_megatron_fsdp", bool, _SHARDING),
    ("cuda_graph_impl", lambda value: value != "none", _GRAPHS),
    ("enable_cuda_graph", bool, _GRAPHS),
    ("external_cuda_graph", bool, _GRAPHS),
    ("optimizer", lambda value: value not in ("adam", "sgd"), "only Adam and SGD are supported"),
    ("mtp_num_layers", bool, _STATE),
    ("experimental_attention_variant", bool, _STATE),
    ("qk_clip", bool, _STATE),
    ("logits_load_directory", bool, _STATE),
    ("logits_save_directory", bool, _STATE),
    ("perform_rl_step", bool, _STATE),
    ("moe_enable_routing_replay", bool, _STATE),
    ("moe_paged_stash", bool, _STATE),
    ("defer_embedding_wgrad_compute", bool, _SCHEDULE),
    ("overlap_dispatch_backward_with_experts_wgrad", bool, _SCHEDULE),
    ("delay_wgrad_compute", bool, _SCHEDULE),
    ("cpu_offloading_num_layers", bool, _SCHEDULE),
    ("fine_grained_activation_offloading", bool, _SCHEDULE),
    ("enable_mhc_connections", bool, _SCHEDULE),
    ("save_activations_interval", bool, _RECORDS),
    ("save_dgrads_interval", bool, _RECORDS),
    ("save_tokens_per_expert_interval", bool, _RECORDS),
    ("tensor_metrics", bool, _RECORDS),
    ("freeze_all_layers", bool, "there is no backward pass to check"),
    ("fake_process_group", bool, "there are no peers to compare with"),
    ("inprocess_restart", bool, "a restart in the same processes would keep the faulty device"),
    ("yaml_cfg", bool, "Megatron then drops the --sdc flags"),
)
_FLAGS = {
    "fp4": "fp4-format",
    "gtp_weight_remat_size": "tensor-parallel-num-weight-shards",
    "logits_load_directory": "logits-load-dir",
    "logits_save_directory": "logits-save-dir",
}


def flag_for(name: str) -> str:
    return "--" + _FLAGS.get(name, name.replace("_", "-"))


def check_options(settings: object) -> None:
    """`settings` is Megatron's arguments or a model's config; they share most names."""
    for name, is_refused, reason in _REFUSED:
        if not hasattr(settings, name):
            name = FORMER_NAMES.get(name, name)
        value = getattr(settings, name, None)
        if value is not None and is_refused(value):
            option = flag_for(name) + ("" if value is True else f" {value}")
            raise SDCError(f"--sdc does not support {option}: {reason}")


# Distances between sketches: a few units in the last place, and for FP32 what TF32 and long sums leave.
_ROUNDING = {torch.bfloat16: 2**-5, torch.float16: 2**-7, torch.float32: 2**-13}
# A rounding difference now and then moves an FP8 operand to its neighbour, which is up to a quarter away.
_FP8_DRIFT = 2**-2


def hindrance(config: Any) -> str:
    if config.overlap_moe_expert_parallel_comm:
        return "--overlap-moe-expert-parallel-comm runs layers in pieces, which no hook sees"
    return ""


def has_fused(attention: Iterable[nn.Module]) -> bool:
    return any(type(module) is not DotProductAttention for module in attention)


def describe_kernels(config: Any, device: torch.device, *, is_fused: bool) -> Kernels:
    return Kernels(
        drift=_FP8_DRIFT if config.fp8 else _ROUNDING[config.params_dtype],
        unrepeatable=_unrepeatable(config, device, is_fused),
        hidden_collectives=("",) if hindrance(config) else te.hidden_collectives(config),
        routers=("router.output",) if config.num_moe_experts else (),
        routed=(".experts.",) if config.num_moe_experts else (),
    )


def _unrepeatable(config: Any, device: torch.device, is_fused: bool) -> dict[str, str]:
    """These may fail to repeat so rarely that calibration would not see it."""
    kernels = {}
    if (
        is_fused
        and not config.deterministic_mode
        and os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") != "0"
    ):
        kernels["core_attention.input"] = "fused attention's backward"
    if config.cross_entropy_loss_fusion:
        kernels["loss"] = "the fused cross-entropy"
    if device.type == "cuda" and not config.deterministic_mode:
        kernels["embeddings.weight"] = "the embedding's backward"
    return kernels
