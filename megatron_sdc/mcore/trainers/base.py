"""What the checks need to know of the program that trains, beyond megatron-core's objects."""

import abc
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core.num_microbatches_calculator import get_current_global_batch_size, get_num_microbatches

from megatron_sdc.core.reporter import say
from megatron_sdc.formats.checkpoints.non_persistent import DEFAULT_FOLDER
from megatron_sdc.mcore import compat
from megatron_sdc.mcore.patch import patched
from megatron_sdc.verdict.types import Incident, Verdict


def local_folder(path: str | None) -> Path | None:
    return Path(path) if path and "://" not in path else None


class Settings:
    """Several configs as one, like Megatron-LM's arguments. The first that has a name counts."""

    def __init__(self, *configs: object) -> None:
        self._configs = configs

    def __getattr__(self, name: str) -> Any:
        for config in self._configs:
            if hasattr(config, name):
                return getattr(config, name)
        raise AttributeError(name)


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What a checkpoint takes from the trainer."""

    counters: list[tuple[object, dict[str, Any]]]
    """Objects, and attributes of theirs."""
    operations: float


class TrainerCheckpoints(abc.ABC):
    """A trainer's checkpoints."""

    reads_latest_state = True
    """It resumes from the step in latest_train_state.pt, and not from that in the text file."""
    loads_one_checkpoints_folder = False
    """`load` may also name an `iter_N` folder."""

    @property
    @abc.abstractmethod
    def settings(self) -> Any:
        """The trainer's own object, with the fields of Megatron's `CheckpointConfig`."""

    def folder(self, path: str | None) -> Path | None:
        """The folder, if its checkpoints can be looked at."""
        return None if self.has_own_layout() else local_folder(path)

    def has_own_layout(self) -> bool:
        """The script lays its files out in a way of its own."""
        return False

    def non_persistent_folder(self) -> str:
        """As in `NonPersistent`."""
        if self.settings.non_persistent_ckpt_type != "global":
            return ""
        if not (given := self.settings.non_persistent_global_ckpt_dir):
            return DEFAULT_FOLDER
        return str(folder.absolute()) if (folder := self.folder(given)) else ""

    def local_checkpoints(self) -> Path | None:
        """The folder with those of this node's ranks, if the non-persistent checkpoints are of that type."""
        is_local = self.settings.non_persistent_ckpt_type == "local"
        return Path(self.settings.non_persistent_local_ckpt_dir) if is_local else None

    def keeps_highest_steps(self) -> bool:
        """A save deletes all but the checkpoints of the highest steps, which may not include its own."""
        return False

    def saves_optimizer(self) -> bool:
        return bool(self.settings.save_optim)

    def loads_optimizer(self) -> bool:
        return bool(self.settings.load_optim)

    def saving_everything(self) -> AbstractContextManager[None]:
        """Inside, a save holds all that a resume needs, whatever the settings leave out."""
        return patched(self.settings, save_optim=True, save_rng=True)

    def is_finetune(self) -> bool:
        """After the load: only weights were taken from the checkpoint."""
        return bool(self.settings.finetune)

    @abc.abstractmethod
    def saves_data_loader(self) -> bool: ...

    @abc.abstractmethod
    def loading_step(self, step: int) -> AbstractContextManager[None]:
        """Inside, a load takes the checkpoint of this step."""

    @property
    @abc.abstractmethod
    def module(self) -> Any:
        """The trainer's `checkpointing`."""

    @abc.abstractmethod
    def progress(self) -> Progress:
        """Between steps."""

    @abc.abstractmethod
    def save_rescue(self, step: int, progress: Progress, on_saved: Callable[[], None] | None) -> None:
        """Save the model as it is, at once, and delete no older checkpoint."""

    @abc.abstractmethod
    def finish_saves(self) -> None: ...


class Trainer(abc.ABC):
    storage: TrainerCheckpoints | None = None

    @property
    @abc.abstractmethod
    def settings(self) -> Any:
        """With the names of Megatron-LM's arguments."""

    @abc.abstractmethod
    def steps_done(self) -> int:
        """When training starts, and when a step does."""

    @abc.abstractmethod
    def consumed_samples(self) -> int: ...

    def caution(self) -> str:
        return compat.caution()

    def microbatches(self) -> int:
        return int(get_num_microbatches())

    def warm_up_steps(self, scheduler: Any) -> int:
        return math.ceil(float(scheduler.lr_warmup_steps / get_current_global_batch_size()))

    def statistics(self) -> tuple[object, tuple[str, ...]]:
        """An object, and those of its attributes to which a forward step adds."""
        return self, ()

    def boards(self) -> tuple[Any, Any]:
        """The writers for TensorBoard and for W&B, where this rank has them."""
        return None, None

    def monitor_client(self) -> Any:
        """Of NVIDIA's Resiliency Extension, if the trainer has one."""
        return None


def extending_log_line(
    training_log: Callable[..., Any], module: Any, fragment: Callable[[], str]
) -> Callable[..., Any]:
    """`module` is the one in which `training_log` finds `print_rank_last`."""

    def extended(*args: Any, **kwargs: Any) -> Any:
        print_line = module.print_rank_last

        def print_more(line: str) -> None:
            print_line(line + fragment() if " consumed samples: " in line else line)

        with patched(module, print_rank_last=print_more):
            return training_log(*args, **kwargs)

    return extended


def exclude_if_at_fault(incident: Incident, rank: int, host: Trainer) -> None:
    """Before any rank exits, since the launcher then kills the others."""
    is_at_fault = incident.verdict is Verdict.HARDWARE and rank in incident.ranks
    if not (is_at_fault and os.environ.get("FT_LAUNCHER_IPC_SOCKET")):
        return
    try:
        _ask_for_exclusion(host, f"megatron_sdc: hardware verdict on rank {rank} at step {incident.step}")
    except Exception as error:
        # The stop itself, with its verdict and rescue, matters more.
        say(f"rank {rank} could not ask ft_launcher to exclude its node: {type(error).__name__}: {error}")
    else:
        say(f"rank {rank} has asked ft_launcher to exclude its node")


def _ask_for_exclusion(host: Trainer, reason: str) -> None:
    from nvidia_resiliency_ext import fault_tolerance as nvrx

    request = nvrx.WorkloadControlRequest(nvrx.WorkloadAction.ExcludeThisNode, reason)
    if client := host.monitor_client():
        client.send_workload_control_request(request)
        return
    # Megatron has no client without --enable-ft-package.
    client = nvrx.RankMonitorClient()
    client.init_workload_monitoring()
    try:
        client.send_workload_control_request(request)
    finally:
        client.shutdown_workload_monitoring()
