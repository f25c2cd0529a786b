"""Replays on peers name a faulty rank, and a one-off fault in audited work is recomputed."""

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED, STEPS, both_optimizers, protect
from helpers.layouts import FULL_RECOMPUTE, TP2
from megatron_sdc.checks.replay.known_answers import ATTENTION, COPIES

FC1 = "decoder.layers.1.mlp.linear_fc1"


# Every third step audits a layer, in turn: step 24 has layer 1, and step 27 has layer 0.
@pytest.mark.parametrize(
    ("pattern", "layer", "audits", "found_at", "last_pass"),
    [
        ("scale:1000", 1, protect(layer=3), 24, 18),
        ("noise:0.1", 0, protect(layer=3), 27, 21),
        ("bits:0x8", 1, protect(microbatch=5), 25, 20),
        ("column:1.1", 0, protect(layer=1), 23, 21),
    ],
    ids=["x1000", "noise", "bit3", "column"],
)
@pytest.mark.thorough("x1000", "noise")
@pytest.mark.also_on_gpu
def test_permanent_forward_fault_is_named_at_the_first_audit_of_its_layer(
    train, pattern, layer, audits, found_at, last_pass
):
    fault = f"rank=2,layer={layer},step=23,mode=permanent,pattern={pattern}"
    job = train(f"{SHARDED} {audits}", steps=STEPS, faults=[fault])
    assert job.first_strikes == [(2, 23)]
    assert job.outcomes == [(found_at, "hardware", [2], "stop")]
    assert job.verdict["tensor"] == f"decoder.layers.{layer}.mlp.linear_fc1.output"
    assert job.verdict["suspect_from"] == last_pass
    job.assert_stopped_at(found_at)


# A step has two real microbatches. A layer is replayed after them, a microbatch before them.
@pytest.mark.parametrize(
    ("audits", "call", "work"),
    [
        (protect(layer=1), 1, "its own training work"),
        (protect(layer=1), 3, "a replay"),
        (protect(microbatch=1), 2, "its own training work"),
        (protect(microbatch=1), 1, "a replay"),
    ],
    ids=["layer-origin", "layer-replayer", "microbatch-origin", "microbatch-replayer"],
)
@pytest.mark.also_on_gpu
def test_one_off_in_audited_work_is_pinned_on_the_right_party(train, clean, audits, call, work):
    faults = [
        f"rank={rank},layer=1,step={step},call={call},pattern=scale:1000" for rank, step in [(0, 2), (2, 4)]
    ]
    job = train(f"{SHARDED} {audits}", faults=faults)
    assert job.first_strikes == [(0, 2), (2, 4)]
    assert job.outcomes == [(2, "transient", [0], "recompute"), (4, "transient", [2], "recompute")]
    for incident in job.incidents:
        assert incident["tensor"] == f"{FC1}.output"
        assert work in incident["evidence"][0]["reason"]
    job.assert_same_as(clean(SHARDED), 6)


@pytest.mark.parametrize(
    ("megatron", "audits", "phase", "tensor"),
    [
        (PLAIN, protect(layer=1), "input_grad", "input_grad"),
        # The engine's linear holds the norm before it, whose backward comes before the input's gradient.
        (SHARDED, protect(microbatch=2), "input_grad", "layer_norm_weight.grad"),
        (PLAIN, protect(microbatch=2), "weight_grad", "weight.grad"),
        (SHARDED, protect(layer=1), "weight_grad", "weight.grad"),
    ],
    ids=["dgrad-layer", "dgrad-microbatch", "wgrad-microbatch", "wgrad-layer"],
)
@pytest.mark.also_on_gpu
@pytest.mark.slow
def test_permanent_backward_fault_is_named(train, megatron, audits, phase, tensor):
    fault = f"rank=1,layer=1,phase={phase},step=23,mode=permanent,pattern=scale:1000"
    # The update guard would catch some of these a step before the audit.
    checks = "--sdc-checks layer_audit,microbatch_audit,gradient"
    job = train(f"{megatron} {audits} {checks}", steps=STEPS, faults=[fault])
    assert job.first_strikes == [(1, 23)]
    assert job.outcomes == [(24, "hardware", [1], "stop")]
    assert job.verdict["tensor"] == f"{FC1}.{tensor}"
    job.assert_stopped_at(24)


# With ranks 1 and 3, healthy rank 2 is party to two mismatches. Equal faults make the bad ranks agree.
@pytest.mark.parametrize(
    ("ranks", "patterns"),
    [((1, 3), ("scale:1000", "noise:0.1")), ((0, 1), ("bits:0x8", "bits:0x8")), ((2, 4), ("nan", "nan"))],
    ids=["around-a-healthy-rank", "alike", "nan"],
)
@pytest.mark.also_on_gpu
@pytest.mark.slow
def test_two_faulty_ranks_of_five_are_both_named(train, ranks, patterns):
    faults = [f"rank={r},step=3,mode=permanent,pattern={p}" for r, p in zip(ranks, patterns, strict=True)]
    job = train(f"{PLAIN} {protect(layer=1)}", ranks=5, faults=faults)
    assert job.first_strikes == [(rank, 3) for rank in ranks]
    assert job.outcomes == [(3, "hardware", list(ranks), "stop")]
    assert job.verdict["nodes"] == [f"node{rank}" for rank in ranks]
    job.assert_stopped_at(3)


