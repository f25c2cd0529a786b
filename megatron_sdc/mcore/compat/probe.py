"""Whether an untested release of Megatron has what the adapters call or wrap."""

import ast
import functools
import inspect
import pkgutil

# Each name, with the parameters that are passed or read by name.
_OF_CORE = {
    "distributed:DistributedDataParallel.finish_grad_sync": (),
    "distributed:DistributedDataParallel.no_sync": (),
    "distributed:DistributedDataParallel.start_param_sync": ("force_sync",),
    "distributed:DistributedDataParallel.zero_grad_buffer": (),
    "distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_grad_sync": (),
    "distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.finish_param_sync": (
        "skip_next_bucket_dispatch",
    ),
    "models.gpt:GPTModel": ("pg_collection", "vp_stage"),
    "optimizer.distrib_optimizer:DistributedOptimizer.start_param_sync_for_bucket_group_subset": (),
    "optimizer.optimizer:MegatronOptimizer.step_with_ready_grads": (),
    "pipeline_parallel.schedules:backward_step": (
        "input_tensor",
        "output_tensor",
        "output_tensor_grad",
        "config",
    ),
    "pipeline_parallel.schedules:forward_step": (
        "data_iterator",
        "model",
        "input_tensor",
        "cp_group_size",
        "checkpoint_activations_microbatch",
        "is_first_microbatch",
        "vp_stage",
        "is_last_stage",
    ),
    "rerun_state_machine:RerunStateMachine.validate_result": ("result",),
    "tensor_parallel:get_cuda_rng_tracker": (),
    "transformer.moe.moe_logging:get_moe_metrics_tracker": (),
}
_OF_THE_TRAINER = {
    "arguments:add_megatron_arguments": (),
    "checkpointing:_get_non_persistent_iteration": (),
    "checkpointing:schedule_async_save": (),
    "training:load_checkpoint": (),
    "training:maybe_finalize_async_save": ("blocking", "terminate"),
    "training:save_checkpoint": ("iteration", "non_persistent_ckpt", "preprocess_common_state_dict_fn"),
    "training:train_step": ("forward_backward_func",),
    "training:training_log": ("iteration",),
}
_WITH_A_RUN_CONFIG = {
    "callbacks:CallbackManager.register": (),
    "checkpointing:_resolve_load_iteration": (),
    "global_vars:get_train_state": (),
    "training:normalize_callbacks": (),
}
_OF_BRIDGE = {
    "callbacks:CallbackManager.list_callbacks": (),
    "checkpointing:CheckpointSaveContext": ("state", "model", "optimizer", "opt_param_scheduler"),
    "checkpointing:_get_non_persistent_iteration": (),
    "checkpointing:_resolve_checkpoint_iteration": (),
    "pretrain:setup": ("state", "callback_manager"),
    "setup:create_checkpoint_manager": (),
    "pretrain:train": ("global_state",),
    "utils.train_utils:print_rank_last": (),
    "train:train_step": ("forward_backward_func",),
    "train:training_log": (),
}
RESULT_LENGTHS = range(8, 11)
_BRIDGES_RESULT_LENGTH = 8
_OTHER_RESULT = "its train_step returns other values than the known releases' do"


def first_lack(*, with_trainer: bool) -> str:
    needs = {f"megatron.core.{name}": parameters for name, parameters in _OF_CORE.items()}
    if with_trainer:
        is_recent = not _lack("megatron.training:get_run_config", ())
        of_trainer = _OF_THE_TRAINER | (_WITH_A_RUN_CONFIG if is_recent else {})
        needs |= {f"megatron.training.{name}": parameters for name, parameters in of_trainer.items()}
    for name, parameters in needs.items():
        if lack := _lack(name, parameters):
            return lack
    if with_trainer and result_length() not in RESULT_LENGTHS:
        return _OTHER_RESULT
    return ""


def first_lack_of_bridge() -> str:
    lacks = (_lack(f"megatron.bridge.training.{name}", parameters) for name, parameters in _OF_BRIDGE.items())
    is_known = result_length("megatron.bridge.training.train") == _BRIDGES_RESULT_LENGTH
    return next(filter(None, lacks), "" if is_known else _OTHER_RESULT)


@functools.cache
def result_length(trainer: str = "megatron.training.training") -> int:
    """Of what `train_step` returns: 8 in 0.19, and one more in each release since. 0 if it is not known."""
    try:
        module = ast.parse(inspect.getsource(pkgutil.resolve_name(trainer)))
    except (OSError, ImportError, AttributeError):
        return 0
    steps = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "train_step"]
    results = [node.value for step in steps for node in ast.walk(step) if isinstance(node, ast.Return)]
    return max((len(result.elts) for result in results if isinstance(result, ast.Tuple)), default=0)


def _lack(name: str, parameters: tuple[str, ...]) -> str:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return f"it has no {name.replace(':', '.')}"
    missing = [p for p in parameters if p not in inspect.signature(found).parameters]
    return f"its {name.replace(':', '.')} takes no {missing[0]}" if missing else ""
