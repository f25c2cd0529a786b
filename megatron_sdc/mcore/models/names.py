"""The names and kinds of a model's parameters. The names go into the keys of checkpoints' fingerprints."""

from collections.abc import Sequence

from torch import nn

from megatron_sdc.mcore.data_parallel.base import working
from megatron_sdc.mcore.models import family_of

MASTER = ".master"
"""The suffix that names a parameter's FP32 master copy."""


def parameters_of(models: Sequence[nn.Module]) -> dict[str, nn.Parameter]:
    """Returns the parameters of unwrapped chunks, under names that count layers over all pipeline stages."""
    parameters: dict[str, nn.Parameter] = {}
    for model in models:
        named = ((name, working(p)) for name, p in model.named_parameters())
        parameters |= family_of(model).renumbered(model, named)
    return parameters


def is_expert(parameter: nn.Parameter) -> bool:
    """Returns whether the parameter is reduced in the experts' data-parallel group."""
    return not getattr(parameter, "allreduce", True)


def is_split(parameter: nn.Parameter) -> bool:
    """Returns whether each tensor-parallel rank holds another part of the parameter."""
    return bool(getattr(parameter, "tensor_model_parallel", False))
