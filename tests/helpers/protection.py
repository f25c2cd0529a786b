"""What full protection means for a recipe, as one test for each promise."""

from helpers.jobs import EVERYTHING, protect

SAVING = "--save checkpoints --load checkpoints --sdc-dir sdc --save-interval 100"
LINEAR = "layer=0,module=self_attention.linear_proj"


def assert_repairs(train, clean, flags, *, ranks=3, site=LINEAR, update="pattern=scale:1000", **options):
    """Asserts that healthy steps are audited and untouched, and that a NaN and a bad update are repaired."""
    faults = [f"rank=1,step=3,{site},pattern=nan", f"rank={ranks - 1},step=4,phase=optimizer,{update}"]
    job = train(f"{flags} {EVERYTHING}", ranks=ranks, steps=5, faults=faults, **options)
    job.assert_same_as(clean(flags, ranks=ranks, steps=5, **options), 5)
    assert job.first_strikes == sorted([(1, 3), (ranks - 1, 4)])
    assert [(step, verdict) for step, verdict, _, _ in job.outcomes] == [(3, "transient"), (4, "transient")]
    assert job.outcomes[1][2] == [ranks - 1]
    assert job.notices == []
    assert job.checks["microbatch_audit"] >= 5
    return job


def assert_names_and_rescues(train, clean, flags, *, ranks=3, site=LINEAR, audits=None, **options):
    """Asserts that a lasting low bit is named, and that the rescue resumes to the clean run's weights."""
    protected = f"{flags} {audits or protect(layer=1, microbatch=1)} {SAVING}"
    fault = f"rank=1,step=4,{site},mode=permanent,pattern=bits:1"
    job = train(protected, ranks=ranks, steps=5, faults=[fault], **options)
    job.assert_exit(86)
    assert job.first_strikes == [(1, 4)]
    assert job.outcomes == [(4, "hardware", [1], "stop")]
    rescue = job.verdict["resume_from"]
    assert rescue > 0
    assert f"resumes from the rescue checkpoint of step {rescue}" in job.log

    resumed = train(f"{protected} --sdc-on-quarantined warn", ranks=ranks, steps=5, **options)
    resumed.assert_exit(0)
    assert min(resumed.history) == rescue + 1
    expected = clean(flags, ranks=ranks, steps=5, **options).history[5]
    assert [rank["weights"] for rank in resumed.history[5]] == [rank["weights"] for rank in expected]
