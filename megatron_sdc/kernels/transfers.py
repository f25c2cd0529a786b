"""Copies for which the host does not wait, and which do not take a launch for each tensor."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain `to` would make the host wait for all the work that the device has in its queue."""
    on_host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # torch batches the copies only if all tensors are of one type.
    by_type: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        by_type[source.dtype].append((target, source))
    for pairs in by_type.values():
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs], non_blocking=True)


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    copy_all(clones, [tensor.detach() for tensor in tensors])
    return clones
