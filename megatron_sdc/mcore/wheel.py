"""What it takes to train with Megatron's wheel instead of a checkout."""

from pathlib import Path

from megatron.core import datasets
from megatron.training import initialize

from megatron_sdc.mcore.patch import patch_permanently


def has_built_helpers() -> bool:
    """Returns whether Megatron is a wheel, which brings its dataset helpers built and has no Makefile."""
    return not any((Path(folder) / "Makefile").exists() for folder in datasets.__path__)


def use_built_helpers() -> None:
    """Keeps a wheel's Megatron from running `make`, which would fail and end the job."""
    if has_built_helpers():
        patch_permanently(initialize, _compile_dependencies=lambda: None)
