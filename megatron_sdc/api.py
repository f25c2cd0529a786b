"""Protection as a callback, for Megatron-Bridge's `pretrain` and for Megatron-LM's."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from megatron_sdc.config import SDCConfig, require_config
from megatron_sdc.errors import SDCError, exit_with


class SDCCallback:
    """Pass it in `pretrain(..., callbacks=[...])`, last. For Megatron-Bridge, make it after importing that.

    Its methods are for the trainer to call.
    """

    _latest_run: ClassVar[object] = None

    def __init__(self, config: SDCConfig | None = None) -> None:
        self._config = SDCConfig() if config is None else require_config(config)
        self._parts: list[Any] | None = None
        if "megatron.bridge" in sys.modules:
            from megatron_sdc.mcore.compat import check_bridge

            check_bridge()
            from megatron_sdc.mcore.trainers.bridge import wrap_pretrain

            wrap_pretrain(self.on_train_start, self._around_bridges_setup, self._around_bridges_loop)

    def on_setup_start(self, context: Any) -> None:
        """Only Megatron-LM has this event."""
        from megatron_sdc.mcore.compat import check_megatron

        try:
            check_megatron()
        except SDCError as error:
            exit_with(error)
        from megatron_sdc.mcore.trainers.megatron_lm import MegatronLM, ProtectionCallback

        host = MegatronLM()
        if self._config.enabled and getattr(host.settings, "sdc", False):
            exit_with("--sdc and SDCCallback would both protect this run; leave one of them out")
        self._begin(context, host, lambda: ProtectionCallback(self._config))
        self._tell("on_setup_start", context)

    def on_train_start(self, context: Any) -> None:
        if self._parts is None:
            exit_with(
                "SDCCallback was not called during the set-up, so it cannot protect this run. "
                "Import megatron.bridge before you make it, and pass it to pretrain or finetune"
            )
        # Not at that event itself: Bridge refuses `num_epochs` beside a callback that has it.
        self._tell("on_data_init_start", context)
        self._tell("on_train_start", context)

    def on_train_step_start(self, context: Any) -> None:
        self._tell("on_train_step_start", context)

    def on_train_step_end(self, context: Any) -> None:
        self._tell("on_train_step_end", context)

    def on_log(self, context: Any) -> None:
        self._tell("on_log", context)

    def on_tensorboard_log(self, context: Any) -> None:
        self._tell("on_tensorboard_log", context)

    def on_train_end(self, context: Any) -> None:
        self._tell("on_train_end", context)

    def _around_bridges_setup(self, host: Any, setup: Callable[[], Any]) -> Any:
        from megatron_sdc.mcore.trainers.bridge import BridgeProtection

        parts = self._begin(host.state, host, lambda: BridgeProtection(self._config, host))
        return parts[-1].around_setup(setup) if self._config.enabled else setup()

    def _around_bridges_loop(self, train: Callable[[], Any]) -> Any:
        return self._parts[-1].around_train(train) if self._parts and self._config.enabled else train()

    def _begin(self, run: object, host: Any, protection: Callable[[], Any]) -> list[Any]:
        from megatron_sdc.lab.faults.callback import InjectionCallback
        from megatron_sdc.mcore.hooks import sdc_folder

        if SDCCallback._latest_run is run:
            exit_with("pretrain was given two SDCCallbacks; one is enough")
        SDCCallback._latest_run = run
        self._parts, config = [], self._config
        if config.inject:
            folder = sdc_folder(config, host.settings.save)
            self._parts.append(InjectionCallback(config.inject, folder, host.steps_done))
        if config.enabled:
            self._parts.append(protection())
        return self._parts

    def _tell(self, event: str, context: Any) -> None:
        for part in self._parts or ():
            if method := getattr(part, event, None):
                method(context)


if TYPE_CHECKING:
    from megatron_sdc.mcore.trainers.own_loop import LoopProtection


class StepResult(NamedTuple):
    losses: list[Any]
    """What Megatron's schedule returns."""
    is_applied: bool
    """False for a step that was skipped, as after an FP16 overflow. Step the scheduler only if it is True."""
    gradient_norm: float | None


class SDCLoop:
    """Takes the place of a loop's forward, backward and update. All ranks make each call together.

    `model` is Megatron's `DistributedDataParallel`, or a list of them. After a resume, `steps_done` is the
    checkpoint's step. When training must stop, a call raises `SDCStop` on every rank.
    """

    def __init__(self, config: SDCConfig, model: Any, optimizer: Any, *, steps_done: int = 0) -> None:
        from megatron_sdc.mcore.compat import check_megatron

        require_config(config)
        if type(steps_done) is not int or steps_done < 0:
            raise SDCError(f"steps_done must be a whole number of steps, not {steps_done!r}")
        check_megatron(with_trainer=False)
        from megatron_sdc.mcore.trainers.own_loop import LoopProtection

        chunks = list(model) if isinstance(model, list | tuple) else [model]
        if not (chunks and all(hasattr(chunk, "zero_grad_buffer") for chunk in chunks)):
            raise SDCError("SDCLoop needs the model wrapped in Megatron's DistributedDataParallel")
        if not hasattr(optimizer, "step_with_ready_grads"):
            raise SDCError(f"SDCLoop needs one of Megatron's optimizers, not {type(optimizer).__name__}")
        self._protection: LoopProtection | None = LoopProtection(config, chunks, optimizer, steps_done)

    def step(self, forward_backward_func: Callable[..., Any], **arguments: Any) -> StepResult:
        """Zero the gradients, call Megatron's schedule with these arguments, and update the weights."""
        return StepResult(*self._open().step(forward_backward_func, arguments))

    def check_before_save(self) -> None:
        """Compare the weights and verify the optimizer's state. Damage is repaired, or raises `SDCStop`."""
        self._open().check_state()

    def changing_state(self) -> AbstractContextManager[None]:
        """Between steps, around code that loads, moves or changes the weights or the optimizer's state."""
        return self._open().changing_state()

    def close(self) -> None:
        """Write the summary, and take the hooks off."""
        if protection := self._protection:
            self._protection = None
            protection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        # A summary would make a run that has crashed look finished.
        if kind is None or issubclass(kind, SystemExit):
            self.close()

    def _open(self) -> "LoopProtection":
        if not self._protection:
            raise SDCError("this SDCLoop is closed")
        return self._protection
