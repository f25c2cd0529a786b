"""A feature costs only the checks that it defeats, and an unknown one cannot change a run in silence."""

import pytest

from helpers.jobs import EVERYTHING, SHARDED, protect
from helpers.layouts import TP2
from helpers.protection import SAVING, assert_names_and_rescues, assert_repairs

# With this flag, no pass may be run twice.
NO_REPLAY = f"{SHARDED} --save-dgrads-interval 1000 {SAVING}"
ALWAYS = "--sdc --sdc-layer-audit-interval 1 --sdc-weight-check-interval 1"


def test_a_job_that_cannot_replay_is_checked_and_unchanged(train, clean):
    job = train(f"{NO_REPLAY} {ALWAYS}")
    job.assert_same_as(clean(SHARDED), 6)
    assert job.incidents == job.notices == []
    ran = {name for name, runs in job.checks.items() if runs == 6}
    assert ran == {
        "settings",
        "weights",
        "shard_audit",
        "gradient",
        "collective",
        "clip",
        "cast",
        "optimizer",
    }
    assert job.checks["layer_audit"] == job.checks["microbatch_audit"] == job.checks["update"] == 0
    assert "the restart recomputes it" in job.log
    assert "Without --save-dgrads-interval you would get back: the recompute" in job.log


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("pattern=nan", ("transient", [])),
        ("phase=optimizer,pattern=nan", ("transient", [])),
        ("phase=reduction,pattern=scale:2", ("transport", [])),
        ("layer=all,phase=weight,pattern=bits:1", ("transient", [1])),
        ("layer=all,mode=permanent,pattern=bits:1", ("hardware", [1])),
    ],
)
def test_without_replays_a_finding_stops_the_job_and_the_restart_recomputes(train, clean, fault, outcome):
    job = train(f"{NO_REPLAY} {ALWAYS}", faults=[f"rank=1,step=5,{fault}"])
    assert job.first_strikes == [(1, 5)]
    assert job.outcomes == [(5, *outcome, "stop")]
    job.assert_stopped_at(5)
    resumed = train(f"{NO_REPLAY} {ALWAYS} --sdc-on-quarantined warn")
    assert min(resumed.history) > 1
    assert [r["weights"] for r in resumed.history[6]] == [r["weights"] for r in clean(SHARDED).history[6]]


def test_linears_that_no_hook_sees_are_audited_on_made_up_operands(train):
    fault = "rank=1,step=3,layer=all,mode=permanent,pattern=bits:1"
    job = train(f"{NO_REPLAY} {ALWAYS}", faults=[fault], quirks="linears_without_hooks")
    assert job.outcomes == [(3, "hardware", [1], "stop")]


def test_state_that_no_table_knows_is_put_back(train, clean):
    options = {"quirks": "unknown_state"}
    job = train(f"{SHARDED} {EVERYTHING}", faults=["rank=1,step=4,pattern=nan"], **options)
    assert job.outcomes == [(4, "transient", [1], "recompute")]
    assert job.notices == []
    job.assert_same_as(clean(SHARDED, **options), 6)


def test_replays_that_leave_a_trace_are_ended_with_a_notice(train):
    job = train(f"{SHARDED} {EVERYTHING}", faults=["rank=1,step=4,pattern=nan"], quirks="large_unknown_state")
    assert "a replay has changed decoder.layers.0.mlp.visits" in job.notices[0]
    assert job.checks["layer_audit"] == job.checks["microbatch_audit"] == 1
    assert job.checks["shard_audit"] == 3
    assert job.outcomes == [(4, "transient", [], "stop")]


@pytest.mark.slow
def test_without_replays_the_loss_scaler_skips_only_what_it_may_cure(train):
    flags = f"--fp16 --initial-loss-scale 4 --hysteresis 1 --save-dgrads-interval 1000 {SAVING} {ALWAYS}"
    job = train(f"{flags} --sdc-checks gradient", faults=["rank=1,step=2,mode=permanent,pattern=nan"])
    assert job.first_strikes == [(1, 2)]
    assert job.outcomes == [(4, "transient", [], "stop")]


@pytest.mark.slow
def test_heads_that_are_clipped_by_a_norm_of_their_own_blame_nobody(train):
    heads = "--mtp-num-layers 1 --mtp-detach-heads --position-embedding-type rope --clip-grad 0.01"
    job = train(f"{SHARDED} {heads} --untie-embeddings-and-output-weights {protect()}", steps=2)
    job.assert_exit(0)
    assert job.incidents == job.notices == []
    assert job.checks["clip"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("promise", [assert_repairs, assert_names_and_rescues])
def test_the_plain_recipe_keeps_both_promises(train, clean, promise):
    promise(train, clean, SHARDED)


@pytest.mark.slow
def test_a_replay_on_the_same_device_does_not_shorten_the_suspect_window(train):
    fault = "rank=1,layer=0,step=2,mode=permanent,pattern=bits:1"
    job = train(f"{SHARDED} {TP2} --num-layers 4 {EVERYTHING}", ranks=2, faults=[fault])
    assert job.first_strikes == [(1, 2)]
    assert job.outcomes == [(5, "hardware", [1], "stop")]
    assert job.verdict["suspect_from"] == 1
