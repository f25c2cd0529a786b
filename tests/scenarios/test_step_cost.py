"""What a healthy step costs on a GPU, in things that can be counted without one. `counting` has the rules."""

import json
from collections import Counter

import pytest

from helpers.jobs import ENGINE, PLAIN, SHARDED, protect
from helpers.layouts import EXPERT_BIAS, EXPERTS, PP2, TP2
from helpers.outside import require

pytestmark = pytest.mark.slow

ONE_BUCKET = "--bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
# Until then, parcels find their sizes. Step 20 also has a peer redo a slice of the update.
STEADY = range(11, 21)
# A layer has a dozen parameters, so even one call for each of them is too many.
MOST_CALLS_FOR_A_LAYER = 3
MOST_CALLS_IN_A_STEP = 9000
FIRST = "--sdc-microbatches first"


def counts_of(train, flags, ranks=2, steps=STEADY[-1], microbatch=0):
    quirk = "counted_from_step_11" if steps in STEADY else "counted_from_step_4"
    job = train(f"{flags} {protect(1, microbatch, 1)}", ranks=ranks, steps=steps, quirks=quirk)
    job.assert_exit(0)
    assert (job.incidents, job.checks["layer_audit"], job.checks["weights"]) == ([], steps, steps)
    counts = [json.loads(path.read_text()) for path in sorted(job.folder.glob("counts-*.json"))]
    assert len(counts) == ranks
    return [{int(step): kinds for step, kinds in of_rank.items()} for of_rank in counts]


def values(counts, kind):
    return [what for what, _ in counts.get(kind, [])]


@pytest.mark.also_on_gpu
@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (SHARDED, 2),
        ("--fp16 --initial-loss-scale 1024", 2),
        (f"{SHARDED} {TP2}", 4),
        (f"{SHARDED} {EXPERTS} {EXPERT_BIAS} --sdc-shard-audit-interval 0", 4),
        (f"{SHARDED} {PP2} --save checkpoints --save-interval 100 --sdc-dir sdc", 4),
        (f"{SHARDED} --sdc-snapshot off", 2),
    ],
    ids=["sharded", "fp16", "tensor parallel", "experts", "pipeline with rescue", "no snapshot"],
)
@pytest.mark.thorough("tensor parallel", "experts")
def test_a_healthy_step_has_two_waits_and_two_small_collectives(train, flags, ranks):
    for of_rank in counts_of(train, flags, ranks):
        for step in STEADY:
            counts = of_rank[step]
            assert (len(counts["waits"]), len(counts["collectives"])) == (2, 2), f"{step}: {counts['waits']}"
            # Several data-parallel groups also have the collective check's finer book.
            assert max(values(counts, "collectives")) < (2**16 if ranks == 2 else 2**17)


def test_a_microbatch_audit_adds_one_collective_before_the_pass(train):
    counts = counts_of(train, SHARDED, steps=6, microbatch=2)[0]
    assert [len(counts[step]["collectives"]) for step in (5, 6)] == [2, 3]


@pytest.mark.also_on_gpu
def test_nothing_grows_with_the_number_of_tensors_or_of_steps(train):
    # A layer's first three audits also test that a replay leaves no trace.
    shallow, deep = (counts_of(train, f"{ONE_BUCKET} --num-layers {n} {FIRST}", steps=16)[0] for n in (2, 4))
    launches = sorted(values(shallow[14], "launches"))
    assert len(launches) > 50
    assert [sorted(values(counts, "launches")) for counts in (shallow[16], deep[16])] == [launches] * 2
    # The largest is a parcel with one layer's input and output gradient. The cast check's batches are capped.
    largest = [
        max(size for size, place in counts[16]["allocations"] if not place.startswith("transfers.py"))
        for counts in (shallow, deep)
    ]
    assert largest[1] < 1.05 * largest[0]
    assert values(deep[16], "copies").count("asynchronous") == 1


def test_the_collectives_do_not_grow_with_the_number_of_ranks(train):
    few, many = (counts_of(train, ONE_BUCKET, ranks, steps=4)[0][4] for ranks in (2, 5))
    assert values(few, "collectives") == values(many, "collectives")
    assert len(few["launches"]) == len(many["launches"])


@pytest.mark.parametrize(
    "flags",
    [ONE_BUCKET, PLAIN, f"{ONE_BUCKET} {ENGINE}"],
    ids=["sharded", "plain", "fused optimizer"],
)
@pytest.mark.thorough("plain")
def test_a_layer_adds_hardly_any_python_to_a_step(train, flags):
    require("triton")

    def calls_on_step(layers):
        job = train(
            f"{flags} --num-layers {layers} {protect(1, 0, 1)} {FIRST}",
            ranks=2,
            steps=16,
            quirks="python_counted",
        )
        job.assert_exit(0)
        assert (job.incidents, job.checks["layer_audit"], job.checks["weights"]) == ([], 16, 16)
        # By then each layer has had three audits, and what is looked up for a layer is known.
        return Counter(json.loads((job.folder / "counts-0.json").read_text())["16"])

    shallow, deep = calls_on_step(1), calls_on_step(5)
    assert 1000 < shallow.total() < MOST_CALLS_IN_A_STEP, shallow
    # The audited layer's bucket is watched, and here one bucket holds all layers.
    # A table of addresses is built anew when a CPU's allocator moves a tensor, and the status is written
    # unless the last write is still under way.
    for file in ("ddp.py", "fingerprint_triton.py", "monitoring.py"):
        del shallow[file], deep[file]
    assert (deep.total() - shallow.total()) / 4 <= MOST_CALLS_FOR_A_LAYER, deep - shallow


def test_no_audit_sends_a_mask_that_is_the_same_in_every_sample(train):
    tokens = 512
    shape = (
        f"--seq-length {tokens} --max-position-embeddings {tokens} --hidden-size 16 --num-attention-heads 1"
    )
    counts = counts_of(train, f"{ONE_BUCKET} {shape} --micro-batch-size 2", steps=4, microbatch=1)[0][4]
    # The layer's recording, the microbatch and its trace. The mask has 2 x tokens x tokens bytes.
    assert len(counts["transfers"]) == 3
    assert max(values(counts, "transfers")) < tokens * tokens / 2
