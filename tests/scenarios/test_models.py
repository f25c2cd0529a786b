"""Multi-token prediction, and models with Mamba or a gated delta net, get full protection.

A model of no known family gets the undo and the rescue.
"""

import re

import pytest

from helpers.jobs import EVERYTHING, SHARDED, protect
from helpers.layouts import PP2
from helpers.models import DEEPSEEK, NEMOTRON, QWEN_NEXT
from helpers.protection import SAVING, assert_names_and_rescues, assert_repairs

pytestmark = pytest.mark.slow

IN_MTP = "module=mtp.layers.0.mtp_model_layer.mlp.shared_experts.linear_fc1"


def logged_mtp_losses(job):
    return re.findall(r"mtp_1 loss: (\S+)", job.log)


def test_multi_token_prediction_is_repaired_and_logs_only_the_kept_pass(train, clean):
    flags = f"{SHARDED} {DEEPSEEK}"
    job = assert_repairs(train, clean, flags, site=IN_MTP)
    losses = logged_mtp_losses(job)
    assert len(losses) == 5
    assert losses == logged_mtp_losses(clean(flags, ranks=3, steps=5))
    assert "Only the microbatch audit covers the layers of multi-token prediction." in job.log


def test_a_low_bit_in_multi_token_prediction_is_named(train, clean):
    assert_names_and_rescues(train, clean, f"{SHARDED} {DEEPSEEK}", site=IN_MTP)


def test_a_stage_of_multi_token_prediction_has_a_copy_of_the_embedding(train, clean):
    flags = f"{SHARDED} {DEEPSEEK} {PP2} --global-batch-size 8"
    options = {"ranks": 4, "steps": 3}
    job = train(f"{flags} {EVERYTHING}", faults=[f"rank=3,step=2,{IN_MTP},pattern=nan"], **options)
    job.assert_same_as(clean(flags, **options), 3)
    assert job.outcomes == [(2, "transient", [3], "recompute")]
    assert job.notices == []
    assert job.checks["weights"] >= 3
    assert logged_mtp_losses(job) == logged_mtp_losses(clean(flags, **options))


def test_a_hybrid_model_is_repaired(train, clean):
    job = assert_repairs(train, clean, f"{SHARDED} {NEMOTRON}", site="layer=1,module=self_attention.out_proj")
    assert job.checks["layer_audit"] >= 5


def test_the_layer_audit_names_a_low_bit_in_mamba(train, clean):
    # The fault begins on step 4, when it is the turn of the second of two layers.
    flags = f"{SHARDED} {NEMOTRON} --hybrid-layer-pattern EM"
    site = "layer=1,module=mixer.in_proj"
    assert_names_and_rescues(train, clean, flags, site=site, audits=protect(layer=1))


def test_the_layer_audit_names_a_low_bit_in_a_gated_delta_net(train):
    fault = "rank=1,step=3,layer=0,module=self_attention.in_proj,mode=permanent,pattern=bits:1"
    job = train(f"{SHARDED} {QWEN_NEXT} {protect(layer=1)}", steps=3, faults=[fault])
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert job.verdict["tensor"] == "decoder.layers.0.self_attention.in_proj.output"
    assert job.notices == []
    assert "No test covers" not in job.log


@pytest.mark.parametrize("promise", [assert_repairs, assert_names_and_rescues])
def test_a_gated_delta_net_is_repaired_and_rescued(train, clean, promise):
    promise(train, clean, f"{SHARDED} {QWEN_NEXT}", site="layer=0,module=self_attention.in_proj")


def test_a_model_of_no_known_family_has_a_bad_update_undone_and_is_rescued(train, clean):
    flags = f"{SHARDED} {protect(layer=1, weights=1)} {SAVING}"
    job = train(flags, faults=["rank=1,step=5,phase=optimizer,pattern=nan"], quirks="no_known_family")
    assert job.first_strikes == [(1, 5)]
    job.assert_stopped_at(5)
    assert job.checks["shard_audit"] == 5
    assert job.checks["layer_audit"] == 0
    resumed = train(flags, quirks="no_known_family")
    assert min(resumed.history) > 1
    assert [r["weights"] for r in resumed.history[6]] == [r["weights"] for r in clean(SHARDED).history[6]]
