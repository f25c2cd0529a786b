"""The model adapter, and one file for each model family."""

from torch import nn

from megatron_sdc.mcore.models.family import ModelFamily
from megatron_sdc.mcore.models.gpt import GPT

# The first that matches is taken. GPT stays last, because it matches any arguments.
FAMILIES: list[ModelFamily] = [GPT()]


def family_of(chunk: nn.Module) -> ModelFamily | None:
    """Returns the family of an unwrapped model chunk, or None if the model is not supported."""
    return next((family for family in FAMILIES if isinstance(chunk, family.model_class)), None)
