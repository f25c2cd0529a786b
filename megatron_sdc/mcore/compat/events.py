"""The events of 0.21's callbacks, on releases that lack some (0.20) or have no callbacks at all (0.19)."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from megatron.training import ft_integration, get_args, training

from megatron_sdc.mcore.compat import has_run_config
from megatron_sdc.mcore.patch import extending_log_line, patch_permanently, patched

HAS_CALLBACKS = hasattr(training, "normalize_callbacks")
_LOG_SIGNATURE = inspect.signature(training.training_log)


class StandIn:
    """Stands in for as much of Megatron's `CallbackManager` as this package and its demo use."""

    def __init__(self) -> None:
        self.callback_context = types.SimpleNamespace(model=None, optimizer=None, scheduler=None)
        self._callbacks: list[object] = []

    def add(self, callbacks: Sequence[object]) -> None:
        self._callbacks += callbacks

    def register(self, event: str, function: Callable[[Any], None]) -> None:
        self.add([types.SimpleNamespace(**{event: function})])

    def trigger(self, event: str) -> None:
        for callback in self._callbacks:
            if function := getattr(callback, event, None):
                function(self.callback_context)


def options_for_pretrain(callbacks: Sequence[object]) -> dict[str, Any]:
    """Returns the keyword arguments with which `pretrain` calls these callbacks."""
    if HAS_CALLBACKS:
        return {"callbacks": list(callbacks)}
    stand_in().add(callbacks)
    return {}


def add_board_event(on_tensorboard_log: Callable[[], None]) -> None:
    """Has the function called when Megatron logs to TensorBoard. Since 0.21 Megatron does that itself."""
    if has_run_config():
        return
    training_log = training.training_log

    def with_boards(*args: Any, **kwargs: Any) -> Any:
        step = _LOG_SIGNATURE.bind(*args, **kwargs).arguments["iteration"]
        if step % get_args().tensorboard_log_interval == 0:
            on_tensorboard_log()
        return training_log(*args, **kwargs)

    patch_permanently(training, training_log=with_boards)


@functools.cache
def stand_in() -> StandIn:
    """Returns the callback manager of a release that has none. The first call patches the events in."""
    manager = StandIn()
    patch_permanently(
        training,
        setup_model_and_optimizer=functools.partial(_set_up, manager, training.setup_model_and_optimizer),
        train=functools.partial(_train, manager, training.train),
    )
    return manager


def _set_up(manager: StandIn, set_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    context = manager.callback_context
    manager.trigger("on_setup_start")
    built = set_up(*args, **kwargs)
    context.model, context.optimizer, context.scheduler = built
    manager.trigger("on_data_init_start")
    return built


def _train(manager: StandIn, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    context = manager.callback_context
    manager.trigger("on_train_start")
    train_step = training.train_step

    def noting_losses(*args: Any, **kwargs: Any) -> Any:
        result = train_step(*args, **kwargs)
        context.loss_dict = result[0]
        return result

    def fragment() -> str:
        context.log_fragments = []
        manager.trigger("on_log")
        return "".join(context.log_fragments)

    def and_then(function: Callable[..., None], event: str, **only_with: object) -> Callable[..., None]:
        """Wraps `function`, so that the event follows each call that has the options in `only_with`."""

        def call(**options: Any) -> None:
            function(**options)
            if only_with.items() <= options.items():
                manager.trigger(event)

        return call

    # The loop makes these calls just where later releases have their events.
    with (
        patched(
            ft_integration,
            on_training_step_start=and_then(ft_integration.on_training_step_start, "on_train_step_start"),
            on_training_step_end=and_then(ft_integration.on_training_step_end, "on_train_step_end"),
        ),
        patched(
            training,
            train_step=noting_losses,
            training_log=extending_log_line(training.training_log, training, fragment),
            maybe_finalize_async_save=and_then(
                training.maybe_finalize_async_save, "on_train_end", terminate=True
            ),
        ),
    ):
        return train(*args, **kwargs)
