"""The chance of convicting a healthy device, and the rules for ranks that are set up differently."""

import random
from dataclasses import replace

import pytest

from helpers.votes import one_off
from megatron_sdc.lab.bench.convictions import RANKS, Job
from megatron_sdc.verdict.rates import MOST_CHANCE_OF_STRIKES, RateTest, chance_of_strikes
from megatron_sdc.verdict.settings_rules import Difference, in_view_of
from megatron_sdc.verdict.types import Action, Verdict
from megatron_sdc.verdict.votes import ReplayResult, Vote


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("rate", [0.001, 0.2])
def test_a_bug_that_strikes_all_ranks_hardly_ever_convicts_one(ranks, rate):
    chance = random.Random(0)
    assert sum(bool(Job(ranks, rate, chance).convicted()) for _ in range(100)) <= 2


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("rate", [0.001, 0.2, 1])
def test_a_faulty_device_is_convicted_at_any_rate(ranks, rate):
    chance = random.Random(0)
    assert [list(Job(ranks, rate, chance, faulty=1).convicted()) for _ in range(5)] == [[1]] * 5


@pytest.mark.parametrize(("devices", "needed"), [(2, 11), (3, 8), (4, 6), (8, 5), (32, 3)])
def test_fewer_devices_take_more_strikes(devices, needed):
    assert chance_of_strikes(needed, needed, devices) == pytest.approx(devices ** (1 - needed))
    chances = [chance_of_strikes(count, count, devices) for count in (needed - 1, needed)]
    assert chances[0] > MOST_CHANCE_OF_STRIKES >= chances[1]


def test_another_suspect_is_no_control():
    runs = [ReplayResult(0, device, 0) for device in range(4)]
    vote, test = Vote(right=runs[2:], wrong=runs[:2]), RateTest(0)
    for _ in range(9):
        assert not test.convicts
        test.add(vote, {0, 1})
    assert (test.convicts, test.own_wrong, test.peer_runs, test.peer_wrong) == (True, 9, 18, 0)


def test_a_rank_that_is_set_up_differently_is_not_blamed():
    hardware = replace(one_off(1), verdict=Verdict.HARDWARE, proposed_action=Action.STOP)
    version = Difference("the version of torch", {0: "2.11", 1: "2.13", 2: "2.11"})
    found = in_view_of([version], hardware)
    assert (found.verdict, found.ranks, found.proposed_action) == (Verdict.SOFTWARE, (), Action.STOP)
    assert "the version of torch is 2.13 on rank 1 and 2.11 on rank 0" in found.reason
    assert not in_view_of([version], one_off(1)).counts_against_a_rank


@pytest.mark.parametrize("values", [("a", "b", "c"), ("other", "usual", "usual")], ids=["all", "another"])
def test_a_difference_that_does_not_single_a_rank_out_is_no_excuse(values):
    assert in_view_of([Difference("name", dict(enumerate(values)))], one_off(1)) == one_off(1)


def test_neither_of_two_nodes_that_are_set_up_differently_is_blamed():
    version = Difference("the version of torch", dict(enumerate(["2.11"] * 8 + ["2.13"] * 8)))
    assert not any(in_view_of([version], one_off(rank)).counts_against_a_rank for rank in (1, 9))
