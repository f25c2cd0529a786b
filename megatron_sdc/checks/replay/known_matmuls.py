"""Runs a linear's kernels on small integers, whose sums are exact in any order.

Two healthy devices may round a real matmul differently. They cannot differ here, and the right answer is
known, so a wrong one needs no vote.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_sdc.interfaces import Linear, ModelAdapter

# With at most about this many products of +-1 in a sum, every partial sum stays far below 256, up to which
# BF16 holds all integers.
_MOST_PRODUCTS = 400
# FP8's largest numbers are 7 times a power of two, so with this as the largest value, scales are exact.
_LARGEST = 7
_BLOCK_ELEMENTS = 1 << 24


def multiplies_exactly(job: ModelAdapter, linear: Linear, seed: int) -> bool:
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


def precision(dtype: torch.dtype) -> int:
    """Significant bits, the implied one included."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def opposites(generator: torch.Generator, bits: int, dtype: torch.dtype, *shape: int) -> list[Tensor]:
    """Random values of `bits` bits in [1, 2), then those in (-4, -2] that differ from them in every bit.

    So a bit that is stuck, in the sign, the exponent or the mantissa, is wrong in one of the two.
    """
    unit = 1 << (bits - 1)
    drawn = torch.randint(unit, 2 * unit, shape, generator=generator, dtype=dtype, device=generator.device)
    return [drawn / unit, (2 * unit - 1 - drawn + unit) / (-unit / 2)]


_INPUTS, _WEIGHT, _GRADIENT = range(3)
# For the output, the input gradient and the weight gradient: each factor, and the axis that is summed.
_FACTORS = (((_INPUTS, 1), (_WEIGHT, 1)), ((_GRADIENT, 1), (_WEIGHT, 0)), ((_GRADIENT, 0), (_INPUTS, 0)))
# E4M3, E4M3 and E5M2.
_FP8_BITS = (4, 4, 3)
# FP8 matmuls keep only about 14 bits of a sum.
_MOST_FP8_DIGITS = 2
# Three fill FP32, and each survives TF32 or a 16-bit operand.
_FP32_DIGIT_BITS = 8


def copies_exactly(job: ModelAdapter, linear: Linear, seed: int) -> bool:
    bench = _Bench(job, linear, seed)
    dtypes = []
    for result in bench.multiply({}):
        if result.any():
            return False
        dtypes.append(result.dtype)
    # Under FP8 each factor takes its turn, since a cast may be at fault too.
    sides = (1, 0) if linear.is_fp8 else (1,)
    return all(bench.copies(product, side, dtypes[product]) for product in range(3) for side in sides)


class _Bench:
    def __init__(self, job: ModelAdapter, linear: Linear, seed: int) -> None:
        self._linear, self._tokens = linear, job.token_shape
        self._generator = torch.Generator(job.device).manual_seed(seed % 2**63)
        (outputs, inputs), tokens = linear.weight.shape, math.prod(job.token_shape)
        self._shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)

    def multiply(self, given: dict[int, Tensor], accumulated: float = 0.0) -> Sequence[Tensor]:
        """On matrices. Those that are not given are zero."""
        inputs, weight, gradient = (
            given[role].contiguous() if role in given else self._zeros(*shape)
            for role, shape in enumerate(self._shapes)
        )
        inputs, gradient = (values.unflatten(0, self._tokens) for values in (inputs, gradient))
        return [
            r.detach().flatten(0, -2) for r in self._linear.multiply(inputs, weight, gradient, accumulated)
        ]

    def copies(self, product: int, side: int, dtype: torch.dtype) -> bool:
        """The factor on this side holds the digits. Each row of the other picks a few, and shifts them."""
        (source, source_axis), (picker, picker_axis) = _FACTORS[product][side], _FACTORS[product][1 - side]
        depth, columns = self._shapes[source][source_axis], self._shapes[source][1 - source_axis]
        rows, is_fp8 = self._shapes[picker][1 - picker_axis], self._linear.is_fp8
        own_dtype = self._linear.weight.dtype
        bits = _FP32_DIGIT_BITS if dtype == torch.float32 else min(precision(dtype), precision(own_dtype))
        bits = _FP8_BITS[source] if is_fp8 else bits
        digits = min(precision(dtype) // bits, depth, _MOST_FP8_DIGITS if is_fp8 else depth)
        # What the digits leave of a wider accumulator comes from the value that it starts with.
        is_wider = product == 2 and precision(dtype) > precision(own_dtype)
        rest = 2.0 ** (1 - bits * digits) - 2.0 ** (1 - precision(dtype)) if is_wider else 0.0

        first = torch.randint(depth, (rows,), generator=self._generator, device=self._generator.device)
        picks = [(first + digit) % depth for digit in range(digits)]
        # Shifted against each other, so that both factors stay in the range of FP16 and FP8.
        shift, selector = 2.0**bits, self._zeros(rows, depth)
        for digit, picked in enumerate(picks):
            selector.scatter_(1, picked[:, None], shift ** (1 - digit))
        all_values = opposites(self._generator, bits, own_dtype, depth, columns)
        for values, start in zip(all_values, (rest, -2 * rest), strict=True):
            expected = torch.full((rows, columns), start, dtype=dtype, device=values.device)
            for digit, picked in enumerate(picks):
                expected.add_(values[picked], alpha=shift**-digit)
            left, right = selector.clone(), values / shift
            spoilt = self._anchor(left, right, shift) if is_fp8 else None
            given = {picker: left if picker_axis else left.t(), source: right.t() if source_axis else right}
            result = self.multiply(given, start)[product]
            is_wrong = (result if side else result.t()) != expected
            if spoilt:
                is_wrong[spoilt[0]] = is_wrong[:, spoilt[1]] = False
            if is_wrong.any():
                return False
        return True

    def _anchor(self, left: Tensor, right: Tensor, shift: float) -> tuple[int, int]:
        """Make each factor's largest value 7 times a power of two, as FP8's is, so that scales are exact.

        Returns the row and the column of the result that this spoils.
        """
        row, column = (
            int(torch.randint(size, (), generator=self._generator, device=left.device))
            for size in (len(left), right.shape[1])
        )
        left[row, 0] = 1.75 * shift
        right[0, column] = (3.5 if right.abs().max() <= 3.5 / shift else 7) / shift
        return row, column

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._linear.weight.dtype, device=self._generator.device)
