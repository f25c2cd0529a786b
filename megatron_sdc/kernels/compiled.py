"""The switch between the two implementations of the kernels for a CPU: NumPy, and Numba's compiled loops."""

import functools
import importlib
from types import ModuleType

is_wanted = False
"""Whether to use Numba, which CPU mode asks for.

A job on GPUs hardly runs kernels on the CPU, so it is spared the import of Numba.
"""


def loops() -> ModuleType | None:
    """Returns the module numba_loops if it is switched on and can be loaded, or None to use NumPy."""
    return load() if is_wanted else None


@functools.cache
def load() -> ModuleType | None:
    """Imports numba_loops, which compiles it. Returns None without Numba, or with no folder for its cache."""
    try:
        return importlib.import_module("megatron_sdc.kernels.numba_loops")
    except (ImportError, RuntimeError, OSError):
        return None
