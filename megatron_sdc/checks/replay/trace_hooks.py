"""Reads what a module computes in one forward and backward pass."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace import SENT, TensorTrace, TracePoint
from megatron_sdc.interfaces import ModelAdapter
from megatron_sdc.kernels.fingerprint import fingerprint
from megatron_sdc.kernels.sketch import sketch


class TraceHooks:
    def __init__(
        self,
        job: ModelAdapter,
        key: int,
        noise: Tolerances,
        *,
        sketch_all: bool,
        reference: TensorTrace | None = None,
    ) -> None:
        """With a `reference`, only what differs from that is sketched. The host then waits at each tap."""
        self.collectives = 0
        self.is_paused = False
        """While paused, forwards and exchanges are other work's."""
        self._job = job
        self._key = key
        self._noise = noise
        self._sketch_all = sketch_all
        self._known = reference.by_name() if reference else {}
        self._points: list[TracePoint] = []
        self._fingerprints: list[Tensor] = []
        self._sketches: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._latest = "input"
        self._follows_noise = self._follows_sum = self._has_ended = False
        self._error: Exception | None = None

    def readings(self) -> TensorTrace:
        if self._error:
            raise self._error
        none = torch.zeros(0, dtype=torch.int64, device=self._job.device)
        return TensorTrace(
            self._points, torch.stack(self._fingerprints) if self._points else none, self._sketches
        )

    @contextlib.contextmanager
    def on(self, root: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._job.watching_collectives(self._on_collective))
            for name, module in self._job.traced_modules(root).items():
                hooks.enter_context(
                    module.register_forward_hook(functools.partial(self._after_forward, name))
                )
            for name, parameter in self._job.traced_parameters(root).items():
                hook = functools.partial(self._on_weight_gradient, f"{name}.grad", parameter)
                hooks.enter_context(parameter.register_hook(hook))
            yield

    def read(self, name: str, tensor: Tensor | None) -> None:
        """Read a result that later ones may be computed from."""
        if tensor is not None:
            is_hidden = any(part in name for part in self._job.kernels.hidden_collectives)
            self.collectives += is_hidden
            self._latest = name
            self._follows_noise |= self._add(name, tensor, is_shared=is_hidden or self._follows_sum)
            self._follows_sum = False

    def _after_forward(self, output_name: str, _: nn.Module, inputs: Any, outputs: Any) -> None:
        if self.is_paused:
            return
        self.read(output_name, first_tensor(outputs))
        prefix = output_name[: output_name.rfind(".") + 1]
        # Attention has three inputs, and whichever gradient comes first must be seen first.
        with_gradient = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        for number, value in enumerate(with_gradient if torch.is_grad_enabled() else ()):
            value.register_hook(functools.partial(self.read, f"{prefix}input{number or ''}_grad"))

    def _on_collective(self, contribution: Tensor, is_summed: bool) -> None:
        if self.is_paused:
            return
        self._follows_noise |= self._add(self._latest + SENT, contribution, is_shared=self._follows_sum)
        self.collectives += 1
        self._follows_sum = is_summed

    def _on_weight_gradient(self, name: str, parameter: nn.Parameter, incoming: Tensor) -> None:
        # A matrix's gradient is computed beside the input gradient's sum. A fused norm's is computed from it.
        is_shared = self._follows_sum and parameter.dim() < 2
        is_shared |= any(part in name for part in self._job.kernels.hidden_collectives)
        for gradient in self._job.produced_gradients(parameter, incoming):
            self._add(name, gradient, is_shared=is_shared)

    def _add(self, name: str, tensor: Tensor, *, is_shared: bool) -> bool:
        """Returns whether the tap is noisy."""
        # Activation recomputation runs a module twice.
        self._counts[name] += 1
        if self._counts[name] > 1:
            name = f"{name}#{self._counts[name]}"
        self._has_ended |= name in self._noise.uncomparable or (
            self._follows_noise and self._noise.is_router(name)
        )
        if self._has_ended:
            return False
        is_noisy = self._follows_noise or self._noise.is_noisy(name)
        # This runs inside the real pass, which must not fail for a tap's sake.
        try:
            own = fingerprint(tensor, self._key)
            is_known = name in self._known and self._known[name] == int(own)
            if (is_noisy or self._sketch_all) and not is_known:
                self._sketches[name] = sketch(tensor)
            self._fingerprints.append(own)
            self._points.append(TracePoint(name, self.collectives, is_shared, is_noisy))
        except Exception as error:
            self._error, self._has_ended = error, True
        return is_noisy
