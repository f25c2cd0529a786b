"""Finding the rank on which a fault started, and refining that by the kernel tests, with no processes."""

import pytest

from megatron_sdc.verdict import refinement
from megatron_sdc.verdict.overflow import OverflowTracker
from megatron_sdc.verdict.suspects import FirstMismatch, Severity, suspects_in_mp_group, suspects_in_replica
from megatron_sdc.verdict.types import Action, Attribution, Verdict

MP_GROUP = (4, 5, 6, 7)


def test_a_fault_started_where_it_showed_before_the_collective():
    infected = dict.fromkeys(MP_GROUP, FirstMismatch(3, "sum", is_shared=True, index=9))
    suspects = suspects_in_mp_group(infected | {6: FirstMismatch(2, "part", index=8)}, MP_GROUP)
    assert (suspects.ranks, suspects.tensor, suspects.is_certain) == ((6,), "part", True)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_whole_group_that_differs_at_once_names_no_rank(is_shared):
    suspects = suspects_in_mp_group(dict.fromkeys(MP_GROUP, FirstMismatch(3, "sum", is_shared)), MP_GROUP)
    assert (suspects.ranks, suspects.is_certain) == (MP_GROUP, False)


def test_what_one_rank_received_may_be_anyones_fault():
    suspects = suspects_in_mp_group({5: FirstMismatch(1, "gathered", is_shared=True)}, MP_GROUP)
    assert (suspects.ranks, suspects.is_certain) == (MP_GROUP, False)


def test_a_stage_that_was_sent_a_nan_is_no_suspect():
    mismatches = {0: FirstMismatch(4, "back", is_received=True), 1: FirstMismatch(1, "own")}
    mismatches[2] = FirstMismatch(0, "forth", is_received=True)
    assert suspects_in_replica(mismatches, [(0,), (1,), (2,)]).ranks == (1,)
    del mismatches[1]
    assert not suspects_in_replica(mismatches, [(0,), (1,), (2,)]).is_certain
    assert suspects_in_replica(mismatches, [(3,), (4,), (5,)]) is None


def attribution(verdict, ranks, severity=Severity.LARGE):
    proposed_action = Action.RECOMPUTE if verdict == "transient" else Action.STOP
    return Attribution(
        verdict=Verdict(verdict),
        check="audit",
        reason="",
        ranks=ranks,
        severity=severity,
        proposed_action=proposed_action,
    )


@pytest.mark.parametrize(
    ("before", "failed", "may_name", "after"),
    [
        (attribution("hardware", (1,), Severity.ROUNDING), set(), True, ("inconclusive", (1,), "none")),
        (attribution("hardware", (1,), Severity.ROUNDING), {1}, True, ("hardware", (1,), "stop")),
        (attribution("inconclusive", (0, 1)), set(), True, ("inconclusive", (0, 1), "stop")),
        (attribution("inconclusive", (0, 1)), {0}, True, ("hardware", (0,), "stop")),
        (attribution("inconclusive", (0, 1)), {0}, False, ("inconclusive", (0, 1), "stop")),
    ],
)
def test_the_integer_test_tells_a_fault_from_rounding(before, failed, may_name, after):
    (decided,) = refinement.refine_by_known_answers(before, dict.fromkeys(failed, "errs"), may_name=may_name)
    assert (decided.verdict, decided.ranks, decided.proposed_action) == after


@pytest.mark.parametrize("verdict", ["transient", "hardware", "inconclusive"])
def test_a_little_more_noise_than_expected_is_no_incident(verdict):
    assert (
        refinement.refine_by_known_answers(attribution(verdict, (1,), Severity.NOISE), {}, may_name=True)
        == []
    )


def test_a_one_off_of_rounding_size_is_recomputed_without_a_strike():
    (decided,) = refinement.refine_by_known_answers(
        attribution("transient", (1,), Severity.ROUNDING), {}, may_name=True
    )
    assert (decided.proposed_action, decided.is_strike) == ("recompute", False)


@pytest.mark.parametrize(
    ("of_shards", "after"),
    [
        (attribution("transient", (1,)), ("hardware", (1,))),
        (attribution("hardware", (5,)), ("inconclusive", (0, 1))),
        (attribution("hardware", (1,), Severity.ROUNDING), ("inconclusive", (0, 1))),
    ],
    ids=["confirms", "another-group", "too-small-to-explain-it"],
)
def test_the_shard_replay_picks_among_the_candidates(of_shards, after):
    (decided,) = refinement.refine_by_shard_replay(attribution("inconclusive", (0, 1)), [of_shards])
    assert (decided.verdict, decided.ranks) == after


@pytest.mark.parametrize(
    ("overflows", "is_static", "suspicious"),
    [
        ({1: {1}, 2: {1}, 3: {1, 2}}, False, [3]),
        ({1: {1}, 2: {2}, 40: {1}, 90: {1}, 91: {1}}, False, [90]),
        ({1: {1}, 2: {1}, 1003: {1}, 1004: {1}}, False, []),
        ({1: {0}, 2: {1}, 3: {2}}, False, []),
        ({step: {0, 1, 2} for step in range(1, 9)} | {9: {1}}, False, []),
        ({step: {0, 1, 2} for step in range(1, 7)}, True, [3, 6]),
    ],
    ids=["one-replica", "now-and-then", "at-each-rise", "taking-turns", "backing-off", "static"],
)
def test_which_overflows_are_investigated(overflows, is_static, suspicious):
    watch = OverflowTracker(parties=3)
    steps = [
        s
        for s, who in overflows.items()
        if watch.is_suspicious(s, who, is_static=is_static, at_floor=False, can_retry=True)
    ]
    assert steps == suspicious


def test_without_a_recompute_only_overflows_in_a_row_are_investigated():
    watch, how = OverflowTracker(parties=3), {"is_static": True, "at_floor": False, "can_retry": False}
    assert [step for step in (1, 2, 4, 5, 9, 10, 11) if watch.is_suspicious(step, {1}, **how)] == [11]
