"""Tells the user when Transformer Engine will not load the scales that delayed scaling has saved.

It stores them as a pickle. Releases 2.16.1, 2.17.1 and from 2.18 on load that only with a switch. The switch
lets a checkpoint run code, so it is the user's to set.
"""

import importlib.util
from typing import Any

from megatron_sdc.mcore.te.api import installed

_SWITCH = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
_RISK = "which lets a checkpoint run code, so set it only if nobody else can write to yours"


def refusal_warning(settings: Any, *, saves: bool) -> str:
    """Returns the warning for a job that could not resume from its own checkpoints, or an empty string."""
    if not (saves and settings.fp8 and settings.fp8_recipe == "delayed"):
        return ""
    if not installed():
        # Only `doctor` gets here, on a machine other than the job's.
        engine = (
            "Transformer Engine is not installed here. Its releases 2.16.1, 2.17.1 and from 2.18 on refuse"
        )
    elif _refuses():
        engine = "This job could not resume after a stop: this Transformer Engine refuses"
    else:
        return ""
    return (
        f"{engine} to load a checkpoint with delayed FP8 scaling. Use current scaling (--fp8-recipe "
        f"tensorwise), or resume with {_SWITCH}=1, {_RISK}."
    )


def explain_refusal(error: BaseException) -> str:
    """Returns what to do if a load has raised this error for want of the switch, or an empty string."""
    if not (isinstance(error, RuntimeError) and _SWITCH in str(error)):
        return ""
    return (
        "Transformer Engine refuses to load this checkpoint's delayed FP8 scales, whatever the job's recipe. "
        f"The checkpoint is left as it is. To resume, set {_SWITCH}=1, {_RISK}. "
        "With --fp8-recipe tensorwise, "
        "which changes the numerics, later checkpoints load without it"
    )


def _refuses() -> bool:
    if not importlib.util.find_spec("transformer_engine.pytorch._extra_state"):
        return False
    from transformer_engine.pytorch._extra_state import unsafe_pickle_extra_state_enabled

    return not unsafe_pickle_extra_state_enabled()
