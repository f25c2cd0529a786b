"""Under model parallelism, a fault is pinned on one rank and not on its group."""

import pytest

from helpers.jobs import PLAIN, SHARDED, protect
from helpers.layouts import EXPERTS, LAYOUTS, MOE, SEQUENCE, TP2

pytestmark = pytest.mark.slow

ROW_FORWARD = "module=mlp.linear_fc2,phase=forward"
COLUMN_INPUT_GRAD = "module=mlp.linear_fc1,phase=input_grad"
AN_EXPERT = "module=mlp.experts.linear_fc2"


@pytest.mark.parametrize(
    ("layout", "audits", "rank", "fault", "tensor"),
    [
        ("TP2 x DP3", protect(layer=1), 3, f"{ROW_FORWARD},pattern=bits:1", "0.mlp.linear_fc2.output"),
        ("TP2 x DP3", protect(microbatch=3), 4, COLUMN_INPUT_GRAD, "0.mlp.linear_fc1.input_grad"),
        ("TP2 x DP2", protect(layer=1), 1, ROW_FORWARD, "0.mlp.linear_fc2.output"),
        ("TP2 x DP2", protect(microbatch=3), 2, COLUMN_INPUT_GRAD, "0.mlp.linear_fc1.input_grad"),
        ("TP4", protect(layer=1), 2, ROW_FORWARD, "0.mlp.linear_fc2.output"),
        ("TP4", protect(layer=1), 0, f"{COLUMN_INPUT_GRAD},pattern=bits:1", "0.mlp.linear_fc1.input_grad"),
        ("TP2 with SP x DP2, recomputed", protect(layer=1), 3, ROW_FORWARD, "0.mlp.linear_fc2.output"),
    ],
)
@pytest.mark.also_on_gpu
def test_a_fault_before_the_all_reduce_names_that_rank_alone(run, layout, audits, rank, fault, tensor):
    fault += ",pattern=scale:1000" * ("pattern" not in fault)
    job = run(layout, audits, [f"rank={rank},step=3,mode=permanent,{fault}"])
    assert job.first_strikes == [(rank, 3)]
    assert job.outcomes == [(3, "hardware", [rank], "stop")]
    assert job.verdict["tensor"] == f"decoder.layers.{tensor}"
    job.assert_stopped_at(3)


@pytest.mark.also_on_gpu
@pytest.mark.quick
def test_two_shards_and_one_replica_are_told_apart_on_integers(train):
    fault = f"rank=1,step=3,mode=permanent,{ROW_FORWARD},pattern=scale:1000"
    job = train(f"{PLAIN} {TP2} {protect(layer=1)}", ranks=2, faults=[fault])
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert "Rank 1 multiplies small integers wrongly" in job.log
    assert "seen only in the layers' linears" in job.log


@pytest.mark.parametrize(
    ("layout", "audits", "rank", "fault", "tensor"),
    [
        ("PP2 x DP3", protect(layer=1), 1, "layer=0", "decoder.layers.0.mlp.linear_fc1.output"),
        ("PP2 x DP3", protect(microbatch=3), 4, "layer=1,phase=input_grad", "decoder.layers.1.mlp"),
        ("CP2 x DP2, packed", protect(layer=1), 2, "module=self_attention.linear_qkv", "decoder.layers.0"),
        ("MoE, EP2 x 2", protect(layer=1), 3, AN_EXPERT, "decoder.layers.0.mlp.experts.linear_fc2"),
        ("MoE, SP x EP2", protect(layer=1), 1, f"{AN_EXPERT},phase=input_grad", "decoder.layers.0.mlp.exp"),
        ("TP2 x DP2", protect(microbatch=3), 3, "module=output_layer", "output_layer.output"),
    ],
)
def test_a_permanent_fault_is_named(run, layout, audits, rank, fault, tensor):
    job = run(layout, audits, [f"rank={rank},step=3,mode=permanent,pattern=scale:1000,{fault}"])
    assert job.first_strikes == [(rank, 3)]
    assert job.outcomes == [(3, "hardware", [rank], "stop")]
    assert job.verdict["tensor"].startswith(tensor)
    job.assert_stopped_at(3)


def test_three_expert_replicas_outvote_a_fault_in_a_weight_gradient(train):
    fault = f"rank=4,step=3,mode=permanent,{AN_EXPERT},phase=weight_grad,pattern=scale:1000"
    job = train(f"{SHARDED} {EXPERTS} {protect(layer=1)}", ranks=6, faults=[fault])
    assert job.checks["shard_audit"] == 0
    assert job.outcomes == [(3, "hardware", [4], "stop")]


