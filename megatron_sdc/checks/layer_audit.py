"""A peer replays one layer of the step's first microbatch. The layer and the peer rotate."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.checks.base import Attempt, Contribution
from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.interfaces import MicrobatchContext, ModelAdapter, Tree, Workload

# Fingerprints and the transfer, on top of the replay itself.
_SURCHARGE = 1.4


def layer_in_turn(job: ModelAdapter, step: int, interval: int) -> tuple[str, int]:
    """The layer to audit, if this stage has any, and a number that picks the peer."""
    # By step number, so that the rotation goes on across restarts.
    cycle, index = divmod((step - 1) // interval, len(job.layers) or 1)
    return [*job.layers, ""][index], cycle + index


def _uncopied(value: Any) -> Any:
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


class LayerAudit(Audit):
    name = "layer_audit"
    purpose = "a peer replays one layer of the first microbatch; the layer rotates"
    budget_share = 0.6
    needs_hooks = True

    @staticmethod
    def cost(workload: Workload) -> float:
        return _SURCHARGE / (workload.microbatches * (workload.layers + workload.head_in_layers))

    def subjects(self) -> Iterable[str]:
        return self.job.layers or [""]

    def prepare(self, attempt: Attempt) -> None:
        window = self.choose(attempt, *layer_in_turn(self.job, attempt.step, self.interval))
        if self.subject:
            attempt.observers.first_microbatch.append(window)

    def choose(self, attempt: Attempt, subject: str, turn: int = 0) -> MicrobatchContext:
        """Returns the window in which a pass through that layer is recorded."""
        self.begin(turn)
        self.subject, self.recording, self._points = subject, {}, self.new_tracer(attempt)
        self._points.is_paused = True
        return self._watching

    def inspect(self, attempt: Attempt) -> Contribution:
        self.keep_original(self._points)
        return self.hand_over(attempt)

    def run(self, attempt: Attempt, recording: Tree, points: TraceHooks) -> None:
        if self.subject:
            layer = self.job.layers[self.subject]
            with points.on(layer):
                self.job.replay_layer(layer, recording)

    @contextlib.contextmanager
    def _watching(self, _: nn.Module) -> Iterator[None]:
        job, recording, points = self.job, self.recording, self._points
        layer = job.layers[self.subject]

        def before_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if torch.is_grad_enabled():
                # If the copies fail, this still lets the rank follow its team through a replay.
                recording["args"] = tuple(map(_uncopied, args))
                recording["kwargs"] = {name: _uncopied(value) for name, value in kwargs.items()}
            with self.failing_softly():
                # With activation recomputation, the state is the first forward's, and the rest the second's.
                if "state" not in recording:
                    recording["state"] = job.state(layer)
                if torch.is_grad_enabled():
                    recording["args"] = tuple(map(job.portable, args))
                    recording["kwargs"] = {name: job.portable(value) for name, value in kwargs.items()}
                    points.is_paused = False

        def after_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
            pause()
            given, output = first_tensor([*args, *kwargs.values()]), first_tensor(outputs)
            for tensor, hook in ((output, before_backward), (given, pause)):
                if torch.is_grad_enabled() and tensor is not None and tensor.requires_grad:
                    tensor.register_hook(hook)

        def before_backward(gradient: Tensor) -> None:
            recording["output_grad"] = _uncopied(gradient)
            with self.failing_softly():
                recording["output_grad"] = gradient.detach().clone()
            points.is_paused = False

        def pause(_: Tensor | None = None) -> None:
            points.is_paused = True

        with (
            points.on(layer),
            job.noting_scales(layer, recording.setdefault("scales", {})),
            layer.register_forward_pre_hook(before_forward, with_kwargs=True),
            layer.register_forward_hook(after_forward, with_kwargs=True),
        ):
            yield
