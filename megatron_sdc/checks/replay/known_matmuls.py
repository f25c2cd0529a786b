"""The two known-answer tests for a linear's three matmuls: output, input gradient and weight gradient.

The small-integer test multiplies sparse matrices of 1 and -1, whose sums are exact in any order. It shows a
wrong sum. Small integers leave most bits of a result at zero, so the copy test makes each matmul copy values
that use all bits, and then their inverses. It shows a stuck bit in a result or in an FP8 operand.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_sdc.interfaces import Linear, ModelAdapter

# With at most about this many products of +-1 in a sum, every partial sum stays far below 256, up to which
# BF16 holds all integers.
_MAX_PRODUCTS = 400
# FP8's largest numbers are 7 times a power of two, so with this as the largest value, scales are exact.
_LARGEST_VALUE = 7
# A wrong result passes Freivalds's check for at most one probe in this many, and FP64 still sums exactly.
_PROBE_VALUES = 1 << 20
# A block of so many elements takes 128 MiB in FP64.
_BLOCK_ELEMENTS = 1 << 24

# The three operands of a linear, as matrices: tokens x inputs, outputs x inputs, and tokens x outputs.
_INPUTS, _WEIGHT, _GRADIENT = range(3)
# For the output, the input gradient and the weight gradient: each factor, and the axis that is summed.
_FACTORS = (((_INPUTS, 1), (_WEIGHT, 1)), ((_GRADIENT, 1), (_WEIGHT, 0)), ((_GRADIENT, 0), (_INPUTS, 0)))
_WEIGHT_GRADIENT = 2
_LEFT, _RIGHT = range(2)
# The significant bits of each operand under FP8, whose formats are E4M3, E4M3 and E5M2.
_FP8_BITS = (4, 4, 3)
# FP8 matmuls keep only about 14 bits of a sum.
_MAX_FP8_DIGITS = 2
# Three digits of so many bits fill FP32, and each survives TF32 or a 16-bit operand.
_FP32_DIGIT_BITS = 8


def multiplies_exactly(model: ModelAdapter, linear: Linear, seed: int) -> bool:
    """Runs the small-integer test, and returns whether all three results are right."""
    generator = torch.Generator(model.device).manual_seed(seed % 2**63)
    outputs, inputs = linear.weight.shape
    longest_sum = max(outputs, inputs, math.prod(model.token_shape))
    # One element in so many is not zero, and so one product in the square of that.
    one_in = max(2, math.ceil(math.sqrt(longest_sum / _MAX_PRODUCTS)))

    def draw(high: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=generator, dtype=dtype, device=model.device)

    def operand(*shape: int) -> Tensor:
        drawn = draw(2 * one_in, torch.int16, *shape)
        values = ((drawn == 0).to(torch.int8) - (drawn == 1).to(torch.int8)).to(linear.weight.dtype)
        values.view(-1)[0] = _LARGEST_VALUE
        return values

    tokens = model.token_shape
    operands = operand(*tokens, inputs), operand(outputs, inputs), operand(*tokens, outputs)
    results = [result.detach().flatten(0, -2) for result in linear.multiply(*operands)]
    given, weight, gradient = (values.flatten(0, -2) for values in operands)
    factors = (given, weight.t()), (gradient, weight), (gradient.t(), given)
    for result, (left, right) in zip(results, factors, strict=True):
        # Freivalds's check multiplies both sides by a random vector, so it needs no second matmul.
        probe = draw(_PROBE_VALUES, torch.int64, result.shape[1]).double() + 1
        is_whole = torch.equal(result, result.round())
        if not is_whole or not torch.equal(_times(result, probe), _times(left, _times(right, probe))):
            return False
    return True


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Returns the exact product in FP64, computed a block at a time so that no large copy is made."""
    blocks = matrix.split(max(1, _BLOCK_ELEMENTS // matrix.shape[1]))
    return torch.cat([(block.double() * vector).sum(1) for block in blocks])


def significant_bits(dtype: torch.dtype) -> int:
    """Returns the number of bits in a floating-point type's mantissa, the implied one included."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def inverse_pair(generator: torch.Generator, bits: int, dtype: torch.dtype, *shape: int) -> list[Tensor]:
    """Returns random values of `bits` bits in [1, 2), and those in (-4, -2] that differ in every such bit.

    So a bit that is stuck, in the sign, the exponent or the mantissa, is wrong in one of the two tensors.
    """
    unit = 1 << (bits - 1)
    drawn = torch.randint(unit, 2 * unit, shape, generator=generator, dtype=dtype, device=generator.device)
    return [drawn / unit, (2 * unit - 1 - drawn + unit) / (-unit / 2)]


def copies_exactly(model: ModelAdapter, linear: Linear, seed: int) -> bool:
    """Runs the copy test, and returns whether all three matmuls kept every bit."""
    test = _CopyTest(model, linear, seed)
    # A run on zeros must give zeros, and tells each result's dtype.
    dtypes = []
    for result in test.multiply({}):
        if result.any():
            return False
        dtypes.append(result.dtype)
    # Under FP8 each factor takes its turn, since a cast may be at fault too.
    sides = (_RIGHT, _LEFT) if linear.is_fp8 else (_RIGHT,)
    return all(test.copies(product, side, dtype) for product, dtype in enumerate(dtypes) for side in sides)


class _CopyTest:
    """Builds operands with which a linear's matmul only copies bits, and compares what comes out.

    A result may have more bits than an operand. So one factor holds "digits" of a few bits each. Each row of
    the other, the selector, picks a few digits and shifts them by powers of two, so that together they fill
    the result's mantissa and no addition rounds.
    """

    def __init__(self, model: ModelAdapter, linear: Linear, seed: int) -> None:
        self._linear = linear
        self._token_shape = model.token_shape
        self._generator = torch.Generator(model.device).manual_seed(seed % 2**63)
        outputs, inputs = linear.weight.shape
        tokens = math.prod(model.token_shape)
        self._shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)

    def multiply(self, given: dict[int, Tensor], accumulated: float = 0.0) -> Sequence[Tensor]:
        """Runs the three matmuls, and returns their results as matrices. Operands not `given` are zero."""
        inputs, weight, gradient = (
            given[operand].contiguous() if operand in given else self._zeros(*shape)
            for operand, shape in enumerate(self._shapes)
        )
        inputs, gradient = (values.unflatten(0, self._token_shape) for values in (inputs, gradient))
        results = self._linear.multiply(inputs, weight, gradient, accumulated)
        return [result.detach().flatten(0, -2) for result in results]

    def copies(self, product: int, side: int, dtype: torch.dtype) -> bool:
        """Returns whether one of the three products, of this dtype, copies the digits on one of its sides."""
        source, source_axis = _FACTORS[product][side]
        picker, picker_axis = _FACTORS[product][1 - side]
        depth = self._shapes[source][source_axis]
        columns = self._shapes[source][1 - source_axis]
        rows = self._shapes[picker][1 - picker_axis]
        operand_dtype = self._linear.weight.dtype
        result_bits, operand_bits = significant_bits(dtype), significant_bits(operand_dtype)

        if self._linear.is_fp8:
            bits = _FP8_BITS[source]
        elif dtype == torch.float32:
            bits = _FP32_DIGIT_BITS
        else:
            bits = min(result_bits, operand_bits)
        digits = min(result_bits // bits, depth)
        if self._linear.is_fp8:
            digits = min(digits, _MAX_FP8_DIGITS)
        # In a wider accumulator, the bits that the digits leave come from the value that it starts with.
        rest = 0.0
        if product == _WEIGHT_GRADIENT and result_bits > operand_bits:
            rest = 2.0 ** (1 - bits * digits) - 2.0 ** (1 - result_bits)

        first = torch.randint(depth, (rows,), generator=self._generator, device=self._generator.device)
        picks = [(first + digit) % depth for digit in range(digits)]
        # The factors are shifted against each other, so that both stay in the range of FP16 and FP8.
        shift = 2.0**bits
        selector = self._zeros(rows, depth)
        for digit, picked in enumerate(picks):
            selector.scatter_(1, picked[:, None], shift ** (1 - digit))

        all_values = inverse_pair(self._generator, bits, operand_dtype, depth, columns)
        for values, start in zip(all_values, (rest, -2 * rest), strict=True):
            expected = torch.full((rows, columns), start, dtype=dtype, device=values.device)
            for digit, picked in enumerate(picks):
                expected.add_(values[picked], alpha=shift**-digit)
            left, right = selector.clone(), values / shift
            spoilt = self._make_fp8_scales_exact(left, right, shift) if self._linear.is_fp8 else None
            given = {picker: left if picker_axis else left.t(), source: right.t() if source_axis else right}
            result = self.multiply(given, start)[product]
            is_wrong = (result if side == _RIGHT else result.t()) != expected
            if spoilt:
                row, column = spoilt
                is_wrong[row] = False
                is_wrong[:, column] = False
            if is_wrong.any():
                return False
        return True

    def _make_fp8_scales_exact(self, left: Tensor, right: Tensor, shift: float) -> tuple[int, int]:
        """Makes each factor's largest value 7 times a power of two, as FP8's is, by changing one element.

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