@pytest.mark.parametrize(
    "fault", ["pattern=scale:1000", "pattern=noise:0.1", "pattern=nan", "phase=weight,pattern=bits:1"]
)
@pytest.mark.also_on_gpu
def test_two_replicas_cannot_outvote_each_other(train, fault):
    job = train(f"{PLAIN} {EVERYTHING}", ranks=2, faults=[f"rank=1,step=3,mode=permanent,{fault}"])
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "inconclusive", [0, 1], "stop")]
    assert "drain nothing" in job.log
    assert "With two replicas" in job.log
    job.assert_stopped_at(3)


@both_optimizers
@pytest.mark.parametrize("step", [4, 5])
def test_lowest_bit_in_every_weight_gradient_is_named_on_its_first_step(train, clean, megatron, step):
    fault = f"rank=0,layer=all,phase=weight_grad,step={step},mode=permanent,pattern=bits:0x1"
    job = train(f"{megatron} {protect(layer=1)}", faults=[fault])
    assert job.first_strikes == [(0, step)]
    assert job.outcomes == [(step, "hardware", [0], "stop")]
    job.assert_stopped_at(step)
    kept = [rank["optimizer"] for rank in job.history[step]]
    assert kept == [rank["optimizer"] for rank in clean(megatron).history[step - 1]]


def test_lowest_bit_in_a_tied_heads_weight_gradient_is_named(train):
    fault = "rank=1,module=output_layer,phase=weight_grad,step=3,mode=permanent,pattern=bits:1"
    job = train(f"{PLAIN} {protect(microbatch=1)}", faults=[fault])
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "hardware", [1], "stop")]


@pytest.mark.parametrize(
    ("fault", "proof"),
    [
        ("module=attention_scores,pattern=flip:exponent:0,shape=lane:16", "On rank 1, baddbmm at"),
        ("module=attention_context,pattern=stuck:mantissa:0:0,shape=lane:16", f"Rank 1 {ATTENTION.failing}."),
        ("phase=weight_grad,pattern=stuck:mantissa:0:0,shape=lane:16", f"Rank 1 {COPIES.failing}."),
    ],
    ids=["operator", "attention", "linear"],
)
@pytest.mark.slow
def test_a_permanent_fault_of_rounding_size_is_named(train, fault, proof):
    job = train(
        f"{PLAIN} {protect(layer=1)}", steps=3, faults=[f"rank=1,layer=all,step=2,mode=permanent,{fault}"]
    )
    assert job.first_strikes == [(1, 2)]
    assert job.outcomes == [(2, "hardware", [1], "stop")]
    assert proof in job.log


@pytest.mark.parametrize(
    ("megatron", "ranks", "fault"),
    [
        (FULL_RECOMPUTE, 1, "rank=0,call=3"),
        (f"{TP2} {FULL_RECOMPUTE}", 2, "rank=1,module=mlp.linear_fc2,call=2"),
        (
            "--recompute-granularity selective --recompute-modules mlp --disable-bias-linear",
            3,
            "rank=2,call=4",
        ),
    ],
    ids=["second-microbatch", "recomputation-in-a-shard", "selective"],
)
def test_a_forward_is_compared_with_its_recomputation(train, clean, megatron, ranks, fault):
    flags = f"{SHARDED} {megatron}"
    job = train(f"{flags} {protect()}", ranks=ranks, steps=4, faults=[f"{fault},step=3,pattern=scale:1000"])
    assert job.outcomes == [(3, "transient", [ranks - 1], "recompute")]
    assert job.incidents[0]["check"] == "recompute_audit"
    job.assert_same_as(clean(flags, ranks=ranks, steps=4), 4)


def test_only_the_microbatch_audit_sees_the_head(train):
    fault = "rank=0,module=output_layer,step=2,mode=permanent,pattern=bits:1"
    job = train(f"{SHARDED} {protect(layer=1, microbatch=4)}", faults=[fault])
    assert job.outcomes == [(4, "hardware", [0], "stop")]
    assert (job.verdict["check"], job.verdict["tensor"]) == ("microbatch_audit", "output_layer.output")
    assert job.verdict["suspect_from"] == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_off_faults_are_settled_with_few_replicas(train, clean, ranks):
    faults = ["rank=0,layer=0,step=3,pattern=scale:1000", "rank=0,layer=0,step=4,call=2,pattern=nan"]
    job = train(f"{PLAIN} {protect(layer=1, weights=1)}", ranks=ranks, faults=faults)
    assert job.outcomes == [(step, "transient", [0], "recompute") for step in (3, 4)]
    job.assert_same_as(clean(PLAIN, ranks=ranks), 6)


def test_one_replica_misses_a_fault_that_repeats_and_says_so(train):
    job = train(f"{PLAIN} {EVERYTHING}", ranks=1, faults=["rank=0,step=3,mode=permanent,pattern=scale:2"])
    job.assert_exit(0)
    assert job.first_strikes == [(0, 3)]
    assert job.incidents == []
    assert "they miss a fault that repeats" in job.log
    assert "it needs 2 replicas" in job.log


def test_a_one_off_in_a_single_replicas_first_audit_is_not_learned_as_noise(train, clean):
    job = train(f"{PLAIN} {protect(layer=1)}", ranks=1, faults=["rank=0,layer=1,step=2,pattern=scale:1000"])
    assert job.outcomes == [(2, "transient", [0], "recompute")]
    assert job.events("notice") == []
    job.assert_same_as(clean(PLAIN, ranks=1), 6)
