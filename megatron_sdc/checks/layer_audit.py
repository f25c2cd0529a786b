"""The `layer_audit` check: a peer replays one layer of one microbatch. Layer, microbatch and peer rotate."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.checks.base import Attempt, CheckContext, Contribution, Measurement, Planning
from megatron_sdc.checks.costs import REPLAY_OF_A_LAYER
from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.calls import watching_calls
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import MicrobatchContext, ModelAdapter, Tree
from megatron_sdc.kernels.fingerprint import derive_key, fingerprint
from megatron_sdc.kernels.transfers import clone_all
from megatron_sdc.workload import Capability, Workload

# The fingerprints and the transfer make an audit cost this many times the replay itself.
_SURCHARGE = 1.4
_MASK = "attention_mask"
_LEFT_OUT = "mask left out"
# A later microbatch adds its weight gradients to what the buffers hold. To send all of that would take about
# as long as the replay, so the peer gets a window of each buffer, with this many values in all.
MOST_ACCUMULATED = 1 << 23
_WINDOW_ALIGNMENT = 256


def layer_in_turn(model: ModelAdapter, step: int, interval: int) -> tuple[str, int]:
    """Returns the layer to audit, which is empty on a stage with none, and a number that picks the peer."""
    layers = list(model.layers) or [""]
    # It goes by the step's number, so that the rotation goes on across restarts.
    cycle, index = divmod((step - 1) // interval, len(layers))
    return layers[index], cycle + index


def cost_of_one_layer(workload: Workload) -> float:
    return _SURCHARGE / (workload.microbatches * (workload.layers + workload.head_in_layers))


def audited_share(workload: Workload, intervals: Mapping[str, int]) -> float:
    """Returns the share of the forward and backward passes that the audits do again."""
    one_layer = cost_of_one_layer(workload) / _SURCHARGE
    shares = {
        "layer_audit": one_layer,
        "shard_audit": 0.75 * one_layer,
        "microbatch_audit": 1 / workload.microbatches,
    }
    layer, shard, whole = (
        share / intervals[name] if intervals.get(name) else 0 for name, share in shares.items()
    )
    return min(max(layer, shard) + whole, 1)


def windows_of(sizes: Mapping[str, int], key: int) -> dict[str, slice]:
    """Returns a window into each buffer of these sizes. Over many keys, they cover every value."""
    share = min(MOST_ACCUMULATED / max(sum(sizes.values()), 1), 1)
    windows = {}
    for name, size in sizes.items():
        length = _WINDOW_ALIGNMENT * max(math.ceil(size * share / _WINDOW_ALIGNMENT), 1)
        start = key % max(math.ceil(size / length), 1) * length
        windows[name] = slice(start, start + length)
    return windows


class LayerAudit(Audit):
    name = "layer_audit"
    purpose = "a peer replays one layer of one microbatch; both rotate"
    requires = Capability.RERUN_STEP | Capability.LAYER_CALLS
    alternates = True
    budget_share = 0.6
    # To audit a layer on every step is worth some of the microbatch audit's share.
    most_share_for_every_step = 0.8
    host_time = REPLAY_OF_A_LAYER

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._masks_are_alike = True
        """Whether all ranks' attention masks have so far been their peers', so that they need not be sent."""
        self._own_mask: tuple[Tensor, Tensor] | None = None
        """This rank's mask and its fingerprint, if it was left out of the transfer."""
        self._had_other_mask: Tensor | None = None

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_one_layer(workload) * (2 if Capability.MODULE_HOOKS in workload.unsupported else 1)

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        """Returns what the three audits together leave unseen, since each can stand in for another."""
        workload, replicas = planning.workload, planning.replicas
        whole = intervals["microbatch_audit"]
        round_of_layers = intervals[cls.name] * workload.layers
        round_of_shards = intervals.get("shard_audit", 0) * workload.layers
        if not (whole or round_of_layers or round_of_shards):
            yield "No audit is on, so a wrong but finite result goes unseen."
            return
        yield "Audits sample, so a small one-off fault outside the audited work goes unseen."
        if (whole or round_of_layers) and Capability.MODULE_HOOKS in workload.unsupported:
            yield (
                "Audits compare two eager replays of real data, and not the real pass. They find a device "
                "that keeps failing, but no finite one-off in the real pass, and no fault that only a graph "
                "or an overlap brings out."
            )
        by_replicas = (round_of_layers or whole) if replicas > 1 else 0
        if not planning.can_replay and replicas == workload.mp_group_size == 1:
            yield "With one replica, audits run on the same device: they miss a fault that repeats."
        elif delay := by_replicas or round_of_shards:
            yield f"A permanent fault in one layer can last up to {delay} steps before it is seen."
        if (whole or round_of_layers) and cls.rotates_microbatches(planning):
            yield (
                "Only every other round of audits sees whole weight gradients, so a fault in those can last "
                "twice as long. A fault that depends on the values, the load or the microbatch has no bound."
            )
        elif (whole or round_of_layers) and workload.microbatches > 1:
            yield "Audits take only the first microbatch, so a fault that spares it goes unseen."
        if not planning.can_replay:
            is_made_up = Capability.MODULE_HOOKS in workload.unsupported
            operands = (
                ", with made-up operands that miss a fault which depends on the data" if is_made_up else ""
            )
            yield f"Only the layers' linears are audited, on scratch copies{operands}."
            return
        if not whole:
            yield "Embedding, head and loss are not audited."
        if intervals.get("attention_audit"):
            # That check says what so few replicas leave unseen.
            return
        if replicas == 1 and round_of_shards:
            yield (
                "With one replica, a fault that repeats is seen only in the layers' linears: "
                "not in attention."
            )
        elif replicas == 1:
            yield "With one replica, audits replay on the same device: they miss a fault that repeats."
        elif replicas == 2:
            where = " outside the linears" if workload.mp_group_size > 1 else ""
            yield (
                f"With two replicas, a permanent fault{where} stops the job but is not pinned on one of them."
            )

    def subjects(self) -> Iterable[str]:
        return self.model.layers or [""]

    def before_forward(self, attempt: Attempt) -> None:
        layer, turn = layer_in_turn(self.model, attempt.step, self.interval)
        # In each such round, every stage audits all of its layers.
        rounds = (attempt.step - 1) // self.interval // self.context.workload.layers
        number = self.microbatch_in_turn(attempt, rounds)
        recording = self.choose(attempt, layer, turn, is_later=self.is_later)
        if self.subject:
            attempt.observers.microbatches[number].append(
                recording if self.sees_real_pass else self._recording_call
            )

    def choose(
        self, attempt: Attempt, layer: str, turn: int = 0, *, is_later: bool = False
    ) -> MicrobatchContext:
        """Makes `layer` the subject, and returns the context that records a microbatch's pass through it."""
        self.begin(turn)
        self.subject, self.is_later = layer, is_later
        self.recording = {}
        if is_later and layer:
            sizes = {
                name: len(own) for name, own in self.model.gradient_buffers(self.model.layers[layer]).items()
            }
            self.windows = windows_of(sizes, derive_key("window", attempt.step))
            self.recording["accumulated"] = {}
        self._tracer = self.new_tracer(attempt)
        self._tracer.is_paused = True
        return self._recording_layer

    def after_backward(self, attempt: Attempt) -> Contribution:
        if self.sees_real_pass:
            self.keep_original(self._tracer)
        else:
            self.replay_original(attempt, lambda: unpack(pack(self.recording, self.model.device)))
        if not self._masks_are_alike:
            return self.send_and_compare(attempt)
        # The mask may be the largest tensor of the recording. Only its fingerprint is sent.
        whole = self.recording
        mask = whole.get("kwargs", {}).get(_MASK)
        if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.device == self.model.device:
            with self.failing_softly():
                self._own_mask = mask, fingerprint(mask, attempt.key)
                left_out = list(mask.shape), self._own_mask[1]
                self.recording = whole | {"kwargs": whole["kwargs"] | {_MASK: None}, _LEFT_OUT: left_out}
        try:
            return self._unless_masks_differ(attempt, self.send_and_compare(attempt))
        finally:
            self.recording = whole

    def run(self, attempt: Attempt, recording: Tree, tracer: TraceHooks) -> None:
        if self.subject:
            if _LEFT_OUT in recording:
                mask = self._mask_in_place_of(*recording[_LEFT_OUT])
                recording = recording | {"kwargs": recording["kwargs"] | {_MASK: mask}}
            layer = self.model.layers[self.subject]
            with tracer.attached_to(layer):
                self.model.replay_layer(layer, recording)

    def release(self) -> None:
        super().release()
        self._own_mask = self._had_other_mask = None

    def _mask_in_place_of(self, shape: list[int], theirs: Tensor) -> Tensor:
        """Returns this rank's mask for the replay, and notes on the device whether the peer's was another."""
        if self._own_mask and list(self._own_mask[0].shape) == shape:
            mask, is_other = self._own_mask[0], self._own_mask[1] != theirs
        else:
            # The replay must still run, since the rest of the model-parallel group waits for this rank.
            mask, is_other = (theirs.new_ones(size, dtype=torch.bool) for size in (shape, ()))
        self._had_other_mask = is_other if self._had_other_mask is None else self._had_other_mask | is_other
        return mask

    def _unless_masks_differ(self, attempt: Attempt, comparison: Contribution) -> Contribution:
        """Returns `comparison`, which all ranks repeat with the masks sent if any replay had a wrong one."""

        def evaluate(totals: Tensor) -> bool | Measurement:
            answer = comparison.evaluate(totals[:-1])
            if isinstance(answer, Contribution):
                return self._unless_masks_differ(attempt, answer)
            if not totals[-1]:
                return answer
            self._masks_are_alike = False
            return self.send_and_compare(attempt)

        flag, self._had_other_mask = self._had_other_mask, None
        own = comparison.values.new_zeros(1) if flag is None else flag.view(1)
        return Contribution(torch.cat([comparison.values, own]), evaluate)

    @contextlib.contextmanager
    def _recording_layer(self, _: nn.Module) -> Iterator[None]:
        """Copies the layer's inputs, state and output gradient, and traces its forward and its backward."""
        model, recording, tracer = self.model, self.recording, self._tracer
        layer = model.layers[self.subject]

        def before_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            with self.failing_softly():
                self._copy_inputs(layer, args, kwargs)
                tracer.is_paused = not torch.is_grad_enabled()

        def after_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
            pause()
            given, output = first_tensor([*args, *kwargs.values()]), first_tensor(outputs)
            for tensor, hook in ((output, before_backward), (given, pause)):
                if torch.is_grad_enabled() and tensor is not None and tensor.requires_grad:
                    tensor.register_hook(hook)

        def before_backward(gradient: Tensor) -> None:
            self._copy_output_gradient(gradient)
            self._copy_accumulated(layer)
            tracer.is_paused = False

        def pause(_: Tensor | None = None) -> None:
            tracer.is_paused = True

        with (
            tracer.attached_to(layer),
            model.noting_scales(layer, recording.setdefault("scales", {})),
            layer.register_forward_pre_hook(before_forward, with_kwargs=True),
            layer.register_forward_hook(after_forward, with_kwargs=True),
        ):
            yield

    def _recording_call(self, _: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Copies the same from outside the layer, and traces nothing."""
        self.recording["scales"] = {}
        layer, copy_inputs = self.model.layers[self.subject], self.failing_softly()(self._copy_inputs)
        return watching_calls(layer, copy_inputs, self._copy_output_gradient)

    def _copy_inputs(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model, recording = self.model, self.recording
        if torch.is_grad_enabled():
            # If the copies fail, this still lets the rank follow the rest of its group through a replay.
            recording["args"] = tuple(map(_uncopied, args))
            recording["kwargs"] = {name: _uncopied(value) for name, value in kwargs.items()}
        # With activation recomputation, the state is the first forward's, and the rest the second's.
        if "state" not in recording:
            recording["state"] = model.state(layer)
        if torch.is_grad_enabled():
            recording["args"] = tuple(map(model.portable, args))
            recording["kwargs"] = {name: model.portable(value) for name, value in kwargs.items()}

    def _copy_accumulated(self, layer: nn.Module) -> None:
        if not (windows := self.windows):
            return
        with self.failing_softly():
            buffers = self.model.gradient_buffers(layer)
            copies = clone_all([buffers[name][window] for name, window in windows.items()])
            for (name, window), values in zip(windows.items(), copies, strict=True):
                self.recording["accumulated"][name] = window.start, values

    def _copy_output_gradient(self, gradient: Tensor) -> None:
        self.recording["output_grad"] = _uncopied(gradient)
        with self.failing_softly():
            self.recording["output_grad"] = gradient.detach().clone()


def _uncopied(value: Any) -> Any:
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
