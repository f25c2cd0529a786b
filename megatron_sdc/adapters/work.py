"""One call of Megatron's schedule, as `Work` that can be run again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.rerun_state_machine import get_rerun_state_machine
from torch import Tensor

from megatron_sdc.adapters.batches import StepBatches
from megatron_sdc.adapters.model import MegatronJob
from megatron_sdc.adapters.overrides import overridden
from megatron_sdc.errors import SDCError
from megatron_sdc.job import Observers, Tree


class MegatronWork:
    def __init__(self, job: MegatronJob, step: int, schedule: Callable[..., Any], arguments: dict[str, Any]):
        iterator = arguments["data_iterator"]
        iterator = iterator[0] if isinstance(iterator, list) else iterator
        if iterator is None:
            raise SDCError(
                "--sdc cannot repeat a step whose batches do not come from Megatron's data iterator"
            )
        self.step = step
        self.losses: list[Tensor] = []
        self._job = job
        self._schedule = schedule
        self._arguments = arguments
        self._batches = StepBatches(iterator)
        self._beginning = job.state()
        self._has_computed = False
        self._buffer_is_used = False
        self._result: Any = None
        self._validations: list[Callable[[], None]] = []

    def compute(self, observers: Observers) -> None:
        if self._buffer_is_used:
            self._job.clear_gradients()
        if self._has_computed:
            self._job.set_state(self._beginning)
            self._job.keep_gathered_weights()
            self._batches.rewind()
        self._has_computed = self._buffer_is_used = True
        with (
            self._job.watching_reduction(observers.before_reduction),
            _deferred_validations() as self._validations,
            contextlib.ExitStack() as first_microbatch,
        ):
            for observer in observers.first_microbatch:
                first_microbatch.enter_context(observer)
            self._result = self._run(self._batches, after_first_microbatch=first_microbatch.close)

    def recording(self, *, whole_step: bool) -> Tree:
        return {
            "state": self._beginning,
            "batches": self._batches.all() if whole_step else [self._batches.first()],
            "microbatches": self._arguments["num_microbatches"] if whole_step else 1,
        }

    def replay(self, recording: Tree) -> None:
        job, config = self._job, self._job.ddp.config
        if not self._has_computed:
            job.gather_weights()
        if self._buffer_is_used:
            job.clear_gradients()
        self._buffer_is_used = True
        scale = config.grad_scale_func or (lambda loss: loss)
        # The schedule divides the loss by its own number of microbatches. The gradient must be the one
        # that the whole step's division gives, bit for bit.
        divisor = self._arguments["num_microbatches"] // recording["microbatches"]
        quiet = overridden(
            config,
            grad_scale_func=scale if config.calculate_per_token_loss else lambda loss: scale(loss / divisor),
            finalize_model_grads_func=None,
            no_sync_func=None,
            grad_sync_func=None,
            param_sync_func=None,
            timers=None,
        )
        with job.replaying(recording["state"]), quiet, _deferred_validations():
            self._run(StepBatches(None, recording["batches"]), num_microbatches=recording["microbatches"])

    def keep(self) -> Any:
        """Hand the latest real pass to Megatron, as if it had been the only one."""
        for validate in self._validations:
            validate()
        return self._result

    def _run(
        self, batches: StepBatches, after_first_microbatch: Callable[[], None] = lambda: None, **changes: Any
    ) -> Any:
        self.losses = []
        microbatches = 0

        def forward_step(*args: Any, **kwargs: Any) -> Any:
            nonlocal microbatches
            microbatches += 1
            if microbatches == 2:
                after_first_microbatch()
            output, loss_function = self._arguments["forward_step_func"](*args, **kwargs)
            return output, loss_function and functools.partial(self._noting_loss, loss_function)

        changes |= {"forward_step_func": forward_step, "data_iterator": batches}
        return self._schedule(**self._arguments | changes)

    def _noting_loss(self, loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = loss_function(*args, **kwargs)
        self.losses.append(outputs[0].detach().clone())
        return outputs


@contextlib.contextmanager
def _deferred_validations() -> Iterator[list[Callable[[], None]]]:
    """Hold back what the pass tells Megatron's rerun state machine.

    That machine ends the job on a NaN that a recompute would remove, and it learns from every value it is
    shown. It therefore hears only of the pass that is kept.
    """
    machine = get_rerun_state_machine()
    validate_result = machine.validate_result
    held: list[Callable[[], None]] = []

    def hold(result: Any, *args: Any, **kwargs: Any) -> None:
        # The schedule goes on to divide the loss in place.
        value = result.detach().clone() if isinstance(result, Tensor) else result
        held.append(functools.partial(validate_result, value, *args, **kwargs))

    with overridden(machine, validate_result=hold):
        yield held
