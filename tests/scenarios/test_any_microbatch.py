"""Audits take any of a step's microbatches, in every layout."""

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED, protect
from helpers.layouts import FULL_RECOMPUTE

ANY = "--sdc-microbatches any"
FOUR = "--global-batch-size 24"
FC1 = "decoder.layers.1.mlp.linear_fc1"
DELAYED = "--fp8-format hybrid --fp8-recipe delayed"
IN_LATER = "rank=1,layer=1,step=2,mode=permanent,microbatch=2-4,pattern=scale:3,index=largest"


@pytest.mark.parametrize("audits", [protect(layer=1), protect(microbatch=1)], ids=["layer", "microbatch"])
@pytest.mark.also_on_gpu
def test_a_device_that_spares_the_first_microbatch_is_named(train, audits):
    job = train(
        f"{SHARDED} {FOUR} {audits} {ANY} --sdc-checks layer_audit,microbatch_audit", faults=[IN_LATER]
    )
    assert job.first_strikes == [(1, 2)]
    assert [outcome[1:] for outcome in job.outcomes] == [("hardware", [1], "stop")]
    assert job.verdict["tensor"] == f"{FC1}.output"
    # No audit of a later microbatch has ever passed.
    assert job.verdict["suspect_from"] == 1


@pytest.mark.slow
def test_with_only_the_first_it_goes_unseen_and_start_up_says_so(train):
    flags = (
        f"{SHARDED} {FOUR} {EVERYTHING} --sdc-checks layer_audit,microbatch_audit --sdc-microbatches first"
    )
    job = train(flags, steps=4, faults=[IN_LATER])
    assert job.first_strikes == [(1, 2)]
    assert job.incidents == []
    assert "a fault that spares it goes unseen" in job.log


@pytest.mark.parametrize("audits", [protect(layer=1), protect(microbatch=1)], ids=["layer", "microbatch"])
@pytest.mark.slow
def test_in_a_pipeline_too(train, audits):
    flags = f"{SHARDED} --pipeline-model-parallel-size 2 {FOUR} {audits} {ANY}"
    fault = "rank=4,layer=1,step=2,mode=permanent,microbatch=2-4,pattern=scale:3,index=largest"
    job = train(f"{flags} --sdc-checks layer_audit,microbatch_audit", ranks=6, faults=[fault])
    assert job.first_strikes == [(4, 2)]
    assert [outcome[1:] for outcome in job.outcomes] == [("hardware", [4], "stop")]


@pytest.mark.parametrize(
    "megatron",
    [f"{SHARDED} {DELAYED}", f"{SHARDED} {DELAYED} {FULL_RECOMPUTE} --recompute-method block", PLAIN],
    ids=["fp8", "recomputed", "unfused"],
)
@pytest.mark.slow
def test_later_microbatches_are_replayed_exactly_and_leave_no_trace(train, clean, megatron):
    job = train(f"{megatron} {FOUR} {EVERYTHING}", quirks="small_windows")
    assert (job.incidents, job.notices) == ([], [])
    assert job.checks["layer_audit"] == job.checks["microbatch_audit"] == 6
    job.assert_same_as(clean(f"{megatron} {FOUR}", steps=6), 6)


@pytest.mark.slow
def test_stages_with_different_numbers_of_layers_take_the_same_kind_of_microbatch(train):
    uneven = "--num-layers 3 --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Ett|tL"
    job = train(f"{SHARDED} {uneven} --global-batch-size 8 {protect(layer=1)}", ranks=4, steps=9)
    job.assert_exit(0)
    assert (job.incidents, job.notices, job.checks["layer_audit"]) == ([], [], 9)


@pytest.mark.parametrize(("where", "suspect_from"), [("", 4), (",microbatch=2", 3)], ids=["any", "later"])
@pytest.mark.slow
def test_a_pass_counts_only_for_faults_that_it_would_have_seen(train, where, suspect_from):
    # The audit takes a later microbatch on odd steps.
    fault = f"rank=1,step={5 - bool(where)},mode=permanent,pattern=column:9{where}"
    job = train(f"{PLAIN} {protect(microbatch=1)} {ANY} --sdc-checks microbatch_audit", faults=[fault])
    assert job.outcomes == [(5, "hardware", [1], "stop")]
    assert job.verdict["suspect_from"] == suspect_from


def test_the_kernel_that_adds_to_a_weight_gradient_in_fp8_is_audited(train):
    job = train(f"{SHARDED} {DELAYED} {protect(layer=1)} {ANY}", quirks="bad_accumulating_kernel")
    assert "the accumulating kernel is wrong" in job.logs[1]
    assert [outcome[1:] for outcome in job.outcomes] == [("hardware", [1], "stop")]
    assert job.verdict["tensor"].endswith("weight.grad")


@pytest.mark.slow
def test_a_model_whose_later_microbatches_cannot_be_replayed_keeps_its_audits_of_the_first(train, clean):
    job = train(f"{PLAIN} {EVERYTHING}", quirks="counting_layers")
    assert job.incidents == []
    assert [notice.partition(":")[0] for notice in job.notices] == [
        "layer_audit keeps to the first microbatch",
        "microbatch_audit keeps to the first microbatch",
    ]
    assert min(job.checks["layer_audit"], job.checks["microbatch_audit"]) >= 6
    job.assert_same_as(clean(PLAIN, steps=6, quirks="counting_layers"), 6)
