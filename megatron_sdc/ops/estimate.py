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
from typing import Any, NamedTuple

import torch
from megatron.training import arguments

from megatron_sdc.checks.costs import step_seconds
from megatron_sdc.core.plan import make_plan
from megatron_sdc.core.startup_block import count, in_words, startup_block
from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.interfaces import Workload
from megatron_sdc.mcore import features, flags
from megatron_sdc.mcore import workload as survey
from megatron_sdc.mcore.checkpoints.save import why_no_rescue
from megatron_sdc.mcore.features import check_options
from megatron_sdc.mcore.hooks import sdc_folder
from megatron_sdc.mcore.optimizers.base import hindrance_of
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.trainers.base import Settings

_USUAL_VOCABULARY = 128256
_FP32 = 4


class _Weights(NamedTuple):
    """Numbers of parameters on one rank."""

    dense: float
    experts: float = 0.0


def forecast(words: Sequence[str], ranks: int, ranks_per_node: int, *, is_on_cpu: bool) -> list[str]:
    args = _parse(words, ranks)
    config = flags.config_from(args)
    settings = Settings(types.SimpleNamespace(num_moe_experts=args.num_experts), args)
    workload = _workload(settings, is_on_cpu=is_on_cpu)
    replicas = ranks // (workload.mp_group_size * args.pipeline_model_parallel_size)
    plan = make_plan(config, workload, replicas, ["one kind"])
    layout = (
        f"{survey.describe(settings, replicas)}, {count(args.num_layers, 'layer')}, "
        f"microbatches per step: {workload.microbatches}"
    )
    folder = sdc_folder(config, args.save)
    on_node = min(ranks, ranks_per_node)
    lines = [
        *startup_block(plan, mode=config.mode, budget=config.budget, layout=layout, folder=folder)[1:],
        f"node:    {in_words(on_node * plan.host_copies * plan.snapshot_bytes)} of host memory, "
        f"for {count(on_node, 'rank')}",
        f"step:    {step_seconds(workload):.2g} s, as estimated for {plan.estimated_for}",
    ]
    if not (args.vocab_size or getattr(args, "padded_vocab_size", None)):
        lines.append(f"assumed: a vocabulary of {_USUAL_VOCABULARY}; give --vocab-size to correct that")
    if args.multi_latent_attention or args.spec:
        lines.append("assumed: the sizes of ordinary GPT layers")
    return lines


def _parse(words: Sequence[str], ranks: int) -> Any:
    flags.add_to_megatron()
    os.environ.update(WORLD_SIZE=str(ranks), RANK="0")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(sys, argv=["doctor", "--sdc", *words]))
        stack.enter_context(patched(argparse.ArgumentParser, error=lambda _, message: exit_with(message)))
        args = arguments.parse_args()
        if not torch.cuda.is_available():
            hopper = types.SimpleNamespace(major=9, minor=0)
            answers = {"get_device_properties": lambda *_: hopper, "get_device_capability": lambda *_: (9, 0)}
            stack.enter_context(patched(torch.cuda, **answers))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        try:
            # What a trainer insists on, and the plan does not depend on.
            args.max_position_embeddings = args.max_position_embeddings or args.seq_length
            arguments.validate_args(args)
        except Exception as error:
            raise SDCError(
                f"Megatron refuses these arguments: {str(error) or _failed_line(error)}"
            ) from error
    check_options(args)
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


def _mlp(args: Any, width: int, shards: int) -> float:
    inner = width * (2 if args.swiglu or args.quick_geglu else 1)
    return float(
        args.hidden_size * (inner + width) / shards
        + args.add_bias_linear * (inner / shards + args.hidden_size)
    )


def _layer(args: Any) -> _Weights:
    """The mean of the layers, where only some have experts."""
    hidden, shards = args.hidden_size, args.tensor_model_parallel_size
    queries = args.num_attention_heads * args.kv_channels
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    inputs = queries + 2 * groups * args.kv_channels
    biases = (args.add_bias_linear or args.add_qkv_bias) * inputs / shards + args.add_bias_linear * hidden
    attention = hidden * (inputs + queries) / shards + biases + 2 * _norm(args)
    dense = _mlp(args, args.ffn_hidden_size, shards)
    if not args.num_experts:
        return _Weights(attention + dense)
    pattern = args.moe_layer_freq
    share = sum(pattern) / len(pattern) if isinstance(pattern, list) else 1 / pattern
    shared = _mlp(args, width, shards) if (width := args.moe_shared_expert_intermediate_size) else 0
    expert_shards = _expert_mp_group(args) // args.expert_model_parallel_size
    expert = _mlp(args, args.moe_ffn_hidden_size or args.ffn_hidden_size, expert_shards)
    return _Weights(
        attention + (1 - share) * dense + share * (shared + args.num_experts * hidden),
        share * expert * args.num_experts / args.expert_model_parallel_size,
    )


