"""What the checks need to know of the program that trains, beyond megatron-core's objects."""

import abc
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core.num_microbatches_calculator import get_current_global_batch_size, get_num_microbatches

from megatron_sdc.core.monitoring import Figures
from megatron_sdc.formats.checkpoints.non_persistent import DEFAULT_FOLDER
from megatron_sdc.mcore import compat
from megatron_sdc.mcore.patch import patched


def local_folder(path: str | None) -> Path | None:
    """Returns the path, or None if it is empty or a URL."""
    return Path(path) if path and "://" not in path else None


class Settings:
    """Presents several configs as one, like Megatron-LM's arguments. The first that has a name counts."""

    def __init__(self, *configs: object) -> None:
        self._configs = configs

    def __getattr__(self, name: str) -> Any:
        for config in self._configs:
            if hasattr(config, name):
                return getattr(config, name)
        raise AttributeError(name)

    def as_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for config in reversed(self._configs):
            values |= config.as_dict() if isinstance(config, Settings) else getattr(config, "__dict__", {})
        return values


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Holds what a checkpoint stores of the trainer, as it was between two steps."""

    counters: list[tuple[object, dict[str, Any]]]
    """Pairs of one of the trainer's objects and the values of its attributes."""
    operations: float
    """The run's count of floating-point operations."""


class TrainerCheckpoints(abc.ABC):
    """Gives `mcore.checkpoints` a trainer's settings for checkpoints, and its ways to load and save them."""

    reads_latest_state = True
    """Whether the trainer resumes from the step in latest_train_state.pt, not that in the text file."""
    loads_one_checkpoints_folder = False
    """Whether the setting `load` may also name an `iter_N` folder."""

    @property
    @abc.abstractmethod
    def settings(self) -> Any:
        """Returns the trainer's own object, with the fields of Megatron's `CheckpointConfig`."""

    def folder(self, path: str | None) -> Path | None:
        """Returns the folder that a setting names, or None if its checkpoints cannot be looked at."""
        return None if self.has_own_layout() else local_folder(path)

    def has_own_layout(self) -> bool:
        """Returns whether the script lays its files out in a way of its own."""
        return False

    def non_persistent_folder(self) -> str:
        """Returns the folder of global non-persistent checkpoints, as `NonPersistent.folder` holds it."""
        if self.settings.non_persistent_ckpt_type != "global":
            return ""
        if not (given := self.settings.non_persistent_global_ckpt_dir):
            return DEFAULT_FOLDER
        folder = self.folder(given)
        return str(folder.absolute()) if folder else ""

    def local_checkpoints(self) -> Path | None:
        """Returns the folder of this node's non-persistent checkpoints, or None unless they are local."""
        is_local = self.settings.non_persistent_ckpt_type == "local"
        return Path(self.settings.non_persistent_local_ckpt_dir) if is_local else None

    def keeps_highest_steps(self) -> bool:
        """Returns whether a save keeps only the highest steps' checkpoints, which may not include its own."""
        return False

    def saves_optimizer(self) -> bool:
        return bool(self.settings.save_optim)

    def loads_optimizer(self) -> bool:
        return bool(self.settings.load_optim)

    def saving_everything(self) -> AbstractContextManager[None]:
        """Returns a context inside which a save holds all that a resume needs, whatever the settings say."""
        return patched(self.settings, save_optim=True, save_rng=True)

    def is_finetune(self) -> bool:
        """Returns whether only weights were taken from the checkpoint. It is valid after the load."""
        return bool(self.settings.finetune)

    @abc.abstractmethod
    def saves_data_loader(self) -> bool:
        """Returns whether a checkpoint holds the data loader's state, which a rescue cannot roll back."""

    @abc.abstractmethod
    def loading_step(self, step: int) -> AbstractContextManager[None]:
        """Returns a context inside which a load takes the checkpoint of this step."""

    @property
    @abc.abstractmethod
    def module(self) -> Any:
        """Returns the trainer's `checkpointing` module."""

    @abc.abstractmethod
    def progress(self) -> Progress:
        """Returns a copy of the trainer's counters that a checkpoint stores. Call it between steps."""

    @abc.abstractmethod
    def save_rescue(self, step: int, progress: Progress, on_saved: Callable[[], None] | None) -> None:
        """Saves the model as it is, at once, and deletes no older checkpoint. All ranks call it in a stop."""

    @abc.abstractmethod
    def finish_saves(self, *, terminate: bool = True) -> None:
        """Completes the asynchronous saves that are under way, and ends their writer. All ranks call it."""


class Trainer(abc.ABC):
    """Answers the questions of `TrainerHooks` and the adapters about the program that trains."""

    storage: TrainerCheckpoints | None = None
    """The trainer's checkpoints, or None for a loop that loads and saves its own."""

    @property
    @abc.abstractmethod
    def settings(self) -> Any:
        """Returns the run's settings, as attributes with the names of Megatron-LM's arguments."""

    @abc.abstractmethod
    def steps_done(self) -> int:
        """Returns the number of completed steps. It is valid only when training or a step starts."""

    @abc.abstractmethod
    def consumed_samples(self) -> int:
        """Returns the number of samples in the completed steps."""

    def caution(self) -> str:
        """Returns the start-up notice about an untested release, or an empty string."""
        return compat.caution()

    def microbatches(self) -> int:
        """Returns the number of microbatches in each replica's step."""
        return int(get_num_microbatches())

    def warm_up_steps(self, scheduler: Any) -> int:
        """Returns the length of the learning rate's warm-up, which the scheduler counts in samples."""
        return math.ceil(float(scheduler.lr_warmup_steps / get_current_global_batch_size()))

    def statistics(self) -> tuple[object, tuple[str, ...]]:
        """Returns an object, and those of its attributes to which a forward step adds."""
        return self, ()

    def boards(self) -> tuple[Any, Any]:
        """Returns the writers for TensorBoard and for W&B, where this rank has them."""
        return None, None

    def monitor_client(self) -> Any:
        """Returns the trainer's client of NVIDIA's Resiliency Extension, or None."""
        return None

    def figures(self, result: Any) -> Figures:
        """Returns the loss and the gradient norm in a result of `train_step`, where this rank has them."""
        losses = result[0]
        return losses.get("lm loss", next(iter(losses.values()), None)), result[5]

    def has_failed(self, result: Any) -> bool:
        """Returns whether a result of `train_step` ends the job, as Megatron's own validation can."""
        return bool(result[3])

    @property
    def saves(self) -> bool:
        """Whether the trainer writes checkpoints, so that it can be asked to save and exit."""
        return bool(self.storage and self.storage.settings.save)

    @property
    def loop_settings(self) -> Any:
        """Returns the trainer's own object, with the fields of Megatron's `TrainingConfig`."""
        return self.settings

    def using_signal_handler(self, handler: object) -> AbstractContextManager[None]:
        """Returns a context inside which the loop asks this handler whether a signal has come."""
        raise NotImplementedError
