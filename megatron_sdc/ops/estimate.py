"""The plan of checks that a job would print, worked out from Megatron's arguments with no model built."""

import argparse
import contextlib
import io
import math
import os
import sys
import traceback
import types
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.training import arguments

from megatron_sdc.checks.costs import HOST_LINK_BYTES_PER_SECOND, copy_to_host_seconds, step_seconds
from megatron_sdc.comm.topology import attention_needs_own_peers
from megatron_sdc.core.plan import make_plan
from megatron_sdc.core.startup_block import Plan, count, in_words, startup_block
from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.mcore import features, flags, recomputation, te
from megatron_sdc.mcore.hooks import sdc_folder
from megatron_sdc.mcore.models import FAMILIES
from megatron_sdc.mcore.models.family import ModelFamily, SizeEstimate
from megatron_sdc.mcore.optimizers import algorithm_named
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.trainers.base import Settings
from megatron_sdc.mcore.workload import (
    blind_spots,
    boundary_bytes,
    describe,
    fp8_copy_bytes,
    has_own_casts,
    has_sole_casts,
    spare_host_bytes,
    unsupported_in_other_model,
)
from megatron_sdc.workload import Capability, Workload

_FP32_BYTES = 4
# A DGX H100 has this much.
_HOST_BYTES = 2 * 10**12


def estimate(
    words: Sequence[str], ranks: int, ranks_per_node: int, *, is_on_cpu: bool, model_class: str = ""
) -> list[str]:
    """Returns the lines that `doctor` prints for a job with these flags. Raises SDCError for bad flags."""
    args = _parse(words, ranks)
    config = flags.config_from(args)
    settings, family = _settings_and_family(args)
    size = family.estimate(settings)
    warning = te.refusal_warning(args, saves=bool(args.save))
    warnings = [f"warning: {warning}"] if warning else []
    if size is None:
        name = family.model_class.__name__
        return [f"These flags are accepted, but there is no estimate for {name}.", *warnings]
    on_node = min(ranks, ranks_per_node)
    is_other = model_class not in ("", "MambaModel", *(known.model_class.__name__ for known in FAMILIES))
    lacking = unsupported_in_other_model(model_class) if is_other else {}
    plan = _plan(args, _workload(settings, size, lacking, is_on_cpu=is_on_cpu), on_node)
    workload, replicas = plan.planning.workload, plan.planning.replicas
    layout = (
        f"{describe(settings, replicas)}, {count(args.num_layers, 'layer')}, "
        f"microbatches per step: {workload.microbatches}"
    )
    folder = sdc_folder(config, args.save)
    copy = (
        f"copy:    {copy_to_host_seconds(workload):.2g} s for a snapshot to reach the host, at "
        f"{HOST_LINK_BYTES_PER_SECOND / 1e9:g} GB/s; only what outlasts a step costs time"
    )
    return [
        *startup_block(plan, mode=config.mode, budget=config.budget, layout=layout, folder=folder)[1:],
        f"node:    {in_words(on_node * plan.host_copies * plan.snapshot_bytes)} of host memory, "
        f"for {count(on_node, 'rank')}",
        f"step:    {step_seconds(workload):.2g} s, as estimated for {plan.estimated_for}",
        *([copy] if plan.host_copies and not is_on_cpu else []),
        *(f"assumed: {assumption}" for assumption in size.assumptions),
        *([f"assumed: {model_class} has the size of a {family.model_class.__name__}"] if is_other else []),
        *warnings,
    ]


def plan_for(words: Sequence[str], ranks: int) -> Plan:
    """Returns the plan of a GPT or a hybrid with these flags, on nodes of eight GPUs."""
    settings, family = _settings_and_family(args := _parse(words, ranks))
    size = family.estimate(settings)
    assert size
    return _plan(args, _workload(settings, size, {}, is_on_cpu=False), min(ranks, 8))


def _settings_and_family(args: Any) -> tuple[Settings, ModelFamily]:
    # A model's config has another name for this one argument.
    settings = Settings(types.SimpleNamespace(num_moe_experts=args.num_experts), args)
    return settings, next(family for family in FAMILIES if family.is_built_from(settings))


def _plan(args: Any, workload: Workload, on_node: int) -> Plan:
    workload = replace(workload, host_bytes=spare_host_bytes(_HOST_BYTES, on_node))
    replicas = args.world_size // (workload.mp_group_size * args.pipeline_model_parallel_size)
    if attention_needs_own_peers(replicas, args.data_parallel_size):
        workload = replace(workload, attention_replicas=args.data_parallel_size)
    return make_plan(flags.config_from(args), workload, replicas, ["one kind"])


