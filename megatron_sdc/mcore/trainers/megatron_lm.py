"""Megatron-LM's `pretrain`, through its callbacks and wrappers around its step, load and save."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from megatron.training import (
    async_utils,
    checkpointing,
    ft_integration,
    get_args,
    get_tensorboard_writer,
    get_wandb_writer,
    training,
)

from megatron_sdc.config import SDCConfig
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.mcore.compat import events, state
from megatron_sdc.mcore.hooks import StopError, TrainerHooks
from megatron_sdc.mcore.patch import patch_permanently, patched
from megatron_sdc.mcore.trainers.base import Progress, Trainer, TrainerCheckpoints

_TRAIN_STEP_SIGNATURE = inspect.signature(training.train_step)
_SAVE_SIGNATURE = inspect.signature(training.save_checkpoint)
_SEQUENCE_STATISTICS = ("_seqlen_stats_in_iteration", "_seqlen_stats_active", "_seqlen_stats_are_global")


class _Checkpoints(TrainerCheckpoints):
    reads_latest_state = state.READS_LATEST_STATE

    def __init__(self) -> None:
        self._save: Callable[..., Any] = training.save_checkpoint
        self._parts: tuple[Any, ...] = ()
        self._first_sample = 0

    def start(self, *model_optimizer_scheduler: Any) -> None:
        """Takes hold of what a save needs, as training starts and before `save_checkpoint` is patched."""
        self._save = training.save_checkpoint
        self._parts = model_optimizer_scheduler
        self._first_sample = state.consumed_samples()

    @property
    def settings(self) -> Any:
        return state.checkpoint_settings()

    @property
    def module(self) -> Any:
        return checkpointing

    def saves_optimizer(self) -> bool:
        return state.saves_optimizer()

    def loads_optimizer(self) -> bool:
        return state.loads_optimizer()

    def saving_everything(self) -> AbstractContextManager[None]:
        return state.saving_everything()

    def is_finetune(self) -> bool:
        return state.is_finetune()

    def saves_data_loader(self) -> bool:
        return bool(getattr(get_args(), "dataloader_save", None))

    def loading_step(self, step: int) -> AbstractContextManager[None]:
        return state.loading_step(step)

    def progress(self) -> Progress:
        operations = state.operations_so_far(state.consumed_samples() - self._first_sample)
        return Progress(counters=state.counters(), operations=operations)

    def write(self, call: inspect.BoundArguments, on_saved: Callable[[], None] | None) -> Any:
        """Makes this call of Megatron's save, and calls `on_saved` once the checkpoint is complete."""
        if on_saved:
            return state.save_and_then(self._save, call, on_saved)
        return self._save(*call.args, **call.kwargs)

    def save_rescue(self, step: int, progress: Progress, on_saved: Callable[[], None] | None) -> None:
        prepare = training.preprocess_common_state_dict
        call = _SAVE_SIGNATURE.bind(
            step, *self._parts, progress.operations, preprocess_common_state_dict_fn=prepare
        )
        # Megatron's worker for asynchronous saves has ended.
        with patched(self.settings, async_save=False, save_retain_interval=None):
            self.write(call, on_saved)

    def finish_saves(self, *, terminate: bool = True) -> None:
        async_utils.maybe_finalize_async_save(blocking=True, terminate=terminate)


class MegatronLM(Trainer):
    storage: _Checkpoints

    def __init__(self) -> None:
        self.storage = _Checkpoints()

    @property
    def settings(self) -> Any:
        return get_args()

    def steps_done(self) -> int:
        return state.steps_done()

    def consumed_samples(self) -> int:
        return state.consumed_samples()

    def statistics(self) -> tuple[object, tuple[str, ...]]:
        return training, tuple(name for name in _SEQUENCE_STATISTICS if hasattr(training, name))

    def boards(self) -> tuple[Any, Any]:
        return get_tensorboard_writer(), get_wandb_writer()

    def monitor_client(self) -> Any:
        return ft_integration.get_rank_monitor_client()

    @property
    def loop_settings(self) -> Any:
        return state.loop_settings()

    def using_signal_handler(self, handler: object) -> AbstractContextManager[None]:
        return patched(training, get_signal_handler=lambda: handler)


class ProtectionCallback:
    """Calls `TrainerHooks` from Megatron-LM's events, and from patches of its load, step and save."""

    def __init__(self, config: SDCConfig) -> None:
        self._trainer = MegatronLM()
        self.hooks = TrainerHooks(config, self._trainer)
        self._load_patch = contextlib.ExitStack()
        self._loop_patch = contextlib.ExitStack()

    def on_setup_start(self, context: Any) -> None:
        self.hooks.set_up()
        load = functools.partial(self._protected_load, training.load_checkpoint)
        self._load_patch.enter_context(patched(training, load_checkpoint=load))

    def on_data_init_start(self, context: Any) -> None:
        self._load_patch.close()

    def on_train_start(self, context: Any) -> None:
        self._trainer.storage.start(context.model, context.optimizer, context.scheduler)
        self.hooks.start(context.model, context.optimizer, context.scheduler)
        self._train_step = training.train_step
        # The patch of the save is never undone, because a save follows the end of training.
        patch_permanently(training, train_step=self._protected_step, save_checkpoint=self._protected_save)
        decide = functools.partial(self.hooks.decide_exit, training.checkpoint_and_decide_exit)
        self._loop_patch.enter_context(patched(training, checkpoint_and_decide_exit=decide))
        events.add_board_event(self.hooks.log_to_boards)

    def on_train_step_start(self, context: Any) -> None:
        self.hooks.on_train_step_start(context)

    def on_train_step_end(self, context: Any) -> None:
        self.hooks.on_train_step_end(context)

    def on_log(self, context: Any) -> None:
        context.log_fragments.append(self.hooks.monitoring.log_fragment())

    def on_tensorboard_log(self, context: Any) -> None:
        self.hooks.log_to_boards()

    def on_train_end(self, context: Any) -> None:
        patch_permanently(training, train_step=self._train_step)
        self._loop_patch.close()
        self.hooks.end()

    def _protected_load(
        self, load: Callable[..., Any], chunks: Sequence[Any], optimizer: Any, scheduler: Any, **options: Any
    ) -> Any:
        bound = functools.partial(load, chunks, optimizer, scheduler, **options)
        is_elsewhere = "load_dir" in options or options.get("load_arg", "load") != "load"
        return self.hooks.load(bound, chunks, optimizer, scheduler, is_elsewhere=is_elsewhere)

    def _protected_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.hooks.train_step(self._train_step, _TRAIN_STEP_SIGNATURE.bind(*args, **kwargs))
        except StopError:
            return state.result_of_a_stop(EXIT_STOPPED)

    def _protected_save(self, *args: Any, **kwargs: Any) -> Any:
        call = _SAVE_SIGNATURE.bind(*args, **kwargs)
        is_regular = not any(map(call.arguments.get, ("non_persistent_ckpt", "release", "save")))
        write = functools.partial(self._trainer.storage.write, call)
        return self.hooks.save(call.arguments["iteration"], write, is_regular=is_regular)
