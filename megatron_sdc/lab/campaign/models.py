"""The models that a study can train."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from megatron_sdc.lab.campaign.fields import Table

PRECISIONS = ("fp32", "fp16", "bf16", "fp8")


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    heads: int
    feed_forward: int
    vocabulary: int
    sequence: int
    micro_batch: int
    microbatches: int
    """For each rank and step."""
    learning_rate: float
    warm_up: int
    weight_spread: float = 0.02
    """The standard deviation of the first weights."""
    has_biases: bool = False
    is_llama: bool = False
    """RMSNorm, SwiGLU, rotary positions and an output layer of its own."""


PRESETS = {
    "tiny": Model(2, 32, 2, 64, 256, 16, 8, 2, 6e-3, 20, weight_spread=0.1),
    "gpt2-small": Model(12, 768, 12, 3072, 50257, 1024, 4, 2, 6e-4, 100, has_biases=True),
    "gpt2-medium": Model(24, 1024, 16, 4096, 50257, 1024, 2, 4, 3e-4, 100, has_biases=True),
    "llama-60m": Model(8, 512, 8, 1376, 32000, 256, 16, 2, 1e-3, 100, is_llama=True),
    "llama-350m": Model(24, 1024, 16, 2736, 32000, 256, 16, 2, 1e-3, 100, is_llama=True),
    "llama-1.3b": Model(24, 2048, 32, 5472, 32000, 256, 8, 4, 5e-4, 100, is_llama=True),
}
_MOST = {
    "layers": 256,
    "hidden": 32_768,
    "heads": 256,
    "feed_forward": 131_072,
    "vocabulary": 1 << 20,
    "sequence": 131_072,
    "micro_batch": 4096,
    "microbatches": 1024,
    "warm_up": 1_000_000,
}
_FP8_MULTIPLE = 16


def read_model(preset: str, overrides: Any, *, has_fp8: bool) -> Model:
    table, base = Table(overrides, (*_MOST, "learning_rate"), "[training]"), PRESETS[preset]
    sizes: dict[str, Any] = {
        key: table.whole(key, getattr(base, key), int(key != "warm_up"), most) for key, most in _MOST.items()
    }
    rate = table.number("learning_rate", base.learning_rate, 1)
    model = dataclasses.replace(base, **sizes, learning_rate=rate)
    if model.hidden % model.heads:
        raise table.error("heads", f"{model.heads} does not divide hidden, which is {model.hidden}")
    for key in ("hidden", "feed_forward", "sequence") if has_fp8 else ():
        if sizes[key] % _FP8_MULTIPLE:
            raise table.error(key, f"fp8 needs a multiple of {_FP8_MULTIPLE}, not {sizes[key]}")
    return model
