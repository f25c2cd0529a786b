"""Loss and gradients must be finite, on each rank before the reduction and again after it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.grad_stats import Summed, local_norm, norm, summed_reductions
from megatron_sdc.checks.nan_tracer import NaNTracer
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Workload


def _any_non_finite(values: Iterable[Tensor]) -> Tensor:
    return ~torch.cat([value.reshape(-1).float() for value in values]).isfinite().all()


def non_finite_microbatches(losses: Sequence[Tensor]) -> list[int]:
    return [index for index, loss in enumerate(losses) if _any_non_finite([loss])]


def non_finite_loss(losses: Sequence[Tensor]) -> str | None:
    return next((f"loss of microbatch {index + 1}" for index in non_finite_microbatches(losses)), None)


class GradientCheck(Check):
    name = "gradient"
    purpose = "NaN, Inf or overflow in the loss and gradients, before and after the reduction"
    sees_only_gross_faults = True

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.uses_gradient_buffer = True
        self._summed: Sequence[Summed] = ()

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.gradient_bytes, workload)

    def prepare(self, attempt: Attempt) -> None:
        self._summed = summed_reductions(attempt.observers)
        self.trail = NaNTracer(self.job, attempt.observers, is_traced=attempt.step <= self.alert_until)

    def inspect(self, attempt: Attempt) -> Tensor:
        reduced_norms = map(norm, self.job.reduced_gradients())
        return _any_non_finite(
            [*attempt.work.losses, local_norm(self._summed, self.job.device), *reduced_norms]
        )

    def local_failure(self, losses: Sequence[Tensor]) -> str | None:
        """What was not finite in this rank's own part of the real pass, if anything."""
        if not _any_non_finite([*losses, local_norm(self._summed, self.job.device)]):
            return None
        return self.first_non_finite(losses) or "gradient norm"

    def first_non_finite(self, losses: Sequence[Tensor]) -> str | None:
        """Looks at the gradient buffer as it is now, in the order of the backward pass."""
        if loss := non_finite_loss(losses):
            return loss
        norms = {name: norm(gradient) for name, gradient in reversed(list(self.job.gradients().items()))}
        for name, size in norms.items():
            if _any_non_finite([size]):
                return f"{name}.grad"
        total = norm(torch.stack([size.float() for size in norms.values()]))
        return "gradient norm" if _any_non_finite([total]) else None
