"""Counts the parameters on one rank from Megatron's arguments, for `doctor`, which builds no model."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from megatron_sdc.mcore.models.family import SizeEstimate, TokenWork, share_of_experts_in_use

_USUAL_VOCABULARY = 128256
_MAMBA_CONVOLUTION_WIDTH = 4


class Part(NamedTuple):
    """Some of a model's parameters on one rank. A mixer or an MLP includes the norm before it."""

    dense: float
    experts: float = 0.0
    work: float = 0.0
    """The multiplications for each token that involve no parameter."""


def total(parts: Iterable[Part]) -> Part:
    return Part(*map(sum, zip(Part(0), *parts, strict=True)))


def attention_work(config: Any, sequence_length: int) -> float:
    # Causal attention takes about one multiplication for each position and channel.
    return float(sequence_length * config.hidden_size / config.tensor_model_parallel_size)


def attention(args: Any) -> Part:
    parameters = _latent_attention(args) if args.multi_latent_attention else _grouped_attention(args)
    parameters += _norm(args) + (args.hidden_size if args.add_bias_linear else 0)
    return Part(parameters, work=attention_work(args, args.seq_length))


def mamba(args: Any) -> Part:
    heads = args.mamba_num_heads or 2 * args.hidden_size // args.mamba_head_dim
    inner = heads * args.mamba_head_dim
    convolved = inner + 2 * args.mamba_num_groups * args.mamba_state_dim
    linears = args.hidden_size * (convolved + heads + 2 * inner)
    # The rest is the convolution with its bias, three numbers for each head, and the gated norm.
    split = linears + convolved * (_MAMBA_CONVOLUTION_WIDTH + 1) + 3 * heads + inner
    return Part(split / args.tensor_model_parallel_size + _norm(args))


def gated_delta_net(args: Any) -> Part:
    heads = args.linear_num_value_heads
    values = heads * args.linear_value_head_dim
    convolved = 2 * args.linear_num_key_heads * args.linear_key_head_dim + values
    linears = args.hidden_size * (convolved + 2 * heads + 2 * values)
    split = linears + convolved * args.linear_conv_kernel_dim + 2 * heads
    norms = _norm(args) + _norm(args, args.linear_value_head_dim)
    return Part(split / args.tensor_model_parallel_size + norms)


def dense_mlp(args: Any) -> Part:
    mlp = _mlp(args, args.hidden_size, args.ffn_hidden_size, args.tensor_model_parallel_size)
    return Part(mlp + _norm(args))


def mixture_of_experts(args: Any) -> Part:
    hidden, shards = args.hidden_size, args.tensor_model_parallel_size
    latent = getattr(args, "moe_latent_size", None) or 0
    dense = _norm(args) + hidden * (args.num_experts + 2 * latent)
    if width := args.moe_shared_expert_intermediate_size:
        dense += _mlp(args, hidden, width, shards) + (hidden if args.moe_shared_expert_gate else 0)
    width = args.moe_ffn_hidden_size or args.ffn_hidden_size
    expert = _mlp(args, latent or hidden, width, args.expert_tensor_parallel_size or shards)
    return Part(dense, expert * args.num_experts / args.expert_model_parallel_size)


