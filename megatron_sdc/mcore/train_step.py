"""One call of Megatron's schedule, as a step that can be run again."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.rerun_state_machine import get_rerun_state_machine
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.errors import SDCError
from megatron_sdc.interfaces import MicrobatchContext, Observers, ReplicatedWeights, Tree
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.mcore import eager, te
from megatron_sdc.mcore.batches import StepBatches
from megatron_sdc.mcore.graphs import Loss, StepGraphs
from megatron_sdc.mcore.microbatches import following, replay_parts
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.relay import Relay
from megatron_sdc.workload import Capability

# The config's callbacks through which the schedule reaches other replicas or the log. A replay has none.
_SCHEDULE_CALLBACKS = (
    "finalize_model_grads_func",
    "no_sync_func",
    "grad_sync_func",
    "param_sync_func",
    "timers",
)
# Replicas may differ in these, as when each pads its batch to its own longest sample.
_SIZES = ("num_microbatches", "micro_batch_size", "seq_length", "decoder_seq_length")
# This marks a recording that lacks what other stages send, which its first replay gets from theirs.
_NEEDS_RELAY = "needs relay"
_USES_BUFFER = "uses buffer"


class MegatronStep:
    """Implements `ReplayableStep`, which documents most of it.

    Each rank makes one when the trainer calls its schedule, from that call's keyword arguments.
    """

    def __init__(
        self, model: MegatronModel, step: int, schedule: Callable[..., Any], arguments: dict[str, Any]
    ):
        given = arguments["data_iterator"]
        # There is one for each chunk. Most ranks have none under model parallelism.
        iterators = given if isinstance(given, list) else [given]
        needs_batches = model.family.can_replay and model.models[0].pre_process
        if iterators[0] is None and needs_batches and model.groups.tp.rank() == 0:
            raise SDCError(
                "--sdc cannot repeat a step whose batches do not come from Megatron's data iterator"
            )
        self.step = step
        self.microbatches: int = arguments["num_microbatches"]
        self.losses: list[Tensor] = []
        self._model = model
        self._schedule = schedule
        self._arguments = arguments
        self._batches = [None if iterator is None else StepBatches(iterator) for iterator in iterators]
        self._initial_state = model.state(model.root)
        """The RNG states, module buffers and FP8 scales that each attempt begins with, but no weights."""
        self._rewind_statistics = model.mark_step(step)
        self._graphs = StepGraphs(model)
        self._recordings: dict[int, list[dict[str, Tree]]] = {}
        self._has_computed = False
        self._buffer_is_used = False
        self._result: list[Any] = []
        self._tokens: list[Tensor | None] = []
        self._validations: list[Callable[[], None]] = []

    def compute(self, observers: Observers) -> None:
        model, graphs = self._model, self._graphs
        self._use_buffer()
        with contextlib.ExitStack() as stack:
            if self._has_computed:
                stack.enter_context(graphs.later_pass())
                self._rewind()
                stack.enter_context(patched(model.config, param_sync_func=None))
            else:
                stack.enter_context(graphs.first_pass())
            self._has_computed = True
            if graphs.is_whole_iteration:
                observers = Observers()
            else:
                stack.enter_context(model.data_parallel.watching_reductions(observers.reductions))
                stack.enter_context(model.data_parallel.watching_gathers(observers.gathers))
            self._validations = stack.enter_context(_deferred_validations())
            recordings, self._recordings = self._recordings, {}
            if recordings and Capability.STAGE_BOUNDARIES in model.unseen:
                stack.enter_context(self._recording_from_outside(recordings.pop(0)))
            # In place: Megatron may already hold the list, if this redoes a step whose update was undone.
            self._result[:] = self._run(self._batches, observers, recordings)
        if graphs.replays_iteration:
            self._set_losses(graphs.replayed_losses())

    def discard(self) -> None:
        with self._graphs.keeping_capture():
            self._rewind_statistics()
            self._model.set_state(self._model.root, self._initial_state)
        self._validations = []

    def mean_losses(self) -> Tensor:
        if not self.losses:
            return torch.zeros(0, dtype=torch.float64, device=self._model.device)
        means = torch.stack([loss.double().mean() if loss.ndim else loss for loss in self.losses]).double()
        tokens = [count for count in self._tokens if count is not None]
        if len(tokens) < len(means):
            return means
        counts = torch.stack(tokens).view(-1).clamp_min(1)
        return means / (counts if counts.device == means.device else upload(counts, means.device))

    def samples(self, microbatches: Sequence[int]) -> list[int]:
        size = self._arguments["micro_batch_size"]
        replicas = self._model.groups.dp
        first = self._model.trainer.consumed_samples() + size * replicas.rank()
        indexes = microbatches or range(self.microbatches)
        return [first + index * size * replicas.size() + row for index in indexes for row in range(size)]

    def first_microbatch(self) -> Tree:
        if self._has_computed:
            self._rewind()
        part: dict[str, Tree] = {"microbatches": self.microbatches, "is_first": True, _USES_BUFFER: True}
        part["state"] = self._model.state(self._model.models[0])
        if self._batches[0] is not None:
            part["batches"] = [self._batches[0].first()]
        return [part]

    def record_microbatch(self, number: int) -> Tree:
        parts = self._recordings[number] = [{} for _ in self._model.chunks]
        parts[0].update(microbatches=self.microbatches, is_first=number == 0)
        return parts

    def gather_weights(self, observers: Observers) -> None:
        if not self._has_computed:
            self._model.data_parallel.gather_weights()
        for weights in self._model.optimizer.gathered_weights():
            for bucket, observer in itertools.product(weights.buckets, observers.gathers):
                observer(bucket)
        observers.gathers.clear()

    def replay_microbatch(self, recording: Tree, context: MicrobatchContext) -> None:
        model, relay = self._model, None
        with contextlib.ExitStack() as stack:
            if recording[0].pop(_NEEDS_RELAY, False):
                relay = Relay(Group(model.groups.pp, model.device), len(model.chunks))
                stack.callback(relay.close)
            if _USES_BUFFER in recording[0]:
                self._use_buffer()
            else:
                stack.enter_context(model.data_parallel.scratch_gradients(model.root, model.layers))
            stack.enter_context(self._replaying())
            stack.enter_context(te.replaying(model.root, is_first=recording[0]["is_first"]))
            stack.enter_context(eager.plainly(model.root, model.unseen))
            replay_parts(model, recording, context, self._arguments["forward_step_func"], relay)

    def other_state(self) -> Sequence[ReplicatedWeights]:
        model, (_, _, scales, _) = self._model, self._initial_state
        return [
            model.replicated_buffers(self.initial_buffers()),
            *model.fp8.after_backward(scales),
            model.replicated_buffers(model.trained_buffers(), is_recomputed=True),
        ]

    def initial_buffers(self) -> Mapping[str, Tensor]:
        return self._model.trained_buffers(self._initial_state)

    def read_batches_again(self) -> list[bool | None]:
        return [batches.read_again() for batches in self._batches if batches is not None and batches.all()]

    def use_batches_read_again(self) -> None:
        for batches in self._batches:
            if batches is not None:
                batches.use_what_was_read_again()

    def whole_step(self) -> Tree:
        entries = [None if batches is None else batches.all() for batches in self._batches]
        return (
            self._initial_state,
            entries,
            {name: self._arguments[name] for name in _SIZES if name in self._arguments},
        )

    def replay_step(self, recording: Tree, observers: Observers, loss_factor: float) -> None:
        model = self._model
        state, all_entries, sizes = recording
        scale = model.config.grad_scale_func or (lambda loss: loss)
        self._use_buffer()
        with (
            self._replaying(),
            self._graphs.replaying_step(),
            patched(self, _arguments=self._arguments | sizes),
            patched(model.config, grad_scale_func=lambda loss: scale(loss) * loss_factor),
            contextlib.ExitStack() as stack,
        ):
            if observers.microbatches and Capability.MODULE_HOOKS in model.unseen:
                stack.enter_context(te.replaying(model.root))
                stack.enter_context(eager.plainly(model.root, model.unseen))
            model.set_state(model.root, state)
            self._run([None if e is None else StepBatches(None, e) for e in all_entries], observers, {})
        # They would differ from the real pass's, which has none.
        if self._graphs.hides_losses:
            self._set_losses([])

    def keep(self) -> Any:
        """Hands the latest real pass to Megatron as if it had been the only one, and returns its result.

        All ranks call it once the checks have accepted the pass or skipped the step. Megatron's own
        validations run here.
        """
        self._graphs.capture()
        for validate in self._validations:
            validate()
        return self._result

    def _rewind(self) -> None:
        """Takes the model's state, the logged sums and the batches back to the start of the step."""
        self._rewind_statistics()
        self._model.set_state(self._model.root, self._initial_state)
        if self._graphs.replays_iteration:
            self._graphs.stage_weights()
        else:
            self._model.data_parallel.keep_gathered_weights()
        for batches in self._batches:
            if batches is not None:
                batches.rewind()

    @contextlib.contextmanager
    def _recording_from_outside(self, parts: Sequence[dict[str, Tree]]) -> Iterator[None]:
        """Records the first microbatch of a pass that shows no single one: the state, then the batch."""
        for part, module in zip(parts, self._model.models, strict=True):
            part["state"] = self._model.state(module)
        parts[0][_NEEDS_RELAY] = self._model.groups.pp.size() > 1
        yield
        for part, batches in zip(parts, self._batches, strict=False):
            if batches is not None:
                part["batches"] = batches.all()[:1]

    def _use_buffer(self) -> None:
        """Clears the gradient buffer before each pass but the first, for which the trainer has cleared it."""
        if self._buffer_is_used:
            self._model.data_parallel.clear_gradients()
        self._buffer_is_used = True

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        no_callbacks = patched(self._model.config, **dict.fromkeys(_SCHEDULE_CALLBACKS))
        with self._model.replaying(self._model.root), no_callbacks, _deferred_validations():
            yield

    def _run(
        self,
        batches: Sequence[StepBatches | None],
        observers: Observers,
        recordings: Mapping[int, Sequence[dict[str, Tree]]],
    ) -> Any:
        """Calls the schedule on these batches, and returns its result."""

        def forward_step(*args: Any, **kwargs: Any) -> Any:
            output, loss_function = self._arguments["forward_step_func"](*args, **kwargs)
            if loss_function is None:
                return output, None
            return output, functools.partial(self._noting_loss, loss_function)

        self._set_losses([])
        iterator = list(batches) if isinstance(self._arguments["data_iterator"], list) else batches[0]
        with following(self._model, observers, recordings), contextlib.ExitStack() as stack:
            for observer in observers.whole_pass:
                stack.enter_context(observer)
            changes = {"forward_step_func": forward_step, "data_iterator": iterator}
            return self._schedule(**self._arguments | changes)

    def _noting_loss(self, loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = loss_function(*args, **kwargs)
        # A loss function returns either a mean, or a sum and the number of tokens.
        loss, tokens = outputs[0].detach().clone(), outputs[1].clone() if len(outputs) == 3 else None
        self.losses.append(loss)
        self._tokens.append(tokens)
        # These two copies are all that a whole iteration's graph gains from the checks.
        self._graphs.note_loss((loss, tokens))
        return outputs

    def _set_losses(self, losses: Sequence[Loss]) -> None:
        self.losses = [loss for loss, _ in losses]
        self._tokens = [tokens for _, tokens in losses]


@contextlib.contextmanager
def _deferred_validations() -> Iterator[list[Callable[[], None]]]:
    """Holds back what the pass tells Megatron's rerun state machine.

    That machine ends the job on a NaN that a recompute would remove, and it learns from every value it is
    shown. It therefore sees only the pass that is kept.
    """
    machine = get_rerun_state_machine()
    validate_result = machine.validate_result
    held: list[Callable[[], None]] = []

    def hold(result: Any, *args: Any, **kwargs: Any) -> None:
        # The machine itself notes what a graph is to validate, and calls this again after each replay.
        if getattr(machine, "_captured_validation_calls", None) is not None:
            validate_result(result, *args, **kwargs)
            return
        # The schedule goes on to divide the loss in place.
        value = result.detach().clone() if isinstance(result, Tensor) else result
        held.append(functools.partial(validate_result, value, *args, **kwargs))

    with patched(machine, validate_result=hold):
        yield held
