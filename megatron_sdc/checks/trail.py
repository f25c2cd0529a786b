"""Follows a NaN or Inf through one pass on this rank, to tell where it started from where it spread."""

import torch
from torch import Tensor

from megatron_sdc.job import Crossing, Job, Observers
from megatron_sdc.verdict.blame import Departure

_RECEIVED = "what another stage sent"


class Trail:
    def __init__(self, job: Job, observers: Observers, *, is_traced: bool) -> None:
        """Tracing reads all that the rank puts into collectives, which costs too much for every step."""
        self._job = job
        self._is_traced = is_traced and not job.kernels.hidden_exchanges
        self._marks: list[tuple[str, bool, Tensor]] = []
        self._is_forward = True
        observers.crossings.append(self._on_crossing)
        if self._is_traced:
            observers.whole_pass.append(job.watching_exchanges(self._on_exchange))

    def departure(self, at_the_end: str | None, *, forward_only: bool) -> Departure | None:
        """The first thing that was not finite. `at_the_end` is the loss or gradient that was not, if any."""
        extremes = torch.stack([mark[2] for mark in self._marks]).isfinite().tolist() if self._marks else []
        for order, ((name, is_forward, _), is_finite) in enumerate(zip(self._marks, extremes, strict=True)):
            if not is_finite and (is_forward or not forward_only):
                is_shared, is_received = not self._is_traced, name == _RECEIVED
                return Departure(order, at_the_end or name, is_shared, is_received=is_received)
        if at_the_end is None:
            return None
        is_own = self._is_traced or self._job.infects_whole_team
        return Departure(len(self._marks), at_the_end, is_shared=not is_own)

    def _on_crossing(self, crossing: Crossing) -> None:
        self._is_forward = crossing.is_forward
        if crossing.tensor is not None:
            sent = "the stage's output" if crossing.is_forward else "the stage's input gradient"
            self._mark(_RECEIVED if crossing.is_entering else sent, crossing.tensor)

    def _on_exchange(self, contribution: Tensor, _: bool) -> None:
        self._mark("what it put into a collective", contribution)

    def _mark(self, name: str, tensor: Tensor) -> None:
        extreme = torch.zeros((), device=self._job.device)
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
            extreme = torch.linalg.vector_norm(tensor.detach(), torch.inf).float()
        self._marks.append((name, self._is_forward, extreme))