def layers_in_chunks(args: Any) -> list[int]:
    """Returns the number of layers in each part of the pipeline, in the order in which a token meets them."""
    if layout := _layout(args):
        return [chunk.count(LayerType.decoder) for chunk in layout]
    ends = args.decoder_first_pipeline_num_layers, args.decoder_last_pipeline_num_layers
    first, last = ([count] if count is not None else [] for count in ends)
    # The embedding and the loss may each take the place of a layer.
    embedding, loss = args.account_for_embedding_in_pipeline_split, args.account_for_loss_in_pipeline_split
    stages = args.pipeline_model_parallel_size - len(first + last)
    even = math.ceil((args.num_layers + embedding + loss - sum(first + last)) / max(stages, 1))
    counts = first + [even] * stages + last
    counts[0] -= embedding
    counts[-1] -= loss
    rounds = args.virtual_pipeline_model_parallel_size or 1
    return [(count + turn) // rounds for turn in range(rounds) for count in counts]


def estimate(
    args: Any, layers: Sequence[Part], counts: Sequence[int], predictor: Part, assumptions: Sequence[str]
) -> SizeEstimate:
    """Deals the layers out to the stages, `counts` at a time. `predictor` has one depth's layers of MTP."""
    stages = range(args.pipeline_model_parallel_size)
    remaining = iter(layers)
    held: list[list[Part]] = [[] for _ in stages]
    for own, count in zip(itertools.cycle(held), counts):
        own += itertools.islice(remaining, count)
    outside = [_outside_layers(args, stage, predictor) for stage in stages]
    # Multi-token prediction starts from the final norm, which then stays with the last layer.
    last = max(number for number, count in enumerate(counts) if count) if args.mtp_num_layers else -1
    norms = [Part(_norm(args) * (stage == last % len(stages))) for stage in stages]
    wholes = [total([*held[stage], *outside[stage], norms[stage]]) for stage in stages]

    stage = max(stages, key=lambda stage: len(held[stage]))
    in_use = share_of_experts_in_use(args)
    in_layers, whole, (_, prediction) = total(held[stage]), wholes[stage], outside[stage]
    per_layer = (in_layers.dense + in_use * in_layers.experts + in_layers.work) / len(held[stage])
    heads = 1 + (args.mtp_num_layers or 0) if stage == stages[-1] else 0
    head = heads * _embedding(args) + prediction.dense + in_use * prediction.experts
    if not (args.vocab_size or getattr(args, "padded_vocab_size", None)):
        assumptions = [
            f"a vocabulary of {_USUAL_VOCABULARY}; give --vocab-size to correct that",
            *assumptions,
        ]
    work = TokenWork(whole.dense + in_use * whole.experts, head / per_layer)
    of_stages = [(part.dense, part.experts) for part in wholes]
    return SizeEstimate(len(held[stage]), whole.dense, whole.experts, work, assumptions, of_stages)


def _layout(args: Any) -> list[list[Any]]:
    """Returns the kinds of layer in each part of the pipeline, if the arguments lay them out."""
    given, stages = args.pipeline_model_parallel_layout, args.pipeline_model_parallel_size
    if not given:
        return []
    if not isinstance(given, PipelineParallelLayerLayout):
        given = PipelineParallelLayerLayout(given, stages)
    return [chunk for turn in zip(*given.layout, strict=True) for chunk in turn]


def _outside_layers(args: Any, stage: int, predictor: Part) -> tuple[Part, Part]:
    """Returns what a stage has of embeddings and head, and what it has of multi-token prediction."""
    stages = args.pipeline_model_parallel_size
    with_mtp = {number % stages for number, chunk in enumerate(_layout(args)) if LayerType.mtp in chunk}
    depths = (args.mtp_num_layers or 0) if stage in (with_mtp or {stages - 1}) else 0
    parameters = 0.0
    if has_embedding := bool(stage == 0 or depths):
        parameters += _embedding(args)
        if args.position_embedding_type == "learned_absolute":
            parameters += args.max_position_embeddings * args.hidden_size
    if stage == stages - 1 and (args.untie_embeddings_and_output_weights or not has_embedding):
        parameters += _embedding(args)
    # Each depth projects two normed inputs to one, and norms its output.
    joint = Part(2 * args.hidden_size**2 / args.tensor_model_parallel_size + 3 * _norm(args))
    copies = min(depths, 1) if args.mtp_use_repeated_layer else depths
    return Part(parameters), total([joint, predictor] * copies)


def _grouped_attention(args: Any) -> float:
    shards = args.tensor_model_parallel_size
    queries = args.num_attention_heads * args.kv_channels
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    qkv = queries * (2 if args.attention_output_gate else 1) + 2 * groups * args.kv_channels
    parameters: float = args.hidden_size * (qkv + queries) / shards
    if args.add_bias_linear or args.add_qkv_bias:
        parameters += qkv / shards
    return parameters + (2 * _norm(args, args.kv_channels) if args.qk_layernorm else 0)


def _latent_attention(args: Any) -> float:
    hidden, shards = args.hidden_size, args.tensor_model_parallel_size
    query_rank, rank = args.q_lora_rank or 0, args.kv_lora_rank
    down = hidden * (query_rank + rank + args.qk_pos_emb_head_dim)
    queries = (query_rank or hidden) * (args.qk_head_dim + args.qk_pos_emb_head_dim)
    of_head = queries + rank * (args.qk_head_dim + args.v_head_dim) + args.v_head_dim * hidden
    # On Transformer Engine, each rank has all of the projections down.
    parameters: float = down / (shards if args.transformer_impl == "local" else 1)
    parameters += args.num_attention_heads * of_head / shards
    return parameters + (_norm(args, query_rank + rank) if args.qk_layernorm else 0)


def _mlp(args: Any, features: int, width: int, shards: int) -> float:
    inner = 2 * width if args.swiglu or args.quick_geglu else width
    parameters = features * (inner + width) / shards
    return parameters + (inner / shards + features if args.add_bias_linear else 0)


def _norm(args: Any, features: int = 0) -> int:
    return int((features or args.hidden_size) * (2 if args.normalization == "LayerNorm" else 1))


def _embedding(args: Any) -> float:
    shards = args.tensor_model_parallel_size
    multiple = args.make_vocab_size_divisible_by * shards
    padded = math.ceil((args.vocab_size or _USUAL_VOCABULARY) / multiple) * multiple
    return float((getattr(args, "padded_vocab_size", None) or padded) * args.hidden_size / shards)
