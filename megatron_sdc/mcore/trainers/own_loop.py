"""A training loop of the user's own, on megatron-core alone."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from megatron.core.utils import unwrap_model

from megatron_sdc.config import SDCConfig
from megatron_sdc.errors import SDCError, SDCStop
from megatron_sdc.lab.faults.callback import InjectionCallback
from megatron_sdc.mcore.hooks import StopError, TrainerHooks, sdc_folder
from megatron_sdc.mcore.trainers.base import Settings, Trainer

_NEEDED = ("forward_step_func", "data_iterator", "num_microbatches", "seq_length", "micro_batch_size")


class OwnLoop(Trainer):
    def __init__(self, chunks: Sequence[Any], optimizer: Any, steps_done: int) -> None:
        self.chunks, self.optimizer, self.steps = chunks, optimizer, steps_done
        self.arguments: dict[str, Any] = {}
        """Those of the step's schedule."""
        self._samples = 0

    @property
    def settings(self) -> Any:
        configs = self.optimizer.config, getattr(self.chunks[0], "ddp_config", None), self.chunks[0].config
        return Settings(types.SimpleNamespace(**self.arguments), *configs)

    def steps_done(self) -> int:
        return self.steps

    def consumed_samples(self) -> int:
        """Since this launch began."""
        return self._samples

    def microbatches(self) -> int:
        return int(self.arguments["num_microbatches"])

    def warm_up_steps(self, scheduler: Any) -> int:
        return 0

    def count_step(self) -> None:
        replicas = unwrap_model(self.chunks[0]).pg_collection.dp.size()
        self._samples += self.microbatches() * self.arguments["micro_batch_size"] * replicas
        self.steps += 1

    def train_step(self, forward_backward_func: Callable[..., Any]) -> tuple[Any, ...]:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = forward_backward_func(**self.arguments)
        is_applied, gradient_norm, _ = self.optimizer.step()
        return losses, bool(is_applied), gradient_norm


class LoopProtection(TrainerHooks):
    """It starts with the first step, whose arguments tell the size of the work."""

    _host: OwnLoop

    def __init__(self, config: SDCConfig, chunks: Sequence[Any], optimizer: Any, steps_done: int) -> None:
        if config.update_rule == "published":
            raise SDCError(
                'update_rule "published" needs the length of the warm-up, which only a trainer knows'
            )
        super().__init__(config, OwnLoop(chunks, optimizer, steps_done))
        self._injection = InjectionCallback(config.inject, sdc_folder(config, None), self._host.steps_done)
        self._has_begun = self._is_checking = False

    def step(self, schedule: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, ...]:
        host = self._host
        if missing := [name for name in _NEEDED if name not in arguments]:
            raise SDCError(f"step needs {missing[0]}=, as Megatron's schedule does")
        if arguments.get("forward_only"):
            raise SDCError("step trains; for forward_only=True, call the schedule itself")
        config = host.chunks[0].config
        if not config.finalize_model_grads_func:
            raise SDCError(
                "step needs the model config's finalize_model_grads_func, or no gradient would be reduced"
            )
        if config.fp16 and not config.grad_scale_func:
            raise SDCError(
                "in FP16, step needs the model config's grad_scale_func: set it to optimizer.scale_loss"
            )
        host.arguments = {"model": host.chunks, "forward_only": False} | arguments
        if not self._has_begun:
            self._begin()
        self._injection.on_train_step_start(None)
        if self._is_checking:
            self.on_train_step_start(None)
            try:
                result = self.train_step(host.train_step, inspect.signature(host.train_step).bind(schedule))
            except StopError:
                self._leave()
        else:
            result = host.train_step(schedule)
        host.count_step()
        return tuple(result)

    def check_state(self) -> None:
        if self._is_checking:
            # With an overlapped gather, the replicas' weights are stale until the next forward.
            if self._host.chunks[0].ddp_config.overlap_param_gather:
                self._job.buffers.gather_weights_again()
            if not self._manager.check_before_save(self._host.steps):
                self._leave()

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        if self._is_checking:
            self._manager.rollback.wait_for_copies()
        yield
        if self._is_checking:
            self._manager.rollback.commit()

    def close(self) -> None:
        self._injection.on_train_end(None)
        if self._is_checking:
            self._is_checking = False
            self.end()
            self._watches.close()

    def _begin(self) -> None:
        self._has_begun, host = True, self._host
        if self._config.enabled:
            self.set_up()
        if self._config.inject:
            self._injection.on_data_init_start(
                types.SimpleNamespace(model=host.chunks, optimizer=host.optimizer)
            )
        if self._config.enabled:
            self.start(host.chunks, host.optimizer, None)
            self._is_checking = True

    def _leave(self) -> NoReturn:
        self.close()
        self._world.gather(None)
        raise SDCStop from None
