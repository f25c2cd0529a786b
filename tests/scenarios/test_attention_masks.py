"""Recomputes and audits get the mask of the real pass, whether or not masks differ."""

import pytest

from helpers.jobs import EVERYTHING, SHARDED, protect

pytestmark = pytest.mark.slow

NAN_ONCE = "rank=1,layer=1,step=4,call=2,pattern=nan"
# Its masks are large enough to be read in a thread.
LONG = "--seq-length 1024 --max-position-embeddings 1024 --hidden-size 16 --num-attention-heads 1"


@pytest.mark.parametrize(
    ("flags", "quirks"),
    [
        ("--reset-attention-mask --reset-position-ids", ""),
        ("", "one_mask_differs_at_step_3"),
        (f"{LONG} --micro-batch-size 2", "script_changes_masks_in_place"),
    ],
    ids=["all differ", "one differs", "changed in place"],
)
def test_audits_pass_and_a_recompute_is_the_clean_run(train, clean, flags, quirks):
    job = train(f"{SHARDED} {flags} {EVERYTHING}", ranks=2, steps=4, faults=[NAN_ONCE], quirks=quirks)
    assert job.first_strikes == [(1, 4)]
    assert job.outcomes == [(4, "transient", [1], "recompute")]
    assert (job.notices, job.checks["layer_audit"], job.checks["microbatch_audit"]) == ([], 5, 5)
    job.assert_same_as(clean(f"{SHARDED} {flags}", ranks=2, steps=4, quirks=quirks), 4)


def test_a_fault_is_found_on_the_step_on_which_masks_first_differ(train):
    fault = "rank=1,layer=0,step=3,pattern=bits:0x8"
    job = train(
        f"{SHARDED} {protect(layer=1)}", ranks=2, steps=3, faults=[fault], quirks="one_mask_differs_at_step_3"
    )
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "transient", [1], "recompute")]
