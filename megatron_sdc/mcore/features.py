"""The table of Megatron's features that limit protection, and what each of them costs."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import nn

from megatron_sdc.errors import SDCError
from megatron_sdc.interfaces import Cast, Kernels, Linear
from megatron_sdc.mcore import te
from megatron_sdc.mcore.compat import FORMER_NAMES, has_run_config
from megatron_sdc.mcore.optimizers import algorithm_named
from megatron_sdc.workload import Capability


class Refused:
    """The job ends before it trains, rather than run half protected."""


class Untested:
    """No test runs the feature. Its replays are on for as long as they pass their self-test."""


@dataclass(frozen=True)
class Nondeterministic:
    """A kernel does not repeat bit for bit, so audits use a tolerance from this trace point on.

    Such a kernel may fail to repeat only on other ranks, or so rarely that calibration would not see it.
    """

    trace_point: str


class Feature(NamedTuple):
    """One way to configure Megatron, and its effect on protection."""

    option: str
    """The name in Megatron's arguments or in a model's config. They share most names."""
    effect: Refused | Capability | Untested | Nondeterministic
    """A `Capability` is what the feature takes away."""
    why: str = ""
    """The reason as a clause, or the name of a nondeterministic kernel. `{flag}` becomes the flag."""
    when: Callable[[Any], bool] = bool
    """Tells from the option's value whether the feature is in use. It is never called with None."""
    unless: str = ""
    """Another option, which cancels the effect if it is set."""
    given: Mapping[str, object] = {}
    """The values that other options must have for the effect."""
    default: Any = None
    """The value to test if the option is absent or None."""
    flag: str = ""
    """The command-line flag, if it is not the option's name with dashes."""


REFUSED = Refused()
UNTESTED = Untested()
_RERUN = Capability.RERUN_STEP
_HOOKS = Capability.MODULE_HOOKS
_CALLS = Capability.LAYER_CALLS
_BOUNDARIES = Capability.STAGE_BOUNDARIES
_BUCKETS = Capability.GRAD_BUCKETS
_REPLICAS = Capability.REPLICATED_WEIGHTS
_OPTIMIZER_STATE = Capability.OPTIMIZER_STATE
_RESCUE = Capability.RESCUE
_ALL_BUT_READING = _RERUN | _HOOKS | _BUCKETS | _OPTIMIZER_STATE

_DELTA_NETS = ("gdn", "gated_delta_net")

_LAYOUT = "with {flag}, a peer does not hold the same part of the work"
_PRECISION = "replays know only FP32, BF16, FP16 and the standard FP8 recipes, and not {flag}"
_GRAPHS = "hooks do not run inside the CUDA graphs of {flag}"
_STATE = "{flag} keeps state that a replay would change"
_SCHEDULE = "{flag} moves work out of the layer's own forward and backward"
_RECORDS = "{flag} would record the replays along with the real pass"
_NO_RESTORE = "{flag} keeps state that cannot be put back"
_NO_SHARDS = "{flag} gathers weights outside Megatron's buckets"
_OTHER_FSDP = "the checks do not know FSDP's buffers with this {flag}"
_WITH_FSDP = "with {flag}, replays cannot follow FSDP's gathers"
_FSDP = {"use_megatron_fsdp": True}
_FULL_SHARDING = "optim_grads_params"
_SCALED = (torch.float16, torch.uint8, "fp16", "fp8")
# What a user loses with each capability.
_LOSSES = {
    _RERUN: "the recompute, the replay audits and the update check",
    _HOOKS: "the audits of the real pass",
    _CALLS: "the layer audit",
    _BOUNDARIES: "the pipeline check",
    _BUCKETS: "the collective check",
    _REPLICAS: "the comparison of weights",
    _OPTIMIZER_STATE: "the optimizer check, the undo and the rescue checkpoint",
}

