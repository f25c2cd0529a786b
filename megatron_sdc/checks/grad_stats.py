"""Norms and checksums of a pass's gradients, which several checks share so that they are read only once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_sdc.interfaces import ModelAdapter, Observers, Reduction, StageBoundary
from megatron_sdc.kernels.checksum import SQUARES, column_sums
from megatron_sdc.verdict.spikes import PassNorms


def norm(gradient: Tensor) -> Tensor:
    """Returns the L2 norm. It is infinite for finite values too, if the optimizer's norm would overflow."""
    dtype = torch.float32 if gradient.dtype == torch.float16 else None
    result: Tensor = torch.linalg.vector_norm(gradient.detach(), dtype=dtype)
    return result


def norm_of(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    return norm(torch.stack([torch.zeros((), device=device), *(norm(tensor).float() for tensor in tensors)]))


class OwnSizes:
    """What a rank keeps of every pass, to compare with a replay if the step stands out."""

    def __init__(self, model: ModelAdapter, observers: Observers) -> None:
        self._model = model
        self._summed = summed_reductions(observers)
        self._received: dict[bool, list[Tensor]] = {True: [], False: []}
        observers.boundaries.append(self._on_boundary)

    def read(self, losses: Sequence[Tensor], *, was_reduced: bool) -> PassNorms:
        """Returns the sizes. After a pass without a reduction, the gradient is read from its buffer."""
        device = self._model.device
        gradients = [local_norm(self._summed, device)] if was_reduced else self._model.gradients().values()
        measures = gradients, losses, self._received[True], self._received[False]
        return PassNorms(*(float(norm_of(tensors, device)) for tensors in measures))

    def _on_boundary(self, boundary: StageBoundary) -> None:
        if boundary.is_entering and boundary.tensor is not None:
            self._received[boundary.is_forward].append(norm(boundary.tensor))


class Summed(NamedTuple):
    """One bucket of gradients, with its checksums."""

    reduction: Reduction
    columns: Tensor
    """The checksums of all rows before the reduction, or of this rank's row after it."""


class _Reader:
    def __init__(self) -> None:
        self.summed: list[Summed] = []
        self.with_results = False

    def __call__(self, reduction: Reduction) -> None:
        if not reduction.is_done:
            self.summed.append(Summed(reduction, column_sums(reduction.rows)))
        elif self.with_results and reduction.group.size() > 1:
            self.summed.append(Summed(reduction, column_sums(reduction.rows[reduction.own_row][None])))


def summed_reductions(observers: Observers, *, with_results: bool = False) -> Sequence[Summed]:
    """Returns a list that fills during the pass. All checks that ask share one reading of the gradient."""
    reader = observers.gradient_reader
    if not isinstance(reader, _Reader):
        reader = observers.gradient_reader = _Reader()
        observers.reductions.append(reader)
    reader.with_results |= with_results
    return reader.summed


def local_norm(summed: Sequence[Summed], device: torch.device) -> Tensor:
    """Returns the norm of this rank's own gradient, before the reduction."""
    squares = [columns[SQUARES].view(-1) for reduction, columns in summed if not reduction.is_done]
    return torch.cat(squares).sum().float().sqrt() if squares else torch.zeros((), device=device)
