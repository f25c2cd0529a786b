"""Megatron-Bridge's `pretrain`. Its first event comes after the load, so its set-up is wrapped."""

import functools
import importlib
import inspect
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from megatron.bridge.training import checkpointing
from megatron.bridge.training.callbacks import CallbackManager
from megatron.bridge.training.utils import train_utils

from megatron_sdc.config import SDCConfig
from megatron_sdc.errors import EXIT_STOPPED, SDCError, exit_with
from megatron_sdc.mcore.checkpoints.fingerprints import leave_out
from megatron_sdc.mcore.compat import bridge_caution
from megatron_sdc.mcore.hooks import StopError, TrainerHooks
from megatron_sdc.mcore.patch import extending_log_line, patch_permanently, patched
from megatron_sdc.mcore.startup import world_group
from megatron_sdc.mcore.trainers.base import Progress, Settings, Trainer, TrainerCheckpoints

_pretrain: Any = importlib.import_module("megatron.bridge.training.pretrain")
_setup: Any = importlib.import_module("megatron.bridge.training.setup")
_train: Any = importlib.import_module("megatron.bridge.training.train")
_TRAIN_STEP_SIGNATURE = inspect.signature(_train.train_step)
# It says skipped, no checkpoint, and exit. That is Bridge's own way out, which completes pending saves.
_RESULT_OF_A_STOP: tuple[Any, ...] = ({}, True, False, True, EXIT_STOPPED, None, None, None)
_UNSUPPORTED = {
    "dpo": "its step runs more than one model",
    "tensor_inspect": "it would record the replays along with the real pass",
}


def check_run(run: Any) -> None:
    """Raises SDCError if Bridge's `ConfigContainer` asks for a kind of training that cannot be protected."""
    for name, reason in _UNSUPPORTED.items():
        if (given := getattr(run, name, None)) and getattr(given, "enabled", True):
            raise SDCError(f"SDCCallback does not support cfg.{name}: {reason}")
    if any(kind.__name__ == "DistillationProvider" for kind in type(run.model).__mro__):
        raise SDCError("SDCCallback does not support distillation: its step runs more than one model")


def settings_of(run: Any) -> Settings:
    """Returns the sections of Bridge's `ConfigContainer` as one, like Megatron-LM's arguments."""
    restarts = types.SimpleNamespace(inprocess_restart=getattr(run.inprocess_restart, "enabled", False))
    return Settings(restarts, run.train, run.optimizer, run.ddp, run.dist, run.checkpoint, run.model)


class _Checkpoints(TrainerCheckpoints):
    loads_one_checkpoints_folder = True

    def __init__(self, state: Any) -> None:
        self._state = state
        self._parts: tuple[Any, ...] = ()
        self.has_stateful_loader = False

    def adopt(self, manager: Any) -> None:
        """Takes hold of Bridge's checkpoint manager, before its `save` is patched."""
        self._checkpoint_manager = manager
        self._save = manager.save

    def start(self, *model_optimizer_scheduler: Any) -> None:
        self._parts = model_optimizer_scheduler

    @property
    def settings(self) -> Any:
        return self._state.cfg.checkpoint

    @property
    def module(self) -> Any:
        return checkpointing

    def has_own_layout(self) -> bool:
        return bool(self.settings.custom_manager_class)

    def keeps_highest_steps(self) -> bool:
        return bool(self.settings.most_recent_k > -1)

    def saves_data_loader(self) -> bool:
        return self.has_stateful_loader

    def loading_step(self, step: int) -> AbstractContextManager[None]:
        return patched(checkpointing, _resolve_checkpoint_iteration=lambda *args, **kwargs: (step, False))

    def progress(self) -> Progress:
        state = self._state.train_state
        operations = state.floating_point_operations_so_far
        return Progress(counters=[(state, dict(vars(state)))], operations=operations)

    def write(self, request: Any, callbacks: Any, on_saved: Callable[[], None] | None) -> Any:
        """Has Bridge save, and calls `on_saved` and the user's callbacks once the save is complete."""

        def announce(context: Any) -> None:
            if on_saved:
                on_saved()
            if callbacks:
                context.user_state = callbacks.user_state
                callbacks.fire("on_checkpoint_save", context)

        # Ours goes first: the user's callback may copy the checkpoint away.
        with_ours = CallbackManager()
        with_ours.register("on_checkpoint_save", announce)
        return self._save(request, with_ours if on_saved else callbacks)

    def save_rescue(self, step: int, progress: Progress, on_saved: Callable[[], None] | None) -> None:
        request = checkpointing.CheckpointSaveContext(self._state, *self._parts, int(progress.operations))
        with patched(self.settings, async_save=False, save_retain_interval=None, most_recent_k=-1):
            self.write(request, None, on_saved)

    def finish_saves(self, *, terminate: bool = True) -> None:
        self._checkpoint_manager.finalize_async_saves(state=self._state, blocking=True, terminate=terminate)