FEATURES = [
    Feature("use_torch_fsdp2", REFUSED, "the checks need Megatron's own DDP or FSDP"),
    Feature("perform_rl_step", REFUSED, "its steps are not those of pre-training"),
    Feature("freeze_all_layers", REFUSED, "there is no backward pass to check"),
    Feature("fake_process_group", REFUSED, "there are no peers to compare with"),
    Feature("inprocess_restart", REFUSED, "a restart in the same processes would keep the faulty device"),
    Feature("yaml_cfg", REFUSED, "Megatron then drops the --sdc flags"),
    Feature(
        "gtp_weight_remat_size",
        _RERUN | _HOOKS | _BUCKETS | _REPLICAS | _OPTIMIZER_STATE,
        _LAYOUT,
        when=lambda size: size > 1,
        flag="--tensor-parallel-num-weight-shards",
    ),
    Feature("dynamic_context_parallel", _RERUN, _LAYOUT),
    Feature("moe_virtual_expert_load_balance", _RERUN | _BUCKETS | _REPLICAS, _LAYOUT),
    Feature("use_megatron_fsdp", _REPLICAS, "{flag} gathers each layer's weights only while it runs"),
    Feature("megatron_fsdp_version", _ALL_BUT_READING, _OTHER_FSDP, when=lambda n: n != 1, given=_FSDP),
    *(
        Feature(option, _ALL_BUT_READING, _OTHER_FSDP, when=lambda kind: kind != _FULL_SHARDING, given=_FSDP)
        for option in ("data_parallel_sharding_strategy", "expert_data_parallel_sharding_strategy")
    ),
    Feature("cuda_graph_impl", _RERUN, _WITH_FSDP, when=lambda kind: kind != "none", given=_FSDP),
    Feature("overlap_moe_expert_parallel_comm", _RERUN, _WITH_FSDP, given=_FSDP),
    Feature("delay_wgrad_compute", _RERUN, _WITH_FSDP, given=_FSDP),
    Feature("fp4", _RERUN, _PRECISION, flag="--fp4-format"),
    Feature("fp8_recipe", _RERUN, _PRECISION, when=lambda recipe: recipe == "custom"),
    Feature("te_precision_config_file", _RERUN, _PRECISION),
    Feature("kitchen_config_file", _RERUN, _PRECISION),
    Feature("kitchen_recipe_number", _RERUN, _PRECISION),
    # A model's config has these two in place of the three above.
    Feature("quant_recipe", _RERUN, _PRECISION),
    Feature("use_kitchen", _RERUN, _PRECISION),
    Feature("logits_load_directory", _RERUN, _STATE, flag="--logits-load-dir"),
    Feature("logits_save_directory", _RERUN, _STATE, flag="--logits-save-dir"),
    Feature("moe_enable_routing_replay", _RERUN, _STATE),
    Feature("moe_paged_stash", _RERUN, _STATE),
    Feature(
        "moe_expert_rank_capacity_factor", _RERUN | _BUCKETS, "with {flag}, Megatron may itself redo a pass"
    ),
    Feature("save_activations_interval", _RERUN, _RECORDS),
    Feature("save_dgrads_interval", _RERUN, _RECORDS),
    Feature("save_tokens_per_expert_interval", _RERUN, _RECORDS),
    Feature("tensor_metrics", _RERUN, _RECORDS),
    Feature("cuda_graph_impl", _HOOKS, _GRAPHS, when=lambda kind: kind != "none"),
    Feature(
        "cuda_graph_impl",
        _CALLS | _BOUNDARIES | _BUCKETS,
        _GRAPHS,
        when=lambda kind: kind == "full_iteration",
    ),
    Feature("enable_cuda_graph", _HOOKS, _GRAPHS),
    Feature("external_cuda_graph", _HOOKS, _GRAPHS),
    Feature(
        "overlap_moe_expert_parallel_comm",
        _HOOKS | _CALLS | _BOUNDARIES,
        "{flag} runs layers in pieces, which no hook sees",
    ),
    Feature("defer_embedding_wgrad_compute", _RERUN, _SCHEDULE),
    Feature("overlap_dispatch_backward_with_experts_wgrad", _RERUN, _SCHEDULE),
    Feature("delay_wgrad_compute", _HOOKS, _SCHEDULE),
    Feature("cpu_offloading_num_layers", _HOOKS, _SCHEDULE),
    Feature("fine_grained_activation_offloading", _HOOKS, _SCHEDULE),
    Feature("enable_mhc_connections", _RERUN, _SCHEDULE),
    Feature("moe_shortcut_connection", _RERUN, _SCHEDULE),
    Feature(
        "dsa_indexer_topk_freq",
        _RERUN,
        "with {flag}, a layer reads what another has kept",
        when=lambda n: n > 1,
    ),
    *(
        Feature(option, UNTESTED)
        for option in (
            "fp8_output_proj",
            "use_transformer_engine_op_fuser",
            "use_grouped_gemm_for_dense_mlp",
            "use_grouped_gemm_for_shared_expert",
            "batch_invariant_mode",
            "moe_use_grouped_tensor",
            "moe_single_grouped_weight",
            "moe_single_grouped_bias",
            "moe_megakernel_backend",
        )
    ),
    Feature("experimental_attention_variant", UNTESTED, when=lambda kind: kind not in _DELTA_NETS),
    # With these, a copy of the state's tensors would not take a step back.
    Feature(
        "optimizer",
        _OPTIMIZER_STATE,
        "the state of this {flag} is not known",
        when=lambda name: not algorithm_named(name),
    ),
    *(
        Feature(
            option, _OPTIMIZER_STATE, "{flag} gives the state scales of its own", when=_SCALED.__contains__
        )
        for option in ("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
    ),
    Feature(
        "use_precision_aware_optimizer",
        _OPTIMIZER_STATE,
        "with delayed scaling, {flag} updates FP8 weights in place",
        given={"fp8_param_gather": True, "fp8_recipe": "delayed"},
    ),
    # Before core 0.21, this leaves the buckets unsharded although the masters are.
    Feature(
        "use_layer_wise_param_layout",
        _OPTIMIZER_STATE,
        _NO_SHARDS,
        when=lambda is_padded: not (is_padded or has_run_config()),
        given={"use_layer_wise_distributed_optimizer": True},
        flag="--no-use-layer-wise-param-layout",
    ),
    Feature("optimizer_cpu_offload", _OPTIMIZER_STATE, _NO_RESTORE),
    Feature("chunked_optimizer_state_offload", _OPTIMIZER_STATE, _NO_RESTORE),
    Feature("optimizer_cuda_graph", _OPTIMIZER_STATE, _NO_RESTORE),
    Feature("fp4_param_gather", _OPTIMIZER_STATE, _NO_RESTORE),
    Feature("embedding_min_norm", _OPTIMIZER_STATE, _NO_RESTORE),
    # In a job, `workload.checkpoint_options` derives the options of these five from the trainer.
    Feature("loop_saves_checkpoints", _RESCUE, "the loop saves its own checkpoints"),
    Feature("custom_manager_class", _RESCUE, "the script has a checkpoint manager of its own"),
    Feature("save", _RESCUE, "there is no --save", when=lambda path: not path, default=""),
    Feature(
        "save",
        _RESCUE,
        "--save is not a local folder",
        when=lambda path: "://" in str(path),
        unless="enable_msc",
    ),
    Feature("dataloader_save", _RESCUE, "the data loader's state cannot be taken back"),
    # `describe_kernels` derives the options of the rest, but for the cross-entropy's.
    Feature(
        "attention_may_use_atomics",
        Nondeterministic("core_attention.input"),
        "fused attention's backward",
        unless="deterministic_mode",
    ),
    # This sum is the gradient of the tokens' probabilities. Each process picks its order by timing.
    Feature(
        "compiles_experts_sum",
        Nondeterministic("experts.input1_grad"),
        "the compiled sum in the experts' backward",
        unless="deterministic_mode",
    ),
    # Triton tunes these by timing in each process, and their backward adds with atomics.
    Feature(
        "scans_on_gpu",
        Nondeterministic("out_proj."),
        "the scan of Mamba or of a gated delta net",
        unless="deterministic_mode",
    ),
    Feature("cross_entropy_loss_fusion", Nondeterministic("loss"), "the fused cross-entropy"),
    Feature(
        "is_on_gpu",
        Nondeterministic("embeddings.weight"),
        "the embedding's backward",
        unless="deterministic_mode",
    ),
]

# Distances between sketches: a few units in the last place, and for FP32 a few in that of TF32.
_ROUNDING = {torch.bfloat16: 2**-5, torch.float16: 2**-7, torch.float32: 2**-9}


class _InUse(NamedTuple):
    feature: Feature
    flag: str
    value: Any

    @property
    def why(self) -> str:
        return self.feature.why.replace("{flag}", self.flag)


def _in_use(settings: object, derived: Mapping[str, object]) -> Iterator[_InUse]:
    """Yields the features that apply, in the table's order. `derived` overrides `settings`."""

    def value_of(option: str) -> Any:
        return derived[option] if option in derived else getattr(settings, option, None)

    for feature in FEATURES:
        option = feature.option
        if not hasattr(settings, option):
            option = FORMER_NAMES.get(option, option)
        value = value_of(option)
        if value is None:
            value = feature.default
        if value is None or (feature.unless and value_of(feature.unless)):
            continue
        if feature.when(value) and all(value_of(name) == needed for name, needed in feature.given.items()):
            yield _InUse(feature, flag_for(option), value)


def flag_for(option: str) -> str:
    """Returns the command-line flag that sets one of Megatron's options."""
    for feature in FEATURES:
        if feature.option == option and feature.flag:
            return feature.flag
    return "--" + option.replace("_", "-")


def check_options(settings: object) -> None:
    """Raises SDCError if Megatron's arguments, or a model's config, turn on a feature that is refused."""
    for used in _in_use(settings, {}):
        if used.feature.effect is REFUSED:
            given = used.flag if used.value is True else f"{used.flag} {used.value}"
            raise SDCError(f"--sdc does not support {given}: {used.why}")


def unsupported(settings: object, **derived: object) -> dict[Capability, str]:
    """Returns each capability that these settings take away, with the reason as a clause."""
    reasons: dict[Capability, list[str]] = {}
    for used in _in_use(settings, derived):
        for capability in used.feature.effect if isinstance(used.feature.effect, Capability) else ():
            reasons.setdefault(capability, []).append(used.why)
    return {capability: "; ".join(dict.fromkeys(whys)) for capability, whys in reasons.items()}


def untested(settings: object) -> list[str]:
    """Returns the flags of the features in use that no test runs."""
    return [used.flag for used in _in_use(settings, {}) if used.feature.effect is UNTESTED]


def limits(settings: object) -> list[str]:
    """Returns a sentence for each flag that costs protection, so that a user can weigh it."""
    lost: dict[str, list[str]] = {}
    for used in _in_use(settings, {}):
        if isinstance(effect := used.feature.effect, Capability) and effect is not _RESCUE:
            lost.setdefault(used.flag, []).extend(_LOSSES[capability] for capability in effect)
    sentences = [f"Without {flag} you would get back: {'; '.join(parts)}." for flag, parts in lost.items()]
    if (flags := untested(settings)) and _RERUN not in unsupported(settings):
        sentences.append(f"No test covers {', '.join(flags)}. Replays stay on only if they leave no trace.")
    return sentences


def has_fused(attention: Iterable[nn.Module]) -> bool:
    """Returns whether any of these core attention modules is not Megatron's own unfused one."""
    return any(type(module) is not DotProductAttention for module in attention)


def expects_fused_attention(config: Any) -> bool:
    """Returns what `has_fused` would for a model with these settings."""
    return bool(config.transformer_impl != "local" or config.context_parallel_size > 1)


def _attention_may_use_atomics(config: Any) -> bool:
    """Returns whether an attention that is not Megatron's own may run a backward that does not repeat."""
    if config.transformer_impl != "local":
        # Megatron sets the engine's NVTE_*_ATTN switches from the backend, an enum or its name, and refuses
        # any that contradict it. The engine prefers a fused kernel if allowed one, but has none for FP32.
        backend = getattr(config.attention_backend, "name", config.attention_backend)
        is_cast = config.fp8 or getattr(config, "enable_autocast", False)
        if backend == "unfused" or (config.params_dtype == torch.float32 and not is_cast):
            return False
    return os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") != "0"


def _compiles_experts_sum(config: Any) -> bool:
    """Returns whether the experts' activation is compiled together with the tokens' probabilities."""
    if not config.num_moe_experts:
        return False
    if hasattr(config, "bias_activation_fusion"):
        is_fused = config.bias_activation_fusion and config.gated_linear_unit
    else:
        # The arguments have a switch for each activation.
        is_fused = (
            config.bias_swiglu_fusion if config.swiglu else config.bias_gelu_fusion and config.quick_geglu
        )
    return bool(is_fused or config.use_fused_weighted_squared_relu)


def _may_scan(config: Any) -> bool:
    """Returns whether the model may have layers of Mamba or of a gated delta net."""
    is_hybrid = getattr(config, "is_hybrid_model", False) or getattr(config, "hybrid_layer_pattern", None)
    variant = getattr(config, "experimental_attention_variant", None)
    return bool(is_hybrid or variant in (*_DELTA_NETS, "gdn2", "kda"))


def _casts(config: Any, linears: Mapping[str, Linear]) -> Iterator[tuple[str, Cast]]:
    """Yields the modules that compute in FP8. A layer's attention does only if its linears do."""
    for name, linear in linears.items():
        if linear.is_fp8:
            yield name, Cast.NORMED_INPUT if hasattr(linear.module, "layer_norm_weight") else Cast.OPERANDS
            parent, _, own = name.rpartition(".")
            if own == "linear_proj" and (config.fp8_dot_product_attention or config.fp8_multi_head_attention):
                yield f"{parent}.core_attention", Cast.INTERMEDIATES


def describe_kernels(
    config: Any, device: torch.device, *, is_fused: bool, linears: Mapping[str, Linear] | None = None
) -> Kernels:
    """Returns what is known of the kernels before any has run.

    `is_fused` says that the attention is not Megatron's own. Comparing traces needs the `linears`.
    """
    derived = {
        "attention_may_use_atomics": is_fused and _attention_may_use_atomics(config),
        "compiles_experts_sum": _compiles_experts_sum(config),
        "scans_on_gpu": device.type == "cuda" and _may_scan(config),
        "is_on_gpu": device.type == "cuda",
    }
    nondeterministic = {
        used.feature.effect.trace_point: used.why
        for used in _in_use(config, derived)
        if isinstance(used.feature.effect, Nondeterministic)
    }
    return Kernels(
        # FP8 matmuls may add up with few bits, whatever the type of their result.
        drift=_ROUNDING[torch.bfloat16 if config.fp8 else config.params_dtype],
        casts=dict(_casts(config, linears or {})),
        unrepeatable=nondeterministic,
        hidden_collectives=te.hidden_collectives(config),
        routers=("router.output",) if config.num_moe_experts else (),
        routed=(".experts.",) if config.num_moe_experts else (),
    )