def _norm(args: Any) -> int:
    return int(args.hidden_size * (2 if args.normalization == "LayerNorm" else 1))


def _embedding(args: Any) -> float:
    shards = args.tensor_model_parallel_size
    multiple = args.make_vocab_size_divisible_by * shards
    padded = math.ceil((args.vocab_size or _USUAL_VOCABULARY) / multiple) * multiple
    return float((getattr(args, "padded_vocab_size", None) or padded) * args.hidden_size / shards)


def _workload(args: Any, *, is_on_cpu: bool) -> Workload:
    """Of the first pipeline stage, as `survey` would measure it."""
    stages, slices = args.pipeline_model_parallel_size, args.context_parallel_size
    shards, hidden = args.tensor_model_parallel_size, args.hidden_size
    layers, layer = math.ceil(args.num_layers / stages), _layer(args)
    is_last = stages == 1
    has_positions = args.position_embedding_type == "learned_absolute"
    ends = (
        _embedding(args) * (1 + is_last * args.untie_embeddings_and_output_weights)
        + has_positions * args.max_position_embeddings * hidden
        + is_last * _norm(args)
    )
    held = _Weights(layers * layer.dense + ends, layers * layer.experts)
    in_use = args.moe_router_topk * args.expert_model_parallel_size / (args.num_experts or 1)
    parameters = held.dense + in_use * held.experts
    per_layer = layer.dense + in_use * layer.experts + args.seq_length * hidden / shards

    copies, expert_copies = (
        args.data_parallel_size * slices,
        args.world_size // (stages * _expert_mp_group(args)),
    )
    is_sharded = args.use_distributed_optimizer
    owned = held.dense / copies + held.experts / max(expert_copies, 1) if is_sharded else sum(held)
    width = args.params_dtype.itemsize
    gradient_width = _FP32 if args.accumulate_allreduce_grads_in_fp32 else width
    state = 0 if hindrance_of(args) else (3 if args.optimizer == "adam" else 2) * _FP32 * owned

    microbatches = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
    tokens = microbatches * args.micro_batch_size * args.seq_length // slices
    is_selective = args.recompute_granularity == "selective"
    recomputed = layers * tokens * hidden * width / (shards if args.sequence_parallel or is_selective else 1)
    is_fused = args.transformer_impl != "local" or slices > 1
    found = features.describe_kernels(args, torch.device("cpu" if is_on_cpu else "cuda"), is_fused=is_fused)
    is_tied = not args.untie_embeddings_and_output_weights
    return Workload(
        microbatches=microbatches,
        tokens=tokens,
        parameters=parameters,
        is_on_cpu=is_on_cpu,
        layers=layers,
        head_in_layers=is_last * _embedding(args) / per_layer,
        weight_bytes=sum(held) * (width + _FP32 * (width < _FP32 and not is_sharded)) / parameters,
        gradient_bytes=gradient_width * (sum(held) + owned) / parameters,
        reduced_bytes=gradient_width * owned / parameters,
        state_bytes=state / parameters,
        snapshot_bytes=int(state),
        unsupported=survey.unsupported(
            features.hindrance(args),
            hindrance_of(args),
            why_no_rescue(
                args.save,
                bool(getattr(args, "enable_msc", False)),
                bool(getattr(args, "dataloader_save", None)),
            ),
        ),
        recomputed_bytes=bool(args.recompute_granularity) * recomputed / parameters,
        mp_group_size=math.lcm(shards * slices, _expert_mp_group(args) if args.num_experts else 1),
        weight_copies=copies,
        has_tied_weights=shards > 1 or (stages > 1 and is_tied),
        blind_spots=survey.blind_spots(args, found, expert_copies),
    )
