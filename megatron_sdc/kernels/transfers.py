"""Copies for which the CPU does not wait, and which do not take a kernel launch for each tensor."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

_DTYPE = operator.attrgetter("dtype")


def upload(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns numbers, or nested sequences of them, as a tensor on the device.

    It copies through pinned memory. A plain `to` would make the CPU wait for all work in the device's queue.
    """
    on_cpu = torch.as_tensor(values, dtype=dtype, device="cpu")
    return on_cpu.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_cpu


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source into its target, asynchronously and in batches."""
    # torch batches the copies only if all tensors are of one type.
    types = [*map(_DTYPE, sources)]
    for dtype in dict.fromkeys(types):
        are_of_it = [*map(operator.is_, types, itertools.repeat(dtype))]
        own_targets, own_sources = ([*itertools.compress(each, are_of_it)] for each in (targets, sources))
        torch._foreach_copy_(own_targets, own_sources, non_blocking=True)


def converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Returns the tensors in this type, through one allocation and one batch of copies if any has another."""
    if {*map(_DTYPE, tensors)} == {dtype}:
        return tensors
    flat = tensors[0].new_empty(sum(map(Tensor.numel, tensors)), dtype=dtype)
    copies: Sequence[Tensor] = torch._C._nn.unflatten_dense_tensors(flat, [*tensors])
    with torch.no_grad():
        torch._foreach_copy_([*copies], [*tensors])
    return copies


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns a detached copy of each tensor."""
    clones = [torch.empty_like(tensor) for tensor in tensors]
    copy_all(clones, [tensor.detach() for tensor in tensors])
    return clones
