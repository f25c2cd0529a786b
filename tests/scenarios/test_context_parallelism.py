"""The engine's own context parallelism and packed sequences, with and without protection."""

import re

import pytest

from helpers.jobs import ENGINE, EVERYTHING, SHARDED, protect
from helpers.layouts import COMBINED, CONTEXT, DELAYED, DOCUMENTS, LAYOUTS, PRECISIONS, SCHEDULED_PACKS

pytestmark = pytest.mark.slow

WAYS = ["p2p", "all_gather", "a2a"]
# Every layout starts from the same weights, and FP16 rounds eight times finer than BF16.
COMPARABLE = (
    f"{ENGINE} --fp16 --loss-scale 16 --hidden-dropout 0 --attention-dropout 0 --use-cpu-initialization "
    "--global-batch-size 4 --optimizer sgd --lr 0.3 --clip-grad 100 --init-method-std 0.1 "
    "--calculate-per-token-loss --position-embedding-type rope --group-query-attention --num-query-groups 2"
)
MODELS = {"whole": "", "documents": DOCUMENTS, "scheduled": f"{SCHEDULED_PACKS} --micro-batch-size 1"}


@pytest.fixture
def curve(clean):
    """The losses and the gradient norms of a run without the plugin."""

    def run(flags, ranks=1):
        log = clean(f"{COMPARABLE} {flags}", steps=3, ranks=ranks).log
        values = [float(value) for value in re.findall(r"(?:lm loss|grad norm): (\S+)", log)]
        assert len(values) == 6
        return values

    return run


def within_rounding(values):
    return pytest.approx(values, rel=1e-3)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_follow_the_curve_of_one(curve, model, way):
    found = curve(f"{MODELS[model]} {CONTEXT} --cp-comm-type {way}", 2)
    assert found == within_rounding(curve(MODELS[model]))


def test_fused_attention_stays_within_documents(curve):
    assert curve(DOCUMENTS) == within_rounding(curve(f"{DOCUMENTS} --attention-backend unfused"))
    assert curve(DOCUMENTS) != within_rounding(curve(""))


PACKED = LAYOUTS["CP2 x DP2, packed"].flags
# FP8 needs a multiple of 16 tokens. Megatron pads to that only the packs that it schedules.
ALIGNED = "--pad-packed-seq-alignment 16"
SPLIT = f"{CONTEXT} --global-batch-size 8"
PROTECTED = {
    **{f"documents, {way}": f"{PACKED} --cp-comm-type {way}" for way in WAYS},
    "documents, interleaved": COMBINED["CP2 x interleaved, packed"].flags,
    "scheduled": COMBINED["scheduled packs"].flags,
    "FP8, p2p": f"{SPLIT} {DELAYED} --log-max-attention-logit",
    "FP8, a2a": f"{SPLIT} {PRECISIONS['FP8 current']} --cp-comm-type a2a",
    "FP8, scheduled": f"{SPLIT} {MODELS['scheduled']} {ALIGNED} {DELAYED} --cp-comm-type all_gather",
}


@pytest.mark.parametrize("layout", PROTECTED)
@pytest.mark.thorough(
    "FP8, scheduled", "FP8, p2p", "documents, all_gather", "documents, a2a", "documents, interleaved"
)
def test_healthy_steps_and_a_repaired_one_are_those_of_the_clean_run(train, clean, layout):
    flags = f"{SHARDED} {ENGINE} {PROTECTED[layout]}"
    fault = "rank=1,layer=0,step=3,module=attention_context,pattern=nan"
    job = train(f"{flags} {EVERYTHING}", ranks=4, steps=4, faults=[fault])
    job.assert_same_as(clean(flags, ranks=4, steps=4), 4)
    assert job.first_strikes == [(1, 3)]
    assert [(step, action) for step, _, _, action in job.outcomes] == [(3, "recompute")]
    assert job.notices == []
    assert min(job.checks["layer_audit"], job.checks["microbatch_audit"]) >= 4


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("module", ["self_attention.linear_qkv", "attention_context"])
def test_a_lasting_fault_is_named(train, way, module):
    fault = f"rank=2,layer=all,step=3,mode=permanent,module={module},pattern=flip:mantissa:0"
    flags = f"{SHARDED} {ENGINE} {PACKED} --cp-comm-type {way}"
    job = train(f"{flags} {protect(layer=1)}", ranks=4, steps=4, faults=[fault])
    assert job.first_strikes == [(2, 3)]
    assert job.outcomes == [(3, "hardware", [2], "stop")]
    job.assert_stopped_at(3)
