"""Fingerprints of what a module computes in one forward and backward pass."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_sdc.fingerprint import fingerprint
from megatron_sdc.job import Job


def first_tensor(value: Any) -> Tensor | None:
    """Modules take and return their main tensor first, alone or in a tuple."""
    items = value if isinstance(value, tuple | list) else (value,)
    return next((item for item in items if isinstance(item, Tensor)), None)


class Taps:
    """Readings by name, in the order in which the tensors were computed."""

    def __init__(self, job: Job, key: int) -> None:
        self.readings: dict[str, Tensor] = {}
        self._job = job
        self._key = key
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def on(self, root: nn.Module, output_name: str = "output") -> Iterator[None]:
        handles = [root.register_forward_hook(functools.partial(self._after_forward, "", output_name))]
        try:
            for name, module in self._job.tapped_modules(root).items():
                hook = functools.partial(self._after_forward, f"{name}.", "output")
                handles.append(module.register_forward_hook(hook))
            for name, parameter in root.named_parameters():
                # A compiler sums a bias's gradient, in an order that each GPU picks by timing.
                if parameter.requires_grad and not name.endswith(".bias"):
                    hook = functools.partial(self._on_weight_gradient, f"{name}.grad", parameter)
                    handles.append(parameter.register_hook(hook))
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _after_forward(self, prefix: str, output_name: str, _: nn.Module, inputs: Any, outputs: Any) -> None:
        self._read(prefix + output_name, first_tensor(outputs))
        # Attention has three inputs, and whichever gradient comes first must be seen first.
        with_gradient = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        for number, value in enumerate(with_gradient if torch.is_grad_enabled() else ()):
            value.register_hook(functools.partial(self._read, f"{prefix}input{number or ''}_grad"))

    def _on_weight_gradient(self, name: str, parameter: nn.Parameter, incoming: Tensor) -> None:
        for gradient in self._job.produced_gradients(parameter, incoming):
            self._read(name, gradient)

    def _read(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            # Activation recomputation runs a module twice.
            self._counts[name] += 1
            count = self._counts[name]
            self.readings[name if count == 1 else f"{name}#{count}"] = fingerprint(tensor, self._key)
