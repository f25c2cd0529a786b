"""Verdicts and actions beyond the acceptance scenarios, on real jobs."""

import pytest
from jobs import EVERYTHING, PLAIN, SHARDED, protect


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


def test_only_the_microbatch_audit_sees_the_head(train):
    fault = "rank=0,module=output_layer,step=2,mode=permanent,pattern=bits:1"
    job = train(f"{SHARDED} {protect(layer=1, microbatch=4)}", faults=[fault])
    assert job.outcomes == [(4, "hardware", [0], "stop")]
    assert (job.verdict["check"], job.verdict["tensor"]) == ("microbatch_audit", "output_layer.output")
    assert job.verdict["suspect_from"] == 1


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


def test_three_strikes_name_a_device(train):
    faults = [f"rank=1,step={step},pattern=nan" for step in (10, 11, 12)]
    job = train(f"{PLAIN} {protect(microbatch=9)}", steps=14, faults=faults)
    assert [outcome[1] for outcome in job.outcomes] == ["transient", "transient", "hardware"]
    assert job.verdict["ranks"] == [1]
    # The last pass, at step 9, less three times the gap between strikes.
    assert job.verdict["suspect_from"] == 6
    assert "comes and goes" in job.log
    job.assert_stopped_at(12)


def test_intermittent_fault_is_named(train):
    fault = "rank=2,layer=all,step=3,mode=intermittent,rate=0.3,pattern=scale:3"
    job = train(f"{PLAIN} {protect(layer=1)}", steps=30, faults=[fault])
    assert job.outcomes[-1][1:] == ("hardware", [2], "stop")
    assert {rank for incident in job.incidents for rank in incident["ranks"]} == {2}


def test_wrong_again_in_the_recompute_is_hardware(train):
    # Calls 1 and 2 are the real microbatches, 3 and 4 their redo, 5 and 6 the recompute.
    faults = [f"rank=1,step=3,call={call},pattern=nan" for call in (1, 5)]
    job = train(f"{PLAIN} {protect()}", faults=faults)
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert job.verdict["attempts"] == 2


def test_a_step_gets_three_attempts(train):
    faults = [f"rank={rank},step=3,call={1 + 4 * rank},pattern=nan" for rank in range(3)]
    job = train(f"{PLAIN} {protect()}", faults=faults)
    assert job.outcomes == [(3, "transient", [0, 1, 2], "stop"), (3, "software", [], "stop")]
    assert job.checks["gradient"] == 2 + 3
    job.assert_stopped_at(3)


def test_stuck_weight_is_hardware(train):
    job = train(
        f"{SHARDED} {protect(weights=1)}", faults=["rank=0,phase=weight,step=3,mode=permanent,pattern=bits:2"]
    )
    assert job.outcomes == [(3, "hardware", [0], "stop")]
    job.assert_stopped_at(3)


def test_an_audit_finds_a_bad_weight_with_the_weight_check_off(train, clean):
    job = train(f"{PLAIN} {protect(layer=1)}", faults=["rank=1,phase=weight,step=3,pattern=scale:100"])
    assert job.outcomes == [(3, "transient", [1], "repair")]
    job.assert_same_as(clean(PLAIN), 6)


def test_flipped_master_is_repaired_and_its_window_stated(train):
    job = train(f"{PLAIN} {protect(weights=5)} --sdc-checks weights", quirks="master_flipped")
    assert "master flipped" in job.logs[2]
    assert job.outcomes == [(5, "transient", [2], "repair")]
    assert job.incidents[0]["tensor"] == "decoder.layers.1.mlp.linear_fc2.weight.master"
    assert "MAY BE TOUCHED by steps 2 to 4" in job.log
    assert len({rank["optimizer"] for rank in job.history[4]}) == 2
    assert len({rank["optimizer"] for rank in job.history[6]}) == 1


def test_damage_in_the_reduction_is_recomputed(train, clean):
    job = train(f"{SHARDED} {protect()}", quirks="reduction_damaged_once")
    assert "reduction damaged" in job.logs[0]
    assert job.outcomes == [(4, "transport", [], "recompute")]
    job.assert_same_as(clean(SHARDED), 6)


def test_lasting_damage_in_the_reduction_stops(train):
    job = train(f"{PLAIN} {protect()}", quirks="reduction_always_damaged")
    assert job.logs[0].count("reduction damaged") == 3
    assert job.outcomes == [(4, "transport", [], "stop")]
    job.assert_stopped_at(4)


