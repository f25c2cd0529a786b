"""Under model parallelism, healthy runs stay clean."""

import pytest

from helpers.jobs import EVERYTHING, SHARDED
from helpers.layouts import COMBINED, EXPERTS, INTERLEAVED, LAYOUTS, PRECISIONS

pytestmark = pytest.mark.slow

AN_EXPERT = "module=mlp.experts.linear_fc2"


@pytest.mark.parametrize("layout", [*(name for name in LAYOUTS if name not in ("DP2", "DP3")), *COMBINED])
@pytest.mark.thorough("TP2", "TP4", "TP2 x DP3")
def test_a_healthy_run_is_clean(run, twin, layout):
    job = run(layout, EVERYTHING, steps=4)
    job.assert_same_as(twin(layout), 4)
    assert [event["kind"] for event in job.events()] == ["start", "summary"]
    intervals = job.events("start")[0]["intervals"]
    assert job.checks == {name: 4 * interval for name, interval in intervals.items()}
    assert intervals["layer_audit"] == intervals["microbatch_audit"] == 1


def test_the_shard_audit_reads_no_input_that_recomputation_has_freed(train):
    flags = f"{PRECISIONS['FP8 block']} {EXPERTS} --moe-grouped-gemm --recompute-granularity selective"
    job = train(f"{flags} --recompute-modules moe_act {EVERYTHING}", ranks=2, steps=2, quirks="no_compiler")
    job.assert_exit(0)
    assert (job.incidents, job.notices, job.checks["shard_audit"]) == ([], [], 2)


def test_the_number_of_microbatches_may_change(train, clean):
    flags = (*f"{SHARDED} {INTERLEAVED}".split(), "--step-batch-size-schedule", "0:8 512:16")
    job = train([*flags, *EVERYTHING.split()], ranks=4, steps=4)
    assert "global batch size:     8" in job.log
    assert "global batch size:    16" in job.log
    assert (job.incidents, job.checks["layer_audit"], job.checks["microbatch_audit"]) == ([], 4, 4)
    job.assert_same_as(clean(flags, ranks=4, steps=4), 4)
