"""All that an FP8 matmul reads of a weight is compared between replicas, and repaired."""

import pytest

from helpers.jobs import EVERYTHING, SHARDED, protect
from helpers.layouts import DELAYED, FULL_RECOMPUTE, INTERLEAVED

pytestmark = pytest.mark.slow

FC1 = "decoder.layers.1.mlp.linear_fc1"
BLOCK_PARTS = ["rowwise_scale_inv", "columnwise_data", "columnwise_scale_inv"]
# Each recipe's flags, and the parts of a weight besides its data.
RECIPES = {
    "delayed": (DELAYED, ["scale_inv", "transpose"]),
    "current": ("--fp8-format hybrid --fp8-recipe tensorwise", ["scale_inv", "transpose"]),
    "block": ("--fp8-format e4m3 --fp8-recipe blockwise", BLOCK_PARTS),
    "mxfp8": ("--fp8-format e4m3 --fp8-recipe mxfp8", BLOCK_PARTS),
}
STORED_IN_FP8 = f"{SHARDED} --fp8-param-gather"
GROUPED = "--num-experts 2 --moe-grouped-gemm --disable-bias-linear --moe-token-dispatcher-type alltoall"


def assert_repaired(job, tensors):
    ranks = len(job.exit_codes)
    strikes = [(step % ranks, step) for step in range(2, 2 + len(tensors))]
    assert job.first_strikes == sorted(strikes), job.tail()
    # Of two replicas, neither can be named.
    assert job.outcomes == [(step, "transient", [rank] * (ranks > 2), "repair") for rank, step in strikes]
    assert [(i["check"], i["tensor"]) for i in job.incidents] == [("weights", name) for name in tensors]


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_part_of_an_fp8_parameter_is_repaired(train, clean, recipe):
    flags, parts = RECIPES[recipe]
    flags = f"{STORED_IN_FP8} {flags}"
    job = train(f"{flags} {EVERYTHING}", steps=5, quirks="fp8_parameter_damaged")
    assert_repaired(job, [f"{FC1}.weight:{part}" for part in parts])
    assert min(job.checks[check] for check in ("weights", "layer_audit", "microbatch_audit")) >= 5
    assert not job.notices
    job.assert_same_as(clean(flags, steps=5), 5)


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_an_experts_parts_are_repaired(train, clean, recipe):
    flags, parts = RECIPES[recipe]
    flags = f"{STORED_IN_FP8} {flags} {GROUPED}"
    job = train(f"{flags} {EVERYTHING}", steps=4, quirks="fp8_parameter_damaged")
    assert_repaired(job, [f"decoder.layers.1.mlp.experts.linear_fc1.weight0:{part}" for part in parts])
    job.assert_same_as(clean(flags, steps=4), 4)


def test_an_audit_finds_a_bad_scale_with_the_weight_check_off(train, clean):
    flags = f"{STORED_IN_FP8} {RECIPES['current'][0]}"
    job = train(f"{flags} {protect(microbatch=1)}", steps=4, quirks="fp8_parameter_damaged")
    assert_repaired(job, [f"{FC1}.weight:scale_inv", f"{FC1}.weight:transpose"])
    job.assert_same_as(clean(flags, steps=5), 4)


def test_a_bad_device_is_still_named_with_fp8_parameters(train):
    fault = "rank=1,layer=1,phase=forward,step=2,mode=permanent,pattern=scale:3"
    job = train(f"{STORED_IN_FP8} {RECIPES['mxfp8'][0]} {EVERYTHING}", steps=3, faults=[fault])
    assert job.outcomes == [(2, "hardware", [1], "stop")]


@pytest.mark.parametrize(("recipe", "ranks"), [("current", 3), ("block", 3), ("mxfp8", 3), ("delayed", 2)])
def test_a_damaged_cast_is_made_again(train, clean, recipe, ranks):
    flags, parts = RECIPES[recipe]
    # MXFP8's casts have swizzled scales, which are compared only if they have no padding.
    flags = f"{SHARDED} {flags}" + " --hidden-size 128" * (recipe == "mxfp8")
    job = train(f"{flags} {protect(weights=1)}", steps=4, ranks=ranks, quirks="fp8_cast_damaged")
    assert_repaired(job, [f"{FC1}.weight:{part}" for part in parts])
    job.assert_same_as(clean(flags, steps=4, ranks=ranks), 4)


def test_delayed_scales_are_repaired(train, clean):
    flags = f"{SHARDED} {DELAYED}"
    job = train(f"{flags} {EVERYTHING}", steps=5, quirks="fp8_scales_damaged")
    # Within step 4, the scale has been updated from the damaged history.
    parts = "scaling_fwd.scale", "scaling_bwd.amax_history", "scaling_fwd.scale"
    assert_repaired(job, [f"{FC1}:{part}" for part in parts])
    job.assert_same_as(clean(flags, steps=5), 5)


@pytest.mark.parametrize(
    ("more", "ranks"),
    [
        # An evaluation leaves each replica's own amaxes in the history.
        (f"{FULL_RECOMPUTE} --split 90,10,0 --eval-iters 1 --eval-interval 2", 2),
        (f"{GROUPED} --expert-model-parallel-size 2 --fp8-amax-history-len 1", 4),
        (INTERLEAVED, 4),
    ],
    ids=["evaluation", "expert-parallel", "interleaved"],
)
def test_healthy_delayed_scales_raise_no_alarm(train, more, ranks):
    job = train(f"{SHARDED} {DELAYED} {more} {protect(weights=1)}", steps=3, ranks=ranks)
    job.assert_exit(0)
    assert (job.incidents, job.checks["weights"]) == ([], 3)
