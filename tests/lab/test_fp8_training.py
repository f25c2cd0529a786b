"""Real jobs in FP8, on Transformer Engine."""

import re

import pytest

from helpers import SCRIPTS
from helpers.jobs import ENGINE

pytestmark = pytest.mark.slow

SPLIT_JOB = "--bf16 --tensor-model-parallel-size 2 --sequence-parallel --global-batch-size 4"
DELAYED = "--fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 4 --fp8-amax-compute-algo max"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def logged(job, name):
    return [float(value) for value in re.findall(rf"{name}: (\S+)", job.log)]


def test_tensor_parallel_fp8_trains_close_to_bf16(clean):
    exact, rounded = (
        clean(flags, steps=5, ranks=2)
        for flags in (f"{SPLIT_JOB} {ENGINE}", f"{SPLIT_JOB} {DELAYED} {RECOMPUTE}")
    )
    assert logged(rounded, "lm loss") != logged(exact, "lm loss")
    assert logged(rounded, "lm loss") == pytest.approx(logged(exact, "lm loss"), abs=0.01)
    assert logged(rounded, "grad norm") == pytest.approx(logged(exact, "grad norm"), rel=0.05)


def test_replays_in_a_real_job_match_and_change_nothing(clean, train):
    flags = f"{SPLIT_JOB} {DELAYED} {RECOMPUTE}"
    job = train(flags, steps=5, ranks=2, with_plugin=False, script=SCRIPTS / "fp8_replay.py")
    job.assert_same_as(clean(flags, steps=5, ranks=2), 5)
    # Two ranks and five steps. Four linears and two microbatches, each on the whole sequence.
    assert job.log.count("the replay matched") == 2 * 5
    assert job.log.count("ran a linear on (32, 2, ") == 2 * 5 * 4 * 2


def test_faults_strike_grouped_experts_on_one_pipeline_stage(train):
    flags = f"--bf16 --disable-bias-linear --num-experts 2 --moe-layer-freq [0,1] {DELAYED}"
    faults = [
        f"rank=1,layer=1,module=mlp.experts.linear_fc2,phase={phase},step={step},pattern=bits:0x1"
        for step, phase in enumerate(["forward", "input_grad", "weight_grad", "weight"], start=1)
    ]
    job = train(f"{flags} --pipeline-model-parallel-size 2", steps=4, ranks=2, faults=faults)
    job.assert_exit(0)
    assert job.first_strikes == [(1, step) for step in range(1, 5)]
