"""FP16 with its loss scaler, and FP8 on Transformer Engine."""

import pytest

from helpers.jobs import EVERYTHING, SHARDED, protect
from helpers.layouts import (
    DELAYED,
    EXPERT_BIAS,
    EXPERTS,
    FULL_RECOMPUTE,
    INTERLEAVED,
    MOE,
    PRECISIONS,
    SEQUENCE,
    TP2,
)

pytestmark = pytest.mark.slow

BACKING_OFF = "--fp16 --initial-loss-scale 16777216 --hysteresis 1 --loss-scale-window 3"
PERMANENT_INF = "phase=weight_grad,step=3,mode=permanent,pattern=scale:inf"


@pytest.mark.parametrize(
    ("megatron", "ranks"),
    [
        (BACKING_OFF, 3),
        (f"{BACKING_OFF} {TP2} --use-distributed-optimizer", 2),
        (f"{BACKING_OFF} {EXPERTS}", 2),
    ],
    ids=["replicas", "shards", "two-scalers"],
)
@pytest.mark.also_on_gpu
@pytest.mark.thorough("shards")
def test_overflows_are_the_loss_scalers_business(train, clean, megatron, ranks):
    job = train(f"{megatron} {EVERYTHING}", ranks=ranks, steps=20)
    assert 3 < job.log.count("number of skipped iterations:   1") < 15
    assert [event["kind"] for event in job.events()] == ["start", "summary"]
    job.assert_same_as(clean(megatron, ranks=ranks, steps=20), 20)


@pytest.mark.also_on_gpu
def test_a_static_scale_that_overflows_is_left_to_megatron(train, clean):
    megatron = "--fp16 --loss-scale 16777216 --no-check-for-nan-in-loss-and-grad"
    job = train(f"{megatron} {EVERYTHING}", ranks=2, steps=4)
    assert job.log.count("number of skipped iterations:   1") == 4
    assert job.incidents == []
    job.assert_same_as(clean(megatron, ranks=2, steps=4), 4)


@pytest.mark.parametrize(
    ("megatron", "ranks", "step"),
    [
        ("--initial-loss-scale 1024", 3, 5),
        ("--loss-scale 1024 --no-check-for-nan-in-loss-and-grad", 3, 5),
        ("--initial-loss-scale 8 --min-loss-scale 8", 3, 3),
        (f"--initial-loss-scale 1024 {TP2}", 2, 5),
    ],
    ids=["three-in-a-row", "static", "at-the-floor", "one-replica"],
)
@pytest.mark.also_on_gpu
def test_a_permanent_inf_is_named_with_audits_off(train, megatron, ranks, step):
    job = train(f"--fp16 {megatron} {protect()}", ranks=ranks, faults=[f"rank=1,{PERMANENT_INF}"])
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(step, "hardware", [1], "stop")]
    job.assert_stopped_at(step)


def test_an_inf_that_comes_now_and_then_is_no_overflow(train):
    faults = [f"rank=1,phase=weight_grad,step={step},pattern=scale:inf" for step in (2, 4, 7)]
    job = train(f"--fp16 --initial-loss-scale 1024 {protect()}", steps=8, faults=faults)
    assert job.first_strikes == [(1, 2), (1, 4), (1, 7)]
    assert job.outcomes == [(7, "transient", [1], "recompute")]
    assert job.log.count("number of skipped iterations:   1") == 2


def test_a_nan_in_the_forward_is_recomputed_even_while_gradients_overflow(train, clean):
    job = train(f"{BACKING_OFF} {protect()}", faults=["rank=2,step=2,pattern=nan"])
    assert job.outcomes == [(2, "transient", [2], "recompute")]
    job.assert_same_as(clean(BACKING_OFF, steps=20), 6)


@pytest.mark.parametrize(
    ("megatron", "ranks"),
    [
        (DELAYED, 3),
        (f"{DELAYED} {FULL_RECOMPUTE}", 2),
        (f"{DELAYED} {SEQUENCE} {INTERLEAVED} --global-batch-size 4", 4),
        (f"{MOE} {EXPERT_BIAS} --log-interval 3", 3),
        (f"{DELAYED} {MOE} {EXPERT_BIAS} --expert-model-parallel-size 2", 2),
    ],
    ids=["delayed", "delayed-recomputed", "delayed-sp-interleaved", "expert-bias", "delayed-experts"],
)
@pytest.mark.also_on_gpu
@pytest.mark.thorough("delayed", "delayed-experts", "delayed-recomputed")
def test_scales_and_counters_survive_audits_and_a_recompute(train, clean, megatron, ranks):
    fault = "rank=1,module=self_attention.linear_proj,phase=weight_grad,step={},call=2,pattern=nan"
    job = train(
        f"{SHARDED} {megatron} {EVERYTHING}", ranks=ranks, steps=8, faults=[fault.format(1), fault.format(5)]
    )
    assert job.first_strikes == [(1, 1), (1, 5)]
    assert [(step, verdict) for step, verdict, *_ in job.outcomes] == [(1, "transient"), (5, "transient")]
    assert {rank for incident in job.incidents for rank in incident["ranks"]} <= {1}
    assert (job.notices, job.checks["layer_audit"], job.checks["microbatch_audit"]) == ([], 10, 10)
    job.assert_same_as(clean(f"{SHARDED} {megatron}", ranks=ranks), 8)


@pytest.mark.parametrize("recipe", [name for name in PRECISIONS if "FP8" in name])
def test_every_fp8_recipe_is_clean_until_a_shards_lowest_bit_is_wrong(train, clean, recipe):
    megatron = f"{PRECISIONS[recipe]} {SEQUENCE} --global-batch-size 4"
    fault = "rank=1,layer=all,module=self_attention.linear_qkv,phase=input_grad,step=4,mode=permanent"
    fault += ",pattern=bits:1"
    job = train(f"{megatron} {EVERYTHING}", ranks=2, faults=[fault])
    assert job.outcomes == [(4, "hardware", [1], "stop")]
    assert job.history[3] == clean(megatron, ranks=2, steps=3).history[3]
