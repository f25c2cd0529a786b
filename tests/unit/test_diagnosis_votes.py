"""Who is named by the preflight and by a diagnosis."""

import pytest

from megatron_sdc.ops.diagnosis.decision import MismatchCounts, count_votes, decide


def outcome(results, *, failing=(), candidates=()):
    """Return each verdict with its ranks. Each letter of `results` is one device's steady result."""
    counts = {
        rank: [MismatchCounts(runs=8, wrong=0 if own == other else 8) for other in results]
        for rank, own in enumerate(results)
    }
    failures = {rank: {"a test": 8} if rank in failing else {} for rank in counts}
    attributions = decide("check", [count_votes(counts, set(candidates))], failures).attributions
    return [(attribution.verdict, *attribution.ranks) for attribution in attributions]


@pytest.mark.parametrize(
    ("results", "options", "expected"),
    [
        ("aaa", {}, []),
        ("baa", {}, [("hardware", 0)]),
        ("abaca", {}, [("hardware", 1), ("hardware", 3)]),
        ("abc", {}, [("inconclusive", 0, 1, 2)]),
        ("aabb", {}, [("inconclusive", 0, 1, 2, 3)]),
        ("aabb", {"failing": (2, 3)}, [("hardware", 2), ("hardware", 3)]),
        ("ab", {"failing": (0, 1)}, [("inconclusive", 0, 1)]),
        pytest.param("aaa", {"failing": (0, 1, 2)}, [], id="a test that all fail does not hold"),
        pytest.param("a", {"failing": (0,)}, [], id="nor one that the only device fails"),
        pytest.param("bba", {"failing": (0, 1)}, [("inconclusive", 0, 1, 2)], id="a majority that is wrong"),
        pytest.param(
            "bba", {"candidates": (0, 1)}, [("inconclusive", 0, 1, 2)], id="candidates against a reference"
        ),
        pytest.param("aaba", {"candidates": (0, 1)}, [("hardware", 2)], id="a bad reference"),
    ],
)
def test_votes_and_known_answers(results, options, expected):
    assert outcome(results, **options) == expected


def test_mistakes_on_most_devices_name_none():
    counts = {0: [MismatchCounts(32, 2)], 1: [MismatchCounts(32, 3)], 2: [MismatchCounts(32)]}
    (attribution,) = decide("check", [count_votes(counts, set())], {rank: {} for rank in counts}).attributions
    assert (attribution.verdict, attribution.ranks) == ("inconclusive", (0, 1, 2))
