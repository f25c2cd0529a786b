"""Protection against silent data corruption for Megatron-LM and NeMo.

The public API is what `__all__` lists. Importing this package imports neither torch nor Megatron.
"""

from megatron_sdc.api import SDCCallback, SDCLoop, StepResult
from megatron_sdc.config import SDCConfig
from megatron_sdc.errors import SDCError, SDCStop

__version__ = "0.1.0"
__all__ = ["SDCCallback", "SDCConfig", "SDCError", "SDCLoop", "SDCStop", "StepResult", "install"]


def install() -> None:
    """Adds the `--sdc` flags and hooks to Megatron. Call it before Megatron parses its arguments.

    The checks are loaded, and training changes, only when those flags are given. A second call does nothing.
    """
    from megatron_sdc.mcore.install import install as install_in_megatron

    install_in_megatron()
