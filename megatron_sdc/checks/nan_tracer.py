"""Follows a NaN or Inf through one pass on this rank, to tell where it started from where it spread."""

import torch
from torch import Tensor

from megatron_sdc.interfaces import ModelAdapter, Observers, StageBoundary
from megatron_sdc.verdict.suspects import FirstMismatch

_RECEIVED = "what another stage sent"


class NaNTracer:
    def __init__(self, job: ModelAdapter, observers: Observers, *, is_traced: bool) -> None:
        """Tracing reads all that the rank puts into collectives, which costs too much for every step."""
        self._job = job
        self._is_traced = is_traced and not job.kernels.hidden_collectives
        self._marks: list[tuple[str, bool, Tensor]] = []
        self._is_forward = True
        observers.boundaries.append(self._on_boundary)
        if self._is_traced:
            observers.whole_pass.append(job.watching_collectives(self._on_collective))

    def mismatch(self, at_the_end: str | None, *, forward_only: bool) -> FirstMismatch | None:
        """The first thing that was not finite. `at_the_end` is the loss or gradient that was not, if any."""
        extremes = torch.stack([mark[2] for mark in self._marks]).isfinite().tolist() if self._marks else []
        for order, ((name, is_forward, _), is_finite) in enumerate(zip(self._marks, extremes, strict=True)):
            if not is_finite and (is_forward or not forward_only):
                is_shared, is_received = not self._is_traced, name == _RECEIVED
                return FirstMismatch(order, at_the_end or name, is_shared, is_received=is_received)
        if at_the_end is None:
            return None
        is_own = self._is_traced or self._job.infects_whole_mp_group
        return FirstMismatch(len(self._marks), at_the_end, is_shared=not is_own)

    def _on_boundary(self, boundary: StageBoundary) -> None:
        self._is_forward = boundary.is_forward
        if boundary.tensor is not None:
            sent = "the stage's output" if boundary.is_forward else "the stage's input gradient"
            self._mark(_RECEIVED if boundary.is_entering else sent, boundary.tensor)

    def _on_collective(self, contribution: Tensor, _: bool) -> None:
        self._mark("what it put into a collective", contribution)

    def _mark(self, name: str, tensor: Tensor) -> None:
        extreme = torch.zeros((), device=self._job.device)
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
            extreme = torch.linalg.vector_norm(tensor.detach(), torch.inf).float()
        self._marks.append((name, self._is_forward, extreme))
