"""Healthy devices that round differently in a model with experts, where rounding can reroute tokens."""

import pytest

from helpers.jobs import PLAIN, protect
from helpers.layouts import EXPERTS, FULL_RECOMPUTE, MOE

pytestmark = pytest.mark.slow

SWIGLU = f"{PLAIN} --swiglu"
# The sum is then not known to differ, as with a compiler that tunes it all the same.
UNDECLARED = "--deterministic-mode"
IN_THE_BACKWARD = "module=self_attention.linear_qkv,phase=weight_grad"
AFTER_THE_ROUTER = "module=mlp.experts.local_experts.0.linear_fc2,phase=forward"


def lasting(site, rank=1, pattern="scale:1000"):
    return [f"rank={rank},layer=all,{site},step=4,mode=permanent,pattern={pattern}"]


@pytest.mark.parametrize(
    ("site", "tensor"),
    [(IN_THE_BACKWARD, "linear_qkv.weight.grad"), (AFTER_THE_ROUTER, "linear_fc2.output")],
    ids=["backward", "after-the-router"],
)
def test_the_compiled_sum_makes_no_rank_odd(train, site, tensor):
    job = train(f"{SWIGLU} {MOE} {protect(1, 1)}", faults=lasting(site), quirks="other_experts_sum")
    assert "From the compiled sum in the experts' backward on, audits use a tolerance" in job.log
    assert "summed in another order" in job.logs[1]
    assert job.first_strikes == [(1, 4)]
    assert job.notices == []
    assert job.outcomes == [(4, "hardware", [1], "stop")]
    assert job.verdict["tensor"].endswith(tensor)


def test_the_experts_backward_is_exact_before_the_compiled_sum(train):
    faults = lasting("module=mlp.experts.local_experts.0.linear_fc1,phase=weight_grad", pattern="bits:1")
    job = train(f"{SWIGLU} {MOE} {protect(layer=1)}", faults=faults, quirks="other_experts_sum")
    assert job.outcomes == [(4, "hardware", [1], "stop")]


@pytest.mark.parametrize(
    ("site", "tensor"),
    [
        ("layer=0,module=attention_context,phase=input_grad", "_grad"),
        ("layer=1,module=attention_context,phase=forward", "core_attention.output"),
    ],
    ids=["backward", "after-the-router"],
)
def test_a_rank_that_is_odd_only_in_its_backward_is_compared_past_the_routers(train, site, tensor):
    flags = f"{SWIGLU} {MOE} {UNDECLARED} {protect(microbatch=1)}"
    faults = [f"rank=1,{site},step=4,mode=permanent,pattern=scale:1000"]
    job = train(flags, faults=faults, quirks="other_experts_sum")
    assert job.outcomes == [(1, "inconclusive", [1], "none"), (4, "hardware", [1], "stop")]
    assert job.verdict["check"] == "microbatch_audit"
    assert job.verdict["tensor"].endswith(tensor)


def test_the_compiled_sum_may_cross_ranks_and_be_recomputed(train):
    flags = f"{SWIGLU} {EXPERTS} {FULL_RECOMPUTE} {protect(microbatch=1)}"
    faults = [f"rank=1,layer=0,{IN_THE_BACKWARD},step=4,mode=permanent,pattern=scale:1000"]
    job = train(flags, ranks=4, faults=faults, quirks="other_experts_sum")
    assert job.outcomes == [(4, "hardware", [1], "stop")]


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [(EXPERTS, 4), (f"{MOE} --moe-router-load-balancing-type global_aux_loss", 3)],
    ids=["expert-parallel", "global-loss"],
)
def test_a_token_that_one_rank_reroutes_is_no_finding_on_the_others(train, layout, ranks):
    flags = f"{SWIGLU} {layout} {UNDECLARED} {protect(1, 1)}"
    job = train(flags, ranks=ranks, quirks="other_experts_sum one_token_rerouted")
    job.assert_exit(0)
    assert "token rerouted" in job.logs[1]
    ((step, verdict, candidates, action),) = job.outcomes
    assert (step, verdict, action) == (1, "inconclusive", "none")
    assert 1 in candidates
    # Only the first step has had a second attempt.
    assert job.checks["layer_audit"] == job.checks["microbatch_audit"] == 7


def test_a_rank_that_reroutes_takes_no_side_on_what_follows_the_router(train):
    faults = lasting(IN_THE_BACKWARD, rank=2)
    job = train(f"{PLAIN} {MOE} {protect(layer=1)}", ranks=4, faults=faults, quirks="other_matmul_order")
    assert job.outcomes == [(1, "inconclusive", [1], "none"), (4, "hardware", [2], "stop")]


def test_a_forward_that_rarely_fails_to_repeat_leaves_the_backward_audited(train):
    flags = f"{PLAIN} {MOE} {protect(layer=1)}"
    job = train(flags, faults=lasting(IN_THE_BACKWARD), quirks="noisy_attention_until_step_2")
    assert "core_attention.output" in job.notices[0]
    assert job.outcomes == [(4, "hardware", [1], "stop")]
