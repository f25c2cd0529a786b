"""The list of all that `mcore` patches in other packages, and the functions that patch it.

The release probe looks for the entries of `TARGETS` in an untested Megatron or Megatron-Bridge. A new patch
needs an entry, which tests/unit/test_patch_targets.py holds.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


class Scope(enum.Enum):
    """The jobs that need a target."""

    TORCH = "every job, of torch and the standard library"
    CORE = "every job, of megatron-core"
    MEGATRON_LM = "a job that runs Megatron-LM's trainer"
    BRIDGE = "a job that runs Megatron-Bridge's trainer"
    TE = "a job whose model has Transformer Engine's modules"
    OBJECT_STORAGE = "a job that saves through the Multi-Storage Client"
    LAB = "CPU mode, the demo, benchmarks and campaigns"
    # These are Megatron-LM's trainer in some releases only. `compat` tells them apart.
    SINCE_0_21 = "a trainer with a run config"
    BEFORE_0_21 = "a trainer without a run config"
    SINCE_0_20 = "a trainer with callbacks"
    BEFORE_0_20 = "a trainer without callbacks"


class Use(enum.Enum):
    """What `mcore` does with a target."""

    PATCHED = "replaces an attribute that a module or a class has"
    PATCHED_ON_INSTANCE = "replaces an attribute that only instances have, so no probe can see it"
    CALLED = "only calls it, but a job without it would fail late, in a replay or a stop"


@dataclass(frozen=True)
class Target:
    """One attribute of another package."""

    scope: Scope
    owner: str
    """The name of a module or `module:Class`, as `pkgutil.resolve_name` takes it."""
    name: str
    parameters: tuple[str, ...]
    """The parameters of the function that are passed or read by name."""
    use: Use


def _targets(scope: Scope, owner: str, *specs: str, use: Use = Use.PATCHED) -> list[Target]:
    """Returns a target for each spec, which is an attribute's name and then those of its parameters."""
    return [Target(scope, owner, name, tuple(parameters), use) for name, *parameters in map(str.split, specs)]


_DDP = "megatron.core.distributed:DistributedDataParallel"
_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp"
_BUCKET_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
_DISTRIBUTED_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_RERUN_MACHINE = "megatron.core.rerun_state_machine:RerunStateMachine"
_MTP = "megatron.core.transformer.multi_token_prediction"
_DSA = "megatron.core.transformer.experimental_attention_variant.dsa"
_MOE = "megatron.core.transformer.moe.moe_utils"
_LOSS_SCALE = "main_loss_backward_scale"
_TRAINING = "megatron.training.training"
_CHECKPOINTING = "megatron.training.checkpointing"
_CHECKPOINT_CONFIG = "megatron.training.config:CheckpointConfig"
_BRIDGE = "megatron.bridge.training"
_TE = "transformer_engine.pytorch"
_ON_INSTANCE = Use.PATCHED_ON_INSTANCE

