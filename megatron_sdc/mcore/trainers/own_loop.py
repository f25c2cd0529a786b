"""A training loop of the user's own, on megatron-core alone."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from megatron_sdc.config import SDCConfig
from megatron_sdc.core.monitoring import Figures
from megatron_sdc.errors import SDCError, SDCStop
from megatron_sdc.mcore.callbacks import make_callbacks
from megatron_sdc.mcore.data_parallel.base import unwrapped
from megatron_sdc.mcore.hooks import StopError, TrainerHooks
from megatron_sdc.mcore.models.stage import groups_of
from megatron_sdc.mcore.startup import world_group
from megatron_sdc.mcore.trainers.base import Settings, Trainer

_NEEDED = ("forward_step_func", "data_iterator", "num_microbatches", "seq_length", "micro_batch_size")

type StepValues = tuple[list[Any], bool, float | None]
"""These are the fields of `StepResult`."""


class OwnLoop(Trainer):
    """Plays the trainer's part for a loop that has none: it counts the steps and runs each one."""

    def __init__(self, chunks: Sequence[Any], optimizer: Any, steps_done: int) -> None:
        self.chunks = chunks
        self.optimizer = optimizer
        self.arguments: dict[str, Any] = {}
        """The arguments of the present step's schedule."""
        self._steps = steps_done
        self._samples = 0

    @property
    def settings(self) -> Any:
        configs = self.optimizer.config, getattr(self.chunks[0], "ddp_config", None), self.chunks[0].config
        return Settings(types.SimpleNamespace(**self.arguments), *configs)

    def steps_done(self) -> int:
        return self._steps

    def consumed_samples(self) -> int:
        """Returns the number of samples in the steps that this launch has completed."""
        return self._samples

    def microbatches(self) -> int:
        return int(self.arguments["num_microbatches"])

    def warm_up_steps(self, scheduler: Any) -> int:
        return 0

    def figures(self, result: StepValues) -> Figures:
        return None, result[2]

    def has_failed(self, result: StepValues) -> bool:
        return False

    def count_step(self) -> None:
        replicas = groups_of(unwrapped(self.chunks[0])).dp.size()
        self._samples += self.microbatches() * self.arguments["micro_batch_size"] * replicas
        self._steps += 1

    def train_step(self, forward_backward_func: Callable[..., Any]) -> StepValues:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = forward_backward_func(**self.arguments)
        is_applied, gradient_norm, _ = self.optimizer.step()
        return losses, bool(is_applied), gradient_norm


class LoopProtection:
    """Calls `TrainerHooks` from the events that `LoopDriver` triggers, and runs its steps."""

    def __init__(self, config: SDCConfig, trainer: OwnLoop) -> None:
        self._trainer = trainer
        self.hooks = TrainerHooks(config, trainer)
        self.is_running = False
        """Whether the first step has started, and the loop is not yet closed or stopped."""

    def on_setup_start(self, context: Any) -> None:
        self.hooks.set_up()

    def on_train_start(self, context: Any) -> None:
        self.hooks.start(context.model, context.optimizer, None)
        self.is_running = True

    def on_train_step_start(self, context: Any) -> None:
        if self.is_running:
            self.hooks.on_train_step_start(context)

    def on_train_end(self, context: Any) -> None:
        if self.is_running:
            self.is_running = False
            self.hooks.end()
            self.hooks.watches.close()

    def train_step(self, schedule: Callable[..., Any]) -> StepValues:
        """Runs one step under the checks. Raises StopError on every rank if training must stop."""
        train_step = self._trainer.train_step
        values: StepValues = self.hooks.train_step(train_step, inspect.signature(train_step).bind(schedule))
        return values

    def check_before_save(self) -> bool:
        """Returns whether the weights and the optimizer state are intact, or have been repaired."""
        # With an overlapped gather, the replicas' weights are stale until the next forward.
        if self._trainer.chunks[0].ddp_config.overlap_param_gather:
            self.hooks.model.data_parallel.gather_weights_again()
        return self.hooks.manager.check_before_save(self._trainer.steps_done())

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        self.hooks.manager.rollback.wait_for_copies()
        yield
        self.hooks.manager.rollback.commit()


class LoopDriver:
    """Does the work of `SDCLoop`: it runs the steps, and triggers the events that a trainer would.

    The callbacks start with the first step, whose arguments tell the size of the work.
    """

    def __init__(self, config: SDCConfig, chunks: Sequence[Any], optimizer: Any, steps_done: int) -> None:
        if config.update_rule == "published":
            raise SDCError(
                'update_rule "published" needs the length of the warm-up, which only a trainer knows'
            )
        self._trainer = trainer = OwnLoop(chunks, optimizer, steps_done)
        self._callbacks = make_callbacks(config, trainer, lambda: LoopProtection(config, trainer))
        self._has_begun = False

    def step(self, schedule: Callable[..., Any], arguments: dict[str, Any]) -> StepValues:
        trainer = self._trainer
        _require_trainable(arguments, trainer.chunks[0].config)
        trainer.arguments = {"model": trainer.chunks, "forward_only": False} | arguments
        if not self._has_begun:
            self._has_begun = True
            context = types.SimpleNamespace(model=trainer.chunks, optimizer=trainer.optimizer)
            for event in ("on_setup_start", "on_data_init_start", "on_train_start"):
                self._callbacks.trigger(event, context)
        self._callbacks.trigger("on_train_step_start")
        protection = self._running_protection()
        try:
            values = protection.train_step(schedule) if protection else trainer.train_step(schedule)
        except StopError:
            self._stop()
        trainer.count_step()
        return values

    def check_before_save(self) -> None:
        protection = self._running_protection()
        if protection and not protection.check_before_save():
            self._stop()

    def changing_state(self) -> contextlib.AbstractContextManager[None]:
        protection = self._running_protection()
        return protection.changing_state() if protection else contextlib.nullcontext()

    def close(self) -> None:
        self._callbacks.trigger("on_train_end")

    def _running_protection(self) -> LoopProtection | None:
        protection = self._callbacks.protection
        return protection if protection and protection.is_running else None

    def _stop(self) -> NoReturn:
        self.close()
        # The launcher kills the other ranks as soon as one exits, perhaps before rank 0 has written.
        world_group().gather(None)
        raise SDCStop from None


def _require_trainable(arguments: dict[str, Any], model_config: Any) -> None:
    """Raises SDCError unless the schedule, with these arguments, would leave gradients fit for an update."""
    if missing := [name for name in _NEEDED if name not in arguments]:
        raise SDCError(f"step needs {missing[0]}=, as Megatron's schedule does")
    if arguments.get("forward_only"):
        raise SDCError("step trains; for forward_only=True, call the schedule itself")
    if not model_config.finalize_model_grads_func:
        raise SDCError(
            "step needs the model config's finalize_model_grads_func, or no gradient would be reduced"
        )
    if model_config.fp16 and not model_config.grad_scale_func:
        raise SDCError(
            "in FP16, step needs the model config's grad_scale_func: set it to optimizer.scale_loss"
        )
