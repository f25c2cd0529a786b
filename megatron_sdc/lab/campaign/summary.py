"""A campaign's metrics, as pure functions of its runs. All intervals are 95% confidence intervals."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from megatron_sdc.lab.campaign.results import OUTCOMES, RARE_MODES, UNPROTECTED, Campaign, FaultSite, Run

_TAIL = 0.025
_Z = statistics.NormalDist().inv_cdf(1 - _TAIL)


@dataclass(frozen=True)
class Proportion:
    """A proportion with Wilson's interval. If the total is 0, it has no value."""

    hits: int
    total: int
    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Median:
    """A median with the interval between two order statistics, which takes six values."""

    count: int
    value: float | None = None
    low: float | None = None
    high: float | None = None
    largest: float | None = None


@dataclass(frozen=True)
class Mean:
    """The mean of the finite values, with the number of the others."""

    count: int
    not_finite: int
    value: float | None = None
    largest: float | None = None


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One protection's metrics. Faults that never struck count only for wrong suspects and false alarms."""

    protection: str
    struck: Proportion
    detected: Proportion
    detected_in_time: Proportion
    harmful_detected: Proportion
    permanent_named: Proportion
    steps_to_detection: Median
    corrupted_steps_kept: Mean
    right_rank_named: Proportion
    healthy_ranks_blamed: int
    clean_runs_with_alarm: Proportion
    alarms_before_strike: int
    harmed: Proportion
    loss_gap: Mean
    lost_runs: int


def share(answers: Iterable[bool]) -> Proportion:
    counts = Counter(answers)
    hits = counts[True]
    total = counts.total()
    if not total:
        return Proportion(0, 0)
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    low = centre - reach if hits else 0.0
    high = centre + reach if hits < total else 1.0
    return Proportion(hits, total, hits / total, low, high)


def median(values: Iterable[float]) -> Median:
    ordered = sorted(values)
    if not (count := len(ordered)):
        return Median(0)
    # The number of values below the true median is binomial. Integers keep its tail exact at any count.
    allowed = 2**count // round(1 / _TAIL)
    ways = tail = 1
    rank = 0
    while tail <= allowed:
        rank += 1
        ways = ways * (count - rank + 1) // rank
        tail += ways
    low, high = (ordered[rank - 1], ordered[-rank]) if rank else (None, None)
    return Median(count, statistics.median(ordered), low, high, ordered[-1])


def mean(values: Sequence[float]) -> Mean:
    if not (finite := [value for value in values if math.isfinite(value)]):
        return Mean(0, len(values))
    return Mean(len(finite), len(values) - len(finite), statistics.mean(finite), max(finite))


def size_of_gap(run: Run) -> float:
    """Returns the size of the final loss gap, which is infinite if the run ended with no finite loss."""
    return math.inf if run.loss_gap is None or math.isnan(run.loss_gap) else abs(run.loss_gap)


def site(run: Run) -> FaultSite:
    assert run.fault
    return run.fault


def protections(campaign: Campaign) -> list[str]:
    names = [*campaign.study.protections, *(run.protection for run in campaign.runs if run.role != "twin")]
    return list(dict.fromkeys(names))


def struck_runs(campaign: Campaign, protection: str) -> list[Run]:
    return [run for run in campaign.runs if run.protection == protection and run.fault and run.struck]


def harmful_faults(campaign: Campaign) -> set[str]:
    """Returns the ids of the faults that harm the unprotected run."""
    return {site(run).id for run in struck_runs(campaign, UNPROTECTED) if run.is_harmed}


def delays(runs: Iterable[Run]) -> list[int]:
    return sorted(
        run.steps_to_detection for run in runs if run.detected and run.steps_to_detection is not None
    )


def steps_to_naming(runs: Iterable[Run]) -> dict[tuple[str, float], Median]:
    """Returns by mode and rate the steps that were trained from a rare fault's first strike to its naming.

    A fault that was never named counts as infinite.
    """

    def steps(run: Run) -> float:
        is_named = run.right_rank_named and run.ending == "stopped"
        return run.last_step - (run.first_strike or 0) if is_named else math.inf

    def kind(run: Run) -> tuple[str, float]:
        rate = re.search(r"\brate=([\d.e+-]+)", site(run).spec)
        return site(run).mode, float(rate[1]) if rate else 0

    rare = (run for run in runs if site(run).mode in RARE_MODES)
    return {key: median(map(steps, own)) for key, own in sorted(grouped(rare, kind).items())}


def summarise(campaign: Campaign) -> list[Summary]:
    harmful = harmful_faults(campaign)
    summaries = []

    def is_in_time(run: Run) -> bool:
        return (
            run.detected and (run.first_strike or 0) + (run.steps_to_detection or 0) <= campaign.study.steps
        )

    for protection in protections(campaign):
        own = [run for run in campaign.runs if run.protection == protection]
        struck = struck_runs(campaign, protection)
        summary = Summary(
            protection=protection,
            struck=share(run.struck for run in own if run.fault),
            detected=share(run.detected for run in struck),
            detected_in_time=share(map(is_in_time, struck)),
            harmful_detected=share(is_in_time(run) for run in struck if site(run).id in harmful),
            permanent_named=share(run.right_rank_named for run in struck if site(run).mode == "permanent"),
            steps_to_detection=median(delays(struck)),
            corrupted_steps_kept=mean([run.corrupted_steps_kept for run in struck if not run.is_lost]),
            right_rank_named=share(run.right_rank_named for run in struck),
            healthy_ranks_blamed=sum(run.healthy_ranks_blamed for run in own),
            clean_runs_with_alarm=share(run.false_alarms > 0 for run in own if run.role == "clean"),
            alarms_before_strike=sum(run.false_alarms for run in own if run.fault),
            harmed=share(run.is_harmed for run in struck),
            loss_gap=mean([size_of_gap(run) for run in struck]),
            lost_runs=sum(run.is_lost for run in own),
        )
        summaries.append(summary)
    return summaries


def grouped[K](runs: Iterable[Run], key: Callable[[Run], K]) -> dict[K, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def missed(campaign: Campaign, protection: str) -> list[Run]:
    """Returns the undetected runs: first those whose fault is harmful, then those furthest from the twin."""
    harmful = harmful_faults(campaign)
    runs = (run for run in struck_runs(campaign, protection) if not run.detected)
    return sorted(runs, key=lambda run: (site(run).id not in harmful, -size_of_gap(run), run.id))


def examples(runs: Iterable[Run]) -> list[Run]:
    """Returns each outcome's run with the median loss gap, so that none is picked for its looks."""
    groups = grouped(sorted(runs, key=lambda run: (size_of_gap(run), run.id)), lambda run: run.outcome)
    return [groups[outcome][len(groups[outcome]) // 2] for outcome in OUTCOMES if outcome in groups]
