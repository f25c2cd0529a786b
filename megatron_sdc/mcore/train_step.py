"""One call of Megatron's schedule, as `Work` that can be run again."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.rerun_state_machine import get_rerun_state_machine
from torch import Tensor

from megatron_sdc.errors import SDCError
from megatron_sdc.interfaces import MicrobatchContext, Observers, Tree
from megatron_sdc.mcore import te
from megatron_sdc.mcore.batches import StepBatches
from megatron_sdc.mcore.data_parallel.ddp import scratch_gradients, watching_reductions
from megatron_sdc.mcore.microbatches import following, replay_parts
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched

_IN_THE_SCHEDULE = (
    "finalize_model_grads_func",
    "no_sync_func",
    "grad_sync_func",
    "param_sync_func",
    "timers",
)
# Replicas may differ in these, as when each pads its batch to its own longest sample.
_SIZES = ("num_microbatches", "micro_batch_size", "seq_length", "decoder_seq_length")


class MegatronStep:
    def __init__(
        self, job: MegatronModel, step: int, schedule: Callable[..., Any], arguments: dict[str, Any]
    ):
        given = arguments["data_iterator"]
        # One for each chunk. Most ranks of a model-parallel job have none.
        iterators = given if isinstance(given, list) else [given]
        if iterators[0] is None and job.models[0].pre_process and job.groups.tp.rank() == 0:
            raise SDCError(
                "--sdc cannot repeat a step whose batches do not come from Megatron's data iterator"
            )
        self.step = step
        self.losses: list[Tensor] = []
        self._job = job
        self._schedule = schedule
        self._arguments = arguments
        self._batches = [None if iterator is None else StepBatches(iterator) for iterator in iterators]
        self._beginning = job.state(job.root)
        self._rewind_statistics = job.mark_statistics()
        self._first_parts: list[dict[str, Tree]] = []
        self._has_computed = False
        self._buffer_is_used = False
        self._result: list[Any] = []
        self._means: list[Tensor] = []
        self._validations: list[Callable[[], None]] = []

    def compute(self, observers: Observers) -> None:
        job = self._job
        self._use_buffer()
        with contextlib.ExitStack() as stack:
            if self._has_computed:
                self._rewind()
                stack.enter_context(patched(job.config, param_sync_func=None))
            self._has_computed = True
            stack.enter_context(watching_reductions(job, observers))
            self._validations = stack.enter_context(_deferred_validations())
            # In place: Megatron may already hold the list, if this redoes a step whose update was undone.
            self._result[:] = self._run(self._batches, observers, self._first_parts)
        self._first_parts = []

    def discard(self) -> None:
        self._job.set_state(self._job.root, self._beginning)
        self._rewind_statistics()
        self._validations = []

    def mean_losses(self) -> Tensor:
        nothing = torch.zeros(0, dtype=torch.float64, device=self._job.device)
        return torch.stack(self._means) if self._means else nothing

    def samples(self, microbatches: Sequence[int]) -> list[int]:
        size, replicas = self._arguments["micro_batch_size"], self._job.groups.dp
        first = self._job.host.consumed_samples() + size * replicas.rank()
        indexes = microbatches or range(self._arguments["num_microbatches"])
        return [first + index * size * replicas.size() + row for index in indexes for row in range(size)]

    def first_microbatch(self) -> Tree:
        job, parts = self._job, [dict[str, Tree]() for _ in self._job.chunks]
        parts[0]["microbatches"] = self._arguments["num_microbatches"]
        if job.records_microbatch:
            self._first_parts = parts
            return parts
        if self._has_computed:
            self._rewind()
        parts[0]["state"] = job.state(job.models[0])
        if self._batches[0] is not None:
            parts[0]["batches"] = [self._batches[0].first()]
        return parts

    def replay_microbatch(self, recording: Tree, window: MicrobatchContext) -> None:
        job = self._job
        with contextlib.ExitStack() as stack:
            if job.records_microbatch:
                stack.enter_context(scratch_gradients(job.root, job.layers))
            else:
                if not self._has_computed:
                    job.buffers.gather_weights()
                self._use_buffer()
            stack.enter_context(self._replaying())
            stack.enter_context(te.replaying(job.root))
            forward_step = self._arguments["forward_step_func"]
            replay_parts(job, recording, window, forward_step, recording[0]["microbatches"])

    def whole_step(self) -> Tree:
        entries = [None if batches is None else batches.all() for batches in self._batches]
        return (
            self._beginning,
            entries,
            {name: self._arguments[name] for name in _SIZES if name in self._arguments},
        )

    def replay_step(self, recording: Tree, observers: Observers, loss_factor: float) -> None:
        job, (state, all_entries, sizes) = self._job, recording
        scale = job.config.grad_scale_func or (lambda loss: loss)
        self._use_buffer()
        with (
            self._replaying(),
            patched(self, _arguments=self._arguments | sizes),
            patched(job.config, grad_scale_func=lambda loss: scale(loss) * loss_factor),
        ):
            job.set_state(job.root, state)
            self._run([None if e is None else StepBatches(None, e) for e in all_entries], observers)

    def keep(self) -> Any:
        """Hand the latest real pass to Megatron, as if it had been the only one."""
        for validate in self._validations:
            validate()
        return self._result

    def _rewind(self) -> None:
        self._job.set_state(self._job.root, self._beginning)
        self._job.buffers.keep_gathered_weights()
        self._rewind_statistics()
        for batches in self._batches:
            if batches is not None:
                batches.rewind()

    def _use_buffer(self) -> None:
        if self._buffer_is_used:
            self._job.buffers.clear_gradients()
        self._buffer_is_used = True

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        quiet = patched(self._job.config, **dict.fromkeys(_IN_THE_SCHEDULE))
        with self._job.replaying(self._job.root), quiet, _deferred_validations():
            yield

    def _run(self, batches: Sequence[StepBatches | None], observers: Observers, parts: Tree = ()) -> Any:
        def forward_step(*args: Any, **kwargs: Any) -> Any:
            output, loss_function = self._arguments["forward_step_func"](*args, **kwargs)
            return output, loss_function and functools.partial(self._noting_loss, loss_function)

        self.losses, self._means = [], []
        iterator = list(batches) if isinstance(self._arguments["data_iterator"], list) else batches[0]
        with following(self._job, observers, parts), contextlib.ExitStack() as stack:
            for observer in observers.whole_pass:
                stack.enter_context(observer)
            changes = {"forward_step_func": forward_step, "data_iterator": iterator}
            return self._schedule(**self._arguments | changes)

    def _noting_loss(self, loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = loss_function(*args, **kwargs)
        self.losses.append(outputs[0].detach().clone())
        # A loss function returns either a mean, or a sum and the number of tokens.
        tokens = outputs[1].clamp_min(1) if len(outputs) == 3 else 1
        self._means.append((self.losses[-1].double().mean() / tokens).reshape(()))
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

    with patched(machine, validate_result=hold):
        yield held
