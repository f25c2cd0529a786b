"""Weights that differ between their copies are named and repaired."""

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED, both_optimizers, protect
from helpers.layouts import PP2, TP2

FC1 = "decoder.layers.1.mlp.linear_fc1"
GATHERED_AT_ONCE = "--bf16 --use-distributed-optimizer"


@both_optimizers
@pytest.mark.also_on_gpu
def test_damaged_weights_name_their_replica(train, clean, megatron):
    cases = [
        (0, 2, "bits:0x1"),
        (1, 3, "swap"),
        (2, 4, "pair:4096"),
        (0, 6, "pair:4096"),
        (1, 7, "bits:0x8000"),
    ]
    faults = [f"rank={rank},layer=1,phase=weight,step={step},pattern={kind}" for rank, step, kind in cases]
    job = train(f"{megatron} {protect(weights=1)}", steps=8, faults=faults)
    assert job.first_strikes == sorted((rank, step) for rank, step, _ in cases)
    assert job.outcomes == [(step, "transient", [rank], "repair") for rank, step, _ in cases]
    assert {(i["check"], i["tensor"]) for i in job.incidents} == {("weights", f"{FC1}.weight")}
    job.assert_same_as(clean(megatron), 8)


@pytest.mark.parametrize(
    ("quirk", "weights", "links"),
    [("gather_damaged_for_all", 0, []), ("gather_damaged_for_receivers", 1, [(0, 1), (0, 2)])],
)
def test_damage_in_the_gather_does_not_outvote_the_owner(train, clean, quirk, weights, links):
    job = train(f"{GATHERED_AT_ONCE} {protect(weights=weights)}", quirks=quirk)
    assert job.outcomes == [(4, "transport", [], "repair")]
    assert [(link["from"], link["to"]) for link in job.incidents[0]["links"]] == links
    job.assert_same_as(clean(GATHERED_AT_ONCE), 6, since=4)


@pytest.mark.also_on_gpu
def test_norms_that_drift_between_tensor_ranks_are_named(train):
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


def test_stuck_weight_is_hardware(train):
    job = train(
        f"{SHARDED} {protect(weights=1)}", faults=["rank=0,phase=weight,step=3,mode=permanent,pattern=bits:2"]
    )
    assert job.outcomes == [(3, "hardware", [0], "stop")]
    job.assert_stopped_at(3)


def test_an_audit_finds_a_bad_weight_with_the_weight_check_off(train, clean):
    job = train(f"{PLAIN} {protect(layer=1)}", faults=["rank=1,phase=weight,step=3,pattern=scale:100"])
    assert job.outcomes == [(3, "transient", [1], "repair")]
    job.assert_same_as(clean(PLAIN), 6)


def test_flipped_master_is_repaired_and_its_window_stated(train):
    job = train(f"{PLAIN} {protect(weights=5)} --sdc-checks weights", quirks="master_flipped")
    assert "master flipped" in job.logs[2]
    assert job.outcomes == [(5, "transient", [2], "repair")]
    assert job.incidents[0]["tensor"] == "decoder.layers.1.mlp.linear_fc2.weight.master"
    assert "MAY BE TOUCHED by steps 2 to 4" in job.log
    assert len({rank["optimizer"] for rank in job.history[4]}) == 2
    assert len({rank["optimizer"] for rank in job.history[6]}) == 1


def test_a_repair_takes_in_the_moments_so_one_fault_is_one_strike(train):
    job = train(
        f"{PLAIN} {protect(weights=2)} --sdc-checks weights", steps=10, quirks="reduction_slightly_damaged"
    )
    assert job.outcomes == [(6, "transient", [0], "repair")]
    assert len({rank["optimizer"] for rank in job.history[10]}) == 1
