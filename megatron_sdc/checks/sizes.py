"""What a rank keeps of every pass, to compare with its own recompute if the step stands out."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megatron_sdc.job import Crossing, Job, Observers
from megatron_sdc.verdict.spikes import Sizes


def norm(gradient: Tensor) -> Tensor:
    """Infinite also when finite values are so large that the optimizer's own norm would overflow."""
    dtype = torch.float32 if gradient.dtype == torch.float16 else None
    result: Tensor = torch.linalg.vector_norm(gradient.detach(), dtype=dtype)
    return result


def norm_of(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    return norm(torch.stack([torch.zeros((), device=device), *(norm(tensor).float() for tensor in tensors)]))


class OwnSizes:
    def __init__(self, job: Job, observers: Observers) -> None:
        self._job = job
        self._norms = local_norms(observers)
        self._received: dict[bool, list[Tensor]] = {True: [], False: []}
        observers.crossings.append(self._on_crossing)

    def read(self, losses: Sequence[Tensor], *, was_reduced: bool) -> Sizes:
        """A pass without a reduction has left its gradient in the buffer."""
        gradients = self._norms if was_reduced else self._job.gradients().values()
        measures = gradients, losses, self._received[True], self._received[False]
        return Sizes(*(float(norm_of(tensors, self._job.device)) for tensors in measures))

    def _on_crossing(self, crossing: Crossing) -> None:
        if crossing.is_entering and crossing.tensor is not None:
            self._received[crossing.is_forward].append(norm(crossing.tensor))


def local_norms(observers: Observers) -> list[Tensor]:
    """Fills with the norms of this rank's own gradient. All who ask share one reading of it."""
    if observers.local_norms is None:
        norms = observers.local_norms = []
        observers.before_reduction.append(lambda gradient: norms.append(norm(gradient)))
    return observers.local_norms
