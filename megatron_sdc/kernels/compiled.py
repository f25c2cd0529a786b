"""Whether the CPU's kernels are those of `loops`. A job on GPUs hardly needs them, so it uses NumPy."""

import functools
import importlib
from types import ModuleType

is_wanted = False


def loops() -> ModuleType | None:
    return load() if is_wanted else None


@functools.cache
def load() -> ModuleType | None:
    """None without Numba, or with no folder for its cache. NumPy then does the work."""
    try:
        return importlib.import_module("megatron_sdc.kernels.numba_loops")
    except (ImportError, RuntimeError, OSError):
        return None
