"""Runs causal attention on operands for which every healthy kernel gives a known answer.

Where a result must be exact, a query sees one or two keys at a score of exactly 0, and all others so far
below that their probability is 0. No exponential rounds, whichever way it is computed or recomputed.
Scores cannot be read from outside. They are made so large that their last bit changes a probability
several times over, and the context is judged with room for any rounding.
"""

import itertools
import math

import torch
from torch import Tensor

from megatron_sdc.checks.replay.known_matmuls import opposites, precision
from megatron_sdc.interfaces import Attention, ModelAdapter

# exp(-128) is 0 even in FP32.
_GAP = 128
# TF32 keeps no more, and fused kernels cannot take FP32 scores so large that their last bit matters.
_MOST_BITS = 11
_TOLERANCE = 2**-4


def attends_rightly(job: ModelAdapter, attention: Attention, seed: int) -> bool | None:
    """None if a head has too few features to tell all positions apart."""
    if 4 * _label_width(job.token_shape[0]) > 3 * attention.features:
        return None
    bench = _Bench(job, attention, seed)
    return bench.copies_values() and bench.copies_keys() and bench.weighs_scores()


def _label_width(positions: int) -> int:
    """How many features it takes for each position to have another half of them."""
    return next(width for width in itertools.count(2) if math.comb(width, width // 2) >= positions)


class _Bench:
    def __init__(self, job: ModelAdapter, attention: Attention, seed: int) -> None:
        self._attention, self._dtype = attention, attention.dtype
        self._generator = torch.Generator(job.device).manual_seed(seed % 2**63)
        self._query_shape = (*job.token_shape, attention.heads, attention.features)
        self._key_shape = (*job.token_shape, attention.groups, attention.features)
        self._positions = torch.arange(job.token_shape[0], device=job.device)
        self._features = torch.arange(attention.features, device=job.device)
        self._width = _label_width(job.token_shape[0])
        self._bits = min(precision(attention.dtype), _MOST_BITS)
        self._unscale = 2.0 ** math.ceil(-math.log2(attention.scale))
        # Kernels apply the scale at different points, which only a power of two forgives.
        self._scales_exactly = attention.scales_once and self._unscale * attention.scale == 1

    def copies_values(self) -> bool:
        """Each query sees only its own key, so the context is the values, and likewise for the gradients."""
        query, key = self._matching(self._positions)
        zero, sharing = torch.zeros_like(key), self._attention.heads // self._attention.groups
        for values in opposites(self._generator, self._bits, self._dtype, *self._key_shape):
            # Not both at once: a fused backward sums their product twice, in two orders.
            context, *gradients = self._attend(query, key, values, zero)
            if not torch.equal(context, self._for_each_head(values)) or any(g.any() for g in gradients):
                return False
            gradient = values.new_zeros(self._query_shape)
            gradient[:, :, self._draw(sharing) :: sharing] = values
            *others, value_gradient = self._attend(query, key, zero, gradient)
            if not torch.equal(value_gradient, values) or any(other.any() for other in others):
                return False
        return True

    def copies_keys(self) -> bool:
        """Every other query sees two keys alike, and its gradient is their difference."""
        is_exact = self._scales_exactly and self._dtype != torch.float32
        all_values = opposites(self._generator, self._bits, self._dtype, *self._key_shape)
        for parity in (0, 1):
            places = self._positions + parity
            query, key = self._matching(places // 2)
            is_second = ((places % 2 == 1) & (self._positions > 0)).view(-1, 1, 1, 1)
            # With these, the two scores' gradients are -1 and 1.
            value = 2.0 * (is_second & (self._features == 0))
            # The features that tell positions apart carry no difference, so they move.
            for turn in range(0, len(self._features), len(self._features) - self._width):
                turned_query, turned_key = query.roll(turn, -1), key.roll(turn, -1)
                is_free = (self._features >= self._width).roll(turn)
                for values in all_values:
                    difference = values * self._unscale * (is_second & is_free)
                    found = self._attend(turned_query, turned_key + difference, value, value)[1]
                    expected = self._for_each_head(difference).float() * self._attention.scale
                    if not ((found - expected).abs() <= (0 if is_exact else 4 * _TOLERANCE)).all():
                        return False
        return True

    def weighs_scores(self) -> bool:
        unit = 1 << (self._bits - 1)
        # In [2 * unit, 4 * unit) the last bit is worth 2. These two neighbours differ in all of the mantissa.
        levels = [(3 * unit - 2, 2.0)]
        if not self._scales_exactly:
            # Rounded scores are known only to tie.
            levels = [(2 * (unit + self._draw(unit)), 0.0) for _ in range(4)]
        is_high = (
            torch.rand(len(self._positions), generator=self._generator, device=self._positions.device) < 0.5
        )
        # These two differ in all of the exponent.
        levels += [(0, 1.5), (0, 2.0)]
        return all(self._weighs(*level, high) for level in levels for high in (is_high, ~is_high))

    def _weighs(self, base: float, step: float, is_high: Tensor) -> bool:
        """Keys score `base`, or `step` more. Each feature of the context sums a few keys' probabilities."""
        features, reach = self._features, self._attention.reach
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
        """Queries and keys that score 0 where their labels are equal, and `_GAP` or more less elsewhere."""
        halves = itertools.combinations(range(self._width), self._width // 2)
        chosen = torch.tensor(list(itertools.islice(halves, len(labels))), device=labels.device)[labels]
        half = torch.zeros(len(labels), len(self._features), device=labels.device).scatter_(1, chosen, 1.0)
        # Each product in a score of 0 is 0. Products that cancel would not, once a kernel has scaled them.
        other_half = (self._features < self._width).float() - half
        return (half * -_GAP * self._unscale)[:, None, None], other_half[:, None, None]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, gradient: Tensor) -> list[Tensor]:
        shapes = self._query_shape, self._key_shape, self._key_shape, self._query_shape
        operands = zip((query, key, value, gradient), shapes, strict=True)
        return list(self._attention.attend(*(t.to(self._dtype).expand(s).contiguous() for t, s in operands)))

    def _for_each_head(self, of_groups: Tensor) -> Tensor:
        return of_groups.repeat_interleave(self._attention.heads // self._attention.groups, 2)

    def _draw(self, high: int) -> int:
        return int(torch.randint(high, (), generator=self._generator, device=self._positions.device))
