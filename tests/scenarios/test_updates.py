"""Faults between audits and in the optimizer are undone."""

import pytest

from helpers.jobs import PLAIN, SHARDED, protect
from helpers.layouts import DELAYED, EXPERT_BIAS, EXPERTS, PP2, TP2

BLOW_UP = "phase=weight_grad,step=14,call=2,pattern=column:1e5"
OPTIMIZERS = {
    "plain": (PLAIN, 3),
    "sharded": (SHARDED, 3),
    "sgd-fp32": ("--optimizer sgd", 2),
    "fp16-one-rank": ("--fp16 --initial-loss-scale 64 --loss-scale-window 7", 1),
    "fp8-experts-chained": (f"{SHARDED} {DELAYED} {EXPERTS} {EXPERT_BIAS}", 2),
    "sharded-fp32-pipeline": (f"--use-distributed-optimizer {PP2} --global-batch-size 8", 4),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_one_offs_with_audits_off_are_undone_and_named(train, clean, kind):
    (megatron, ranks), last = OPTIMIZERS[kind], OPTIMIZERS[kind][1] - 1
    faults = [
        "rank=0,phase=optimizer,step=3,pattern=scale:2",
        f"rank={last},layer=1,module=self_attention.linear_proj,phase=weight_grad,step=14,call=2,pattern=noise:999",
    ]
    faults += [f"rank={last},phase=moment,step=6,pattern=bits:1"] * (ranks > 1)
    job = train(f"{megatron} {protect()}", ranks=ranks, steps=16, faults=faults)
    assert len(job.first_strikes) == len(faults)
    named = [] if "experts" in kind else [last]
    assert job.outcomes == [
        (3, "transient", [0], "recompute"),
        *[(6, "transient", [last], "repair")] * (ranks > 1),
        (14, "transient", named, "recompute"),
    ]
    assert job.notices == []
    job.assert_same_as(clean(megatron, ranks=ranks, steps=16), 16)


@pytest.mark.parametrize(
    "flags", ["--sdc-snapshot device", "--sdc-snapshot off", "--sdc-update-rule published"]
)
def test_a_blow_up_is_caught_by_either_rule_and_with_any_snapshot(train, clean, flags):
    job = train(f"{SHARDED} {protect()} {flags}", steps=16, faults=[f"rank=1,{BLOW_UP}"])
    assert job.first_strikes == [(1, 14)]
    assert job.outcomes == [(14, "transient", [1], "recompute")]
    assert ("does not see what is written" in job.log) == ("off" in flags)
    job.assert_same_as(clean(SHARDED, ranks=3, steps=16), 16)


def test_the_first_update_can_be_undone_too(train, clean):
    job = train(f"{SHARDED} {protect()}", faults=["rank=2,phase=optimizer,step=1,pattern=nan"])
    assert [outcome[:3] for outcome in job.outcomes] == [(1, "transient", [2])]
    job.assert_same_as(clean(SHARDED), 6)


def test_a_blow_up_is_told_from_kernels_that_do_not_repeat(train):
    faults = [f"rank=2,{BLOW_UP}"]
    job = train(f"{SHARDED} {protect()}", steps=18, faults=faults, quirks="noisy_attention_backward")
    assert job.outcomes == [(14, "transient", [2], "recompute")]


def test_a_blow_up_in_the_backward_is_traced_to_its_pipeline_stage(train):
    fault = "rank=3,layer=1,module=self_attention.linear_qkv,phase=input_grad,step=14,pattern=noise:3e4"
    job = train(f"{PLAIN} {PP2} --global-batch-size 8 {protect()}", ranks=4, steps=14, faults=[fault])
    assert job.outcomes == [(14, "transient", [3], "recompute")]


@pytest.mark.parametrize(
    ("megatron", "ranks", "verdict"),
    [(SHARDED, 3, ("hardware", [1])), (PLAIN, 2, ("inconclusive", [0, 1])), (TP2, 2, ("hardware", [1]))],
    ids=["three-replicas", "two-replicas", "one-replica-of-two-shards"],
)
def test_a_blow_up_that_repeats_goes_to_other_devices(train, megatron, ranks, verdict):
    fault = "rank=1,phase=weight_grad,step=14,mode=permanent,pattern=noise:999"
    job = train(f"{megatron} {protect()}", ranks=ranks, steps=16, faults=[fault])
    assert job.outcomes == [(14, *verdict, "stop")]
    assert ("a milder form of this fault" in job.log) == (verdict[0] == "hardware")
    job.assert_stopped_at(14)


@pytest.mark.parametrize(("pattern", "step"), [("scale:2", 3), ("bits:0x100", 10)])
def test_a_permanent_fault_in_the_optimizer_is_named(train, pattern, step):
    fault = f"rank=1,phase=optimizer,step=3,mode=permanent,pattern={pattern}"
    job = train(f"{SHARDED} {protect()}", steps=12, faults=[fault])
    assert job.outcomes == [(step, "hardware", [1], "stop")]
    assert job.verdict["suspect_from"] == 1
    job.assert_stopped_at(step)


@pytest.mark.parametrize(("megatron", "action"), [(PLAIN, "repair"), (SHARDED, "stop")])
def test_a_damaged_snapshot_is_not_restored(train, clean, megatron, action):
    job = train(f"{megatron} {protect()}", quirks="moment_and_snapshot_flipped")
    assert job.outcomes == [(5, "transient", [1], action)]
    if action == "repair":
        job.assert_same_as(clean(megatron), 6)
    else:
        job.assert_stopped_at(5, is_unchanged=False)


@pytest.mark.parametrize(
    ("quirk", "notice"),
    [("script_decays_moments", "the script must have done it"), ("script_clamps_masters", "formula")],
)
def test_what_a_script_does_to_the_state_is_kept(train, clean, quirk, notice):
    job = train(f"{PLAIN} {protect()}", quirks=quirk)
    assert job.incidents == []
    (said,) = [text for text in job.notices if "hooks on the optimizer" not in text]
    assert notice in said
    job.assert_same_as(clean(PLAIN, quirks=quirk), 6)


def test_a_scripts_optimizer_hook_runs_once_a_step(train):
    job = train(f"{PLAIN} {protect()}", ranks=2, steps=2, quirks="script_counts_updates")
    assert [log.count("the script's hook ran") for log in job.logs] == [2, 2]
    assert job.incidents == []
    assert "hooks on the optimizer" in job.notices[0]


def test_a_gradient_norm_that_one_replica_gets_wrong_is_recomputed(train, clean):
    job = train(f"{PLAIN} {protect()}", quirks="norm_wrong_once")
    assert job.outcomes == [(4, "transient", [1], "recompute")]
    job.assert_same_as(clean(PLAIN), 6)


def test_a_gradient_norm_that_stays_wrong_stops_the_job(train):
    job = train(f"{PLAIN} {protect()}", quirks="norm_wrong_for_good")
    assert job.outcomes == [(4, "hardware", [1], "stop")]
    job.assert_stopped_at(4)


def test_a_blow_up_puts_all_steps_since_the_last_audits_in_doubt(train):
    mild = "rank=1,phase=weight_grad,step=11,mode=permanent,pattern=scale:2"
    gross = "rank=1,phase=weight_grad,step=14,mode=permanent,pattern=noise:999"
    job = train(f"{SHARDED} {protect(layer=5)}", steps=14, faults=[mild, gross])
    assert job.outcomes == [(14, "hardware", [1], "stop")]
    # Layer 0 last passed at step 5, and layer 1 at step 10.
    assert (job.verdict["check"], job.verdict["suspect_from"]) == ("update", 5)


def test_an_attention_logit_that_stands_out_is_recomputed(train, clean):
    job = train(f"{PLAIN} {protect(layer=1)}", steps=15, quirks="tracked_logits")
    assert [outcome[:2] for outcome in job.outcomes] == [(14, "transient")]
    job.assert_same_as(clean(PLAIN, ranks=3, steps=16), 15)
