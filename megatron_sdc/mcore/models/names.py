"""Names of modules and parameters that count layers over all pipeline stages."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

MASTER = ".master"


def named[T](model: Any, members: Iterator[tuple[str, T]]) -> dict[str, T]:
    """A chunk numbers its own layers from 0."""

    def renumbered(match: re.Match[str]) -> str:
        return f"decoder.layers.{model.decoder.layers[int(match[1])].layer_number - 1}"

    return {re.sub(r"^decoder\.layers\.(\d+)", renumbered, name): member for name, member in members}


def parameters_of(models: Sequence[Any]) -> dict[str, nn.Parameter]:
    return {name: p for model in models for name, p in named(model, model.named_parameters()).items()}


def is_expert(parameter: nn.Parameter) -> bool:
    return not getattr(parameter, "allreduce", True)


def is_split(parameter: nn.Parameter) -> bool:
    """Whether each tensor-parallel rank holds another part of it."""
    return bool(getattr(parameter, "tensor_model_parallel", False))
