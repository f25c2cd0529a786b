"""The Python API: protection as a callback of `pretrain`, and for a training loop of the user's own.

The imports of `mcore` are inside the methods, so that importing the package needs neither torch nor Megatron.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from megatron_sdc.config import SDCConfig
from megatron_sdc.errors import SDCError, exit_with

if TYPE_CHECKING:
    from typing_extensions import Self

    from megatron_sdc.mcore.callbacks import RunCallbacks
    from megatron_sdc.mcore.trainers.base import Trainer
    from megatron_sdc.mcore.trainers.bridge import Bridge, BridgeProtection
    from megatron_sdc.mcore.trainers.own_loop import LoopDriver

Protection = TypeVar("Protection")


class SDCCallback:
    """Protects a run of Megatron-Bridge's or Megatron-LM's `pretrain`. The trainer calls its methods.

    Pass it last in `pretrain(..., callbacks=[...])`. For Megatron-Bridge, make it after importing that.
    """

    _latest_run: ClassVar[object] = None

    def __init__(self, config: SDCConfig | None = None) -> None:
        self._config = SDCConfig() if config is None else _require_config(config)
        self._callbacks: RunCallbacks[object] | None = None
        self._bridge_protection: BridgeProtection | None = None
        if "megatron.bridge" in sys.modules:
            from megatron_sdc.mcore.compat import check_bridge

            check_bridge()
            from megatron_sdc.mcore.trainers.bridge import wrap_pretrain

            wrap_pretrain(self.on_train_start, self._around_bridge_setup, self._around_bridge_train)

    def on_setup_start(self, context: Any) -> None:
        """Begins a run of Megatron-LM. Megatron-Bridge has no such event."""
        from megatron_sdc.mcore.compat import check_megatron

        try:
            check_megatron()
        except SDCError as error:
            exit_with(error)
        from megatron_sdc.mcore.trainers.megatron_lm import MegatronLM, ProtectionCallback

        trainer = MegatronLM()
        if self._config.enabled and getattr(trainer.settings, "sdc", False):
            exit_with("--sdc and SDCCallback would both protect this run; leave one of them out")
        self._begin_run(context, trainer, lambda: ProtectionCallback(self._config))
        self._trigger("on_setup_start", context)

    def on_train_start(self, context: Any) -> None:
        if self._callbacks is None:
            exit_with(
                "SDCCallback was not called during the set-up, so it cannot protect this run. "
                "Import megatron.bridge before you make it, and pass it to pretrain or finetune"
            )
        # This class has no method for that event, because Bridge refuses `num_epochs` beside one that has.
        self._trigger("on_data_init_start", context)
        self._trigger("on_train_start", context)

    def on_train_step_start(self, context: Any) -> None:
        self._trigger("on_train_step_start", context)

    def on_train_step_end(self, context: Any) -> None:
        self._trigger("on_train_step_end", context)

    def on_log(self, context: Any) -> None:
        self._trigger("on_log", context)

    def on_tensorboard_log(self, context: Any) -> None:
        self._trigger("on_tensorboard_log", context)

    def on_train_end(self, context: Any) -> None:
        self._trigger("on_train_end", context)

    def _around_bridge_setup(self, trainer: "Bridge", setup: Callable[[], Any]) -> Any:
        from megatron_sdc.mcore.trainers.bridge import BridgeProtection

        protection = self._begin_run(trainer.state, trainer, lambda: BridgeProtection(self._config, trainer))
        self._bridge_protection = protection
        return protection.around_setup(setup) if protection else setup()

    def _around_bridge_train(self, train: Callable[[], Any]) -> Any:
        return self._bridge_protection.around_train(train) if self._bridge_protection else train()

    def _begin_run(
        self, run: object, trainer: "Trainer", make_protection: Callable[[], Protection]
    ) -> Protection | None:
        """Makes the callbacks of the run that `run` identifies, and returns its protection if it has any."""
        from megatron_sdc.mcore.callbacks import make_callbacks

        if SDCCallback._latest_run is run:
            exit_with("pretrain was given two SDCCallbacks; one is enough")
        SDCCallback._latest_run = run
        callbacks = make_callbacks(self._config, trainer, make_protection)
        self._callbacks = callbacks
        return callbacks.protection

    def _trigger(self, event: str, context: Any) -> None:
        if self._callbacks:
            self._callbacks.trigger(event, context)


class StepResult(NamedTuple):
    """What `SDCLoop.step` returns."""

    losses: list[Any]
    """These are the values that Megatron's schedule returns."""
    is_applied: bool
    """It is False for a skipped step, as after an FP16 overflow. Step the scheduler only if it is True."""
    gradient_norm: float | None


class SDCLoop:
    """Takes the place of a loop's forward, backward and update. All ranks make each call together.

    `model` is Megatron's `DistributedDataParallel`, or a list of them. After a resume, `steps_done` is the
    checkpoint's step. When training must stop, a call raises `SDCStop` on every rank.
    """

    def __init__(self, config: SDCConfig, model: Any, optimizer: Any, *, steps_done: int = 0) -> None:
        from megatron_sdc.mcore.compat import check_megatron

        _require_config(config)
        if type(steps_done) is not int or steps_done < 0:
            raise SDCError(f"steps_done must be a whole number of steps, not {steps_done!r}")
        check_megatron(with_trainer=False)
        from megatron_sdc.mcore.trainers.own_loop import LoopDriver

        chunks = list(model) if isinstance(model, list | tuple) else [model]
        if not (chunks and all(hasattr(chunk, "zero_grad_buffer") for chunk in chunks)):
            raise SDCError("SDCLoop needs the model wrapped in Megatron's DistributedDataParallel")
        if not hasattr(optimizer, "step_with_ready_grads"):
            raise SDCError(f"SDCLoop needs one of Megatron's optimizers, not {type(optimizer).__name__}")
        self._driver: LoopDriver | None = LoopDriver(config, chunks, optimizer, steps_done)

    def step(self, forward_backward_func: Callable[..., Any], **arguments: Any) -> StepResult:
        """Zeroes the gradients, calls Megatron's schedule with these arguments, and updates the weights."""
        return StepResult(*self._open_driver().step(forward_backward_func, arguments))

    def check_before_save(self) -> None:
        """Compares the weights and verifies the optimizer state. Damage is repaired, or raises `SDCStop`."""
        self._open_driver().check_before_save()

    def changing_state(self) -> AbstractContextManager[None]:
        """Returns a context for code that changes the weights or the optimizer state between steps.

        Loading and moving them count as changes.
        """
        return self._open_driver().changing_state()

    def close(self) -> None:
        """Writes the summary, and takes the hooks off."""
        if driver := self._driver:
            self._driver = None
            driver.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        # A summary would make a run that has crashed look finished.
        if kind is None or issubclass(kind, SystemExit):
            self.close()

    def _open_driver(self) -> "LoopDriver":
        if not self._driver:
            raise SDCError("this SDCLoop is closed")
        return self._driver


def _require_config(config: object) -> SDCConfig:
    if not isinstance(config, SDCConfig):
        raise SDCError(f"config must be an SDCConfig, not {type(config).__name__}")
    return config
