"""A replay that fails or cannot repeat costs its audit, and neither the run nor a finding."""

import pytest

from helpers.jobs import PLAIN, SHARDED, protect
from helpers.layouts import FULL_RECOMPUTE, PP2

# In a later microbatch, an audit that cannot work first falls back to this.
FIRST = "--sdc-microbatches first"


@pytest.mark.slow
def test_a_replay_that_fails_on_a_whole_team_costs_only_the_audit(run, twin):
    job = run("TP2 x DP2", f"{protect(layer=1)} {FIRST}", quirks="no_memory_on_all_ranks", steps=4)
    assert "layer_audit is switched off" in job.notices[0]
    job.assert_same_as(twin("TP2 x DP2"), 4)


@pytest.mark.slow
def test_a_recording_that_fails_on_one_rank_of_a_team_costs_only_the_audit(run, twin):
    job = run("TP2 x DP2", protect(layer=1), quirks="no_memory_for_recording", steps=7)
    job.assert_exit(0)
    assert ["layer_audit misses this step" in notice for notice in job.notices] == [True]
    assert job.checks["layer_audit"] == 6
    assert job.history == twin("TP2 x DP2", steps=7).history


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_replay_that_never_matches_its_original_blames_no_one(train, ranks):
    job = train(f"{PLAIN} {protect(layer=1)}", ranks=ranks, quirks="unfaithful_replay")
    job.assert_exit(0)
    assert job.incidents == []
    assert all("mlp.linear_fc1.output does not repeat" in notice for notice in job.notices)
    assert ["left out" in notice for notice in job.notices] == [False, True]


@pytest.mark.parametrize(
    ("quirk", "fault", "verdict", "ranks"),
    [
        ("no_memory_for_replay", "rank=2,mode=permanent", "hardware", [2]),
        ("no_memory_for_hearing", "rank=1,mode=permanent", "hardware", [1]),
        ("no_memory_for_hearing", "rank=1,mode=once", "inconclusive", [1]),
    ],
)
def test_a_failed_replay_does_not_erase_a_finding(train, quirk, fault, verdict, ranks):
    fault += ",step=3,pattern=scale:1000"
    job = train(f"{PLAIN} {protect(layer=1)}", faults=[fault], quirks=quirk)
    assert "no memory left" in job.events("notice")[0]["text"]
    assert job.outcomes == [(3, verdict, ranks, "stop")]


def test_one_rank_without_a_recording_keeps_step_with_the_others(train, clean):
    job = train(f"{PLAIN} {protect(microbatch=1)}", quirks="object_in_one_batch collective_in_loss")
    assert "microbatch_audit misses this step" in job.events("notice")[0]["text"]
    assert job.checks["microbatch_audit"] == 5
    job.assert_same_as(clean(PLAIN), 6)


def test_an_audit_that_one_rank_keeps_all_from_running_is_switched_off_the_third_time(train, clean):
    job = train(f"{PLAIN} {protect(microbatch=1)} {FIRST}", quirks="objects_in_one_ranks_batches")
    assert ["is switched off" in notice for notice in job.notices] == [False, False, True]
    job.assert_same_as(clean(PLAIN), 6)


def test_one_rank_that_can_never_replay_neither_hides_anothers_fault_nor_widens_its_window(train):
    fault = "rank=0,layer=all,step=7,mode=permanent,pattern=scale:1000"
    flags = f"{PLAIN} {protect(layer=1)}"
    job = train(flags, ranks=4, steps=8, faults=[fault], quirks="rank_3_can_never_replay")
    assert all("layer_audit misses this step (rank 3" in notice for notice in job.notices)
    assert [notice["step"] for notice in job.events("notice")][:3] == [1, 2, 4]
    assert (job.outcomes, job.verdict["suspect_from"]) == ([(7, "hardware", [0], "stop")], 5)


def test_one_error_on_a_stage_of_one_rank_costs_one_audit(train):
    job = train(
        f"{PLAIN} {PP2} --global-batch-size 4 {protect(layer=1)}", ranks=2, quirks="no_memory_for_replay"
    )
    job.assert_exit(0)
    assert (["misses this step" in notice for notice in job.notices], job.checks["layer_audit"]) == (
        [True],
        5,
    )


def test_an_audit_that_gets_no_readings_to_compare_does_not_pass(train):
    job = train(f"{PLAIN} {protect(microbatch=1)} {FIRST}", quirks="rank_1_cannot_read_its_own_pass")
    assert ["is switched off" in notice for notice in job.notices] == [False, False, True]
    assert job.checks["microbatch_audit"] == 2


@pytest.mark.slow
def test_a_rank_that_can_never_replay_does_not_stop_a_job_whose_kernels_do_not_repeat(train):
    quirks = "rank_3_can_never_replay noisy_attention_backward"
    job = train(f"{PLAIN} {protect(layer=1)}", ranks=4, steps=2, quirks=quirks)
    job.assert_exit(0)
    assert (job.incidents, "layer_audit is switched off" in job.notices[-1]) == ([], True)


@pytest.mark.parametrize(
    ("flags", "quirk", "check"),
    [
        (protect(layer=1), "half_of_all_replays_are_infinite", "layer_audit"),
        (f"{protect()} {FULL_RECOMPUTE}", "half_of_all_recomputations_are_infinite", "recompute_audit"),
    ],
    ids=["replay", "recomputation"],
)
def test_inf_on_most_devices_is_not_learned_as_noise(train, flags, quirk, check):
    job = train(f"{PLAIN} {flags} --sdc-checks {check}", quirks=quirk)
    assert all("the fault struck" in log for log in job.logs)
    assert {(verdict, *ranks) for _, verdict, ranks, _ in job.outcomes} == {("software",)}
    assert job.notices == []
    assert "NaN or Inf in one run and not in another" in job.log


def test_a_lone_devices_one_off_in_a_replay_is_not_learned_as_noise(train, clean):
    job = train(
        f"{PLAIN} {protect(microbatch=1)}", ranks=1, faults=["rank=0,step=2,call=1,pattern=scale:1000"]
    )
    assert (job.outcomes, job.notices) == ([(2, "transient", [0], "recompute")], [])
    job.assert_same_as(clean(PLAIN, ranks=1), 6)


def test_audits_that_cannot_repeat_anything_are_switched_off(train):
    job = train(f"{PLAIN} {protect(layer=1)}", quirks="hidden_state")
    job.assert_exit(0)
    assert job.incidents == []
    assert "layer_audit is switched off" in job.events("notice")[0]["text"]
    assert (job.checks["layer_audit"], job.checks["gradient"]) == (1, 7)


def test_a_replay_that_fails_costs_one_audit_and_not_the_run(train, clean):
    job = train(f"{SHARDED} {protect(layer=1)}", quirks="no_memory_for_replay")
    assert "rank 1: OutOfMemoryError: no memory left" in job.events("notice")[0]["text"]
    assert job.checks["layer_audit"] == 5
    job.assert_same_as(clean(SHARDED), 6)
