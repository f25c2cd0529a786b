"""In an FP8 job, a difference gets FP8's tolerance only if it can have passed through a cast."""

import pytest

from helpers.jobs import ENGINE, protect
from helpers.layouts import LAYOUTS, MOE, PRECISIONS, SEQUENCE, TP2
from helpers.matrix import Cell
from helpers.soak import smallest_job

pytestmark = pytest.mark.slow

UNFUSED = "--attention-backend unfused"
FP8 = f"{PRECISIONS['FP8 current']} {UNFUSED} --no-bias-gelu-fusion"
BF16_FIRST = "--first-last-layers-bf16 --num-layers-at-start-in-bf16 1 --num-layers-at-end-in-bf16 0"


@pytest.mark.parametrize(
    ("flags", "ranks", "quirks", "tensor"),
    [
        (protect(layer=1), 3, "bad_norm_backward", "mlp.linear_fc1.input_grad"),
        (protect(microbatch=1), 3, "bad_norm_backward noisy_attention_backward", "mlp.linear_fc1.input_grad"),
        (f"{TP2} {protect(layer=1)}", 4, "bad_norm_backward", "input_grad"),
        (protect(layer=1), 3, "bad_gelu", "mlp.linear_fc2.input"),
        (f"{BF16_FIRST} {protect(layer=1)}", 3, "bad_first_linear", "0.self_attention.linear_qkv.output"),
    ],
    ids=["norm-backward", "before-noise", "tp2", "activation", "bf16-layer"],
)
def test_an_error_that_no_cast_explains_is_named(train, flags, ranks, quirks, tensor):
    job = train(f"{FP8} {flags}", ranks=ranks, steps=4, quirks=quirks)
    assert "values spoilt" in job.logs[1]
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert job.verdict["tensor"].endswith(tensor)


@pytest.mark.parametrize(
    ("megatron", "ranks", "quirk"),
    [
        (FP8, 3, "other_norm"),
        (f"{FP8} {BF16_FIRST}", 3, "other_gelu"),
        (f"{PRECISIONS['FP8 delayed']} {UNFUSED} {SEQUENCE}", 4, "other_norm"),
        (f"{FP8} {TP2}", 4, "other_gelu"),
        (f"{FP8} {MOE} --moe-grouped-gemm", 3, "other_norm"),
    ],
    ids=["norm", "bf16-layer", "sequence-parallel", "tp2", "experts"],
)
@pytest.mark.thorough("sequence-parallel", "experts")
def test_rounding_before_a_cast_is_no_fault(train, megatron, ranks, quirk):
    job = train(f"{megatron} {protect(1, 1)}", ranks=ranks, steps=5, quirks=quirk)
    job.assert_exit(0)
    ((step, verdict, candidates, action),) = job.outcomes
    assert (step, verdict, action) == (1, "inconclusive", "none")
    assert 1 in candidates
    assert job.checks["layer_audit"] > 5


def test_a_noisy_attention_backward_is_no_fault_on_any_shard(train):
    job = train(f"{FP8} {TP2} {protect(1, 1)}", ranks=4, steps=8, quirks="noisy_attention_backward")
    job.assert_exit(0)
    assert job.incidents == []
    assert all("compared with a tolerance" in text for text in job.notices)
    assert job.checks["layer_audit"] > 8


def test_noise_that_is_just_over_the_first_tolerance_gives_no_strike(train):
    # Here about one pair of runs in ten is, on the first step.
    cell = Cell("TP2", "jittering", "MXFP8")
    cell.assert_passed(cell.run(train, 1, smallest_job(LAYOUTS["TP2"], "MXFP8")), 1)


def test_after_unfused_attention_the_lowest_bit_is_seen(train):
    fault = "rank=1,layer=all,module=self_attention.linear_qkv,phase=weight_grad,step=3,mode=permanent"
    job = train(f"--bf16 {ENGINE} {UNFUSED} {protect(layer=1)}", faults=[f"{fault},pattern=bits:1"])
    assert "fused attention" not in job.log
    assert job.outcomes == [(3, "hardware", [1], "stop")]
