"""The known-answer test for causal attention.

It shows a wrong bit in the scores, the context, or the gradient of the queries or the values.

Where a result must be exact, a query sees one or two keys at a score of exactly 0, and all others so far
below that their probability is 0. No exponential rounds, whichever way it is computed or recomputed.
Scores cannot be read from outside. They are made so large that their last bit changes a probability
sevenfold, and the context is compared within a tolerance that covers any rounding.

It misses:
- a stuck bit in the keys' gradient, or in the 13 lowest bits of FP32;
- a stuck low bit in the queries' gradient, and a fault that changes all scores of a row alike, unless the
  softmax scale is a power of two and is applied all at once;
- a single score that is too low, in a row of more than about 16 times as many keys as a head has features.
"""

import itertools
import math

import torch
from torch import Tensor

from megatron_sdc.checks.replay.known_matmuls import inverse_pair, significant_bits
from megatron_sdc.interfaces import Attention, ModelAdapter

# A key that a query must not see scores at least this far below 0. exp(-128) is 0 even in FP32.
_GAP = 128
# The test uses at most so many significant bits. TF32 keeps no more, and fused kernels cannot take FP32
# scores so large that their last bit matters.
_MAX_BITS = 11
# A result that cannot be exact may be off by this fraction: more than rounding, less than a wrong score.
_TOLERANCE = 2**-4


def attends_correctly(model: ModelAdapter, attention: Attention, seed: int) -> bool | None:
    """Runs the attention test, and returns whether all results are right.

    Returns None if a head has too few features: the positions' labels may take three quarters of them.
    """
    if 4 * _label_width(model.token_shape[0]) > 3 * attention.features:
        return None
    test = _AttentionTest(model, attention, seed)
    return test.copies_values() and test.copies_keys() and test.weighs_scores()


