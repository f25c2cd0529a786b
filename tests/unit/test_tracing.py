"""From a team's departures to one rank, and what the linears then add. With no processes."""

import pytest

from megatron_sdc.verdict import appeal
from megatron_sdc.verdict.blame import Departure, Size, trace, trace_pipeline
from megatron_sdc.verdict.overflow import OverflowWatch
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict

TEAM = (4, 5, 6, 7)


def test_a_fault_started_where_it_showed_before_the_exchange():
    infected = dict.fromkeys(TEAM, Departure(3, "sum", is_shared=True, index=9))
    blame = trace(infected | {6: Departure(2, "part", index=8)}, TEAM)
    assert (blame.ranks, blame.tensor, blame.is_certain) == ((6,), "part", True)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_whole_team_that_departs_at_once_names_no_rank(is_shared):
    blame = trace(dict.fromkeys(TEAM, Departure(3, "sum", is_shared)), TEAM)
    assert (blame.ranks, blame.is_certain) == (TEAM, False)


def test_what_one_rank_received_may_be_anyones_fault():
    blame = trace({5: Departure(1, "gathered", is_shared=True)}, TEAM)
    assert (blame.ranks, blame.is_certain) == (TEAM, False)


def test_a_stage_that_was_sent_a_nan_is_not_blamed():
    departures = {0: Departure(4, "back", is_received=True), 1: Departure(1, "own")}
    departures[2] = Departure(0, "forth", is_received=True)
    assert trace_pipeline(departures, [(0,), (1,), (2,)]).ranks == (1,)
    del departures[1]
    assert not trace_pipeline(departures, [(0,), (1,), (2,)]).is_certain
    assert trace_pipeline(departures, [(3,), (4,), (5,)]) is None


def ruling(verdict, ranks, size=Size.LARGE):
    remedy = Action.RECOMPUTE if verdict == "transient" else Action.STOP
    return Ruling(verdict=Verdict(verdict), check="audit", reason="", ranks=ranks, size=size, remedy=remedy)


@pytest.mark.parametrize(
    ("before", "failed", "may_name", "after"),
    [
        (ruling("hardware", (1,), Size.ROUNDING), set(), True, ("inconclusive", (1,), "none")),
        (ruling("hardware", (1,), Size.ROUNDING), {1}, True, ("hardware", (1,), "stop")),
        (ruling("inconclusive", (0, 1)), set(), True, ("inconclusive", (0, 1), "stop")),
        (ruling("inconclusive", (0, 1)), {0}, True, ("hardware", (0,), "stop")),
        (ruling("inconclusive", (0, 1)), {0}, False, ("inconclusive", (0, 1), "stop")),
    ],
)
def test_the_integer_test_tells_a_fault_from_rounding(before, failed, may_name, after):
    (decided,) = appeal.after_known_answers(before, dict.fromkeys(failed, "errs"), may_name=may_name)
    assert (decided.verdict, decided.ranks, decided.remedy) == after


@pytest.mark.parametrize("verdict", ["transient", "hardware", "inconclusive"])
def test_a_little_more_noise_than_expected_is_no_incident(verdict):
    assert appeal.after_known_answers(ruling(verdict, (1,), Size.NOISE), {}, may_name=True) == []


def test_a_one_off_of_rounding_size_is_recomputed_without_a_strike():
    (decided,) = appeal.after_known_answers(ruling("transient", (1,), Size.ROUNDING), {}, may_name=True)
    assert (decided.remedy, decided.is_strike) == ("recompute", False)


@pytest.mark.parametrize(
    ("of_shards", "after"),
    [
        (ruling("transient", (1,)), ("hardware", (1,))),
        (ruling("hardware", (5,)), ("inconclusive", (0, 1))),
        (ruling("hardware", (1,), Size.ROUNDING), ("inconclusive", (0, 1))),
    ],
    ids=["confirms", "another-team", "too-small-to-explain-it"],
)
def test_the_shard_replay_picks_among_the_candidates(of_shards, after):
    (decided,) = appeal.after_shard_replay(ruling("inconclusive", (0, 1)), [of_shards])
    assert (decided.verdict, decided.ranks) == after


@pytest.mark.parametrize(
    ("overflows", "is_static", "suspicious"),
    [
        ({1: {1}, 2: {1}, 3: {1, 2}}, False, [3]),
        ({1: {1}, 2: {1}, 4: {1}, 5: {1}}, False, []),
        ({1: {0}, 2: {1}, 3: {2}}, False, []),
        ({step: {0, 1, 2} for step in range(1, 9)} | {9: {1}}, False, []),
        ({step: {0, 1, 2} for step in range(1, 7)}, True, [3, 6]),
    ],
    ids=["one-replica", "not-in-a-row", "taking-turns", "backing-off", "static"],
)
def test_which_overflows_are_cross_examined(overflows, is_static, suspicious):
    watch = OverflowWatch(parties=3)
    steps = [
        s for s, who in overflows.items() if watch.is_suspicious(s, who, is_static=is_static, at_floor=False)
    ]
    assert steps == suspicious
