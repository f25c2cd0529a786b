"""Copies of a weight inside one replica: on each tensor-parallel rank, and at both ends of a pipeline."""

import torch
from torch import Tensor

from megatron_sdc.fingerprint import fingerprints
from megatron_sdc.job import Job
from megatron_sdc.peers.group import Group


def differing_twins(job: Job, key: int, ignored: set[str]) -> dict[str, Tensor]:
    """For each, a boolean scalar on the device. At least one rank of a group that differs sees it."""
    flags: dict[str, Tensor] = {}
    for group, tensors in job.twins():
        if group.size() > 1 and (names := [name for name in tensors if name not in ignored]):
            own = fingerprints([tensors[name] for name in names], key)
            for name, flag in zip(names, torch.ne(Group(group, job.device).maximum(own), own), strict=True):
                flags[name] = flags[name] | flag if name in flags else flag
    return flags
