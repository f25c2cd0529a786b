"""Reads what a module computes in one forward and backward pass."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.checks.noise import Noise
from megatron_sdc.checks.readings import SENT, Readings, Tap
from megatron_sdc.fingerprint import fingerprint
from megatron_sdc.fingerprint.sketch import sketch
from megatron_sdc.hooks import first_tensor
from megatron_sdc.job import Job


class Taps:
    def __init__(
        self, job: Job, key: int, noise: Noise, *, sketch_all: bool, reference: Readings | None = None
    ) -> None:
        """With a `reference`, only what differs from that is sketched. The host then waits at each tap."""
        self.exchanges = 0
        self.is_paused = False
        """While paused, forwards and exchanges are other work's."""
        self._job = job
        self._key = key
        self._noise = noise
        self._sketch_all = sketch_all
        self._known = reference.by_name() if reference else {}
        self._taps: list[Tap] = []
        self._fingerprints: list[Tensor] = []
        self._sketches: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._latest = "input"
        self._follows_noise = self._follows_sum = self._has_ended = False
        self._error: Exception | None = None

    def readings(self) -> Readings:
        if self._error:
            raise self._error
        none = torch.zeros(0, dtype=torch.int64, device=self._job.device)
        return Readings(self._taps, torch.stack(self._fingerprints) if self._taps else none, self._sketches)

    @contextlib.contextmanager
    def on(self, root: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._job.watching_exchanges(self._on_exchange))
            for name, module in self._job.tapped_modules(root).items():
                hooks.enter_context(
                    module.register_forward_hook(functools.partial(self._after_forward, name))
                )
            for name, parameter in self._job.tapped_parameters(root).items():
                hook = functools.partial(self._on_weight_gradient, f"{name}.grad", parameter)
                hooks.enter_context(parameter.register_hook(hook))
            yield

    def read(self, name: str, tensor: Tensor | None) -> None:
        """Read a result that later ones may be computed from."""
        if tensor is not None:
            is_hidden = any(part in name for part in self._job.kernels.hidden_exchanges)
            self.exchanges += is_hidden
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

    def _on_exchange(self, contribution: Tensor, is_summed: bool) -> None:
        if self.is_paused:
            return
        self._follows_noise |= self._add(self._latest + SENT, contribution, is_shared=self._follows_sum)
        self.exchanges += 1
        self._follows_sum = is_summed

    def _on_weight_gradient(self, name: str, parameter: nn.Parameter, incoming: Tensor) -> None:
        # A matrix's gradient is computed beside the input gradient's sum. A fused norm's is computed from it.
        is_shared = self._follows_sum and parameter.dim() < 2
        is_shared |= any(part in name for part in self._job.kernels.hidden_exchanges)
        for gradient in self._job.produced_gradients(parameter, incoming):
            self._add(name, gradient, is_shared=is_shared)

    def _add(self, name: str, tensor: Tensor, *, is_shared: bool) -> bool:
        """Returns whether the tap is noisy."""
        # Activation recomputation runs a module twice.
        self._counts[name] += 1
        if self._counts[name] > 1:
            name = f"{name}#{self._counts[name]}"
        self._has_ended |= name in self._noise.useless or (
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
            self._taps.append(Tap(name, self.exchanges, is_shared, is_noisy))
        except Exception as error:
            self._error, self._has_ended = error, True
        return is_noisy