@pytest.mark.parametrize(
    ("layout", "outcome"), [("TP2 x DP3", ("hardware", [3])), ("TP2 x DP2", ("inconclusive", [1, 3]))]
)
def test_a_fault_in_attention_takes_three_replicas(run, layout, outcome):
    job = run(layout, protect(layer=1), quirks="bad_attention_on_rank_3")
    assert job.outcomes == [(3, *outcome, "stop")]
    assert job.verdict["tensor"] == "decoder.layers.0.self_attention.core_attention.output"


@pytest.mark.parametrize(
    ("layout", "audits", "faults"),
    [
        ("TP2 x DP2", protect(layer=1), [(1, 2, f"layer=1,{ROW_FORWARD}"), (2, 3, COLUMN_INPUT_GRAD)]),
        (
            "PP2 interleaved x DP2",
            protect(microbatch=1),
            [(1, 2, "layer=2"), (2, 3, "layer=1,phase=input_grad")],
        ),
        (
            "MoE, EP2 x 2",
            protect(layer=1),
            [(0, 2, f"layer=1,{AN_EXPERT}"), (3, 3, "module=self_attention.linear_proj")],
        ),
    ],
)
def test_one_offs_in_audited_work_are_named_and_repaired(run, twin, layout, audits, faults):
    specs = [f"rank={rank},step={step},pattern=scale:1000,{where}" for rank, step, where in faults]
    job = run(layout, audits, specs, steps=4)
    assert job.outcomes == [(step, "transient", [rank], "recompute") for rank, step, _ in faults]
    job.assert_same_as(twin(layout), 4)


@pytest.mark.quick
def test_a_nan_is_traced_to_its_pipeline_stage(run, twin):
    faults = [
        "rank=1,layer=2,step=2,call=2,pattern=nan",
        "rank=2,layer=3,phase=input_grad,step=3,pattern=nan",
    ]
    job = run("PP2 interleaved x DP2", protect(), faults, steps=4)
    assert job.outcomes == [(2, "transient", [1], "recompute"), (3, "transient", [2], "recompute")]
    job.assert_same_as(twin("PP2 interleaved x DP2"), 4)


def test_a_shared_nan_blames_no_one_and_the_next_is_traced(run, twin):
    faults = [f"rank=3,step={step},call=2,{ROW_FORWARD},pattern=nan" for step in (2, 4)]
    job = run("TP2 x DP2", protect(), faults, steps=4)
    assert job.outcomes == [(2, "transient", [], "recompute"), (4, "transient", [3], "recompute")]
    assert job.incidents[0]["candidates"] == [2, 3]
    job.assert_same_as(twin("TP2 x DP2"), 4)


@pytest.mark.parametrize(("layout", "rank"), [("TP2 x DP3", 5), ("TP4", 2)])
def test_a_permanent_nan_is_named_with_audits_off(run, layout, rank):
    job = run(layout, protect(), [f"rank={rank},step=3,mode=permanent,{ROW_FORWARD},pattern=nan"])
    assert job.outcomes == [(3, "hardware", [rank], "stop")]


def test_a_nan_that_a_reduce_scatter_delivers_does_not_blame_its_receiver(train):
    fault = "rank=1,step={},module=self_attention.linear_qkv,phase=input_grad,pattern=nan,index=0"
    flags = f"{PLAIN} {SEQUENCE} --position-embedding-type rope {protect()}"
    job = train(flags, ranks=2, steps=3, faults=[fault.format(2), fault.format(3)])
    assert job.outcomes == [(2, "transient", [], "recompute"), (3, "transient", [1], "recompute")]


def test_a_global_balancing_loss_does_not_spread_the_blame(train):
    flags = f"{PLAIN} {MOE} --moe-router-load-balancing-type global_aux_loss {protect(layer=1)}"
    fault = "rank=1,layer=1,step=2,module=self_attention.linear_proj,pattern=column:1000"
    job = train(flags, ranks=4, faults=[fault], quirks="bad_attention_on_rank_3")
    assert job.outcomes == [(2, "transient", [1], "recompute"), (3, "hardware", [3], "stop")]


def test_a_damaged_expert_is_repaired_from_its_replicas(train, clean):
    flags = f"{PLAIN} {EXPERTS}"
    job = train(
        f"{flags} {protect(weights=1)}",
        ranks=6,
        steps=3,
        faults=["rank=3,step=2,module=mlp.experts.local_experts.1.linear_fc2,phase=weight,pattern=bits:1"],
    )
    assert job.outcomes == [(2, "transient", [3], "repair")]
    job.assert_same_as(clean(flags, ranks=6, steps=3), 3)


def test_one_stages_large_gradients_hide_no_error_in_anothers_reduction(train):
    flags = f"{PLAIN} {LAYOUTS['PP2 x DP3'].flags} --sdc --sdc-checks collective"
    job = train(
        flags, ranks=6, quirks="large_gradients_on_the_last_stage reduction_slightly_damaged", steps=4
    )
    assert "reduction damaged" in job.log
    assert job.outcomes == [(4, "transport", [], "recompute")]
