"""The sketch: a small linear summary of a tensor, for comparing results that may differ by rounding.

Element i falls into bucket i modulo the number of buckets. A sketch holds each bucket's sum and its Euclidean
norm. Rounding moves a sum by a small fraction of that norm; one wrong element moves it by its whole error.
So in a bucket of n elements, an error of about `2 * tolerance * sqrt(n)` typical elements is seen. In a BF16
tensor of 32 million elements, that is one element that is off by about six times a typical one.
"""

import torch
from torch import Tensor

from megatron_sdc.kernels import compiled

# This keeps a sketch within 32 KiB. It is a prime, so that neither the rows of a matrix nor a periodic fault
# line up with the buckets.
MAX_BUCKETS = 4093
# A small tensor gets fewer buckets, an odd number, so that each norm still reflects its typical values.
_MIN_PER_BUCKET = 8


def sketch(tensor: Tensor) -> Tensor:
    """Returns the buckets' sums and norms, as two rows of FP32 on the tensor's device."""
    values = tensor.detach().reshape(-1)
    if values.dtype not in (torch.bfloat16, torch.float16):
        values = values.float()
    width = min(MAX_BUCKETS, len(values) // _MIN_PER_BUCKET | 1)
    # Below the smallest normal number, rounding errors stop shrinking with the values.
    floor = torch.finfo(values.dtype).smallest_normal
    if values.is_cpu and (loops := compiled.loops()):
        # torch allocates the result, so that the benchmark counts its memory.
        result = values.new_zeros(2, width, dtype=torch.float32)
        loops.sketch(values.float().contiguous().numpy(), floor, result.numpy())
        return result
    rest = len(values) % width
    rows = values[: len(values) - rest].view(-1, width)
    tail = values[len(values) - rest :].float()
    sums = rows.sum(0, dtype=torch.float32)
    norms = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32)
    sums[:rest] += tail
    norms[:rest] = torch.hypot(norms[:rest], tail)
    return torch.stack([sums, norms + floor])


def distance(one: Tensor, other: Tensor, *, may_overflow: bool = False) -> Tensor:
    """Returns the distance between two sketches, as a scalar on their device. Tolerances are in its units.

    It is the largest difference between the sums of a bucket, relative to the values in that bucket and in a
    typical one. It is infinite if the shapes differ, or if a bucket is finite in only one sketch. Such
    buckets are ignored if the values `may_overflow`, as they may under FP16 loss scaling.
    """
    if one.shape != other.shape:
        return torch.full((), torch.inf, device=one.device)
    finite, other_finite = one[0].isfinite(), other[0].isfinite()
    both = finite & other_finite
    # The smaller of the two counts, so that a huge error does not widen its own tolerance.
    scales = torch.minimum(one.abs().amax(0), other.abs().amax(0)).where(both, 0).nan_to_num(posinf=0)
    gaps = ((one[0] - other[0]).abs() / (scales + scales.mean())).where(both, 0).nan_to_num(0, torch.inf)
    return gaps.amax() if may_overflow else gaps.where(finite == other_finite, torch.inf).amax()
