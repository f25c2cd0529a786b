"""Follows a NaN or Inf through one pass on this rank, to tell where it started from where it spread."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_sdc.interfaces import ModelAdapter, Observers, StageBoundary
from megatron_sdc.verdict.suspects import FirstMismatch
from megatron_sdc.workload import Capability

_RECEIVED = "what another stage sent"


class _Point(NamedTuple):
    name: str
    is_forward: bool
    largest: Tensor


class NaNTracer:
    """Notes the largest value of each tensor that enters or leaves this rank, in the order of the pass."""

    def __init__(self, model: ModelAdapter, observers: Observers, *, is_traced: bool) -> None:
        """Watches the pipeline's transfers, and if `is_traced` all that the rank puts into collectives.

        The latter costs too much for every step.
        """
        self._model = model
        are_hidden = model.kernels.hidden_collectives or Capability.MODULE_HOOKS in model.unseen
        self._is_traced = is_traced and not are_hidden
        self._points: list[_Point] = []
        self._is_forward = True
        self.has_seen_boundaries = False
        """Whether the pass has shown its microbatches. It is the same on all ranks."""
        observers.boundaries.append(self._on_boundary)
        if self._is_traced:
            observers.whole_pass.append(model.watching_collectives(self._on_collective))

    def first_non_finite(self, at_the_end: str | None, *, forward_only: bool) -> FirstMismatch | None:
        """Returns the first thing that was not finite. `at_the_end` names a loss or gradient that is not."""
        flags = torch.stack([p.largest for p in self._points]).isfinite().tolist() if self._points else []
        for order, (point, is_finite) in enumerate(zip(self._points, flags, strict=True)):
            if not is_finite and (point.is_forward or not forward_only):
                return FirstMismatch(
                    order, at_the_end or point.name, not self._is_traced, is_received=point.name == _RECEIVED
                )
        if at_the_end is None:
            return None
        is_own = self._is_traced or self._model.infects_whole_mp_group
        return FirstMismatch(len(self._points), at_the_end, is_shared=not is_own)

    def _on_boundary(self, boundary: StageBoundary) -> None:
        self.has_seen_boundaries = True
        self._is_forward = boundary.is_forward
        if boundary.tensor is not None:
            sent = "the stage's output" if boundary.is_forward else "the stage's input gradient"
            self._note(_RECEIVED if boundary.is_entering else sent, boundary.tensor)

    def _on_collective(self, contribution: Tensor, _: bool) -> None:
        self._note("what it put into a collective", contribution)

    def _note(self, name: str, tensor: Tensor) -> None:
        largest = torch.zeros((), device=self._model.device)
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
            largest = torch.linalg.vector_norm(tensor.detach(), torch.inf).float()
        self._points.append(_Point(name, self._is_forward, largest))
