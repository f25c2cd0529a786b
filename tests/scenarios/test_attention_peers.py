"""Attention is audited among its data-parallel ranks, where the experts have too few copies for a vote."""

import pytest

from helpers.jobs import EVERYTHING, LOCAL, SHARDED, protect
from helpers.layouts import DELAYED, EXPERTS, FULL_RECOMPUTE, MOE, PP2, SEQUENCE

pytestmark = pytest.mark.slow

ONE_COPY = f"{SHARDED} {MOE} --expert-model-parallel-size 4 --position-embedding-type rope"
LATENT = (
    "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 32 --qk-head-dim 16 --qk-pos-emb-head-dim 16 "
    "--v-head-dim 16 --qk-layernorm --rope-type rope --no-rope-fusion"
)
SCORES = "module=attention_scores,pattern=scale:1.5"


@pytest.mark.quick
def test_one_copy_of_the_experts_leaves_a_run_unchanged_and_a_one_off_is_repaired(train, clean):
    flags = f"{ONE_COPY} --add-qkv-bias"
    fault = "rank=2,step=3,layer=0,module=self_attention.linear_proj,pattern=scale:1000"
    job = train(f"{flags} {EVERYTHING}", ranks=4, steps=4, faults=[fault])
    job.assert_same_as(clean(flags, ranks=4, steps=4), 4)
    assert job.first_strikes == [(2, 3)]
    assert (job.outcomes, job.notices) == ([(3, "transient", [2], "recompute")], [])
    assert job.checks["attention_audit"] == 5
    assert "Attention has 4 replicas, but the experts have one" in job.log
    assert "not in attention" not in job.log


@pytest.mark.parametrize("has_peers", [True, False])
def test_a_lasting_fault_in_the_scores_takes_the_peers_of_attention(train, has_peers):
    checks = "shard_audit,layer_audit,microbatch_audit" + ",attention_audit" * has_peers
    fault = f"rank=1,step=4,layer=0,mode=permanent,{SCORES}"
    job = train(f"{ONE_COPY} {LOCAL} {EVERYTHING} --sdc-checks {checks}", ranks=4, steps=5, faults=[fault])
    assert job.first_strikes == [(1, 4)]
    assert job.outcomes == [(5, "hardware", [1], "stop")] * has_peers
    if has_peers:
        assert job.verdict["tensor"] == "decoder.layers.0.self_attention.core_attention.output"
        # The other audits have passed since, but on the faulty device itself.
        assert job.verdict["suspect_from"] == 3


def test_a_rank_is_named_within_its_tensor_parallel_group(train):
    layout = f"{SEQUENCE} {MOE} --num-experts 3 --expert-model-parallel-size 3 --global-batch-size 6"
    flags = f"{SHARDED} {layout} {LATENT} {FULL_RECOMPUTE} {protect(layer=1)}"
    job = train(flags, ranks=6, steps=3, quirks="bad_attention_on_rank_3")
    assert (job.outcomes, job.notices) == ([(3, "hardware", [3], "stop")], [])
    assert job.verdict["check"] == "attention_audit"


def test_stages_with_fp8_and_a_global_loss_are_unchanged(train, clean):
    flags = f"{SHARDED} {DELAYED} {PP2} {EXPERTS} --moe-router-load-balancing-type global_aux_loss"
    job = train(f"{flags} {EVERYTHING}", ranks=4, steps=3)
    job.assert_same_as(clean(flags, ranks=4, steps=3), 3)
    assert (job.incidents, job.notices, job.checks["attention_audit"]) == ([], [], 3)


def test_attention_settles_what_two_replicas_of_the_experts_dispute(train):
    job = train(f"{SHARDED} {EXPERTS} {protect(microbatch=1)}", ranks=4, quirks="bad_attention_on_rank_3")
    assert job.outcomes == [(3, "hardware", [3], "stop")]
    assert "Attention replay: Rank 3 was outvoted" in job.log


@pytest.mark.parametrize(
    "hiding",
    [
        "--overlap-moe-expert-parallel-comm --delay-wgrad-compute",
        "--cuda-graph-impl transformer_engine --cuda-graph-warmup-steps 1 --cuda-graph-modules attn",
    ],
    ids=["overlap", "graphs"],
)
def test_where_no_hook_sees_the_real_pass_it_goes_with_another_audits_replay(train, clean, hiding):
    flags, options = f"{ONE_COPY} --moe-grouped-gemm {hiding}", {"ranks": 4, "steps": 3}
    job = train(f"{flags} {EVERYTHING}", quirks="bad_attention_on_rank_3", **options)
    assert (job.outcomes, job.notices) == ([(3, "hardware", [3], "stop")], [])
    assert job.verdict["check"] == "attention_audit"
    assert job.history[2] == clean(flags, **options).history[2]
