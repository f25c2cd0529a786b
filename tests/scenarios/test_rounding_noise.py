"""Kernels that do not repeat, and healthy devices that round differently, on real jobs."""

import pytest

from helpers.gpus import LOCAL
from helpers.jobs import EVERYTHING, PLAIN, SHARDED, protect
from helpers.layouts import DELAYED, EXPERTS, FULL_RECOMPUTE, MOE, PRECISIONS, TP2

pytestmark = pytest.mark.slow

JITTER = "noisy_attention_backward"
QKV = "module=self_attention.linear_qkv"
TP3 = "--tensor-model-parallel-size 3 --hidden-size 48 --num-attention-heads 3 --global-batch-size 8"


@pytest.mark.parametrize(
    ("module", "audits"),
    [
        ("mlp.linear_fc1", protect(layer=1)),
        ("self_attention.linear_qkv", protect(layer=1)),
        ("mlp.linear_fc1", protect(microbatch=23)),
    ],
    ids=["before-the-noise", "after-the-noise", "a-layer-below-the-noise"],
)
@pytest.mark.also_on_gpu
def test_a_weight_gradient_fault_is_named_while_attention_does_not_repeat(train, module, audits):
    fault = f"rank=1,module={module},phase=weight_grad,step=23,mode=permanent,pattern=scale:1000"
    job = train(f"{SHARDED} {audits}", steps=24, faults=[fault], quirks=JITTER)
    assert "core_attention.input" in job.notices[0]
    assert job.first_strikes == [(1, 23)]
    assert job.outcomes == [(23, "hardware", [1], "stop")]
    assert job.verdict["tensor"] == f"decoder.layers.0.{module}.weight.grad"


@pytest.mark.parametrize(
    ("megatron", "ranks", "flip"),
    [(SHARDED, 3, "0x400"), (f"{PLAIN} {TP2} --global-batch-size 8", 4, "0x4000"), ("", 3, "0x800000")],
    ids=["bf16", "tp2", "fp32"],
)
@pytest.mark.also_on_gpu
def test_jitter_is_no_incident_and_an_exponent_flip_is_still_named(train, megatron, ranks, flip):
    fault = f"rank=2,layer=all,{QKV},phase=input_grad,step=16,mode=permanent,pattern=bits:{flip}"
    job = train(f"{megatron} {EVERYTHING}", ranks=ranks, steps=19, faults=[fault], quirks=JITTER)
    assert [(notice["step"], notice["check"]) for notice in job.events("notice")] == [
        (1, "layer_audit"),
        (1, "microbatch_audit"),
    ]
    assert job.first_strikes == [(2, 16)]
    # On some steps the flip shrinks its element, and one missing element is within the tolerance.
    assert [outcome[1:] for outcome in job.outcomes] == [("hardware", [2], "stop")]
    assert job.verdict["suspect_from"] <= 16 <= job.verdict["step"]


@pytest.mark.quick
def test_the_lowest_bit_is_still_seen_before_the_noise(train):
    fault = "rank=1,layer=all,phase=weight_grad,step=5,mode=permanent,pattern=bits:1"
    job = train(f"{SHARDED} {EVERYTHING}", faults=[fault], quirks=JITTER)
    assert job.outcomes == [(5, "hardware", [1], "stop")]


@pytest.mark.quick
def test_a_device_that_is_faulty_from_the_start_is_not_learned_as_noise(train):
    fault = f"rank=1,layer=all,{QKV},phase=weight_grad,mode=permanent,pattern=noise:0.5"
    job = train(f"{SHARDED} {protect(layer=1)}", faults=[fault], quirks=JITTER)
    assert job.outcomes == [(1, "hardware", [1], "stop")]


@pytest.mark.parametrize("quirk", ["noisy_from_step_4", "rarely_noisy_attention_backward"])
def test_a_tap_found_noisy_later_is_demoted(train, quirk):
    job = train(f"{SHARDED} {protect(layer=1)}", steps=20, quirks=quirk)
    job.assert_exit(0)
    assert job.incidents == []
    assert job.events("notice")[0]["step"] > 1
    assert all("compared with a tolerance" in text for text in job.notices)
    assert job.checks["layer_audit"] > 20


def test_kernels_known_not_to_repeat_get_a_tolerance_from_the_start(train):
    fault = f"rank=1,{QKV},phase=weight_grad,step=21,mode=permanent,pattern=scale:1000"
    flags = f"{SHARDED} {LOCAL} {EVERYTHING} --cross-entropy-loss-fusion"
    job = train(flags, steps=21, faults=[fault], quirks="fused_attention")
    assert "From fused attention's backward on, audits use a tolerance" in job.log
    assert "From the fused cross-entropy on" in job.log
    assert job.notices == []
    assert job.outcomes == [(21, "hardware", [1], "stop")]


