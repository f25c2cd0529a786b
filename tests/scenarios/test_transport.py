"""Damage in a transfer or a reduction blames no device."""

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED, protect
from helpers.layouts import TP2


@pytest.mark.also_on_gpu
def test_damaged_audit_transfer_blames_the_link(train, clean):
    # The three transfers of a step: the microbatch, the layer, and the microbatch's fingerprints.
    # Byte 0 is in the seal, and byte 16 in a length.
    cases = [(2, 1, 5000), (3, 2, 16), (4, 3, 0)]
    faults = [f"rank=1,phase=transfer,step={s},call={c},index={i},pattern=bits:0x40" for s, c, i in cases]
    job = train(f"{SHARDED} {EVERYTHING}", faults=faults)
    assert job.first_strikes == [(1, 2), (1, 3), (1, 4)]
    assert job.outcomes == [(step, "transport", [], "resend") for step in (2, 3, 4)]
    assert [[link["from"] for link in incident["links"]] for incident in job.incidents] == [[1]] * 3
    assert job.checks["layer_audit"] == job.checks["microbatch_audit"] == 6
    job.assert_same_as(clean(SHARDED), 6)


@pytest.mark.parametrize("megatron", [PLAIN, SHARDED], ids=["plain", "sharded"])
def test_a_wrong_value_in_the_reduction_is_recomputed(train, clean, megatron):
    job = train(f"{megatron} {protect()}", faults=["rank=1,phase=reduction,step=3,pattern=scale:2"])
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "transport", [], "recompute")]
    assert (job.incidents[0]["check"], job.incidents[0]["candidates"]) == ("collective", [0, 1, 2])
    assert "gave rank 1 a sum" in job.log
    job.assert_same_as(clean(megatron), 6)


@pytest.mark.parametrize("precision", ["--bf16", "--bf16 --grad-reduce-in-bf16", "--fp16 --loss-scale 8"])
@pytest.mark.also_on_gpu
def test_the_order_of_the_reduction_may_vary(train, precision):
    job = train(f"{precision} {EVERYTHING}", steps=12, quirks="varying_reduction_order")
    job.assert_exit(0)
    assert len({line for line in job.logs[0].splitlines() if "summed in the order" in line}) > 2
    assert (job.incidents, job.notices, job.checks["collective"]) == ([], [], 12)


def test_one_groups_rounding_raises_no_other_groups_tolerance(train):
    flags = f"{PLAIN} {TP2} {protect()} --sdc-checks collective"
    job = train(flags, ranks=4, quirks="one_group_rounds_more_and_the_other_errs_once")
    job.assert_exit(0)
    assert [(n["step"], "of 1 group(s) rounds more" in n["text"]) for n in job.events("notice")] == [
        (2, True)
    ]
    assert job.outcomes == [(4, "transport", [], "recompute")]
    assert job.incidents[0]["candidates"] == [1, 3]


def test_a_lasting_near_miss_on_one_rank_is_not_taken_for_rounding(train):
    job = train(f"{PLAIN} {protect()} --sdc-checks collective", quirks="rank_1_receives_slightly_wrong_sums")
    assert job.logs[1].count("the fault struck") == 3
    assert (job.outcomes, job.notices) == ([(4, "transport", [], "stop")], [])


def test_damage_in_the_reduction_is_recomputed(train, clean):
    job = train(f"{SHARDED} {protect()}", quirks="reduction_damaged_once")
    assert "reduction damaged" in job.logs[0]
    assert job.outcomes == [(4, "transport", [], "recompute")]
    job.assert_same_as(clean(SHARDED), 6)


def test_lasting_damage_in_the_reduction_stops(train):
    job = train(f"{PLAIN} {protect()}", quirks="reduction_always_damaged")
    assert job.logs[0].count("reduction damaged") == 3
    assert job.outcomes == [(4, "transport", [], "stop")]
    job.assert_stopped_at(4)


def test_a_link_that_stays_bad_stops(train):
    job = train(
        f"{PLAIN} {EVERYTHING}", faults=["rank=2,phase=transfer,step=3,mode=permanent,pattern=stride:7:1"]
    )
    assert job.outcomes == [(3, "transport", [], "stop")]
    assert {link["from"] for link in job.verdict["links"]} == {2}
    job.assert_stopped_at(3)
