"""Whatever Megatron or the engine computes twice is compared."""

import pytest

from helpers.jobs import PLAIN, SHARDED, protect
from helpers.layouts import MOE
from helpers.models import DEEPSEEK

# With a bias, Megatron's own recomputation of an MLP never ends.
SELECTIVE = "--disable-bias-linear --recompute-granularity selective --recompute-modules"
FP8 = "--fp8-format hybrid --fp8-recipe tensorwise"


@pytest.mark.parametrize(
    ("megatron", "fault", "tensor"),
    [
        (
            f"{PLAIN} {SELECTIVE} layernorm",
            "phase=operator,operator=native_layer_norm,call=7",
            "layernorm.output",
        ),
        pytest.param(
            f"{SHARDED} {MOE} --moe-grouped-gemm {SELECTIVE} moe_act",
            "phase=operator,operator=gelu,call=5",
            "mlp.experts.output",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            f"{SHARDED} {DEEPSEEK} {SELECTIVE} mla_up_proj",
            "module=self_attention.linear_kv_up_proj,call=3",
            "self_attention.output",
            marks=pytest.mark.slow,
        ),
        pytest.param(f"{SHARDED} {FP8} {SELECTIVE} mlp", "call=3", "mlp.output", marks=pytest.mark.slow),
    ],
    ids=["layernorm", "moe_act", "mla_up_proj", "engine"],
)
def test_a_one_off_in_the_second_microbatch_is_recomputed(train, clean, megatron, fault, tensor):
    faults = [f"rank=1,{fault},step=3,pattern=scale:3,index=largest"]
    job = train(f"{megatron} {protect()}", ranks=2, steps=3, faults=faults)
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert job.incidents[0]["check"] == "recompute_audit"
    assert job.incidents[0]["tensor"].endswith(tensor)
    job.assert_same_as(clean(megatron, ranks=2, steps=3), 3)


def test_a_function_that_no_device_repeats_is_left_out_and_the_others_stay(train):
    flags = f"{PLAIN} {SELECTIVE} layernorm mlp {protect()}"
    job = train(flags, steps=3, faults=["rank=1,step=3,pattern=scale:3"], quirks="norms_that_do_not_repeat")
    assert job.notices == [
        "recompute_audit leaves out decoder.layers.N.input_layernorm (forward), "
        "which most devices do not repeat."
    ]
    assert job.outcomes == [(3, "transient", [1], "recompute")]
