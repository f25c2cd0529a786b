"""The comparison of two traces, on made-up tensors: where it ends, what it tolerates, and what it costs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_sdc.checks.replay.comparison import AGREED, Comparison, is_mismatch
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace import TensorTrace, TracePoint
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import Cast, Kernels
from megatron_sdc.verdict.suspects import Severity

# Distances: one within BF16's drift, one between that and FP8's, and one that nothing explains.
ULP, EIGHTH, HUGE = 2**-8, 2**-3, 100
CASTS = {"0.fc1": Cast.NORMED_INPUT, "0.fc2": Cast.OPERANDS, "0.attention": Cast.INTERMEDIATES}
KERNELS = Kernels(drift=2**-5, routers=("router.output",), casts=CASTS)
ROUTED = ["qkv.output", "router.output", "expert.output", "router.output#2", "qkv.input_grad"]
MLP = [
    *("fc1.output", "fc2.input", "fc2.output", "fc2.output_grad", "fc2.weight.grad", "fc2.input_grad"),
    *("fc1.output_grad", "fc1.output_grad>sent", "fc1.input_grad", "attention.input_grad"),
]


def trace(names, gaps, *, is_noisy=False, collectives=0):
    """Returns a trace that is as far from the one with no gaps as these say."""
    points = [TracePoint(name, collectives, False, is_noisy) for name in names]
    sketches = {name: torch.tensor([[2.0 * gaps.get(name, 0)], [1.0]]) for name in names}
    return TensorTrace(points, torch.tensor([name in gaps for name in names]).long(), sketches)


def comparison(names, gaps, *, is_noisy=False, collectives=0, prefix="0.", tolerances=None, **options):
    one, other = (trace(names, own, is_noisy=is_noisy, collectives=collectives) for own in ({}, gaps))
    return Comparison(one, other, tolerances or Tolerances(KERNELS), prefix, **options)


def first_mismatch(pair):
    mismatch = pair.mismatch()
    assert bool(is_mismatch(pair.outcome())) == bool(mismatch)
    return mismatch and mismatch.point


@pytest.mark.parametrize("why", ["is_tolerant", "is_noisy"])
@pytest.mark.parametrize(
    ("gaps", "point", "outcome"),
    [
        ({}, None, AGREED),
        ({"expert.output": HUGE}, "expert.output", 2),
        ({"qkv.output": ULP, "qkv.input_grad": HUGE}, "qkv.input_grad", 4),
        ({"qkv.output": ULP, "router.output": HUGE, "expert.output": HUGE}, None, 1),
        ({"router.output#2": ULP, "qkv.input_grad": HUGE}, None, 3),
        ({"qkv.output": HUGE, "router.output": HUGE}, "qkv.output", 0),
    ],
)
def test_only_a_router_that_differs_ends_a_comparison(why, gaps, point, outcome):
    pair = comparison(ROUTED, gaps, **{why: True})
    assert (first_mismatch(pair), int(pair.outcome())) == (point, outcome)


def test_a_router_that_should_repeat_is_a_mismatch_and_does_not_enlarge_an_earlier_one():
    assert first_mismatch(comparison(ROUTED, {"router.output": ULP})) == "router.output"
    rerouted = comparison(ROUTED, {"qkv.output": ULP, "router.output": HUGE, "expert.output": HUGE})
    assert rerouted.mismatch().severity == Severity.ROUNDING
    assert rerouted.distances() == {"qkv.output": ULP}


def test_another_ranks_router_ends_it_too():
    pair = comparison(ROUTED, {"expert.output": HUGE}, last_router=0)
    assert (pair.mismatch(), pair.distances()) == (None, {})


@pytest.mark.parametrize(
    ("gaps", "point"),
    [
        ({"fc1.output": EIGHTH, "fc2.input": EIGHTH}, None),
        ({"attention.input_grad": EIGHTH}, None),
        ({"fc2.input": ULP, "fc2.output": EIGHTH, "fc2.output_grad": EIGHTH}, None),
        ({"fc1.output_grad": ULP, "fc1.output_grad>sent": EIGHTH, "fc1.input_grad": EIGHTH}, None),
        ({"fc2.input": EIGHTH}, "fc2.input"),
        ({"fc2.output": EIGHTH}, "fc2.output"),
        ({"fc2.weight.grad": EIGHTH}, "fc2.weight.grad"),
        ({"fc1.input_grad": EIGHTH}, "fc1.input_grad"),
        ({"fc2.weight.grad": ULP, "fc1.input_grad": EIGHTH}, "fc1.input_grad"),
        ({"fc2.input_grad": ULP, "fc1.output_grad": EIGHTH}, "fc1.output_grad"),
    ],
)
def test_fp8s_drift_is_owed_only_past_a_cast(gaps, point):
    assert first_mismatch(comparison(MLP, gaps, is_tolerant=True)) == point
    if len(gaps) == 1 or not point:
        assert comparison(MLP, gaps).mismatch().severity == (Severity.LARGE if point else Severity.ROUNDING)


def test_a_layer_in_bf16_has_no_casts():
    assert first_mismatch(comparison(MLP, {"fc1.output": EIGHTH}, prefix="1.", is_noisy=True)) == "fc1.output"


def test_another_ranks_tolerated_difference_may_have_been_amplified():
    gaps = {"fc1.input_grad": EIGHTH}
    assert first_mismatch(comparison(MLP, gaps, collectives=1, is_noisy=True)) is None
    assert comparison(MLP, gaps, collectives=1).mismatch().severity == Severity.LARGE


def test_what_is_learned_past_a_cast_does_not_hold_before_one():
    tolerances = Tolerances(KERNELS)
    healthy = {"fc1.output_grad": ULP, "fc1.input_grad": EIGHTH}
    assert tolerances.widen(comparison(MLP, healthy).distances())
    for gaps, point in [
        (healthy | {"fc1.input_grad": 0.4}, None),
        ({"fc1.input_grad": 0.4}, "fc1.input_grad"),
    ]:
        assert first_mismatch(comparison(MLP, gaps, tolerances=tolerances, is_tolerant=True)) == point


class Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations += 1
        return function(*args, **(kwargs or {}))


def test_a_long_trace_takes_no_more_operations_to_send_and_compare():
    def operations(points):
        names = [f"fc1.output#{number}" for number in range(points)]
        own, theirs = trace(names, {}, is_noisy=True), trace(names, {names[-1]: HUGE}, is_noisy=True)
        with Counting() as counting:
            received = TensorTrace.from_message(unpack(pack(theirs.as_message(), torch.device("cpu"))))
            outcome = Comparison(received, own, Tolerances(KERNELS), "0.").outcome()
        assert is_mismatch(outcome)
        return counting.operations

    assert operations(800) == operations(2)
