"""A small linear summary of a tensor, for comparing results that differ by rounding.

Element i falls into bucket i modulo the width. A sketch holds each bucket's sum and its Euclidean norm.
Rounding moves a sum by a small share of that norm; one wrong element moves it by its whole error. So in a
bucket of n elements, an error of about `2 * tolerance * sqrt(n)` typical elements is seen.
"""

import torch
from torch import Tensor

from megatron_sdc.kernels import compiled

# A prime, so that neither the rows of a matrix nor a periodic fault line up with the buckets.
MOST_BUCKETS = 4093
_LEAST_PER_BUCKET = 8


def sketch(tensor: Tensor) -> Tensor:
    """Sums and norms, as two rows of float32 on the tensor's device."""
    values = tensor.detach().reshape(-1)
    if values.dtype not in (torch.bfloat16, torch.float16):
        values = values.float()
    width = min(MOST_BUCKETS, len(values) // _LEAST_PER_BUCKET | 1)
    # Below the smallest normal number, rounding errors stop shrinking with the values.
    floor = torch.finfo(values.dtype).smallest_normal
    if values.is_cpu and (loops := compiled.loops()):
        # Made by torch, so that the benchmark counts its memory.
        result = values.new_zeros(2, width, dtype=torch.float32)
        loops.sketch(values.float().contiguous().numpy(), floor, result.numpy())
        return result
    rest = len(values) % width
    rows, tail = values[: len(values) - rest].view(-1, width), values[len(values) - rest :].float()
    sums = rows.sum(0, dtype=torch.float32)
    norms = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32)
    sums[:rest] += tail
    norms[:rest] = torch.hypot(norms[:rest], tail)
    return torch.stack([sums, norms + floor])


def distance(one: Tensor, other: Tensor, *, may_overflow: bool = False) -> Tensor:
    """The largest gap between two sketches' sums, relative to the values in that bucket and in a typical one.

    A bucket that is finite in only one of them is infinitely far, unless the values `may_overflow`.
    """
    if one.shape != other.shape:
        return torch.full((), torch.inf, device=one.device)
    finite, other_finite = one[0].isfinite(), other[0].isfinite()
    both = finite & other_finite
    # The smaller of the two, so that a huge error does not widen its own allowance.
    scales = torch.minimum(one.abs().amax(0), other.abs().amax(0)).where(both, 0).nan_to_num(posinf=0)
    gaps = ((one[0] - other[0]).abs() / (scales + scales.mean())).where(both, 0).nan_to_num(0, torch.inf)
    return gaps.amax() if may_overflow else gaps.where(finite == other_finite, torch.inf).amax()
