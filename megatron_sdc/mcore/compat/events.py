"""The events of 0.21's callbacks, on releases that lack some (0.20) or have no callbacks at all (0.19)."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from megatron.training import ft_integration, get_args, training

from megatron_sdc.mcore.compat import has_run_config
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.trainers.base import extending_log_line

HAS_CALLBACKS = hasattr(training, "normalize_callbacks")
_LOG_SIGNATURE = inspect.signature(training.training_log)


class StandIn:
    """As much of Megatron's `CallbackManager` as this package and its demo use."""

    def __init__(self) -> None:
        self.callback_context = types.SimpleNamespace(model=None, optimizer=None, scheduler=None)
        self._callbacks: list[object] = []

    def add(self, callback: object) -> None:
        self._callbacks += callback if isinstance(callback, list) else [callback]

    def register(self, event: str, function: Callable[[Any], None]) -> None:
        self.add(types.SimpleNamespace(**{event: function}))

    def trigger(self, event: str) -> None:
        for callback in self._callbacks:
            if function := getattr(callback, event, None):
                function(self.callback_context)


def for_each_run(attach: Callable[[Any], None]) -> None:
    """`attach` is given the run's manager as its set-up begins, to add callbacks after the script's own."""
    if not HAS_CALLBACKS:
        _stand_in().register("on_setup_start", lambda context: attach(_stand_in()))
        return
    # A script has imported `pretrain` by name before it calls install(), so that cannot be wrapped.
    # `pretrain` looks this function up when it is called.
    normalize_callbacks = training.normalize_callbacks

    def with_ours(callbacks: Any) -> Any:
        manager = normalize_callbacks(callbacks)
        if not hasattr(manager, "has_megatron_sdc"):
            manager.has_megatron_sdc = True
            manager.register("on_setup_start", lambda context: attach(manager))
        return manager

    training.normalize_callbacks = with_ours


def options_for_pretrain(callbacks: Sequence[object]) -> dict[str, Any]:
    """What to pass to `pretrain`, so that these callbacks are called."""
    if HAS_CALLBACKS:
        return {"callbacks": list(callbacks)}
    _stand_in().add(list(callbacks))
    return {}


def add_board_event(on_tensorboard_log: Callable[[], None]) -> None:
    """Megatron has this event since 0.21."""
    if has_run_config():
        return
    training_log = training.training_log

    def with_boards(*args: Any, **kwargs: Any) -> Any:
        step = _LOG_SIGNATURE.bind(*args, **kwargs).arguments["iteration"]
        if step % get_args().tensorboard_log_interval == 0:
            on_tensorboard_log()
        return training_log(*args, **kwargs)

    training.training_log = with_boards


@functools.cache
def _stand_in() -> StandIn:
    manager = StandIn()
    training.setup_model_and_optimizer = functools.partial(
        _set_up, manager, training.setup_model_and_optimizer
    )
    training.train = functools.partial(_train, manager, training.train)
    return manager


def _set_up(manager: StandIn, set_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    context = manager.callback_context
    manager.trigger("on_setup_start")
    built = context.model, context.optimizer, context.scheduler = set_up(*args, **kwargs)
    manager.trigger("on_data_init_start")
    return built


def _train(manager: StandIn, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    context = manager.callback_context
    manager.trigger("on_train_start")
    train_step, training_log = training.train_step, training.training_log

    def noting_losses(*args: Any, **kwargs: Any) -> Any:
        result = train_step(*args, **kwargs)
        context.loss_dict = result[0]
        return result

    def fragment() -> str:
        context.log_fragments = []
        manager.trigger("on_log")
        return "".join(context.log_fragments)

    def and_then(function: Callable[..., None], event: str, **only_with: object) -> Callable[..., None]:
        def call(**options: Any) -> None:
            function(**options)
            if only_with.items() <= options.items():
                manager.trigger(event)

        return call

    # The loop makes these calls just where later releases have their events.
    around_a_step = {
        "on_training_step_start": and_then(ft_integration.on_training_step_start, "on_train_step_start"),
        "on_training_step_end": and_then(ft_integration.on_training_step_end, "on_train_step_end"),
    }
    in_the_loop = {
        "train_step": noting_losses,
        "training_log": extending_log_line(training_log, training, fragment),
        "maybe_finalize_async_save": and_then(
            training.maybe_finalize_async_save, "on_train_end", terminate=True
        ),
    }
    with patched(ft_integration, **around_a_step), patched(training, **in_the_loop):
        return train(*args, **kwargs)
