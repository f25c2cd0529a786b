"""Faults that come and go add up to a verdict, unless they strike everywhere."""

import pytest

from helpers.jobs import PLAIN, protect
from helpers.layouts import TP2


@pytest.mark.parametrize("pattern", ["scale:3", "bits:1"])
@pytest.mark.also_on_gpu
@pytest.mark.slow
def test_a_rank_that_is_wrong_on_one_call_in_ten_is_named(train, pattern):
    fault = f"rank=3,layer=all,module=mlp.linear_fc2,step=2,mode=intermittent,rate=0.1,pattern={pattern}"
    job = train(f"{PLAIN} {TP2} --global-batch-size 8 {protect(layer=1)}", ranks=4, steps=30, faults=[fault])
    assert job.outcomes[-1][1:] == ("hardware", [3], "stop")
    assert {rank for incident in job.incidents for rank in incident["ranks"]} == {3}


@pytest.mark.also_on_gpu
@pytest.mark.slow
def test_clean_retries_do_not_clear_a_rank(train):
    faults = [f"rank=1,layer=all,module=mlp.linear_fc2,step={step},pattern=noise:3" for step in range(2, 8)]
    job = train(f"{PLAIN} {TP2} --global-batch-size 8 {protect(layer=1)}", ranks=4, steps=7, faults=faults)
    assert [outcome[1:3] for outcome in job.outcomes] == [("transient", [1])] * 5 + [("hardware", [1])]


@pytest.mark.also_on_gpu
def test_faults_that_wander_over_all_nodes_are_software(train, clean):
    faults = [f"rank={step % 4},step={step},pattern=nan" for step in range(1, 13)]
    job = train(f"{PLAIN} {protect()}", ranks=4, steps=12, faults=faults)
    assert len(job.first_strikes) == 12
    assert job.outcomes[3:] == [(step, "software", [], "recompute") for step in range(4, 13)]
    job.assert_same_as(clean(PLAIN, ranks=4, steps=12), 12)


def test_eight_strikes_name_one_device_of_three(train):
    faults = [f"rank=1,step={step},pattern=nan" for step in range(10, 18)]
    job = train(f"{PLAIN} {protect(microbatch=9)}", steps=18, faults=faults)
    assert [outcome[1] for outcome in job.outcomes] == ["transient"] * 7 + ["hardware"]
    assert job.verdict["ranks"] == [1]
    # The last pass, at step 9, less three times the gap between strikes.
    assert job.verdict["suspect_from"] == 6
    assert "comes and goes" in job.log
    job.assert_stopped_at(17)


def test_intermittent_fault_is_named(train):
    fault = "rank=2,layer=all,step=3,mode=intermittent,rate=0.3,pattern=scale:3"
    job = train(f"{PLAIN} {protect(layer=1)}", steps=30, faults=[fault])
    assert job.outcomes[-1][1:] == ("hardware", [2], "stop")
    assert {rank for incident in job.incidents for rank in incident["ranks"]} == {2}


def test_wrong_in_every_attempt_and_in_no_replay_is_hardware(train):
    # Calls 1 and 2 are the real microbatches, and 3 and 4 their redo. The second attempt has a trial too.
    faults = [f"rank=1,step=3,call={call},pattern=nan" for call in (1, 5, 27)]
    job = train(f"{PLAIN} {protect()}", faults=faults)
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert job.verdict["attempts"] == 3
    assert "it was wrong in 0 of 9 runs, and its peers in 0 of 18" in job.log


def test_a_step_gets_three_attempts(train):
    faults = [f"rank={rank},step=3,call={1 + 4 * rank},pattern=nan" for rank in range(3)]
    job = train(f"{PLAIN} {protect()}", faults=faults)
    assert job.outcomes == [(3, "transient", [0, 1, 2], "stop"), (3, "software", [], "stop")]
    assert job.checks["gradient"] == 2 + 3
    job.assert_stopped_at(3)