TARGETS: tuple[Target, ...] = (
    # The flags.
    *_targets(Scope.MEGATRON_LM, "megatron.training.arguments", "add_megatron_arguments"),
    *_targets(Scope.TORCH, "argparse:ArgumentParser", "error", "parse_known_args"),
    # A save and an exit on request.
    *_targets(Scope.MEGATRON_LM, _TRAINING, "checkpoint_and_decide_exit", "get_signal_handler"),
    *_targets(Scope.MEGATRON_LM, "megatron.training.config:TrainingConfig", "exit_signal_handler"),
    # The reduction of gradients and the gather of weights.
    *_targets(Scope.CORE, _DDP, "finish_grad_sync", "start_param_sync force_sync"),
    *_targets(Scope.CORE, _DDP, "no_sync", "zero_grad_buffer", use=Use.CALLED),
    *_targets(
        Scope.CORE,
        _BUCKET_GROUP,
        "finish_param_sync skip_next_bucket_dispatch",
        "register_grad_ready param",
        "start_grad_sync",
    ),
    *_targets(Scope.CORE, _BUCKET_GROUP, "param_gather_dispatched", use=_ON_INSTANCE),
    # DDP gives these to each parameter.
    *_targets(Scope.CORE, _DDP, "main_grad", "grad_added_to_main_grad", use=_ON_INSTANCE),
    # The same under Megatron-FSDP.
    *_targets(
        Scope.CORE,
        f"{_FSDP}.param_and_grad_buffer:GradReducePipeline",
        "_bucket_group_gradient_reduce",
        "get_ready_bucket_group_for_reduction",
        "reduce_gradients",
    ),
    *_targets(Scope.CORE, f"{_DDP}Config", "check_for_nan_in_grad"),
    *_targets(Scope.CORE, f"{_FSDP}.param_and_grad_buffer", "get_main_grad", use=_ON_INSTANCE),
    *_targets(
        Scope.CORE,
        f"{_FSDP}.megatron_fsdp:MegatronFSDP",
        "_root_pre_backward_hook_issued",
        "is_last_microbatch",
        "microbatch_count",
        use=_ON_INSTANCE,
    ),
    # The update.
    *_targets(
        Scope.CORE, "megatron.core.optimizer.optimizer:MegatronOptimizer", "step", "step_with_ready_grads"
    ),
    *_targets(
        Scope.CORE, "megatron.core.optimizer.optimizer", "get_grad_norm_fp32 grad_stats_parallel_group"
    ),
    *_targets(Scope.CORE, "megatron.core.optimizer.layer_wise_optimizer", "get_grad_norm_fp32"),
    *_targets(Scope.CORE, _DISTRIBUTED_OPTIMIZER, "start_param_sync_for_bucket_group_subset"),
    *_targets(Scope.CORE, _DISTRIBUTED_OPTIMIZER, "_get_model_param_range_map", use=Use.CALLED),
    # The forward and backward passes, and their replays.
    *_targets(
        Scope.CORE,
        "megatron.core.pipeline_parallel.schedules",
        "backward_step input_tensor output_tensor output_tensor_grad config",
        "forward_step data_iterator model input_tensor cp_group_size checkpoint_activations_microbatch "
        "is_first_microbatch vp_stage is_last_stage",
    ),
    *_targets(
        Scope.CORE,
        "megatron.core.transformer:TransformerConfig",
        "finalize_model_grads_func",
        "grad_scale_func",
        "grad_sync_func",
        "no_sync_func",
        "param_sync_func",
        "timers",
    ),
    *_targets(Scope.CORE, _RERUN_MACHINE, "validate_result result"),
    *_targets(Scope.CORE, "megatron.core.models.gpt", "GPTModel pg_collection vp_stage", use=Use.CALLED),
    *_targets(Scope.CORE, "megatron.core.models.hybrid.hybrid_model", "HybridModel", use=Use.CALLED),
    *_targets(Scope.CORE, f"{_MTP}:MTPLossLoggingHelper", "tracker", use=Use.CALLED),
    *_targets(Scope.CORE, f"{_DSA}:DSAIndexerLossLoggingHelper", "tracker", use=Use.CALLED),
    *_targets(Scope.CORE, f"{_MTP}:MTPLossAutoScaler", _LOSS_SCALE, use=Use.CALLED),
    *_targets(Scope.CORE, f"{_DSA}:DSAIndexerLossAutoScaler", _LOSS_SCALE, use=Use.CALLED),
    *_targets(Scope.CORE, f"{_MOE}:MoEAuxLossAutoScaler", _LOSS_SCALE, use=Use.CALLED),
    *_targets(Scope.CORE, "megatron.core.tensor_parallel", "get_cuda_rng_tracker", use=Use.CALLED),
    *_targets(
        Scope.CORE, "megatron.core.transformer.moe.moe_logging", "get_moe_metrics_tracker", use=Use.CALLED
    ),
    *_targets(Scope.TORCH, "torch.nn:Dropout", "p", use=_ON_INSTANCE),
    # Activation recomputation.
    *_targets(Scope.CORE, "megatron.core.tensor_parallel.random:CheckpointFunction", "forward"),
    *_targets(Scope.CORE, "megatron.core.tensor_parallel.random:CheckpointWithoutOutput", "checkpoint"),
    *_targets(Scope.TE, f"{_TE}.distributed:_CheckpointFunction", "forward"),
    # CUDA graphs, and all else that a replay runs without.
    *_targets(Scope.TORCH, "torch.cuda:graph", "__enter__"),
    *_targets(Scope.CORE, "megatron.core.transformer.cuda_graphs:CudaGraphManager", "__call__"),
    *_targets(Scope.CORE, "megatron.core.full_cuda_graph:FullCudaGraphWrapper", "__call__"),
    *_targets(Scope.CORE, "megatron.core.pipeline_parallel.schedules", "create_cudagraphs"),
    *_targets(
        Scope.CORE,
        "megatron.core.transformer:TransformerConfig",
        "_cpu_offloading_context",
        "cpu_offloading",
        "cuda_graph_impl",
        "fine_grained_activation_offloading",
        "overlap_moe_expert_parallel_comm",
    ),
    *_targets(Scope.TE, f"{_TE}.module._common:WeightGradStore", "enabled", use=_ON_INSTANCE),
    # The collectives inside a layer.
    *_targets(
        Scope.TORCH,
        "torch.distributed",
        "all_gather",
        "all_gather_into_tensor",
        "all_reduce",
        "all_to_all_single",
        "reduce_scatter",
        "reduce_scatter_tensor",
    ),
    *_targets(
        Scope.CORE, "megatron.core.tensor_parallel.layers", "dist_all_gather_func", "dist_reduce_scatter_func"
    ),
    *_targets(
        Scope.CORE,
        "megatron.core.tensor_parallel.mappings",
        "dist_all_gather_func",
        "dist_reduce_scatter_func",
    ),
    # FP8's state, and attention's dropout and context parallelism, during a replay.
    *_targets(
        Scope.TE,
        f"{_TE}.quantization:FP8GlobalStateManager",
        "add_fp8_tensors_to_global_buffer",
        "quantization_state",
        "reduce_and_update_fp8_tensors",
    ),
    *_targets(Scope.TE, f"{_TE}.distributed:activation_recompute_forward", "_is_first_fp8_module"),
    *_targets(
        Scope.TE, f"{_TE}.module.base:TransformerEngineBaseModule", "_fp8_workspaces", use=_ON_INSTANCE
    ),
    *_targets(Scope.TE, f"{_TE}:DotProductAttention", "attention_dropout", "cp_group", use=_ON_INSTANCE),
    *_targets(
        Scope.TE,
        "megatron.core.extensions.transformer_engine:TELinear",
        "is_first_microbatch",
        use=_ON_INSTANCE,
    ),
    # The saves of any trainer.
    *_targets(Scope.CORE, "megatron.core.dist_checkpointing", "save"),
    *_targets(Scope.CORE, _RERUN_MACHINE, "current_iteration", "state", use=_ON_INSTANCE),
    *_targets(Scope.TORCH, "torch.distributed.checkpoint.default_planner:DefaultSavePlanner", "resolve_data"),
    *_targets(Scope.OBJECT_STORAGE, "multistorageclient", "delete"),
    # Megatron-LM's trainer.
    *_targets(
        Scope.MEGATRON_LM,
        _TRAINING,
        "load_checkpoint",
        "save_checkpoint iteration non_persistent_ckpt preprocess_common_state_dict_fn",
        "train_step forward_backward_func",
    ),
    *_targets(Scope.MEGATRON_LM, _TRAINING, "maybe_finalize_async_save blocking terminate", use=Use.CALLED),
    *_targets(Scope.MEGATRON_LM, _CHECKPOINTING, "_get_non_persistent_iteration", "shutil"),
    *_targets(Scope.SINCE_0_20, _TRAINING, "normalize_callbacks"),
    *_targets(Scope.SINCE_0_20, "megatron.training.callbacks:CallbackManager", "register", use=Use.CALLED),
    *_targets(Scope.SINCE_0_21, _CHECKPOINTING, "_resolve_load_iteration"),
    *_targets(Scope.SINCE_0_21, "megatron.training.global_vars", "get_train_state", use=Use.CALLED),
    *_targets(
        Scope.SINCE_0_21,
        _CHECKPOINT_CONFIG,
        "async_save",
        "ckpt_step",
        "finetune",
        "load",
        "load_optim",
        "load_rng",
        "override_ckpt_iteration",
        "save_optim",
        "save_retain_interval",
        "save_rng",
    ),
    # Megatron-Bridge's trainer.
    *_targets(Scope.BRIDGE, f"{_BRIDGE}.pretrain", "setup state callback_manager", "train global_state"),
    *_targets(Scope.BRIDGE, f"{_BRIDGE}.setup", "create_checkpoint_manager", "_load_checkpoint_from_path"),
    *_targets(
        Scope.BRIDGE,
        f"{_BRIDGE}.train",
        "train_step forward_backward_func",
        "training_log",
        "tensor_inspect_end_if_enabled",
        "checkpoint_and_decide_exit",
    ),
    *_targets(Scope.BRIDGE, f"{_BRIDGE}.state:GlobalState", "_signal_handler", use=_ON_INSTANCE),
    *_targets(Scope.BRIDGE, f"{_BRIDGE}.utils.train_utils", "print_rank_last"),
    *_targets(Scope.BRIDGE, f"{_BRIDGE}.callbacks:CallbackManager", "list_callbacks", use=Use.CALLED),
    *_targets(
        Scope.BRIDGE,
        f"{_BRIDGE}.checkpointing",
        "_get_non_persistent_iteration",
        "_resolve_checkpoint_iteration",
        "shutil",
    ),
    *_targets(
        Scope.BRIDGE,
        f"{_BRIDGE}.checkpointing",
        "CheckpointSaveContext state model optimizer opt_param_scheduler",
        use=Use.CALLED,
    ),
    *_targets(Scope.BRIDGE, f"{_BRIDGE}.checkpointing:DefaultCheckpointManager", "load", "save"),
    *_targets(
        Scope.BRIDGE,
        f"{_BRIDGE}.config:CheckpointConfig",
        "async_save",
        "ckpt_step",
        "finetune",
        "load",
        "load_optim",
        "load_rng",
        "most_recent_k",
        "pretrained_checkpoint",
        "save_optim",
        "save_retain_interval",
        "save_rng",
    ),
    # Training with Megatron's wheel.
    *_targets(Scope.LAB, "megatron.training.initialize", "_compile_dependencies"),
    # The rest is patched by `compat` for Megatron 0.19 and 0.20, and goes when their support does.
    *_targets(Scope.BEFORE_0_21, _CHECKPOINTING, "read_metadata", "schedule_async_save"),
    *_targets(Scope.BEFORE_0_21, _TRAINING, "training_log iteration"),
    *_targets(
        Scope.BEFORE_0_21,
        "argparse:Namespace",
        "async_save",
        "ckpt_step",
        "finetune",
        "load",
        "no_load_optim",
        "no_load_rng",
        "no_save_optim",
        "no_save_rng",
        "save_retain_interval",
        use=_ON_INSTANCE,
    ),
    *_targets(
        Scope.BEFORE_0_20,
        _TRAINING,
        "maybe_finalize_async_save",
        "print_rank_last",
        "setup_model_and_optimizer",
        "train",
    ),
    *_targets(
        Scope.BEFORE_0_20,
        "megatron.training.ft_integration",
        "on_training_step_end",
        "on_training_step_start",
    ),
    *_targets(Scope.LAB, _DISTRIBUTED_OPTIMIZER, "_set_main_param_and_optimizer_states"),
    *_targets(Scope.LAB, _TRAINING, "build_train_valid_test_data_iterators"),
)


