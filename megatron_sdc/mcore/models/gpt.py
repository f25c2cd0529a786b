"""Megatron's `GPTModel`: dense or with experts, with any attention, and with multi-token prediction."""

from collections.abc import Iterable, Sequence
from typing import Any

from megatron.core.models.gpt import GPTModel
from torch import nn

from megatron_sdc.mcore.models import sizes
from megatron_sdc.mcore.models.family import MTP, ModelFamily, SizeEstimate

_DELTA_NETS = ("gdn", "gated_delta_net")


class GPT(ModelFamily):
    model_class = GPTModel
    layers_path = "decoder.layers"
    traced = (
        *("linear_", "core_attention", "router", "experts", "embedding", "output_layer"),
        # These are in Mamba, the gated delta net and multi-token prediction.
        *("in_proj", "out_proj", "eh_proj"),
    )

    def is_built_from(self, args: Any) -> bool:
        # The script chooses the model's class, and no argument marks a GPT.
        return True

    def stacks(self, chunk: nn.Module) -> Sequence[str]:
        return [self.layers_path, f"{MTP}layers"] if _predicts(chunk) else [self.layers_path]

    def renumbered[T](self, chunk: nn.Module, members: Iterable[tuple[str, T]]) -> dict[str, T]:
        named = super().renumbered(chunk, members)
        if chunk.pre_process or not _predicts(chunk):
            return named
        # This chunk's embedding is a copy, and the same rank may hold the original.
        return {MTP * name.startswith("embedding") + name: member for name, member in named.items()}

    def attention_work(self, config: Any, sequence_length: int) -> float:
        return sizes.attention_work(config, sequence_length)

    def estimate(self, args: Any) -> SizeEstimate | None:
        layers = [_layer(args, index) for index in range(args.num_layers)]
        assumptions = []
        if args.spec or args.experimental_attention_variant not in (None, *_DELTA_NETS):
            assumptions.append("the sizes of ordinary GPT layers")
        if args.decoder_seq_length or not getattr(args, "bert_binary_head", True):
            assumptions.append("a GPTModel; BERT, T5 and multimodal models get no replays and no recompute")
        # Multi-token prediction repeats the last layer.
        return sizes.estimate(args, layers, sizes.layers_in_chunks(args), layers[-1], assumptions)


def _predicts(chunk: nn.Module) -> bool:
    return getattr(chunk, "mtp", None) is not None


def _layer(args: Any, index: int) -> sizes.Part:
    """Each of the two patterns is a list with a flag for each layer, or a period."""
    is_linear = is_sparse = False
    if args.experimental_attention_variant in _DELTA_NETS:
        pattern = args.linear_attention_freq
        is_linear = bool(pattern[index] if isinstance(pattern, list) else (index + 1) % pattern)
    if args.num_experts:
        pattern = args.moe_layer_freq
        is_sparse = bool(pattern[index] if isinstance(pattern, list) else index % pattern == 0)
    mixer = sizes.gated_delta_net if is_linear else sizes.attention
    mlp = sizes.mixture_of_experts if is_sparse else sizes.dense_mlp
    return sizes.total([mixer(args), mlp(args)])
