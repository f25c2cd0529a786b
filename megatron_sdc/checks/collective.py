"""A sum of gradients must have the sum of their checksums. Every replica would accept one that does not."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_sdc.checks.base import Attempt, Check, cost_of_reading
from megatron_sdc.job import Job, Reduction, Workload
from megatron_sdc.peers.group import Group
from megatron_sdc.peers.ring import Peers

# A prime, so that errors in neighbouring or evenly spaced elements do not cancel.
_COLUMNS = 31
_UNITS_OF_ROUNDING = 4


def _columns(rows: Tensor) -> Tensor:
    """For each row, the sums and the norms of its interleaved columns."""
    whole = rows.shape[1] - rows.shape[1] % _COLUMNS
    body, tail = rows[:, :whole].unflatten(1, (-1, _COLUMNS)), rows[:, whole:].float()
    sums, norms = body.sum(1, dtype=torch.float32), torch.linalg.vector_norm(body, dim=1, dtype=torch.float32)
    sums[:, : tail.shape[1]] += tail
    norms[:, : tail.shape[1]] += tail.abs()
    return torch.stack([sums, norms]).double()


class CollectiveCheck(Check):
    name = "collective"
    purpose = "a checksum goes through the gradient reduction"
    needs_copies = 2
    is_of_the_pass = False

    def __init__(self, job: Job, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.slack = 1.0
        """By how much this job's healthy reductions have exceeded the tolerance."""
        self.excess = torch.zeros((), device=job.device)
        self.groups: dict[ProcessGroup, Tensor] = {}
        """By how much this rank's result exceeds it, in each of its groups."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(2 * workload.gradient_bytes, workload)

    def prepare(self, attempt: Attempt) -> None:
        self._sent: dict[ProcessGroup, list[Tensor]] = defaultdict(list)
        self._received: dict[ProcessGroup, list[Tensor]] = defaultdict(list)
        self._rows: dict[ProcessGroup, int] = {}
        attempt.observers.reductions.append(self._on_reduction)

    def inspect(self, attempt: Attempt) -> Tensor:
        self.groups = {}
        for group, row in self._rows.items():
            totals = Group(group, self.job.device).total(torch.stack(self._sent[group]).sum(0))
            expected, room = totals[:, row]
            gaps = (torch.stack(self._received[group]).sum(0) - expected).abs() / room
            # What is not finite is the gradient check's finding, or the loss scaler's business.
            self.groups[group] = gaps.nan_to_num(0, 0).amax() / self.slack
        self.excess = torch.stack([torch.zeros_like(self.excess), *self.groups.values()]).amax()
        return self.excess > 1

    def _on_reduction(self, reduction: Reduction) -> None:
        group, rows = reduction.group, reduction.rows
        if group.size() == 1:
            return
        self._rows[group] = reduction.own_row
        if reduction.is_done:
            self._received[group].append(_columns(rows[reduction.own_row][None])[0, 0])
            return
        (sums, norms), kind = _columns(rows) * reduction.factor, torch.finfo(rows.dtype)
        # Each of a ring's additions rounds, in any order. So does the checksum itself.
        unit = _UNITS_OF_ROUNDING * (math.sqrt(group.size()) * kind.eps / 2 + 4 * torch.finfo().eps)
        underflow = kind.smallest_normal * math.sqrt(rows.shape[1])
        self._sent[group].append(torch.stack([sums, unit * (norms + sums.abs() + underflow)]))
