"""Replicas must hold the same weights."""

import torch

from megatron_sdc.checks.base import Attempt, Check, Contribution, Inspection
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.comm.all_reduce import cancelling
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Workload
from megatron_sdc.kernels.fingerprint import fingerprint, fingerprints


class WeightsCheck(Check):
    """Runs after backward: between an update and the next forward, gathered weights are stale."""

    name = "weights"
    purpose = "all copies of each weight are compared, and of each master that is not sharded"
    budget_share = 0.1
    is_of_the_pass = False

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.runs_before_saves = True
        self.compares_tied_weights = True
        """Until some have drifted: the others' gradients then differ too."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.weight_bytes, workload)

    def inspect(self, attempt: Attempt) -> Contribution:
        return self.inspect_state(attempt)

    def inspect_state(self, occasion: Inspection) -> Contribution:
        copies = [(weights.group, weights.tensors) for weights in self.job.weights()]
        differences = torch.zeros(4, dtype=torch.float64, device=self.job.device)
        for group, tensors in [*copies, *(self.job.twins() if self.compares_tied_weights else ())]:
            if tensors and group.size() > 1:
                digest = fingerprint(fingerprints(list(tensors.values()), occasion.key), occasion.key)
                differences += cancelling(digest, group)
        return Contribution(differences, lambda totals: bool(totals.any()))
