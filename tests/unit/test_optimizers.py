"""Each optimizer's formula is the update that torch applies."""

import pytest
import torch

from megatron_sdc.mcore.optimizers import OPTIMIZERS, algorithm_named


@pytest.mark.parametrize(
    ("name", "inner_class", "options"),
    [
        ("adam", torch.optim.AdamW, {}),
        ("adam", torch.optim.Adam, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_the_coefficients_give_the_update(name, inner_class, options):
    torch.manual_seed(0)
    weight = torch.randn(64)
    inner = inner_class([weight], lr=0.1, weight_decay=0.1, **options)
    (group,) = inner.param_groups
    algorithm = algorithm_named(name)
    assert [known for known in OPTIMIZERS if known.fits(group)] == [algorithm]
    for _ in range(3):
        before = weight.clone()
        weight.grad = torch.randn(64)
        inner.step()
        state = inner.state[weight]
        formula = algorithm.coefficients(inner, group, state)
        step = formula.rate * state[algorithm.first_moment]
        if algorithm.second_moment:
            step /= state[algorithm.second_moment].sqrt() * formula.unbias + formula.epsilon
        torch.testing.assert_close(weight, formula.keep * before - step)
    moments = sum(value.nbytes for value in state.values() if value.ndim)
    assert algorithm.bytes_for_each_parameter(None) * weight.numel() == weight.nbytes + moments
