"""Faults between audits, in the reduction and in the optimizer; and real spikes, which are none."""

import pytest
from jobs import EVERYTHING, PLAIN, SHARDED, protect
from layouts import DELAYED, EXPERT_BIAS, EXPERTS, PP2, TP2

BLOW_UP = "phase=weight_grad,step=14,call=2,pattern=column:1e5"
GATHERED_AT_ONCE = "--bf16 --use-distributed-optimizer"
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


@pytest.mark.parametrize("megatron", [PLAIN, SHARDED], ids=["plain", "sharded"])
def test_a_wrong_value_in_the_reduction_is_recomputed(train, clean, megatron):
    job = train(f"{megatron} {protect()}", faults=["rank=1,phase=reduction,step=3,pattern=scale:2"])
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "transport", [], "recompute")]
    assert (job.incidents[0]["check"], job.incidents[0]["candidates"]) == ("collective", [0, 1, 2])
    assert "gave rank 1 a sum" in job.log
    job.assert_same_as(clean(megatron), 6)


@pytest.mark.parametrize(
    ("quirk", "weights", "links"),
    [("gather_damaged_for_all", 0, []), ("gather_damaged_for_receivers", 1, [(0, 1), (0, 2)])],
)
def test_damage_in_the_gather_does_not_outvote_the_owner(train, clean, quirk, weights, links):
    job = train(f"{GATHERED_AT_ONCE} {protect(weights=weights)}", quirks=quirk)
    assert job.outcomes == [(4, "transport", [], "repair")]
    assert [(link["from"], link["to"]) for link in job.incidents[0]["links"]] == links
    job.assert_same_as(clean(GATHERED_AT_ONCE), 6, since=4)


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


def test_a_real_spike_whose_size_does_not_repeat_blames_nobody(train):
    job = train(f"{PLAIN} {protect()}", steps=15, quirks="sample_with_a_spike_that_varies")
    assert job.outcomes == [(14, "reproducible", [], "none")]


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


def test_observe_mode_names_the_rank_and_changes_nothing(train):
    faults = ["rank=0,phase=moment,step=5,pattern=bits:1", f"rank=1,{BLOW_UP}"]
    unprotected = train(SHARDED, steps=15, faults=faults).history
    job = train(f"{SHARDED} {protect()} --sdc-mode observe", steps=15, faults=faults)
    assert job.outcomes == [(5, "transient", [0], "none"), (14, "transient", [1], "none")]
    assert job.history == unprotected


def test_f4_a_sample_that_gives_nan_is_named(train):
    job = train(f"{PLAIN} {protect()}", quirks="poisoned_sample")
    assert job.outcomes == [(4, "reproducible", [], "stop")]
    # Three steps of 12 came before. The last rank has the third pair of each six.
    assert job.verdict["samples"] == [40, 41, 46, 47]
    assert "samples:       40, 41, 46, 47" in job.log


def test_f4_it_can_be_skipped(train):
    job = train(f"{SHARDED} {DELAYED} {protect()} --sdc-on-reproducible skip", quirks="poisoned_sample")
    job.assert_exit(0)
    assert job.outcomes == [(4, "reproducible", [], "skip")]
    kept = {
        step: [(rank["optimizer"], rank["scheduler"]) for rank in ranks]
        for step, ranks in job.history.items()
    }
    assert kept[3] == kept[4] != kept[5]


def test_f5_a_long_real_spike_costs_one_recompute(train, clean):
    flags, options = f"{SHARDED} --train-iters 50", {"steps": 46, "quirks": "spike_of_30_steps"}
    job = train(f"{flags} {protect()}", **options)
    assert job.outcomes == [(14, "reproducible", [], "none")]
    assert job.checks["update"] == 46 + 1
    job.assert_same_as(clean(flags, **options), 46)


def test_a_fault_in_the_middle_of_a_real_spike_is_still_caught(train):
    fault = "rank=1,phase=weight_grad,step=16,pattern=column:1e5"
    job = train(f"{SHARDED} {protect()}", steps=17, faults=[fault], quirks="spike_of_30_steps")
    assert job.outcomes == [(14, "reproducible", [], "none"), (16, "transient", [1], "recompute")]


@pytest.mark.parametrize(("policy", "snapshot"), [("skip", "host"), ("skip", "off"), ("stop", "host")])
def test_a_real_spike_can_be_skipped_or_stop_the_job(train, policy, snapshot):
    flags = f"{SHARDED} {protect()} --sdc-on-reproducible {policy} --sdc-snapshot {snapshot}"
    job = train(flags, ranks=2, steps=16, quirks="spike_of_30_steps")
    assert job.outcomes == [(14, "reproducible", [], policy)]
    job.assert_exit(86 if policy == "stop" else 0)
    kept = {
        (ranks[0]["optimizer"], ranks[0]["scheduler"]) for step, ranks in job.history.items() if step >= 13
    }
    assert len(kept) == 1


def test_f6_faults_that_wander_over_all_nodes_are_software(train, clean):
    faults = [f"rank={step % 4},step={step},pattern=nan" for step in range(1, 13)]
    job = train(f"{PLAIN} {protect()}", ranks=4, steps=12, faults=faults)
    assert len(job.first_strikes) == 12
    assert job.outcomes[3:] == [(step, "software", [], "recompute") for step in range(4, 13)]
    job.assert_same_as(clean(PLAIN, ranks=4, steps=12), 12)


@pytest.mark.parametrize("precision", ["--bf16", "--bf16 --grad-reduce-in-bf16", "--fp16 --loss-scale 8"])
def test_f9_the_order_of_the_reduction_may_vary(train, precision):
    job = train(f"{precision} {EVERYTHING}", steps=12, quirks="varying_reduction_order")
    job.assert_exit(0)
    assert len({line for line in job.logs[0].splitlines() if "summed in the order" in line}) > 2
    assert (job.incidents, job.notices, job.checks["collective"]) == ([], [], 12)


def test_f10_norms_that_drift_between_tensor_ranks_are_named(train):
    flags = f"{PLAIN} {TP2} --global-batch-size 8 --lr 1e-2 {EVERYTHING}"
    job = train(flags, ranks=4, steps=3, quirks="norms_updated_on_tensor_rank_0_only")
    assert job.outcomes == [(2, "software", [], "none")]
    norms = [f"layers.{layer}.{norm}" for layer in (0, 1) for norm in ("input", "pre_mlp")]
    named = [evidence["tensor"] for evidence in job.incidents[0]["evidence"]]
    assert named == [f"decoder.{norm}_layernorm.weight" for norm in ("final", *norms)]


def test_tied_embeddings_that_drift_are_named(train):
    job = train(f"{PLAIN} {PP2} {protect(weights=1)}", ranks=2, steps=3, quirks="tied_embedding_not_summed")
    assert job.outcomes == [(2, "software", [], "none")]
    assert job.incidents[0]["tensor"] == "embedding.word_embeddings.weight"
