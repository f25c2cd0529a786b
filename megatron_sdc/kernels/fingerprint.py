"""The fingerprint: a keyed 64-bit hash of every byte of a tensor, which is the same on every device.

Checks compare fingerprints in place of tensors, so one changed bit is a mismatch. Only fingerprints under the
same key can be compared. fingerprint_scheme.py has the definition and the odds of a miss.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_sdc.kernels import fingerprint_cpu
from megatron_sdc.kernels.fingerprint_scheme import Span, derive_key

__all__ = ["bytes_of", "derive_key", "fingerprint", "fingerprints"]


def bytes_of(tensor: Tensor) -> Tensor:
    """Returns the bytes of the elements in row-major order. A contiguous tensor is viewed, not copied."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of at most one element counts as contiguous with any stride, which view(dtype) refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _in_plain_memory(tensor: Tensor) -> Tensor:
    """Returns a tensor whose address and length give exactly the bytes of this one's elements."""
    # A tensor whose storage was freed has no address. `bytes_of` then raises, where a kernel would crash.
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_contiguous() and tensor.data_ptr()
    return tensor if is_plain and not (tensor.is_conj() or tensor.is_neg()) else bytes_of(tensor)


def fingerprint(tensor: Tensor, key: int) -> Tensor:
    """Returns the tensor's fingerprint, as an int64 scalar on its device. The CPU does not wait for it."""
    return fingerprints([tensor], key)[0]


def fingerprints(tensors: Sequence[Tensor], key: int) -> Tensor:
    """Returns a vector of the fingerprints of tensors on one device. On a GPU, one launch reads them all."""
    (device,) = {tensor.device for tensor in tensors}
    # This list keeps any copies alive, since the spans are only addresses.
    plain = [_in_plain_memory(tensor) for tensor in tensors]
    spans: tuple[Span, ...] = tuple((tensor.data_ptr(), tensor.nbytes) for tensor in plain)
    if device.type == "cpu":
        return fingerprint_cpu.hash_spans(spans, key)
    from megatron_sdc.kernels import fingerprint_triton

    return fingerprint_triton.hash_spans(spans, key, device)
