"""The only code that knows how Megatron's releases differ.

Differences are told by what a release has and not by its number, since checkouts lie between releases.
"""

import importlib
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.mcore.compat import probe
from megatron_sdc.mcore.patch import patch_permanently

TESTED = ("0.19.0", "0.20.1", "0.21.0")
LIKE_TESTED = ("0.19.2",)
"""Releases that have the options of a tested one, and differ from it in nothing that the checks use."""
TESTED_BRIDGES = ("0.6.0", "0.8.0")
"""The releases of Megatron-Bridge in NeMo's image, and the newest."""
TESTED_ENGINES = ("2.17.1", "2.21.0")
"""The releases of Transformer Engine in NeMo's image, and the newest."""
OLDEST = (0, 19)
FORMER_NAMES = {
    "dynamic_context_parallel": "hybrid_context_parallel",
    "logits_load_directory": "logits_load_dir",
    "logits_save_directory": "logits_save_dir",
}
"""The names that some options had before 0.21, by their present names."""
_WANTED = f"this release needs megatron-core {'.'.join(map(str, OLDEST))} or later"


def version() -> str:
    """Returns the version of megatron-core, without the commit that a checkout appends."""
    return str(importlib.import_module("megatron.core.package_info").__version__).partition("+")[0]


def check_megatron(*, with_trainer: bool = True) -> None:
    """Raises SDCError unless the installed Megatron can be protected. The trainer is `megatron.training`."""
    try:
        if tuple(importlib.import_module("megatron.core.package_info").VERSION[:2]) < OLDEST:
            raise SDCError(f"megatron-core {version()} is not supported; {_WANTED}")
        if with_trainer:
            importlib.import_module("megatron.training")
    except ImportError as error:
        raise SDCError(f"cannot import Megatron ({error}); {_WANTED}") from error
    if version() not in TESTED and (reason := probe.megatron_unsupported_reason(with_trainer=with_trainer)):
        raise SDCError(
            f"megatron-core {version()} is not supported: {reason}. Tested are {', '.join(TESTED)}"
        )


def check_bridge() -> None:
    """Raises SDCError unless the installed Megatron-Bridge and megatron-core can be protected."""
    check_megatron(with_trainer=False)
    if reason := probe.bridge_unsupported_reason():
        tested = ", ".join(TESTED_BRIDGES)
        raise SDCError(f"this release of Megatron-Bridge is not supported: {reason}. Tested are {tested}")


def caution() -> str:
    """Returns the notice for a release that has passed only the probe, or an empty string."""
    if version() in (*TESTED, *LIKE_TESTED):
        return ""
    return (
        f"megatron-core {version()} is not a tested release ({', '.join(TESTED)}). It has what the checks "
        "call, but its new options are not known here. Try --sdc-mode observe first."
    )


def bridge_caution() -> str:
    """Returns the notice for an untested release of Megatron-Bridge, or an empty string."""
    found = str(importlib.import_module("megatron.bridge").__version__).partition("+")[0]
    if found in TESTED_BRIDGES:
        return ""
    return f"Megatron-Bridge {found} is not a tested release ({', '.join(TESTED_BRIDGES)})."


def has_run_config() -> bool:
    """Returns whether the trainer has a run's config and state, as since 0.21. Before, `args` held both."""
    return hasattr(importlib.import_module("megatron.training"), "get_run_config")


def require_run_config(command: str) -> None:
    """Raises SDCError, in the name of `command`, unless Megatron is 0.21 or later."""
    check_megatron()
    if not has_run_config():
        raise SDCError(f"{command} needs megatron-core 0.21 or later, not {version()}")


def write_weights_from_masters(optimizer: Any) -> None:
    """Casts the optimizer's master weights into the model's weights."""
    if hasattr(optimizer, "_stage_model_params_from_main_params"):
        optimizer._stage_model_params_from_main_params()
    # This is its name before 0.20. An FP32 optimizer has no masters.
    elif hasattr(optimizer, "_copy_main_params_to_model_params") and not optimizer.is_stub_optimizer:
        optimizer._copy_main_params_to_model_params()


def keep_loaded_counters(distributed_optimizer: Any) -> None:
    """Keeps a load from setting the step counters of torch's AdamW back, as it does before 0.21."""
    if has_run_config():
        return
    load = distributed_optimizer._set_main_param_and_optimizer_states

    def without_step(optimizer: Any, parameter: Any, tensors: dict[str, Any]) -> Any:
        return load(optimizer, parameter, {**tensors, "step": None})

    patch_permanently(distributed_optimizer, _set_main_param_and_optimizer_states=without_step)


def keep_loaders_off_the_generator(training: Any) -> None:
    """Keeps the start of a data loader from drawing from the CPU's generator, as it does before 0.20.

    In CPU mode, dropout draws from that generator too.
    """
    import torch

    if not hasattr(training, "normalize_callbacks"):
        build = torch.random.fork_rng(devices=[])(training.build_train_valid_test_data_iterators)
        patch_permanently(training, build_train_valid_test_data_iterators=build)


def is_packed_run() -> bool:
    """Returns whether the run packs its sequences. Before 0.21 it is False, as those are not emulated."""
    if not has_run_config():
        return False
    try:
        run = importlib.import_module("megatron.training").get_run_config()
    except AssertionError:
        # Another trainer has built the model.
        return False
    return bool(run.data.has_cu_seqlens() or run.model.transformer.sequence_packing_scheduler)
