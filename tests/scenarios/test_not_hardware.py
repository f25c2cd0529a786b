"""Other settings, other tables and bugs that strike all ranks get no device blamed."""

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED, launch, protect

pytestmark = pytest.mark.slow

ROPE = "--position-embedding-type rope"


def test_ranks_with_other_arguments_are_refused(tmp_path):
    launch(tmp_path, f"{PLAIN} {ROPE} --sdc --rotary-base 1000{{rank}}").assert_refused(
        "rotary_base is 10000"
    )


def test_arguments_that_change_no_result_may_differ(train):
    flags = f"{PLAIN} {protect(layer=1)} --log-interval 1{{rank}}"
    fault = "rank=1,layer=all,step=3,mode=permanent,pattern=scale:9"
    job = train(flags, faults=[fault], quirks="script_notes_its_shard")
    assert (job.notices, job.outcomes) == ([], [(3, "hardware", [1], "stop")])


@pytest.mark.quick
def test_the_only_rank_with_the_right_table_is_not_blamed(train):
    job = train(f"{SHARDED} {ROPE} --sdc", quirks="most_ranks_have_another_rotary_table")
    assert job.outcomes == [(1, "software", [], "stop")]
    assert "the table inv_freq is" in job.log


def test_nan_does_not_outvote_a_finite_result(train):
    flags = f"{PLAIN} {ROPE} {protect(microbatch=1)} --sdc-checks microbatch_audit"
    job = train(flags, quirks="most_ranks_have_a_rotary_table_of_nan")
    assert job.outcomes == [(1, "software", [], "stop")]
    assert "from work that another finds finite" in job.log


@pytest.mark.parametrize("megatron", [PLAIN, SHARDED], ids=["plain", "sharded"])
def test_another_learning_rate_stops_the_job_before_the_update(train, megatron):
    job = train(f"{megatron} {protect()}", quirks="other_learning_rate_at_step_3")
    assert job.outcomes == [(3, "software", [], "stop")]
    assert "lr of parameter group 0 is" in job.log
    job.assert_stopped_at(3)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("quirk", "audits"),
    [("library_bug_gives_nan", protect()), ("library_bug_gives_a_wrong_value", protect(layer=1))],
    ids=["nan", "finite"],
)
def test_a_bug_that_strikes_all_ranks_at_random_convicts_none(train, quirk, audits, seed):
    job = train(f"{PLAIN} {audits} --seed {seed}", steps=20, quirks=quirk)
    assert all("the bug struck" in log for log in job.logs)
    assert set(job.exit_codes) in ({0}, {86})
    assert job.incidents or job.notices
    assert "hardware" not in {verdict for _, verdict, *_ in job.outcomes}


def test_a_device_that_multiplies_in_tf32_is_not_blamed(train):
    job = train(f"--transformer-impl local {EVERYTHING}", steps=4, quirks="rank_1_multiplies_in_tf32")
    assert "multiplied in TF32" in job.logs[1]
    job.assert_exit(0)
    assert job.outcomes == [(1, "inconclusive", [1], "none")]