def _parse(words: Sequence[str], ranks: int) -> Any:
    """Returns Megatron's validated arguments, as rank 0 of the job would have them."""
    flags.add_to_megatron()
    os.environ.update(WORLD_SIZE=str(ranks), RANK="0")
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(sys, argv=["doctor", "--sdc", *words]))
        stack.enter_context(patched(argparse.ArgumentParser, error=lambda _, message: exit_with(message)))
        args = arguments.parse_args()
        # Tensor parallelism demands one connection, and FSDP refuses that.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32" if args.use_megatron_fsdp else "1")
        if not torch.cuda.is_available():
            # Megatron's validation asks which GPU there is.
            hopper = types.SimpleNamespace(major=9, minor=0)
            answers = {"get_device_properties": lambda *_: hopper, "get_device_capability": lambda *_: (9, 0)}
            stack.enter_context(patched(torch.cuda, **answers))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        try:
            # Megatron insists on this argument, but the plan does not depend on it.
            args.max_position_embeddings = args.max_position_embeddings or args.seq_length
            arguments.validate_args(args)
        except Exception as error:
            raise SDCError(
                f"Megatron refuses these arguments: {str(error) or _failed_line(error)}"
            ) from error
    features.check_options(args)
    if args.global_batch_size % (at_once := args.micro_batch_size * args.data_parallel_size):
        raise SDCError(
            f"--global-batch-size {args.global_batch_size} is no multiple of the {at_once} samples in a round"
        )
    if args.num_experts and ranks % (_expert_mp_group(args) * args.pipeline_model_parallel_size):
        raise SDCError(f"{ranks} ranks cannot be divided into these expert and pipeline groups")
    return args


def _failed_line(error: Exception) -> str:
    return traceback.extract_tb(error.__traceback__)[-1].line or repr(error)


def _expert_mp_group(args: Any) -> int:
    return int(
        args.expert_model_parallel_size
        * (args.expert_tensor_parallel_size or args.tensor_model_parallel_size)
    )


def _workload(
    args: Settings, size: SizeEstimate, lacking: dict[Capability, str], *, is_on_cpu: bool
) -> Workload:
    """Returns the workload of the stage with the most layers, as `measure_workload` would find it."""
    stages = args.pipeline_model_parallel_size
    tp_size = args.tensor_model_parallel_size
    cp_size = args.context_parallel_size
    unsupported = features.unsupported(args) | lacking

    # These count the parameters that a rank holds, and those that it updates.
    dense_copies = args.data_parallel_size * cp_size
    expert_copies = args.world_size // (stages * _expert_mp_group(args))
    is_layer_wise = getattr(args, "use_layer_wise_distributed_optimizer", False)
    is_sharded = args.use_distributed_optimizer or is_layer_wise or args.use_megatron_fsdp
    dense_shards, expert_shards = (dense_copies, max(expert_copies, 1)) if is_sharded else (1, 1)
    held = size.dense_parameters + size.expert_parameters
    updated = size.dense_parameters / dense_shards + size.expert_parameters / expert_shards
    most_updated = max(
        [updated, *(dense / dense_shards + experts / expert_shards for dense, experts in size.stages)]
    )

    # Bytes for each parameter.
    weight_width = gradient_width = args.params_dtype.itemsize
    if weight_width < _FP32_BYTES and not is_sharded:
        # Replicas then hold the same master weights too.
        weight_width += _FP32_BYTES
    if is_sharded and Capability.OPTIMIZER_STATE not in unsupported:
        # They are also read as they arrive.
        weight_width *= 2
    weight_width += fp8_copy_bytes(args)
    if args.use_megatron_fsdp:
        gradient_width = (args.megatron_fsdp_main_grads_dtype or args.params_dtype).itemsize
    elif args.accumulate_allreduce_grads_in_fp32:
        gradient_width = _FP32_BYTES
    # FSDP reduces the gradients of each microbatch.
    reduces_each_time = args.use_megatron_fsdp and Capability.GRAD_BUCKETS not in unsupported

    state_bytes = 0
    if (algorithm := algorithm_named(args.optimizer)) and Capability.OPTIMIZER_STATE not in unsupported:
        keeps_fp8 = args.fp8_param_gather and not args.reuse_grad_buf_for_mxfp8_param_ag
        state_bytes = int(updated * (algorithm.bytes_for_each_parameter(args) + bool(keeps_fp8)))
    microbatches = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
    tokens = microbatches * args.micro_batch_size * args.seq_length // cp_size
    device = torch.device("cpu" if is_on_cpu else "cuda")
    kernels = features.describe_kernels(args, device, is_fused=features.expects_fused_attention(args))
    parameters = size.work.parameters
    copies_embedding = bool(args.mtp_num_layers or not args.untie_embeddings_and_output_weights)
    return Workload(
        microbatches=microbatches,
        tokens=tokens,
        parameters=parameters,
        is_on_cpu=is_on_cpu,
        layers=size.layers,
        head_in_layers=size.work.head_in_layers,
        weight_bytes=held * weight_width / parameters,
        gradient_bytes=gradient_width
        * (held * (microbatches if reduces_each_time else 1) + updated)
        / parameters,
        reduced_bytes=gradient_width * updated / parameters,
        state_bytes=state_bytes / parameters,
        snapshot_bytes=round(state_bytes * most_updated / updated),
        unsupported=unsupported,
        recomputed_bytes=recomputation.output_bytes(args, size.layers, tokens) / parameters,
        boundary_bytes=boundary_bytes(args, tokens) / parameters,
        stages=stages,
        has_own_casts=has_own_casts(args),
        has_sole_casts=has_sole_casts(args, dense_copies),
        mp_group_size=math.lcm(tp_size * cp_size, _expert_mp_group(args) if args.num_experts else 1),
        weight_copies=dense_copies,
        has_tied_weights=tp_size > 1 or (stages > 1 and copies_embedding),
        blind_spots=blind_spots(args, kernels, expert_copies, unsupported),
    )