def test_a_tolerant_audit_does_not_vouch_for_another(train):
    fault = "rank=2,layer=0,phase=weight_grad,step=4,mode=permanent,pattern=bits:1"
    job = train(f"{PLAIN} {protect(layer=3, microbatch=3)}", steps=9, faults=[fault], quirks=JITTER)
    assert job.outcomes == [(9, "hardware", [2], "stop")]
    assert job.verdict["suspect_from"] == 3


def test_noise_in_the_forward_may_reroute_tokens_and_is_no_incident(train):
    flags = f"{SHARDED} {EXPERTS} {FULL_RECOMPUTE} {EVERYTHING}"
    job = train(flags, ranks=4, steps=12, quirks="noisy_mlp_forward")
    job.assert_exit(0)
    assert job.incidents == []
    assert "recompute_audit is switched off: the forward does not repeat on most devices." in job.notices
    assert min(job.checks["layer_audit"], job.checks["microbatch_audit"]) >= 12


def test_jitter_through_fp8_is_no_incident(train):
    fault = f"rank=0,{QKV},phase=weight_grad,step=11,mode=permanent,pattern=scale:1000"
    job = train(f"{SHARDED} {DELAYED} {EVERYTHING}", steps=11, faults=[fault], quirks=JITTER)
    assert job.outcomes == [(11, "hardware", [0], "stop")]


@pytest.mark.parametrize(
    ("megatron", "ranks", "quirk", "since", "candidates"),
    [
        (SHARDED, 3, "other_matmul_order", 1, [1]),
        ("", 2, "other_matmul_order_from_step_4", 4, [0, 1]),
        (f"{PLAIN} {TP2}", 4, "other_matmul_order_from_step_4", 4, [1]),
        (f"{PLAIN} {TP3}", 6, "other_all_reduce_order", 1, [0, 1, 2, 3, 4, 5]),
        (f"{PLAIN} {TP3} --global-batch-size 12", 9, "other_all_reduce_order_from_step_4", 4, [0, 1, 2]),
    ],
    ids=["rank", "two-replicas-mid-run", "shard-mid-run", "group", "group-mid-run"],
)
@pytest.mark.also_on_gpu
@pytest.mark.thorough("group-mid-run", "shard-mid-run")
def test_another_order_of_sums_is_said_once_and_the_run_goes_on(
    train, megatron, ranks, quirk, since, candidates
):
    job = train(f"{megatron} {LOCAL} {EVERYTHING}", ranks=ranks, steps=7, quirks=quirk)
    job.assert_exit(0)
    assert "summed in another order" in job.logs[1]
    assert job.outcomes == [(since, "inconclusive", candidates, "none")]
    assert job.incidents[0]["suspect_from"] is None
    assert job.notices == []
    assert job.checks["layer_audit"] > 7


def test_rounding_that_an_fp8_cast_amplifies_is_no_fault(train):
    flags = f"{PRECISIONS['FP8 current']} --no-bias-gelu-fusion {protect(layer=1)}"
    job = train(flags, steps=4, quirks="other_gelu")
    assert job.outcomes == [(1, "inconclusive", [1], "none")]
    job.assert_exit(0)


def test_the_experts_of_a_rank_that_rounds_differently_are_still_audited(train):
    fault = "rank=1,layer=all,module=mlp.experts.local_experts.0.linear_fc1,step=4,mode=permanent"
    faults = [f"{fault},pattern=scale:1000"]
    job = train(f"{PLAIN} {MOE} {protect(layer=1)}", faults=faults, quirks="other_matmul_order")
    assert "shard_audit is switched on" in job.notices[0]
    assert job.outcomes == [(1, "inconclusive", [1], "none"), (4, "hardware", [1], "stop")]


@pytest.mark.parametrize("rank", [1, 2])
def test_beside_a_rank_that_rounds_differently_a_fault_is_still_named(train, rank):
    fault = f"rank={rank},layer=all,phase=input_grad,step=5,mode=permanent,pattern=scale:1000"
    job = train(f"{SHARDED} {LOCAL} {protect(layer=1)}", faults=[fault], quirks="other_matmul_order")
    assert job.outcomes == [(1, "inconclusive", [1], "none"), (5, "hardware", [rank], "stop")]
