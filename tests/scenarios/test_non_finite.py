"""A NaN or Inf is recomputed, and traced to a rank or to the data."""

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED, both_optimizers, protect
from helpers.layouts import DELAYED


@both_optimizers
@pytest.mark.also_on_gpu
def test_one_off_nan_between_audits_is_recomputed(train, clean, megatron):
    job = train(f"{megatron} {protect(5, 5, 5)}", faults=["rank=1,layer=1,step=3,call=2,pattern=nan"])
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert (job.incidents[0]["check"], job.incidents[0]["tensor"]) == ("gradient", "loss of microbatch 2")
    job.assert_same_as(clean(megatron), 6)


@pytest.mark.also_on_gpu
def test_a_sample_that_gives_nan_is_named(train):
    job = train(f"{PLAIN} {protect()}", quirks="poisoned_sample")
    assert job.outcomes == [(4, "reproducible", [], "stop")]
    # Three steps of 12 came before. The last rank has the third pair of each six.
    assert job.verdict["samples"] == [40, 41, 46, 47]
    assert "samples:       40, 41, 46, 47" in job.log


@pytest.mark.also_on_gpu
def test_a_sample_that_gives_nan_can_be_skipped(train):
    job = train(f"{SHARDED} {DELAYED} {protect()} --sdc-on-reproducible skip", quirks="poisoned_sample")
    job.assert_exit(0)
    assert job.outcomes == [(4, "reproducible", [], "skip")]
    kept = {
        step: [(rank["optimizer"], rank["scheduler"]) for rank in ranks]
        for step, ranks in job.history.items()
    }
    assert kept[3] == kept[4] != kept[5]


def test_permanent_nan_is_named_with_audits_off(train):
    job = train(
        f"{SHARDED} {protect()}", faults=["rank=1,phase=weight_grad,step=3,mode=permanent,pattern=nan"]
    )
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert (job.verdict["check"], job.verdict["tensor"]) == (
        "gradient",
        "decoder.layers.0.mlp.linear_fc1.weight.grad",
    )
    job.assert_stopped_at(3)


def test_finite_gradient_whose_norm_overflows_is_recomputed(train, clean):
    job = train(f"{PLAIN} {protect()}", faults=["rank=2,phase=weight_grad,step=3,pattern=column:1e30"])
    assert job.outcomes == [(3, "transient", [2], "recompute")]
    job.assert_same_as(clean(PLAIN), 6)


@pytest.mark.parametrize("ranks", [1, 3])
def test_nan_that_follows_the_data_blames_no_device(train, ranks):
    job = train(f"{PLAIN} {EVERYTHING}", ranks=ranks, quirks="poisoned_sample")
    assert job.outcomes == [(4, "reproducible", [], "stop")]
    job.assert_stopped_at(4)


def test_nan_in_batches_that_cannot_travel_is_inconclusive(train):
    job = train(f"{PLAIN} {EVERYTHING}", quirks="poisoned_sample object_in_batch")
    assert job.outcomes == [(4, "inconclusive", [2], "stop")]
    (notice,) = job.events("notice")
    assert "microbatch_audit is switched off" in notice["text"]
    assert "PosixPath cannot be sent" in notice["text"]
