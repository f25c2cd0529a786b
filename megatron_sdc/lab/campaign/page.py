"""The report of a campaign."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from megatron_sdc.lab.campaign import plots, summary, tables
from megatron_sdc.lab.campaign.results import UNPROTECTED, FaultSite, Run, read_campaign
from megatron_sdc.lab.campaign.summary import Summary, grouped, site
from megatron_sdc.ops.html.output import PAGE_FILE, Report, as_html

_MOST_MISSED = 50
_MOST_BARS = 40
_MOST_PLOTTED = 12
_FIELDS = ("sign", "exponent", "mantissa")
_ASPECTS: dict[str, Callable[[Run], str]] = {
    "precision": lambda run: run.precision,
    "phase": lambda run: site(run).phase,
    "mode": lambda run: site(run).mode,
    "kernel": lambda run: site(run).kernel.removeprefix("self_"),
    "bit field": lambda run: site(run).field or site(run).pattern.partition(":")[0],
    "shape": lambda run: site(run).shape,
}


@dataclass(frozen=True)
class OutcomeChart:
    """A stacked bar of outcomes for each group of runs. The `left_out` smallest groups have none."""

    title: str
    svg: Markup
    counts: dict[str, Counter[str]]
    left_out: int


def _chart(title: str, groups: Mapping[str, Sequence[Run]]) -> OutcomeChart:
    largest = set(sorted(groups, key=lambda name: -len(groups[name]))[:_MOST_BARS])
    counts = {name: Counter(run.outcome for run in runs) for name, runs in groups.items() if name in largest}
    return OutcomeChart(title, plots.outcome_bars(title, counts), counts, len(groups) - len(counts))


def _by(runs: Sequence[Run], aspect: str) -> dict[str, list[Run]]:
    return dict(sorted(grouped(runs, _ASPECTS[aspect]).items()))


def _bit(fault: FaultSite) -> tuple[int, int, str] | None:
    """Returns the bit's place in the chart, top bit first, and its name. Not every fault names a bit."""
    field = _FIELDS.index(fault.field) if fault.field in _FIELDS else len(_FIELDS)
    if fault.field == "sign":
        return field, 0, "sign"
    return None if fault.bit is None else (field, -fault.bit, f"{fault.field} {fault.bit}")


def _bit_charts(runs: Sequence[Run]) -> list[OutcomeChart]:
    """Returns a chart for each precision, since a position means another thing in each."""
    charts = []
    for precision, own in list(_by(runs, "precision").items())[:_MOST_PLOTTED]:
        groups = grouped(own, lambda run: _bit(site(run)))
        if bits := sorted(filter(None, groups)):
            charts.append(_chart(f"By bit, in {precision} runs", {bit[2]: groups[bit] for bit in bits}))
    return charts


def _detection_plots(summaries: Sequence[Summary], struck: Mapping[str, list[Run]]) -> dict[str, Markup]:
    shown = [own for own in summaries if own.protection in struck]
    shares = {
        "Faults detected": {own.protection: own.detected for own in shown},
        "Harmful faults detected": {own.protection: own.harmful_detected for own in shown},
    }
    svgs = {
        title: plots.share_intervals(title, own)
        for title, own in shares.items()
        if any(share.total for share in own.values())
    }
    if struck:
        svgs["Detected within so many steps"] = plots.detection_curves(struck)
    medians: dict[str, dict[float, float]] = defaultdict(dict)
    for name, runs in struck.items():
        for (mode, rate), steps in summary.steps_to_naming(runs).items():
            if rate and steps.value is not None and math.isfinite(steps.value):
                medians[f"{name}, {'repeats' if mode == 'values' else 'does not repeat'}"][rate] = steps.value
    if any(len(own) > 1 for own in medians.values()):
        svgs["Corrupted steps before a rare fault is named"] = plots.naming_curves(medians)
    return svgs


def _detection_rows(struck: Mapping[str, list[Run]]) -> dict[tuple[str, str], list[tables.Cell]]:
    rows = {}
    for aspect in ("mode", "precision", "kernel", "phase"):
        groups = [_by(runs, aspect) for runs in struck.values()]
        for name in sorted(set().union(*groups))[:_MOST_BARS]:
            shares = (summary.share(run.detected for run in own.get(name, ())) for own in groups)
            rows[aspect, name] = [tables.share_cell(share) for share in shares]
    return rows


def report(folder: Path) -> Report:
    """Returns the page, the CSV files and the terminal's table, for the runs that have ended so far."""
    campaign = read_campaign(folder)
    study = campaign.study
    summaries = summary.summarise(campaign)
    struck = {
        name: own for name in summary.protections(campaign) if (own := summary.struck_runs(campaign, name))
    }
    # What faults do is best seen with no protection in the way.
    baseline = UNPROTECTED if UNPROTECTED in struck else next(iter(struck), "")
    runs = struck.get(baseline, [])
    protected = dict([item for item in struck.items() if item[0] != UNPROTECTED][:_MOST_PLOTTED])
    twins = {run.id: run for run in campaign.runs if run.role == "twin"}
    warning = ""
    if len(campaign.runs) < study.planned_runs:
        warning = (
            f"Unfinished: {len(campaign.runs)} of {study.planned_runs} runs have ended, "
            "so the protections may not have met the same faults."
        )
    page = as_html(
        "campaign.html",
        study=study,
        roles=Counter(run.role for run in campaign.runs),
        warning=warning,
        protections=[own.protection for own in summaries],
        headline=tables.headline(summaries),
        detection=_detection_plots(summaries, protected),
        detection_rows=_detection_rows(protected),
        baseline=baseline,
        is_unprotected=baseline == UNPROTECTED,
        colours=plots.OUTCOME_COLOURS,
        by_protection=_chart("By protection", struck) if struck else None,
        panels=[
            _chart(f"By {aspect}", groups) for aspect in _ASPECTS if len(groups := _by(runs, aspect)) > 1
        ],
        bit_panels=_bit_charts(runs),
        examples=[(run, plots.against_twin(run, twins.get(run.twin))) for run in summary.examples(runs)],
        missed={name: summary.missed(campaign, name) for name in protected},
        harmful=summary.harmful_faults(campaign),
        baseline_outcomes={site(run).id: run.outcome for run in struck.get(UNPROTECTED, [])},
        most_missed=_MOST_MISSED,
        most_plotted=_MOST_PLOTTED,
    )
    lines = [warning, ""] if warning else []
    lines += [*tables.as_markdown(summaries), ""]
    return Report(folder, {PAGE_FILE: page, **tables.csv_files(campaign, summaries)}, lines)
