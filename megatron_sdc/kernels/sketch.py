"""The sketch: a small linear summary of a tensor, for comparing results that may differ by rounding.

Element i falls into bucket i modulo the number of buckets. A sketch holds each bucket's sum and its Euclidean
norm. Rounding moves a sum by a small fraction of that norm; one wrong element moves it by its whole error.
So in a bucket of n elements, an error of about `2 * tolerance * sqrt(n)` typical elements is seen. In a BF16
tensor of 32 million elements, that is one element that is off by about six times a typical one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_sdc.kernels import compiled
from megatron_sdc.kernels.transfers import upload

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
        loops.sketch(np.from_dlpack(values.float().contiguous()), floor, result.numpy())
        return result
    rest = len(values) % width
    rows = values[: len(values) - rest].view(-1, width)
    tail = values[len(values) - rest :].float()
    sums = rows.sum(0, dtype=torch.float32)
    norms = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32)
    sums[:rest] += tail
    norms[:rest] = torch.hypot(norms[:rest], tail)
    return torch.stack([sums, norms + floor])


def distances(ones: Sequence[Tensor], others: Sequence[Tensor], *, may_overflow: bool = False) -> Tensor:
    """Returns the distance between each pair of sketches, on their device. Tolerances are in its units.

    It is the largest difference between the sums of a bucket, relative to the values in that bucket and in a
    typical one. It is infinite if the shapes differ, or if a bucket is finite in only one sketch. Such
    buckets are ignored if the values `may_overflow`, as they may under FP16 loss scaling.

    The number of operations does not grow with the number of pairs, and the CPU does not wait for them.
    """
    is_unlike = [one.shape != other.shape for one, other in zip(ones, others, strict=True)]
    left = torch.cat(list(ones), 1)
    right = torch.cat([ones[i] if unlike else others[i] for i, unlike in enumerate(is_unlike)], 1)
    widths, unlike = upload([[one.shape[1] for one in ones], is_unlike], left.device, torch.int64)

    def of_each_pair(buckets: Tensor, reduction: str) -> Tensor:
        # The safe form would wait for the device to check the widths.
        return torch.segment_reduce(buckets, reduction, lengths=widths, unsafe=True)

    finite, right_finite = left[0].isfinite(), right[0].isfinite()
    both = finite & right_finite
    # The smaller of the two counts, so that a huge error does not widen its own tolerance.
    scales = torch.minimum(left.abs().amax(0), right.abs().amax(0)).where(both, 0).nan_to_num(posinf=0)
    typical = of_each_pair(scales, "mean").repeat_interleave(widths, output_size=len(scales))
    gaps = ((left[0] - right[0]).abs() / (scales + typical)).where(both, 0).nan_to_num(0, torch.inf)
    if not may_overflow:
        gaps = gaps.where(finite == right_finite, torch.inf)
    return of_each_pair(gaps, "max").where(unlike == 0, torch.inf)
