"""A campaign's metrics, against values that are known."""

import math
import random
from dataclasses import replace

import pytest

from helpers.outside import require
from helpers.report_cases import fault_free, faulty, report, study, write_campaign
from megatron_sdc.lab.campaign import summary
from megatron_sdc.lab.campaign.results import Campaign, Curves
from megatron_sdc.lab.campaign.summary import Mean, Median, Proportion


# From scipy.stats.binomtest(hits, total).proportion_ci(method="wilson").
@pytest.mark.parametrize(
    ("hits", "total", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611), (29, 29, 0.8830, 1)],
)
def test_a_share_has_its_wilson_interval(hits, total, low, high):
    share = summary.share(index < hits for index in range(total))
    assert (share.value, share.low, share.high) == pytest.approx((hits / total, low, high), abs=5e-5)
    assert 0 <= share.low <= share.value <= share.high <= 1


@pytest.mark.parametrize(
    ("count", "low", "high"), [(5, None, None), (6, 1, 6), (10, 2, 9), (20, 6, 15), (100, 40, 61)]
)
def test_the_median_lies_between_these_order_statistics(count, low, high):
    values = random.Random(0).sample(range(1, count + 1), count)
    assert summary.median(values) == Median(count, (count + 1) / 2, low, high, count)


def test_the_interval_of_the_median_is_the_narrowest_that_covers_95_percent():
    for count in (*range(6, 60), 1100):
        rank = summary.median(range(1, count + 1)).low
        outside = [2 * sum(math.comb(count, k) for k in range(r)) / 2**count for r in (rank, rank + 1)]
        assert outside[0] <= 0.05 < outside[1]


def test_nothing_has_no_value():
    assert (summary.share([]), summary.median([])) == (Proportion(0, 0), Median(0))
    assert summary.mean([math.nan, math.inf]) == Mean(0, 2)


@pytest.fixture
def campaign():
    found = {"detected": True, "right_rank_named": True}
    runs = [
        fault_free("twin", "twin", "none"),
        fault_free("clean1", "clean", "ours"),
        fault_free("clean2", "clean", "ours", false_alarms=3, healthy_ranks_blamed=1),
        faulty(0, "none", "permanent", outcome="crash"),
        faulty(0, "ours", "permanent", **found, steps_to_detection=0, loss_gap=0.0),
        faulty(1, "none", outcome="gradual drift", loss_gap=0.5),
        faulty(1, "ours", outcome="gradual drift", loss_gap=0.5, corrupted_steps_kept=6),
        faulty(2, "none", "permanent", outcome="spike-and-recover", loss_gap=math.nan),
        faulty(
            2,
            "ours",
            "permanent",
            detected=True,
            steps_to_detection=3,
            loss_gap=-0.25,
            healthy_ranks_blamed=2,
        ),
        faulty(3, "none", loss_gap=0.0),
        faulty(3, "ours", outcome="crash", corrupted_steps_kept=2),
        faulty(4, "ours", "permanent", strikes=0, first_strike=None, loss_gap=0.0, false_alarms=1),
    ]
    return Campaign(study(["none", "ours", "not begun"], 99), runs)


def test_each_metric_counts_the_right_runs(campaign):
    none, ours, not_begun = summary.summarise(campaign)
    shares = {name: (own.hits, own.total) for name, own in vars(ours).items() if isinstance(own, Proportion)}
    assert shares == {
        "struck": (4, 5),
        "detected": (2, 4),
        "detected_in_time": (2, 4),
        "harmful_detected": (1, 2),
        "permanent_named": (1, 2),
        "right_rank_named": (1, 4),
        "clean_runs_with_alarm": (1, 2),
        "harmed": (2, 4),
    }
    assert ours.steps_to_detection == Median(2, 1.5, None, None, 3)
    assert (ours.corrupted_steps_kept, ours.loss_gap) == (Mean(4, 0, 2, 6), Mean(3, 1, 0.25, 0.5))
    assert (ours.healthy_ranks_blamed, ours.alarms_before_strike) == (3, 1)
    assert (none.loss_gap, none.clean_runs_with_alarm) == (Mean(2, 2, 0.25, 0.5), Proportion(0, 0))
    assert not_begun.detected == Proportion(0, 0)


def test_a_late_alarm_catches_no_harm_and_a_hang_keeps_no_clean_record():
    late = {"detected": True, "first_strike": 5, "steps_to_detection": 10**6}
    runs = [faulty(0, "none", outcome="crash"), faulty(0, "ours", corrupted_steps_kept=4, **late)]
    runs.append(faulty(1, "ours", outcome="crash", ending="hang", curves=Curves()))
    _, ours = summary.summarise(Campaign(study(["none", "ours"], 3), runs))
    assert (ours.detected.hits, ours.detected_in_time.hits, ours.harmful_detected.hits) == (1, 0, 0)
    assert (ours.lost_runs, ours.corrupted_steps_kept.value) == (1, 4)


def test_harmful_misses_come_first(campaign):
    assert [run.fault.id for run in summary.missed(campaign, "ours")] == ["f1", "f3"]


def test_an_example_has_the_median_gap_of_its_outcome():
    runs = [
        faulty(n, "none", outcome="gradual drift", loss_gap=gap) for n, gap in enumerate([math.nan, 1, -2])
    ]
    assert [run.fault.id for run in summary.examples([*runs, faulty(9, "none")])] == ["f9", "f2"]


def test_the_report_plots_the_steps_before_a_rare_fault_is_named(tmp_path):
    require("matplotlib", "jinja2")
    runs = []
    for number, (rate, last_step) in enumerate([(0.1, 5), (0.1, 9), (0.1, None), (1e-05, 403)]):
        ending = {"ending": "stopped", "right_rank_named": True, "last_step": last_step} if last_step else {}
        run = faulty(number, "ours", "intermittent", **ending)
        runs.append(replace(run, fault=replace(run.fault, spec=f"rank=1,mode=intermittent,rate={rate}")))
    medians = {kind: own.value for kind, own in summary.steps_to_naming(runs).items()}
    assert medians == {("intermittent", 1e-05): 400, ("intermittent", 0.1): 6}
    write_campaign(tmp_path, study(["ours"], len(runs)), runs)
    report(tmp_path)
    assert (
        "ours, does not repeat: 400 at 1e-05, 6 at 0.1" in (tmp_path / "report" / "report.html").read_text()
    )
