"""Runs a linear's kernels on small integers, whose sums are exact in any order.

Two healthy devices may round a real matmul differently. They cannot differ here, and the right answer is
known, so a wrong one needs no vote.
"""

import math

import torch
from torch import Tensor

from megatron_sdc.job import Job, Linear

# With at most about this many products of +-1 in a sum, every partial sum stays far below 256, up to which
# BF16 holds all integers.
_MOST_PRODUCTS = 400
# FP8's largest numbers are 7 times a power of two, so with this as the largest value, scales are exact.
_LARGEST = 7
_BLOCK_ELEMENTS = 1 << 24


def multiplies_exactly(job: Job, linear: Linear, seed: int) -> bool:
    generator = torch.Generator(job.device).manual_seed(seed % 2**63)
    outputs, inputs = linear.weight.shape
    one_in = max(2, math.ceil(math.sqrt(max(outputs, inputs, math.prod(job.token_shape)) / _MOST_PRODUCTS)))

    def draw(high: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=generator, dtype=dtype, device=job.device)

    def operand(*shape: int) -> Tensor:
        drawn = draw(2 * one_in, torch.int16, *shape)
        values = ((drawn == 0).to(torch.int8) - (drawn == 1).to(torch.int8)).to(linear.weight.dtype)
        values.view(-1)[0] = _LARGEST
        return values

    operands = operand(*job.token_shape, inputs), operand(outputs, inputs), operand(*job.token_shape, outputs)
    results = [result.detach().flatten(0, -2) for result in linear.multiply(*operands)]
    given, weight, gradient = (values.flatten(0, -2) for values in operands)
    factors = (given, weight.t()), (gradient, weight), (gradient.t(), given)
    for result, (left, right) in zip(results, factors, strict=True):
        # Freivalds's check, which costs no second matmul.
        probe = draw(1 << 20, torch.int64, result.shape[1]).double() + 1
        is_whole = torch.equal(result, result.round())
        if not is_whole or not torch.equal(_times(result, probe), _times(left, _times(right, probe))):
            return False
    return True


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Exact, in float64, a block at a time so that no large copy is made."""
    blocks = matrix.split(max(1, _BLOCK_ELEMENTS // matrix.shape[1]))
    return torch.cat([(block.double() * vector).sum(1) for block in blocks])
