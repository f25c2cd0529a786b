"""Under --manual-gc, which upstream's recipes use, what is left in a reference cycle is never freed."""

import json
import operator

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED
from helpers.layouts import EXPERT_BIAS, EXPERTS, FULL_RECOMPUTE, INTERLEAVED, MOE, PRECISIONS, SEQUENCE

pytestmark = pytest.mark.slow

# Every rotation of layers, microbatches and peers is at the same point on both steps.
EARLY, LATE = 13, 21


def counts_of(train, flags, quirks="", **options):
    """Returns the job, and each rank's tensors and objects after each step and after a last collection."""
    job = train(
        f"{flags} {EVERYTHING} --sdc-dir sdc --manual-gc", quirks=f"objects_counted {quirks}", **options
    )
    job.assert_exit(0)
    ranks = range(len(job.logs))
    return job, [json.loads((job.folder / f"counts-{rank}.json").read_text()) for rank in ranks]


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (PLAIN, 2),
        (f"{SHARDED} {PRECISIONS['FP8 delayed']} {FULL_RECOMPUTE} --save checkpoints --save-interval 100", 2),
        # This dispatcher keeps a tensor of each step's graph until the next.
        (f"{SHARDED} {MOE} --moe-token-dispatcher-type allgather --recompute-granularity selective", 2),
        (f"{SHARDED} {INTERLEAVED} --global-batch-size 8", 4),
        (f"{SHARDED} {SEQUENCE} {EXPERTS} {EXPERT_BIAS} --global-batch-size 8", 4),
    ],
    ids=["plain", "FP8, recomputed", "a graph outlives its step", "pipeline", "experts"],
)
@pytest.mark.thorough("pipeline", "experts")
def test_healthy_steps_keep_nothing(train, flags, ranks):
    job, counts = counts_of(train, flags, ranks=ranks, steps=LATE)
    assert (job.incidents, job.checks["layer_audit"], job.checks["microbatch_audit"]) == ([], LATE, LATE)
    for own in counts:
        tensors, objects = map(operator.sub, own[str(LATE)], own[str(EARLY)])
        # Other threads may still hold a few, for a collective or for the status file.
        assert tensors < LATE - EARLY
        assert objects < 100


def tensors_in_garbage(counts, step):
    return max(own[str(step)][0] - own["collected"][0] for own in counts)


@pytest.mark.parametrize("quirk", ["no_memory_for_microbatch_replay", "no_memory_for_recording"])
def test_an_error_in_a_check_leaves_no_tensor_to_the_collector(train, quirk):
    job, counts = counts_of(train, f"{PLAIN} --sdc-microbatches first", quirk, ranks=2, steps=7)
    assert ["no memory left" in notice for notice in job.notices] == [True]
    assert tensors_in_garbage(counts, 7) < 8


def test_an_incident_leaves_no_tensor_to_the_collector(train):
    job, counts = counts_of(train, SHARDED, steps=5, faults=["rank=1,step=4,pattern=nan"])
    assert job.outcomes == [(4, "transient", [1], "recompute")]
    assert tensors_in_garbage(counts, 5) < 8
