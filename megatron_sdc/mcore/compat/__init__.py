"""The only code that knows how Megatron's releases differ.

Differences are told by what a release has and not by its number, since checkouts lie between releases.
"""

import importlib
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.mcore.compat import probe

TESTED = ("0.19.2", "0.20.1", "0.21.0")
TESTED_BRIDGE = "0.8.0"
OLDEST = (0, 19)
FORMER_NAMES = {
    "dynamic_context_parallel": "hybrid_context_parallel",
    "logits_load_directory": "logits_load_dir",
    "logits_save_directory": "logits_save_dir",
}
"""Of options, before 0.21."""
_WANTED = f"this release needs megatron-core {'.'.join(map(str, OLDEST))} or later"


def version() -> str:
    """Without the commit that a checkout appends."""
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
    if version() not in TESTED and (lack := probe.first_lack(with_trainer=with_trainer)):
        raise SDCError(f"megatron-core {version()} is not supported: {lack}. Tested are {', '.join(TESTED)}")


def check_bridge() -> None:
    check_megatron(with_trainer=False)
    if lack := probe.first_lack_of_bridge():
        raise SDCError(f"this release of Megatron-Bridge is not supported: {lack}. Tested is {TESTED_BRIDGE}")


def caution() -> str:
    """For a release that has passed the probe only."""
    return (
        f"megatron-core {version()} is not a tested release ({', '.join(TESTED)}). It has what the checks "
        "call, but its new options are not known here. Try --sdc-mode observe first."
    ) * (version() not in TESTED)


def bridge_caution() -> str:
    found = str(importlib.import_module("megatron.bridge").__version__).partition("+")[0]
    return f"Megatron-Bridge {found} is not a tested release ({TESTED_BRIDGE})." * (found != TESTED_BRIDGE)


def has_run_config() -> bool:
    """Since 0.21 the trainer reads a run's config and state. Before, its arguments held both."""
    return hasattr(importlib.import_module("megatron.training"), "get_run_config")


def require_run_config(command: str) -> None:
    check_megatron()
    if not has_run_config():
        raise SDCError(f"{command} needs megatron-core 0.21 or later, not {version()}")


def write_weights_from_masters(optimizer: Any) -> None:
    if hasattr(optimizer, "_stage_model_params_from_main_params"):
        optimizer._stage_model_params_from_main_params()
    # Before 0.20. An FP32 optimizer has no masters.
    elif hasattr(optimizer, "_copy_main_params_to_model_params") and not optimizer.is_stub_optimizer:
        optimizer._copy_main_params_to_model_params()


def keep_loaded_counters(distributed_optimizer: Any) -> None:
    """Before 0.21, loading the moments of torch's AdamW sets its step counters back to their first values."""
    if not has_run_config():
        load = distributed_optimizer._set_main_param_and_optimizer_states
        distributed_optimizer._set_main_param_and_optimizer_states = lambda self, parameter, tensors: load(
            self, parameter, {**tensors, "step": None}
        )


def keep_loaders_off_the_generator(training: Any) -> None:
    """Before 0.20, starting a data loader draws from the CPU's generator, which in CPU mode is dropout's."""
    import torch

    if not hasattr(training, "normalize_callbacks"):
        build = training.build_train_valid_test_data_iterators
        training.build_train_valid_test_data_iterators = torch.random.fork_rng(devices=[])(build)


def is_packed_run() -> bool:
    """The packed sequences of releases before 0.21 are not emulated."""
    if not has_run_config():
        return False
    try:
        run = importlib.import_module("megatron.training").get_run_config()
    except AssertionError:
        # Another trainer has built the model.
        return False
    return bool(run.data.has_cu_seqlens() or run.model.transformer.sequence_packing_scheduler)
