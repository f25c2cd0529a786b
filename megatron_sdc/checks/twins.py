"""Copies of a weight inside one replica: on each tensor-parallel rank, and at both ends of a pipeline."""

import torch
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.interfaces import ModelAdapter
from megatron_sdc.kernels.fingerprint import fingerprints


def differing_twins(job: ModelAdapter, key: int) -> list[tuple[list[str], Tensor]]:
    """Names, and a flag on the device for each. At least one rank of a group that differs sees it."""
    found = []
    for group, tensors in job.twins():
        if group.size() > 1 and tensors:
            own = fingerprints(list(tensors.values()), key)
            found.append((list(tensors), torch.ne(Group(group, job.device).maximum(own), own)))
    return found
