"""Loss and gradients must be finite, on each rank before the reduction and again after it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, cost_of_reading
from megatron_sdc.checks.trail import Trail
from megatron_sdc.job import Job, Workload
from megatron_sdc.peers.ring import Peers


def _norm(gradient: Tensor) -> Tensor:
    """Infinite also when finite values are so large that the optimizer's own norm would overflow."""
    dtype = torch.float32 if gradient.dtype == torch.float16 else None
    norm: Tensor = torch.linalg.vector_norm(gradient.detach(), dtype=dtype)
    return norm


def _any_non_finite(values: Iterable[Tensor]) -> Tensor:
    return ~torch.cat([value.reshape(-1).float() for value in values]).isfinite().all()


def non_finite_loss(losses: Sequence[Tensor]) -> str | None:
    numbers = (number for number, loss in enumerate(losses, 1) if _any_non_finite([loss]))
    return next((f"loss of microbatch {number}" for number in numbers), None)


class GradientCheck(Check):
    name = "gradient"
    purpose = "NaN, Inf or overflow in the loss and gradients, before and after the reduction"

    def __init__(self, job: Job, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.uses_gradient_buffer = True
        self._local_norms: list[Tensor] = []

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.gradient_bytes, workload)

    def prepare(self, attempt: Attempt) -> None:
        self._local_norms = []
        self.trail = Trail(self.job, attempt.observers, is_traced=attempt.work.step <= self.alert_until)
        attempt.observers.before_reduction.append(lambda gradient: self._local_norms.append(_norm(gradient)))

    def inspect(self, attempt: Attempt) -> Tensor:
        reduced_norms = map(_norm, self.job.reduced_gradients())
        return _any_non_finite([*attempt.work.losses, *self._local_norms, *reduced_norms])

    def local_failure(self, losses: Sequence[Tensor]) -> str | None:
        """What was not finite in this rank's own part of the real pass, if anything."""
        if not _any_non_finite([*losses, *self._local_norms]):
            return None
        return self.first_non_finite(losses) or "gradient norm"

    def first_non_finite(self, losses: Sequence[Tensor]) -> str | None:
        """Looks at the gradient buffer as it is now, in the order of the backward pass."""
        if loss := non_finite_loss(losses):
            return loss
        norms = {name: _norm(gradient) for name, gradient in reversed(list(self.job.gradients().items()))}
        for name, norm in norms.items():
            if _any_non_finite([norm]):
                return f"{name}.grad"
        total = _norm(torch.stack([norm.float() for norm in norms.values()]))
        return "gradient norm" if _any_non_finite([total]) else None
