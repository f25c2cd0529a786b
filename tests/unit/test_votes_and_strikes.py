"""Votes, strikes and policy, with no processes."""

import itertools
import random

import pytest

from helpers.votes import one_off, outcomes, results_in_ring
from megatron_sdc.verdict import vote_rules
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.strikes import RECENT_STEPS, Strikes
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import reached_by_most


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
def test_wrong_once_is_transient_at_any_size(size):
    trials = results_in_ring(size, lambda origin, device, run: (origin, run) == (0, 0))
    assert outcomes(vote_rules.attribute_replays("audit", trials)) == [("transient", (0,))]


@pytest.mark.parametrize("alike", [True, False])
@pytest.mark.parametrize("size", range(3, 10))
def test_a_healthy_majority_is_never_blamed(size, alike):
    """Every possible minority of faulty devices, with the same wrong result or each with its own."""
    for bad in (b for n in range(1, (size + 1) // 2) for b in itertools.combinations(range(size), n)):
        trials = results_in_ring(
            size, lambda origin, device, run, bad=bad: (1 if alike else 1 + device) * (device in bad)
        )
        attributions = vote_rules.attribute_replays("audit", trials)
        named = {
            attribution.ranks[0] for attribution in attributions if attribution.verdict is Verdict.HARDWARE
        }
        assert named <= set(bad)
        assert any(attribution.proposed_action is Action.STOP for attribution in attributions)
        if len(bad) <= 2:
            assert named == set(bad)


def test_a_whole_bad_node_and_scattered_devices_are_named_in_a_large_job():
    bad = set(range(16, 24)) | set(random.Random(1).sample(range(1024), 10))
    trials = results_in_ring(1024, lambda origin, device, run: device in bad, per_node=8)
    assert outcomes(vote_rules.attribute_replays("audit", trials)) == [
        ("hardware", (rank,)) for rank in sorted(bad)
    ]


def test_a_bad_node_that_is_wrong_on_one_input_does_not_outvote_its_origin():
    trials = results_in_ring(64, lambda origin, device, run: origin == 8 and device // 8 == 2, per_node=8)
    assert outcomes(vote_rules.attribute_replays("audit", trials)) == [("hardware", (16,))]


@pytest.mark.parametrize("size", [2, 4, 6])
def test_an_even_split_is_inconclusive(size):
    trials = results_in_ring(size, lambda origin, device, run: device % 2)
    assert outcomes(vote_rules.attribute_replays("audit", trials)) == [("inconclusive", tuple(range(size)))]


def test_most_devices_wrong_at_once_is_software():
    trials = results_in_ring(4, lambda origin, device, run: run == 0)
    assert outcomes(vote_rules.attribute_replays("audit", trials)) == [("software", ())]


def test_a_finite_device_is_never_outvoted_by_nan():
    trials = results_in_ring(
        3, lambda origin, device, run: vote_rules.FINITE if device == 0 else vote_rules.NON_FINITE
    )
    assert outcomes(vote_rules.attribute_non_finite_runs("gradient", trials)) == [("inconclusive", (0, 1, 2))]


def test_weights_need_a_strict_majority():
    assert vote_rules.majority_holder({0: 7, 1: 5, 2: 5}) == 1
    assert vote_rules.majority_holder({0: 7, 1: 7, 2: 5, 3: 5}) is None


@pytest.mark.parametrize(
    ("distances", "devices", "usual"),
    [([2], 3, None), ([3], 2, None), ([900, 1, 1], 3, 1), ([4, 6], 3, 4), ([5], 1, 5), ([], 1, None)],
)
def test_noise_takes_most_devices(distances, devices, usual):
    assert reached_by_most(distances, devices) == usual


def actions(strikes_at, devices=4):
    strikes = Strikes(devices)
    return [RetryPolicy(step, strikes).decide([one_off(rank)]) for step, rank in strikes_at]


def test_the_third_recent_strike_stops():
    assert actions([(1, 0), (5, 0), (9, 0)], devices=32) == [Action.RECOMPUTE, Action.RECOMPUTE, Action.STOP]


def test_old_strikes_are_forgotten():
    assert Action.STOP not in actions([(1, 0), (5, 0), (1 + RECENT_STEPS, 0)], devices=32)


def test_strikes_that_all_devices_share_blame_none():
    assert Action.STOP not in actions([(step, step % 4) for step in range(1, 100)])


def test_two_checks_that_see_one_fault_make_one_strike_and_one_incident():
    strikes = Strikes(3)
    retry_policy = RetryPolicy(1, strikes)
    assert retry_policy.decide([one_off(1, "layer_audit"), one_off(1)]) is Action.RECOMPUTE
    assert retry_policy.decide([]) is Action.NONE
    assert len(strikes.of(1)) == 1
    assert [(incident.ranks, incident.attempts) for incident in retry_policy.incidents()] == [([1], 2)]


def test_the_incident_that_stops_comes_last():
    retry_policy = RetryPolicy(1, Strikes(3))
    retry_policy.decide([Attribution(verdict=Verdict.SOFTWARE, check="layer_audit", reason="")])
    retry_policy.decide(
        [Attribution(verdict=Verdict.TRANSPORT, check="layer_audit", reason="", proposed_action=Action.STOP)]
    )
    assert [(i.verdict, i.action) for i in retry_policy.incidents()] == [
        ("software", "recompute"),
        ("transport", "stop"),
    ]
