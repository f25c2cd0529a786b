"""What it takes to train with Megatron's wheel instead of a checkout."""

from pathlib import Path

from megatron.core import datasets
from megatron.training import initialize


def has_built_helpers() -> bool:
    """A wheel brings its dataset helpers built, and no Makefile. Megatron would run `make`, and exit."""
    return not any((Path(folder) / "Makefile").exists() for folder in datasets.__path__)


def use_built_helpers() -> None:
    if has_built_helpers():
        initialize._compile_dependencies = lambda: None