def test_a_link_that_stays_bad_stops(train):
    job = train(
        f"{PLAIN} {EVERYTHING}", faults=["rank=2,phase=transfer,step=3,mode=permanent,pattern=stride:7:1"]
    )
    assert job.outcomes == [(3, "transport", [], "stop")]
    assert {link["from"] for link in job.verdict["links"]} == {2}
    job.assert_stopped_at(3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_off_faults_are_settled_with_few_replicas(train, clean, ranks):
    faults = ["rank=0,layer=0,step=3,pattern=scale:1000", "rank=0,layer=0,step=4,call=2,pattern=nan"]
    job = train(f"{PLAIN} {protect(layer=1, weights=1)}", ranks=ranks, faults=faults)
    assert job.outcomes == [(step, "transient", [0], "recompute") for step in (3, 4)]
    job.assert_same_as(clean(PLAIN, ranks=ranks), 6)


def test_one_replica_misses_a_fault_that_repeats_and_says_so(train):
    job = train(f"{PLAIN} {EVERYTHING}", ranks=1, faults=["rank=0,step=3,mode=permanent,pattern=scale:2"])
    job.assert_exit(0)
    assert job.first_strikes == [(0, 3)]
    assert job.incidents == []
    assert "they miss a fault that repeats" in job.log
    assert "it needs 2 replicas" in job.log


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_replay_that_never_matches_its_original_blames_no_one(train, ranks):
    job = train(f"{PLAIN} {protect(layer=1)}", ranks=ranks, quirks="unfaithful_replay")
    job.assert_exit(0)
    assert job.incidents == []
    assert all("mlp.linear_fc1.output does not repeat" in notice for notice in job.notices)
    assert ["left out" in notice for notice in job.notices] == [False, True]


def test_a_one_off_in_a_single_replicas_first_audit_is_not_learned_as_noise(train, clean):
    job = train(f"{PLAIN} {protect(layer=1)}", ranks=1, faults=["rank=0,layer=1,step=2,pattern=scale:1000"])
    assert job.outcomes == [(2, "transient", [0], "recompute")]
    assert job.events("notice") == []
    job.assert_same_as(clean(PLAIN, ranks=1), 6)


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
    assert "microbatch_audit is switched off" in job.events("notice")[0]["text"]
    job.assert_same_as(clean(PLAIN), 6)


def test_a_repair_takes_in_the_moments_so_one_fault_is_one_strike(train):
    job = train(
        f"{PLAIN} {protect(weights=2)} --sdc-checks weights", steps=10, quirks="reduction_slightly_damaged"
    )
    assert job.outcomes == [(6, "transient", [0], "repair")]
    assert len({rank["optimizer"] for rank in job.history[10]}) == 1


def test_observing_lasting_damage_counts_it_once(train):
    job = train(f"{PLAIN} {EVERYTHING} --sdc-mode observe", steps=8, quirks="master_flipped")
    assert job.outcomes == [(3, "transient", [2], "none")]
    assert [notice["check"] for notice in job.events("notice")] == [
        "weights",
        "layer_audit",
        "microbatch_audit",
    ]
    assert job.checks["gradient"] == 8


def test_a_fault_on_the_first_step_after_a_resume_without_a_record_gives_no_all_clear(train, tmp_path):
    flags = f"{PLAIN} {protect(layer=9)} --save saved --load saved --save-interval 2 --sdc-dir sdc"
    faults = ["rank=1,step=2,mode=permanent,pattern=scale:1000"]
    train(flags, steps=2, faults=faults).assert_exit(0)
    (tmp_path / "saved" / "iter_0000002" / "sdc_record.json").unlink()
    job = train(flags, faults=faults)
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert job.verdict["may_predate_launch"]
    assert "MAY BE TOUCHED by earlier launches" in job.log
    assert "untouched" not in job.log


def test_audits_that_cannot_repeat_anything_are_switched_off(train):
    job = train(f"{PLAIN} {protect(layer=1)}", quirks="hidden_state")
    job.assert_exit(0)
    assert job.incidents == []
    assert "layer_audit is switched off" in job.events("notice")[0]["text"]
    assert (job.checks["layer_audit"], job.checks["gradient"]) == (1, 7)


def test_a_replay_that_fails_costs_the_audit_and_not_the_run(train, clean):
    job = train(f"{SHARDED} {protect(layer=1)}", quirks="no_memory_for_replay")
    assert "rank 1: OutOfMemoryError: no memory left" in job.events("notice")[0]["text"]
    assert job.checks["layer_audit"] == 2
    job.assert_same_as(clean(SHARDED), 6)


def test_a_failed_microbatch_replay_leaves_no_rank_waiting_in_a_collective(train):
    job = train(
        f"{PLAIN} {protect(microbatch=1)}", quirks="no_memory_for_microbatch_replay collective_in_loss"
    )
    job.assert_exit(1)
    assert "no memory left" in job.logs[1]
    assert "Timed out" not in job.log


def test_a_crashed_rank_ends_the_job(train):
    job = train(f"{PLAIN} {EVERYTHING}", quirks="rank_dies")
    assert job.exit_codes == [1, 9, 1]
    assert job.incidents == []
