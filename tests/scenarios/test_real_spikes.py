"""A spike that every device repeats is no fault."""

import pytest

from helpers.jobs import PLAIN, SHARDED, protect


def test_a_real_spike_whose_size_does_not_repeat_blames_nobody(train):
    job = train(f"{PLAIN} {protect()}", steps=15, quirks="sample_with_a_spike_that_varies")
    assert job.outcomes == [(14, "reproducible", [], "none")]


@pytest.mark.also_on_gpu
@pytest.mark.slow
def test_a_long_real_spike_costs_one_recompute(train, clean):
    flags, options = f"{SHARDED} --train-iters 50", {"steps": 46, "quirks": "spike_of_30_steps"}
    job = train(f"{flags} {protect()}", **options)
    assert job.outcomes == [(14, "reproducible", [], "none")]
    assert job.checks["update"] == 46 + 1
    job.assert_same_as(clean(flags, **options), 46)


def test_a_fault_in_the_middle_of_a_real_spike_is_still_caught(train):
    fault = "rank=1,phase=weight_grad,step=16,pattern=column:1e5"
    job = train(f"{SHARDED} {protect()}", steps=17, faults=[fault], quirks="spike_of_30_steps")
    assert job.outcomes == [(14, "reproducible", [], "none"), (16, "transient", [1], "recompute")]


@pytest.mark.parametrize(("policy", "snapshot"), [("skip", "host"), ("skip", "off"), ("stop", "host")])
def test_a_real_spike_can_be_skipped_or_stop_the_job(train, policy, snapshot):
    flags = f"{SHARDED} {protect()} --sdc-on-reproducible {policy} --sdc-snapshot {snapshot}"
    job = train(flags, ranks=2, steps=16, quirks="spike_of_30_steps")
    assert job.outcomes == [(14, "reproducible", [], policy)]
    job.assert_exit(86 if policy == "stop" else 0)
    kept = {
        (ranks[0]["optimizer"], ranks[0]["scheduler"]) for step, ranks in job.history.items() if step >= 13
    }
    assert len(kept) == 1
