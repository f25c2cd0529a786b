"""The plan follows the batch size, and a step in which a launch has died is audited in full."""

import re

import pytest

from helpers.jobs import PLAIN, protect
from helpers.layouts import PP2

ONLY_AUDIT = f"{protect(microbatch=100)} --sdc-checks microbatch_audit --sdc-microbatches any"
NOTICE = "A launch has ended with no verdict in step 4, which will be audited in full."


@pytest.mark.parametrize(
    ("megatron", "ranks"),
    [("", 3), (PP2, 6)],
    ids=["replicas", "pipeline"],
)
@pytest.mark.slow
def test_the_step_of_a_crash_is_audited_in_full(train, megatron, ranks):
    flags = f"{PLAIN} {megatron} --global-batch-size 24 {ONLY_AUDIT}"
    train(flags, ranks=ranks, quirks="killed_in_step_4", may_be_killed=True)
    # A launch that ends before that step passes it on.
    job = train(flags, ranks=ranks, steps=2)
    assert job.notices == [NOTICE]

    job = train(
        flags, ranks=ranks, faults=["rank=1,step=4,mode=burst,length=1,microbatch=3,pattern=column:9"]
    )
    assert job.first_strikes == [(1, 4)]
    assert job.outcomes == [(4, "hardware", [1], "stop")]


@pytest.mark.slow
def test_a_healthy_job_is_unchanged_by_that_and_does_it_once(train, clean):
    train(f"{PLAIN} {ONLY_AUDIT}", quirks="killed_in_step_4", may_be_killed=True)
    job = train(f"{PLAIN} {ONLY_AUDIT}")
    assert (job.checks["microbatch_audit"], job.incidents) == (2, [])
    job.assert_same_as(clean(PLAIN), 6)
    assert train(f"{PLAIN} {ONLY_AUDIT}").checks["microbatch_audit"] == 1


@pytest.mark.slow
def test_a_job_that_audits_only_first_microbatches_audits_that_of_a_crash(train):
    flags = f"{PLAIN} {ONLY_AUDIT} --sdc-microbatches first"
    train(flags, quirks="killed_in_step_4", may_be_killed=True)
    job = train(flags)
    assert job.notices == [NOTICE.replace("in full", "in its first microbatch")]
    assert job.checks["microbatch_audit"] == 2


@pytest.mark.slow
def test_a_fault_in_later_microbatches_reaches_no_step_that_had_only_one(train):
    audit = f"{PLAIN} {protect(microbatch=1)} --sdc-checks microbatch_audit --sdc-microbatches any"
    # Steps 1 to 3 have one microbatch. The audit takes a later one on odd steps.
    flags = [*audit.split(), "--step-batch-size-schedule", "0:6 576:12"]
    job = train(flags, faults=["rank=1,phase=weight_grad,mode=permanent,microbatch=2,pattern=scale:1000"])
    assert job.first_strikes == [(1, 4)]
    assert job.outcomes == [(5, "hardware", [1], "stop")]
    assert job.verdict["suspect_from"] == 4


def test_audits_come_more_often_as_the_batch_grows(train):
    flags = [*f"{PLAIN} --sdc --sdc-budget 50".split(), "--step-batch-size-schedule", "0:4 512:32"]
    job = train(flags, ranks=2, steps=12)
    first = job.events("start")[0]["intervals"]["layer_audit"]
    (notice,) = job.notices
    later = int(
        re.fullmatch(r"Microbatches per step: 8\. The intervals are now: .*layer_audit (\d+).*", notice)[1]
    )
    assert later < first
    assert job.checks["layer_audit"] >= 1 + 6 // later > 1 + 12 // first


@pytest.mark.slow
def test_a_new_interval_of_the_snapshots_seals_no_damage(train, clean):
    flags = [*PLAIN.split(), "--step-batch-size-schedule", "0:6 192:12 960:24"]
    job = train([*flags, "--sdc"], quirks="snapshots_follow_the_batch_size damaged_before_the_new_plan")
    assert [text.rpartition(", ")[2] for text in job.notices] == ["the snapshot 100.", "the snapshot 1."]
    assert [outcome[1:] for outcome in job.outcomes] == [("transient", [1], "repair")]
    job.assert_same_as(clean(flags), 6)
