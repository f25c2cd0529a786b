"""A peer replays one layer of the step's first microbatch. The layer and the peer rotate."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.taps import Taps, first_tensor
from megatron_sdc.job import Tree, Workload
from megatron_sdc.peers.parcel import unpack

# Fingerprints and the transfer, on top of the replay itself.
_SURCHARGE = 1.2


class LayerAudit(Audit):
    name = "layer_audit"
    purpose = "a peer replays one layer of the first microbatch; the layer rotates"
    budget_share = 0.6

    @staticmethod
    def cost(workload: Workload) -> float:
        return _SURCHARGE / (workload.microbatches * (workload.layers + workload.head_in_layers))

    def prepare(self, attempt: Attempt) -> None:
        # By step number, so that the rotation goes on across restarts.
        cycle, index = divmod((attempt.work.step - 1) // self.interval, len(self.job.layers))
        self.subject = list(self.job.layers)[index]
        self.begin(attempt, turn=cycle + index)
        attempt.observers.first_microbatch.append(self._recording_of(self.job.layers[self.subject]))

    def inspect(self, attempt: Attempt) -> Tensor:
        recording, readings = unpack(self.send(self.offset, recording=True, readings=True))
        self.replayed = self.replay(attempt, recording)
        return self.differs_from(readings)

    def run(self, attempt: Attempt, recording: Tree, taps: Taps) -> None:
        layer = self.job.layers[self.subject]
        with self.job.replaying_layer(layer, recording["state"]), taps.on(layer), torch.enable_grad():
            output = first_tensor(layer(*recording["args"], **recording["kwargs"]))
            if output is not None and "output_grad" in recording:
                output.backward(recording["output_grad"])

    @contextlib.contextmanager
    def _recording_of(self, layer: nn.Module) -> Iterator[None]:
        recording: dict[str, Tree] = {}

        def keep_output_gradient(gradient: Tensor) -> None:
            recording["output_grad"] = gradient.detach().clone()

        def after_forward(_: nn.Module, args: Any, outputs: Any) -> None:
            output = first_tensor(outputs)
            if output is not None and output.requires_grad:
                output.register_hook(keep_output_gradient)

        def before_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # With activation recomputation, the forward that has a backward is the second one.
            if recording or not torch.is_grad_enabled():
                return
            recording.update(state=self.job.state(), args=tuple(map(_kept, args)))
            recording["kwargs"] = {name: _kept(value) for name, value in kwargs.items()}
            self.recording = recording
            hooks.enter_context(self.original.on(layer))
            hooks.callback(layer.register_forward_hook(after_forward).remove)

        with contextlib.ExitStack() as hooks:
            hooks.callback(layer.register_forward_pre_hook(before_forward, with_kwargs=True).remove)
            yield


def _kept(value: Any) -> Any:
    """Activations may be overwritten or freed before the step ends. Masks and rotary tables are not."""
    if isinstance(value, Tensor) and value.requires_grad:
        return value.detach().clone().requires_grad_()
    return value
