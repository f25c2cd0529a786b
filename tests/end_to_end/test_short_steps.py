"""A job that takes a snapshot only every few steps, as it does if its steps cannot hide the copy."""

import pytest

from helpers.checkpoints import saving, statuses
from helpers.jobs import PLAIN, SHARDED, protect

pytestmark = pytest.mark.slow

EVERY_FOURTH = f"{protect()} --sdc-snapshot-interval 4"


def trained(job, step):
    return [rank["weights"] + rank["optimizer"] for rank in job.history[step]]


def test_a_fault_in_the_pass_or_in_a_step_with_a_snapshot_is_repaired(train, clean):
    faults = [
        "rank=0,phase=optimizer,step=1,pattern=nan",
        "rank=1,phase=optimizer,step=4,pattern=nan",
        "rank=1,phase=moment,step=8,pattern=bits:1",
        "rank=2,phase=weight_grad,step=14,call=2,pattern=column:1e5",
    ]
    job = train(f"{SHARDED} {EVERY_FOURTH}", steps=16, faults=faults)
    assert job.outcomes == [
        (1, "transient", [0], "recompute"),
        (4, "transient", [1], "recompute"),
        (8, "transient", [1], "repair"),
        (14, "transient", [2], "recompute"),
    ]
    assert "copied to the host every 4 steps" in job.log
    assert "Only one update in 4 can be undone" in job.log
    job.assert_same_as(clean(SHARDED, ranks=3, steps=16), 16)


def test_damaged_state_comes_from_a_replica_and_never_from_an_older_snapshot(train, clean):
    job = train(f"{PLAIN} {EVERY_FOURTH}", faults=["rank=1,phase=moment,step=5,pattern=bits:1"])
    assert job.outcomes == [(5, "transient", [1], "repair")]
    job.assert_same_as(clean(PLAIN), 6)


@pytest.mark.parametrize(
    ("fault", "interval", "outcome"),
    [
        ("phase=optimizer,step=6,pattern=nan", 4, (6, "inconclusive", [1])),
        ("phase=moment,step=6,pattern=bits:1", 4, (6, "transient", [1])),
        # A peer redoes a slice of steps 10 and 20, so the snapshot of step 13 is in doubt.
        ("phase=optimizer,step=11,mode=permanent,pattern=bits:0x100", 7, (20, "hardware", [1])),
    ],
    ids=["not finite", "memory", "slice"],
)
def test_what_cannot_be_undone_stops_the_job_and_the_restart_is_the_clean_run(
    train, clean, tmp_path, fault, interval, outcome
):
    flags = f"{SHARDED} {protect()} --sdc-snapshot-interval {interval} {saving(100)}"
    job = train(flags, steps=20, faults=[f"rank=1,{fault}"])
    job.assert_exit(86)
    assert job.outcomes == [(*outcome, "stop")]
    rescue = interval - 1
    assert (job.verdict["resume_from"], statuses(tmp_path), job.notices) == (rescue, {rescue: "safe"}, [])
    resumed = train(flags, steps=12)
    assert min(resumed.history) == rescue + 1
    assert trained(resumed, 12) == trained(clean(SHARDED, ranks=3, steps=16), 12)


def test_a_gradient_norm_that_one_replica_gets_wrong_is_not_kept(train):
    job = train(f"{PLAIN} {protect()} --sdc-snapshot-interval 3", quirks="norm_wrong_once")
    job.assert_exit(86)
    assert job.outcomes == [(4, "inconclusive", [], "stop")]
    assert "cannot be undone" in job.log


def test_a_real_spike_and_a_scripts_changes_stop_nothing(train, clean):
    quirks = "spike_at_step_14 script_decays_moments"
    job = train(f"{PLAIN} {EVERY_FOURTH} {saving(100)}", ranks=2, steps=15, quirks=quirks)
    assert job.outcomes == [(14, "reproducible", [], "none")]
    assert trained(job, 15) == trained(clean(PLAIN, ranks=2, steps=15, quirks=quirks), 15)