def _label_width(positions: int) -> int:
    """Returns how many features it takes to label each position with a different half of them."""
    return next(width for width in itertools.count(2) if math.comb(width, width // 2) >= positions)


class _AttentionTest:
    """The three parts of the test. Tensors have the shape sequence x batch x heads x features."""

    def __init__(self, model: ModelAdapter, attention: Attention, seed: int) -> None:
        self._attention = attention
        self._dtype = attention.dtype
        self._heads_per_group = attention.heads // attention.groups
        self._generator = torch.Generator(model.device).manual_seed(seed % 2**63)
        self._query_shape = (*model.token_shape, attention.heads, attention.features)
        self._key_shape = (*model.token_shape, attention.groups, attention.features)
        self._positions = torch.arange(model.token_shape[0], device=model.device)
        self._features = torch.arange(attention.features, device=model.device)
        self._width = _label_width(model.token_shape[0])
        self._bits = min(significant_bits(attention.dtype), _MAX_BITS)
        self._unscale = 2.0 ** math.ceil(-math.log2(attention.scale))
        """The smallest power of two that at least undoes the softmax scale."""
        # Kernels apply the scale at different points, which only a power of two forgives.
        self._scales_exactly = attention.scales_once and self._unscale * attention.scale == 1

    def copies_values(self) -> bool:
        """Returns whether the context and the values' gradient are exact.

        Each query sees only its own key. So the context is a copy of the values, and the values' gradient is
        a copy of the context's.
        """
        query, key = self._matching(self._positions)
        zero = torch.zeros_like(key)
        for values in inverse_pair(self._generator, self._bits, self._dtype, *self._key_shape):
            # Either the values or the gradient is zero: a fused backward sums their product in two orders.
            context, *gradients = self._attend(query, key, values, zero)
            if not torch.equal(context, self._for_each_head(values)) or any(g.any() for g in gradients):
                return False
            # Only one head of each group gets a gradient, so that nothing is summed.
            gradient = values.new_zeros(self._query_shape)
            gradient[:, :, self._draw(self._heads_per_group) :: self._heads_per_group] = values
            *others, value_gradient = self._attend(query, key, zero, gradient)
            if not torch.equal(value_gradient, values) or any(other.any() for other in others):
                return False
        return True

    def copies_keys(self) -> bool:
        """Returns whether the queries' gradient is right.

        Every other query sees two keys with equal scores, so that its gradient is their scaled difference.
        """
        is_exact = self._scales_exactly and self._dtype != torch.float32
        tolerance = 0 if is_exact else 4 * _TOLERANCE
        all_values = inverse_pair(self._generator, self._bits, self._dtype, *self._key_shape)
        for parity in (0, 1):
            places = self._positions + parity
            query, key = self._matching(places // 2)
            is_second = ((places % 2 == 1) & (self._positions > 0)).view(-1, 1, 1, 1)
            # With this as the values and as the context's gradient, the two scores' gradients are -1 and 1.
            value = 2.0 * (is_second & (self._features == 0))
            # The features that hold the labels carry no difference, so they rotate until all have had a turn.
            for turn in range(0, len(self._features), len(self._features) - self._width):
                turned_query, turned_key = query.roll(turn, -1), key.roll(turn, -1)
                is_free = (self._features >= self._width).roll(turn)
                for values in all_values:
                    difference = values * self._unscale * (is_second & is_free)
                    found = self._attend(turned_query, turned_key + difference, value, value)[1]
                    expected = self._for_each_head(difference).float() * self._attention.scale
                    if not ((found - expected).abs() <= tolerance).all():
                        return False
        return True

    def weighs_scores(self) -> bool:
        """Returns whether the context is right when the keys score at one of two neighbouring levels."""
        unit = 1 << (self._bits - 1)
        if self._scales_exactly:
            # In [2 * unit, 4 * unit) the last bit is worth 2. These neighbours differ in all of the mantissa.
            levels = [(3 * unit - 2, 2.0)]
        else:
            # Rounded scores are known only to tie.
            levels = [(2 * (unit + self._draw(unit)), 0.0) for _ in range(4)]
        chances = torch.rand(len(self._positions), generator=self._generator, device=self._positions.device)
        is_high = chances < 0.5
        # Scores of 1.5 and 2 differ in all of the exponent.
        levels += [(0, 1.5), (0, 2.0)]
        return all(self._weighs(*level, high) for level in levels for high in (is_high, ~is_high))

    def _weighs(self, base: float, step: float, is_high: Tensor) -> bool:
        """Returns whether the context is right when keys score `base`, or `step` more where `is_high`.

        The values are one-hot, so each feature of the context is the sum of a few keys' probabilities.
        """
        features = self._features
        reach = self._attention.reach
        is_first, is_second = (features == 0).float(), (features == 1).float()
        query = base * is_first + step * is_second
        key = (is_first + is_high[:, None] * is_second) / self._attention.scale
        value = (self._positions[:, None] % len(features) == features).float()
        context = self._attend(query, key[:, None, None], value[:, None, None], torch.zeros_like(query))[0]
        sums = (value.double() * (step * is_high[:, None]).exp()).cumsum(0)
        if reach < len(sums):
            sums = torch.cat([sums[:reach], sums[reach:] - sums[:-reach]])
        expected = (sums / sums.sum(1, keepdim=True)).float()[:, None, None]
        return bool(((context - expected).abs() <= _TOLERANCE * expected).all())

    def _matching(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns queries and keys that score 0 where their labels are equal, and at most -_GAP elsewhere."""
        halves = itertools.combinations(range(self._width), self._width // 2)
        chosen = torch.tensor(list(itertools.islice(halves, len(labels))), device=labels.device)[labels]
        half = torch.zeros(len(labels), len(self._features), device=labels.device).scatter_(1, chosen, 1.0)
        # Each product in a score of 0 is 0. Products that cancel would not, once a kernel has scaled them.
        other_half = (self._features < self._width).float() - half
        return (half * -_GAP * self._unscale)[:, None, None], other_half[:, None, None]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, gradient: Tensor) -> list[Tensor]:
        """Expands the operands to their real shapes, and returns the context and the three gradients."""
        shapes = self._query_shape, self._key_shape, self._key_shape, self._query_shape
        operands = [
            operand.to(self._dtype).expand(shape).contiguous()
            for operand, shape in zip((query, key, value, gradient), shapes, strict=True)
        ]
        return list(self._attention.attend(*operands))

    def _for_each_head(self, of_groups: Tensor) -> Tensor:
        return of_groups.repeat_interleave(self._heads_per_group, 2)

    def _draw(self, high: int) -> int:
        return int(torch.randint(high, (), generator=self._generator, device=self._positions.device))
