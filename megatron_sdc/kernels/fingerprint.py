"""The fingerprint: a keyed 64-bit hash of every byte of a tensor, which is the same on every device.

Checks compare fingerprints in place of tensors, so one changed bit is a mismatch. Only fingerprints under the
same key can be compared. fingerprint_scheme.py has the definition and the odds of a miss.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_sdc.kernels import fingerprint_cpu
from megatron_sdc.kernels.fingerprint_scheme import Span, derive_key

__all__ = ["bytes_of", "derive_key", "fingerprint", "fingerprints"]

_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_NBYTES = operator.attrgetter("nbytes")


def bytes_of(tensor: Tensor) -> Tensor:
    """Returns the bytes of the elements in row-major order. A contiguous tensor is viewed, not copied."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of at most one element counts as contiguous with any stride, which view(dtype) refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _in_plain_memory(tensor: Tensor) -> Tensor:
    """Returns a tensor whose address and length give exactly the bytes of this one's elements."""
    # A tensor whose storage was freed has no address. `bytes_of` then raises, where a kernel would crash.
    is_plain = type(tensor) in _PLAIN_TYPES and tensor.is_contiguous() and tensor.data_ptr()
    return tensor if is_plain and not (tensor.is_conj() or tensor.is_neg()) else bytes_of(tensor)


def _addresses_if_plain(tensors: Sequence[Tensor]) -> list[int] | None:
    """Returns the addresses if `_in_plain_memory` would change no tensor. It runs no Python for each."""
    if not (_PLAIN_TYPES.issuperset(map(type, tensors)) and all(map(Tensor.is_contiguous, tensors))):
        return None
    if any(map(Tensor.is_conj, tensors)) or any(map(Tensor.is_neg, tensors)):
        return None
    addresses = [*map(Tensor.data_ptr, tensors)]
    return addresses if all(addresses) else None


def fingerprint(tensor: Tensor, key: int) -> Tensor:
    """Returns the tensor's fingerprint, as an int64 scalar on its device. The CPU does not wait for it."""
    plain = _in_plain_memory(tensor)
    return _hash_spans(((plain.data_ptr(), plain.nbytes),), key, plain.device)[0]


def fingerprints(tensors: Sequence[Tensor], key: int) -> Tensor:
    """Returns a vector of the fingerprints of tensors on one device. On a GPU, one launch reads them all."""
    (_,) = {*map(Tensor.get_device, tensors)}
    if (addresses := _addresses_if_plain(tensors)) is None:
        # This list keeps any copies alive, since the spans are only addresses.
        tensors = [*map(_in_plain_memory, tensors)]
        addresses = [*map(Tensor.data_ptr, tensors)]
    return _hash_spans(tuple(zip(addresses, map(_NBYTES, tensors), strict=True)), key, tensors[0].device)


def _hash_spans(spans: tuple[Span, ...], key: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return fingerprint_cpu.hash_spans(spans, key)
    from megatron_sdc.kernels import fingerprint_triton

    return fingerprint_triton.hash_spans(spans, key, device)
