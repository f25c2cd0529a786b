"""Replicas must hold the same weights."""

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, Occasion, cost_of_reading
from megatron_sdc.checks.twins import differing_twins
from megatron_sdc.fingerprint import fingerprint, fingerprints
from megatron_sdc.job import Job, Workload
from megatron_sdc.peers.group import Group
from megatron_sdc.peers.ring import Peers


class WeightsCheck(Check):
    """Runs after backward: between an update and the next forward, gathered weights are stale."""

    name = "weights"
    purpose = "all copies of each weight are compared, and of each master that is not sharded"
    budget_share = 0.1
    is_of_the_pass = False

    def __init__(self, job: Job, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.runs_before_saves = True
        self.compares_twins = True
        """Until some have drifted: the others' gradients then differ too."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.weight_bytes, workload)

    def inspect(self, attempt: Attempt) -> Tensor:
        return self.inspect_state(attempt)

    def inspect_state(self, attempt: Occasion) -> Tensor:
        flags = [torch.zeros((), dtype=torch.bool, device=self.job.device)]
        if self.compares_twins:
            flags += [differs.any() for _, differs in differing_twins(self.job, attempt.key)]
        for weights in self.job.weights():
            if weights.tensors and weights.group.size() > 1:
                own = fingerprint(fingerprints(list(weights.tensors.values()), attempt.key), attempt.key)
                # Unless all are equal, some rank's is not the largest.
                flags.append(torch.ne(Group(weights.group, self.job.device).maximum(own), own))
        return torch.stack(flags).any()
