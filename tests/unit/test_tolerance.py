"""The sketch and the small-integer test, on plain tensors."""

from types import SimpleNamespace

import pytest
import torch

from helpers.outside import require
from megatron_sdc.checks.replay.known_matmuls import multiplies_exactly
from megatron_sdc.checks.replay.tolerance import EXCURSION_STEPS, Tolerances
from megatron_sdc.interfaces import Kernels
from megatron_sdc.kernels import compiled
from megatron_sdc.kernels.sketch import MAX_BUCKETS, distances, sketch

BF16_TOLERANCE = 2**-5


def draw(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def gap(one, other, **options):
    return float(distances([sketch(one)], [sketch(other)], **options))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e15])
@pytest.mark.parametrize("size", [1, 7, 1000, 8 * MAX_BUCKETS + 5, 1 << 20])
def test_rounding_stays_within_the_tolerance_at_any_size_and_scale(size, scale):
    exact = draw(size) * scale
    assert gap(exact.bfloat16(), exact.bfloat16()) == 0
    assert gap(exact.bfloat16(), (exact * (1 + 2**-9 * draw(size, 1))).bfloat16()) < BF16_TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [0, 7, 1000, 9 * MAX_BUCKETS + 5])
def test_the_compiled_sketch_is_torchs(monkeypatch, size, dtype):
    require("numba")
    values, sketches = draw((size, 2)).to(dtype)[:, 0], []
    values[3:4], values[500:501], values[-1:] = torch.nan, -torch.inf, 0
    for is_wanted in (False, True):
        monkeypatch.setattr(compiled, "is_wanted", is_wanted)
        sketches.append(sketch(values))
    assert compiled.loops()
    torch.testing.assert_close(*sketches, equal_nan=True)


@pytest.mark.parametrize("position", [0, 54_321, -1])
@pytest.mark.parametrize("wrong", [30.0, 1e30, torch.inf, torch.nan])
def test_one_wrong_element_in_a_million_is_seen(position, wrong):
    values = draw(1 << 20).bfloat16()
    damaged = values.clone()
    damaged[position] = wrong
    assert min(gap(values, damaged), gap(damaged, values)) > 4 * BF16_TOLERANCE


def test_an_overflow_under_loss_scaling_hides_only_its_own_bucket():
    values = draw(1000).half()
    damaged = values.clone()
    damaged[3] = torch.inf
    assert gap(values, damaged, may_overflow=True) == 0
    damaged[4] = 100
    assert gap(values, damaged, may_overflow=True) > 1


def test_pairs_that_are_compared_together_do_not_affect_each_other():
    sizes = [(0, 0), (7, 7), (1000, 1000), (1000, 500), (1 << 16, 1 << 16), (300, 300), (50, 50)]
    pairs = [(draw(n) * 100**i, (draw(m) + 0.01 * draw(m, 1)) * 100**i) for i, (n, m) in enumerate(sizes)]
    pairs[5][1][0] = torch.nan
    found = distances(*([sketch(values) for values in side] for side in zip(*pairs, strict=True))).tolist()
    assert found == pytest.approx([gap(*pair) for pair in pairs])
    assert [found[0], found[3], found[5]] == [0, torch.inf, torch.inf]
    assert all(0 < found[i] < BF16_TOLERANCE for i in (1, 2, 4, 6))


def test_a_distance_is_relative_to_its_bucket_and_a_typical_one():
    one, other = torch.tensor([[1.0, 0, 0], [2, 4, 6]]), torch.tensor([[-2.0, 0, 0], [2, 4, 6]])
    assert float(distances([one], [other])) == 3 / (2 + 4)


def passes(matmul, outputs=48, inputs=4096, tokens=(64, 2)):
    def multiply(given, weight, gradient):
        flat = matmul(gradient.flatten(0, 1).t(), given.flatten(0, 1))
        return matmul(given, weight.t()), matmul(gradient, weight), flat

    linear = SimpleNamespace(weight=torch.empty(outputs, inputs, dtype=torch.bfloat16), multiply=multiply)
    model = SimpleNamespace(device=torch.device("cpu"), token_shape=tokens)
    return [multiplies_exactly(model, linear, seed) for seed in range(3)]


@pytest.mark.parametrize("pieces", [1, 2, 16])
def test_integers_sum_exactly_in_any_order(pieces):
    def in_pieces(left, right):
        return sum(a @ b for a, b in zip(left.chunk(pieces, -1), right.chunk(pieces), strict=True))

    assert all(passes(in_pieces))


@pytest.mark.parametrize("mask", [1, 0x40, 0x4000])
def test_any_flipped_bit_fails_the_integer_test(mask):
    def faulty(left, right):
        result = left @ right
        result.view(torch.int16).view(-1)[17] ^= mask
        return result

    assert not any(passes(faulty))


def test_excursions_lapse_together_and_leave_what_most_devices_have_shown():
    tolerances = Tolerances(Kernels(drift=BF16_TOLERANCE))
    for step in range(EXCURSION_STEPS):
        if step in (0, EXCURSION_STEPS - 1):
            tolerances.allow_excursion({"point": 3 * tolerances.tolerance("point")})
            tolerances.widen({"point": 2**-6})
        assert tolerances.tolerance("point") >= 12 * BF16_TOLERANCE
        tolerances.end_step()
    assert (tolerances.tolerance("point"), tolerances.uncomparable) == (2**-4, set())
