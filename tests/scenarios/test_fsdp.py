"""Megatron-FSDP: each rank keeps a shard of the weights, and every pass gathers them layer by layer."""

import pytest

from helpers.jobs import EVERYTHING, protect
from helpers.protection import LINEAR, SAVING, assert_names_and_rescues, assert_repairs

pytestmark = pytest.mark.slow

# With --load, Megatron steps FSDP's optimizer once even if it finds no checkpoint. So all runs have it.
SHARDING = (
    "--bf16 --use-megatron-fsdp --ckpt-format fsdp_dtensor --untie-embeddings-and-output-weights "
    "--load checkpoints"
)
FSDP = f"{SHARDING} --grad-reduce-in-bf16"
# Bridge's recipes for Llama 3 combine these.
RECIPE = (
    f"{FSDP} --fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather --fsdp-double-buffer "
    "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 "
    "--init-model-with-meta-device --swiglu --disable-bias-linear --cpu-offloading-num-layers 1"
)
# Each expert exists once, so its gradients are not reduced after every microbatch.
EXPERTS = (
    f"{SHARDING} --megatron-fsdp-main-grads-dtype fp32 --num-experts 4 --moe-grouped-gemm "
    "--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --disable-bias-linear"
)


def test_a_nan_and_a_bad_update_are_repaired_with_fp8_weights(train, clean):
    # The second call is in the second microbatch, which no audit sees.
    job = assert_repairs(train, clean, RECIPE, ranks=2, site=f"{LINEAR},call=2")
    assert (job.incidents[0]["check"], job.incidents[0]["ranks"]) == ("gradient", [1])
    assert job.checks["layer_audit"] == job.checks["collective"] >= 5


def test_a_lasting_low_bit_is_named_and_the_rescue_resumes(train, clean):
    assert_names_and_rescues(train, clean, FSDP, audits=protect(layer=1), site="layer=all")


def test_with_experts_each_link_names_its_fault(train, clean):
    faults = [
        "rank=1,step=2,module=mlp.experts.linear_fc1,phase=weight_grad,pattern=nan",
        "rank=0,step=3,phase=reduction,pattern=scale:100",
        "rank=1,step=4,phase=moment,pattern=bits:1",
    ]
    job = train(f"{EXPERTS} {protect(layer=4, microbatch=4, weights=1)}", ranks=2, steps=4, faults=faults)
    job.assert_same_as(clean(EXPERTS, ranks=2, steps=4), 4)
    assert job.first_strikes == [(0, 3), (1, 2), (1, 4)]
    assert job.outcomes == [
        (2, "transient", [], "recompute"),
        (3, "transport", [], "recompute"),
        (4, "transient", [1], "repair"),
    ]
    assert job.notices == []
    assert min(job.checks[f"{kind}_audit"] for kind in ("layer", "microbatch", "attention", "shard")) >= 2


def test_version_2_gets_the_checks_that_only_read(train, clean):
    flags = f"{FSDP} --megatron-fsdp-version 2 --no-gradient-accumulation-fusion"
    protected = f"{flags} {EVERYTHING} {SAVING} --save-interval 1"
    job = train(protected, ranks=2, steps=3, faults=["rank=1,step=3,phase=weight_grad,pattern=nan"])
    assert job.first_strikes == [(1, 3)]
    job.assert_stopped_at(3)
    assert job.checks["shard_audit"] == 3
    assert "Without --megatron-fsdp-version you would get back" in job.log

    resumed = train(protected, ranks=2, steps=3)
    assert "matches its record" in resumed.log
    resumed.assert_same_as(clean(flags, ranks=2, steps=3), 3)
