"""The model adapter, and one file for each model family."""

from torch import nn

from megatron_sdc.mcore.models.family import ModelFamily
from megatron_sdc.mcore.models.gpt import GPT
from megatron_sdc.mcore.models.hybrid import Hybrid
from megatron_sdc.mcore.models.other import Other

# The first that matches is taken. GPT stays last, because it matches any arguments.
FAMILIES: list[ModelFamily] = [Hybrid(), GPT()]


def family_of(chunk: nn.Module) -> ModelFamily:
    """Returns the family of an unwrapped model chunk."""
    return next((family for family in FAMILIES if isinstance(chunk, family.model_class)), Other())
