"""A keyed 64-bit hash of a tensor's bytes, the same on every device. `scheme` defines it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_sdc.errors import SDCError
from megatron_sdc.fingerprint import cpu
from megatron_sdc.fingerprint.scheme import TILE_BYTES, derive_key

__all__ = ["bytes_of", "derive_key", "fingerprint", "fingerprints", "verify_device"]


def bytes_of(tensor: Tensor) -> Tensor:
    """The bytes of the elements in row-major order. Only a strided view is copied."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of at most one element counts as contiguous with any stride, which view(dtype) refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def fingerprint(tensor: Tensor, key: int) -> Tensor:
    """An int64 scalar on the tensor's device. The host does not wait for it."""
    data = bytes_of(tensor)
    if data.is_cuda:
        from megatron_sdc.fingerprint import kernel

        return kernel.hash_bytes(data, key)
    return torch.tensor(cpu.hash_bytes(data.numpy(), key), dtype=torch.int64)


def fingerprints(tensors: Sequence[Tensor], key: int) -> Tensor:
    """One fingerprint for each of several tensors on one device."""
    return torch.stack([fingerprint(tensor, key) for tensor in tensors])


def verify_device(device: torch.device) -> None:
    """Refuse a device whose fingerprints are not the CPU's: every verdict would rest on them."""
    sample = torch.arange(40 * TILE_BYTES + 7).remainder(251).to(torch.uint8)
    key = derive_key("start-up")
    try:
        moved = sample.to(device)
        agrees = all(int(fingerprint(moved[i:], key)) == int(fingerprint(sample[i:], key)) for i in (0, 1))
    except Exception as error:
        raise SDCError(f"the fingerprint kernel does not run on {device}: {error!r}") from error
    if not agrees:
        raise SDCError(f"the fingerprint kernel gives wrong results on {device}")
