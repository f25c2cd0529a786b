"""One operator is judged against a reference: other roundings pass, and one wrong element does not."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_sdc.checks.replay.operators import OperatorJudge, OperatorLog, find_disputes

CPU = torch.device("cpu")
aten = torch.ops.aten


class Device(TorchDispatchMode):
    """Has other kernels for some operators, below whatever watches them."""

    def __init__(self, kernels):
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self._kernels.get(func, func)(*args, **kwargs or {})


def work(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, weight = (torch.randn(64, 256, generator=generator).to(dtype) for _ in range(2))

    def run():
        scores = (inputs @ weight.t()) / 16
        return F.layer_norm(F.gelu(scores.softmax(-1) @ inputs), (256,)).sum(0)

    return run


def judged(run, kernels):
    """Returns the first disputed operator, and the errors of a healthy device and of one with `kernels`."""

    def on_both(make):
        modes = make(), make()
        for mode, device in zip(modes, (contextlib.nullcontext(), Device(kernels)), strict=True):
            with device, mode:
                run()
        return modes

    disputes = find_disputes(*(log.calls() for log in on_both(lambda: OperatorLog(1, CPU))))
    healthy, other = on_both(lambda: OperatorJudge(disputes))
    return healthy.places[disputes[0].label].split()[0], healthy.errors[0], other.errors[0]


def in_four_parts(left, right):
    return sum(aten.mm(*parts) for parts in zip(left.chunk(4, 1), right.chunk(4, 0), strict=True))


def in_tf32(*operands):
    return aten.mm(
        *((operand.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32) for operand in operands)
    )


def for_this_type(dtype, operator, kernel):
    return {operator: lambda *args: (kernel if args[0].dtype == dtype else operator)(*args)}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [(torch.bfloat16, in_four_parts), (torch.float16, in_four_parts), (torch.float32, in_tf32)],
)
def test_another_rounding_is_within_the_tolerance(dtype, kernel, seed):
    name, healthy, other = judged(work(dtype, seed), for_this_type(dtype, aten.mm.default, kernel))
    assert name == "mm"
    assert healthy < other < 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("operator", [aten.mm.default, aten._softmax.default, aten.gelu.default])
@pytest.mark.parametrize("factor", [-8, 1.25, torch.nan])
def test_one_wrong_element_is_beyond_it(dtype, operator, factor):
    def wrong(*args):
        result = operator(*args)
        result.view(-1)[result.abs().argmax()] *= factor
        return result

    name, healthy, other = judged(work(dtype, 0), for_this_type(dtype, operator, wrong))
    assert name == operator.overloadpacket.__name__
    assert 4 * healthy < 1 < other


def test_judging_changes_no_operand_and_draws_nothing():
    def run():
        torch.manual_seed(0)
        return torch.ones(8, 8).mul_(3).bernoulli_(0.5).add_(1), torch.get_rng_state()

    with OperatorLog(1, CPU) as log:
        run()
    calls = log.calls()
    disputes = [d for call in calls for d in find_disputes([call], [call._replace(outputs=[0])])]
    with OperatorJudge(disputes) as judge:
        found = run()
    assert judge.errors == [0] * 4
    assert all(map(torch.equal, found, run()))