class Bridge(Trainer):
    storage: _Checkpoints

    def __init__(self, state: Any) -> None:
        self.state = state
        self.storage = _Checkpoints(state)

    @property
    def settings(self) -> Any:
        return settings_of(self.state.cfg)

    def caution(self) -> str:
        return " ".join(filter(None, (super().caution(), bridge_caution())))

    def steps_done(self) -> int:
        return int(self.state.train_state.step)

    def consumed_samples(self) -> int:
        return int(self.state.train_state.consumed_train_samples)

    def statistics(self) -> tuple[object, tuple[str, ...]]:
        return self.state, tuple(name for name in vars(self.state) if name.startswith("_flops_"))

    def boards(self) -> tuple[Any, Any]:
        return self.state.tensorboard_logger, self.state.wandb_logger

    def monitor_client(self) -> Any:
        return self.state.rank_monitor_client

    @property
    def loop_settings(self) -> Any:
        return self.state.cfg.train

    def using_signal_handler(self, handler: object) -> AbstractContextManager[None]:
        return patched(self.state, _signal_handler=handler)


class BridgeProtection:
    """Calls `TrainerHooks` from Bridge's events, and from patches of its load, step and save."""

    def __init__(self, config: SDCConfig, trainer: Bridge) -> None:
        self._trainer = trainer
        self.hooks = TrainerHooks(config, trainer)
        self._is_set_up = False
        self._awaits_end = False
        try:
            check_run(trainer.state.cfg)
        except SDCError as error:
            exit_with(error)

    def around_setup(self, setup: Callable[[], Any]) -> Any:
        """Runs Bridge's set-up with its load and saves protected, and returns its result on all ranks."""
        # Bridge makes its checkpoint manager once the ranks have met, and before it builds the model.
        create = functools.partial(self._protected_checkpoint_manager, _setup.create_checkpoint_manager)
        load_base = functools.partial(self._protected_base_load, _setup._load_checkpoint_from_path)
        with patched(_setup, create_checkpoint_manager=create, _load_checkpoint_from_path=load_base):
            built = setup()
        if not self._is_set_up:
            exit_with(
                "this release of Megatron-Bridge is not supported: it loads without a checkpoint manager"
            )
        loader = getattr(built.train_data_iterator, "iterable", None)
        dataset = self._trainer.state.cfg.dataset
        is_stateful = bool(getattr(dataset, "dataloader_save", None)) or hasattr(loader, "save_state")
        self._trainer.storage.has_stateful_loader = any(world_group().gather(is_stateful).values())
        return built

    def around_train(self, train: Callable[[], Any]) -> Any:
        """Runs Bridge's loop with its step protected. The loop takes hold of it before its first event."""
        step = functools.partial(self._protected_step, _train.train_step)
        log = functools.partial(self._log, _train.training_log)
        leave = functools.partial(self._leave_loop, _train.tensor_inspect_end_if_enabled)
        decide = functools.partial(self.hooks.decide_exit, _train.checkpoint_and_decide_exit)
        try:
            with (
                patched(_train, train_step=step, training_log=log, tensor_inspect_end_if_enabled=leave),
                patched(_train, checkpoint_and_decide_exit=decide),
            ):
                return train()
        except SystemExit:
            # After an early exit, such as a stop, 0.6 fires no `on_train_end`.
            if self._awaits_end:
                self.on_train_end(None)
            raise

    def on_train_start(self, context: Any) -> None:
        self._note_what_is_saved(context.model)
        self._trainer.storage.start(context.model, context.optimizer, context.scheduler)
        self.hooks.start(context.model, context.optimizer, context.scheduler)

    def on_train_step_start(self, context: Any) -> None:
        self.hooks.on_train_step_start(context)

    def on_train_step_end(self, context: Any) -> None:
        self.hooks.on_train_step_end(context)

    def on_train_end(self, context: Any) -> None:
        self._awaits_end = False
        self.hooks.end()

    def _leave_loop(self, end_inspection: Callable[..., None], /, *args: Any) -> None:
        """Notes that the loop has ended in good order, on all ranks, with its saves complete."""
        end_inspection(*args)
        self._awaits_end = True

    def _protected_checkpoint_manager(self, create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.hooks.set_up()
        self._is_set_up = True
        manager = create(*args, **kwargs)
        self._trainer.storage.adopt(manager)
        load = functools.partial(self._protected_load, manager.load)
        patch_permanently(manager, load=load, save=self._protected_save)
        return manager

    def _protected_base_load(self, load: Callable[..., Any], /, **arguments: Any) -> Any:
        """Verifies PEFT's base model, which Bridge loads on every launch, before it adds the adapters."""
        with patched(self._trainer.storage.settings, load=None, ckpt_step=None):
            return self.hooks.load(functools.partial(load, **arguments), arguments["model"], None, None)

    def _protected_load(self, load: Callable[[Any], Any], request: Any) -> Any:
        run = self._trainer.state.cfg

        def load_adapters() -> Any:
            # If no checkpoint is safe, Bridge would load the base again, and miss the adapters in it.
            with patched(run.checkpoint, pretrained_checkpoint=None):
                result = load(request)
            run.checkpoint.finetune = not result[0]
            return result

        self._note_what_is_saved(request.model)
        parts = request.model, request.optimizer, request.opt_param_scheduler
        return self.hooks.load(load_adapters if run.peft else functools.partial(load, request), *parts)

    def _note_what_is_saved(self, chunks: Sequence[Any]) -> None:
        if self._trainer.state.cfg.peft:
            leave_out(p for chunk in chunks for p in chunk.parameters() if not p.requires_grad)

    def _protected_save(self, request: Any, callback_manager: Any = None) -> Any:
        write = functools.partial(self._trainer.storage.write, request, callback_manager)
        return self.hooks.save(self._trainer.steps_done(), write, is_regular=not request.non_persistent_ckpt)

    def _protected_step(self, train_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.hooks.train_step(train_step, _TRAIN_STEP_SIGNATURE.bind(*args, **kwargs))
        except StopError:
            return _RESULT_OF_A_STOP

    def _log(self, training_log: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.steps_done() % self._trainer.state.cfg.logger.tensorboard_log_interval == 0:
            self.hooks.log_to_boards()
        return extending_log_line(training_log, train_utils, self.hooks.monitoring.log_fragment)(
            *args, **kwargs
        )


def wrap_pretrain(
    on_train_start: Callable[[Any], None],
    around_setup: Callable[[Bridge, Callable[[], Any]], Any],
    around_train: Callable[[Callable[[], Any]], Any],
) -> None:
    """Has the two functions run Bridge's set-up and loop, in runs whose callbacks have `on_train_start`."""
    setup = _pretrain.setup
    train = _pretrain.train

    def is_ours(callbacks: Any) -> bool:
        return bool(callbacks and on_train_start in callbacks.list_callbacks("on_train_start"))

    @functools.wraps(setup)
    def setup_with_ours(state: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(setup, state, *args, **kwargs)
        return around_setup(Bridge(state), own) if is_ours(kwargs.get("callback_manager")) else own()

    @functools.wraps(train)
    def train_with_ours(*args: Any, **kwargs: Any) -> Any:
        own = functools.partial(train, *args, **kwargs)
        return around_train(own) if is_ours(kwargs.get("callback_manager")) else own()

    patch_permanently(_pretrain, setup=setup_with_ours, train=train_with_ours)