def patch_permanently(owner: object, /, **values: object) -> None:
    """Replaces attributes for the rest of the process. Raises AttributeError if `owner` lacks one."""
    _require_attributes(owner, values)
    for name, value in values.items():
        setattr(owner, name, value)


def patched(owner: object, /, **values: object) -> contextlib.AbstractContextManager[None]:
    """Returns a context inside which attributes are replaced. Raises AttributeError if `owner` lacks one.

    Afterwards exactly what was there is put back, a method of the class included.
    """
    return _setting(owner, values, must_exist=True)


def attached(owner: object, /, **values: object) -> contextlib.AbstractContextManager[None]:
    """Works like `patched`, for attributes that `owner` need not have: data that only this package reads."""
    return _setting(owner, values, must_exist=False)


@contextlib.contextmanager
def _setting(owner: object, values: Mapping[str, object], *, must_exist: bool) -> Iterator[None]:
    if must_exist:
        _require_attributes(owner, values)
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


def _require_attributes(owner: object, values: Mapping[str, object]) -> None:
    # After a rename upstream, the patch would otherwise do nothing and say nothing.
    for name in values:
        if not hasattr(owner, name):
            described = getattr(owner, "__name__", None) or f"this {type(owner).__name__}"
            raise AttributeError(f"megatron_sdc cannot patch {name!r}: {described} has no such attribute")


def extending_log_line(
    training_log: Callable[..., Any], module: Any, fragment: Callable[[], str]
) -> Callable[..., Any]:
    """Wraps a trainer's `training_log`, so that its line for each step ends with `fragment()`.

    `module` is the one in which `training_log` finds `print_rank_last`.
    """

    def extended(*args: Any, **kwargs: Any) -> Any:
        print_line = module.print_rank_last

        def print_more(line: str) -> None:
            print_line(line + fragment() if " consumed samples: " in line else line)

        with patched(module, print_rank_last=print_more):
            return training_log(*args, **kwargs)

    return extended
