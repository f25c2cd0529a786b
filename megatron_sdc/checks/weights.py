"""Replicas must hold the same weights."""

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, cost_of_reading
from megatron_sdc.fingerprint import fingerprint, fingerprints
from megatron_sdc.job import Workload
from megatron_sdc.peers.group import Group


class WeightsCheck(Check):
    """Runs after backward: between an update and the next forward, gathered weights are stale."""

    name = "weights"
    purpose = "the replicas compare their weights, and their masters where those are not sharded"
    budget_share = 0.1
    needs_copies = 2

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.weight_bytes, workload)

    def inspect(self, attempt: Attempt) -> Tensor:
        flags = [torch.zeros((), dtype=torch.bool, device=self.job.device)]
        for weights in self.job.weights():
            if weights.tensors and weights.group.size() > 1:
                own = fingerprint(fingerprints(list(weights.tensors.values()), attempt.key), attempt.key)
                # Unless all are equal, some rank's is not the largest.
                flags.append(torch.ne(Group(weights.group, self.job.device).maximum(own), own))
        return torch.stack(flags).any()
