"""Megatron's `HybridModel`, in which each layer is one mixer or one MLP, as a pattern of letters says."""

from typing import Any

from megatron.core.models.hybrid.hybrid_model import HybridModel

from megatron_sdc.mcore.models import sizes
from megatron_sdc.mcore.models.family import SizeEstimate
from megatron_sdc.mcore.models.gpt import GPT

_PARTS = {
    "M": sizes.mamba,
    "G": sizes.gated_delta_net,
    "*": sizes.attention,
    "+": sizes.attention,
    "-": sizes.dense_mlp,
    "E": sizes.mixture_of_experts,
}


class Hybrid(GPT):
    """It has a GPT's embedding, head and multi-token prediction, under the same names."""

    model_class = HybridModel

    def is_built_from(self, args: Any) -> bool:
        return bool(getattr(args, "hybrid_layer_pattern", None))

    def estimate(self, args: Any) -> SizeEstimate | None:
        main, *depths = args.hybrid_layer_pattern.split("/")
        parts = {letter: _PARTS.get(letter, sizes.attention)(args) for letter in set(main).union(*depths)}
        layers = [parts[letter] for letter in main if letter != "|"]
        counts = list(map(len, main.split("|"))) if "|" in main else sizes.layers_in_chunks(args)
        predictor = sizes.total(parts[letter] for depth in depths[:1] for letter in depth)
        unknown = sorted(parts.keys() - _PARTS.keys() - {"|"})
        assumptions = [f"the size of ordinary attention for {', '.join(unknown)}"] if unknown else []
        return sizes.estimate(args, layers, counts, predictor, assumptions)
