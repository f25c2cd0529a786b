"""Megatron's `GPTModel`, dense or with experts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron.core.models.gpt import GPTModel
from torch import nn

from megatron_sdc.mcore.models.family import ModelFamily, SizeEstimate, TokenWork, share_of_experts_in_use

# For each choice of --recompute-modules, the module of a layer that then runs twice.
_RECOMPUTED = {
    "core_attn": "self_attention.core_attention",
    "mlp": "mlp",
    "moe": "mlp.experts",
    "shared_experts": "mlp.shared_experts",
}
_USUAL_VOCABULARY = 128256


class GPT(ModelFamily):
    model_class = GPTModel
    layers_path = "decoder.layers"
    traced = ("linear_", "core_attention", "router", "experts", "embedding", "output_layer")

    def is_built_from(self, args: Any) -> bool:
        # The script chooses the model's class, and no argument marks a GPT.
        return True

    def selectively_recomputed(self, layer: nn.Module, choices: Sequence[str]) -> list[str]:
        paths = {path for path, _ in layer.named_modules()}
        if "mlp.experts" in paths:
            # The choice "mlp" means dense ones only.
            paths.remove("mlp")
        return [path for choice, path in _RECOMPUTED.items() if choice in choices and path in paths]

    def attention_work(self, config: Any, sequence_length: int) -> float:
        # Causal attention takes about one multiplication for each position and channel.
        return float(sequence_length * config.hidden_size / config.tensor_model_parallel_size)

    def estimate(self, args: Any) -> SizeEstimate | None:
        stages = args.pipeline_model_parallel_size
        layers = math.ceil(args.num_layers / stages)
        layer = _mean_layer(args)
        has_head = stages == 1
        dense = layers * layer.dense + _outside_layers(args, has_head=has_head)
        experts = layers * layer.experts
        in_use = share_of_experts_in_use(args)
        per_layer = layer.dense + in_use * layer.experts + self.attention_work(args, args.seq_length)
        work = TokenWork(dense + in_use * experts, _embedding(args) / per_layer if has_head else 0)

        assumptions = []
        if not (args.vocab_size or getattr(args, "padded_vocab_size", None)):
            assumptions.append(f"a vocabulary of {_USUAL_VOCABULARY}; give --vocab-size to correct that")
        if args.multi_latent_attention or args.spec:
            assumptions.append("the sizes of ordinary GPT layers")
        return SizeEstimate(layers, dense, experts, work, assumptions)


# The rest of this file counts parameters on one rank, from Megatron's arguments.


class _Layer(NamedTuple):
    dense: float
    experts: float = 0.0


def _mean_layer(args: Any) -> _Layer:
    """Returns the mean over the layers, of which only some may have experts."""
    shards = args.tensor_model_parallel_size
    attention = _attention(args) + 2 * _norm(args)
    mlp = _mlp(args, args.ffn_hidden_size, shards)
    if not args.num_experts:
        return _Layer(attention + mlp)
    pattern = args.moe_layer_freq
    with_experts = sum(pattern) / len(pattern) if isinstance(pattern, list) else 1 / pattern
    router = args.num_experts * args.hidden_size
    shared_width = args.moe_shared_expert_intermediate_size
    shared_expert = _mlp(args, shared_width, shards) if shared_width else 0
    expert_shards = args.expert_tensor_parallel_size or shards
    expert = _mlp(args, args.moe_ffn_hidden_size or args.ffn_hidden_size, expert_shards)
    return _Layer(
        attention + (1 - with_experts) * mlp + with_experts * (shared_expert + router),
        with_experts * expert * args.num_experts / args.expert_model_parallel_size,
    )


def _attention(args: Any) -> float:
    shards = args.tensor_model_parallel_size
    queries = args.num_attention_heads * args.kv_channels
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    qkv = queries + 2 * groups * args.kv_channels
    parameters: float = args.hidden_size * (qkv + queries) / shards
    if args.add_bias_linear or args.add_qkv_bias:
        parameters += qkv / shards
    if args.add_bias_linear:
        parameters += args.hidden_size
    return parameters


def _mlp(args: Any, width: int, shards: int) -> float:
    inner = 2 * width if args.swiglu or args.quick_geglu else width
    parameters: float = args.hidden_size * (inner + width) / shards
    if args.add_bias_linear:
        parameters += inner / shards + args.hidden_size
    return parameters


def _norm(args: Any) -> int:
    return int(args.hidden_size * (2 if args.normalization == "LayerNorm" else 1))


def _embedding(args: Any) -> float:
    shards = args.tensor_model_parallel_size
    multiple = args.make_vocab_size_divisible_by * shards
    padded = math.ceil((args.vocab_size or _USUAL_VOCABULARY) / multiple) * multiple
    return float((getattr(args, "padded_vocab_size", None) or padded) * args.hidden_size / shards)


def _outside_layers(args: Any, *, has_head: bool) -> float:
    parameters = _embedding(args)
    if args.position_embedding_type == "learned_absolute":
        parameters += args.max_position_embeddings * args.hidden_size
    if has_head:
        parameters += _norm(args)
        if args.untie_embeddings_and_output_weights:
            parameters += _embedding(args)
    return parameters
