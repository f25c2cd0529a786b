"""A campaign's headline table, for the page and as Markdown, and its CSV files."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from megatron_sdc.lab.campaign.results import Campaign, Curves, FaultSite, Run
from megatron_sdc.lab.campaign.summary import Mean, Median, Proportion, Summary, harmful_faults
from megatron_sdc.ops.html.output import as_csv

# A cell is a value, and the small print that goes with it.
type Cell = tuple[str, str]

_NOTHING = ("n/a", "")
_CURVES = [field.name for field in dataclasses.fields(Curves) if field.name != "first_step"]


def _percent(value: float) -> str:
    # Nearly all must not read as all, nor a few as none.
    if value not in (0, 1):
        value = min(max(value, 0.001), 0.999)
    return f"{value:.1%}".replace(".0%", "%")


def share_cell(share: Proportion) -> Cell:
    if share.value is None or share.low is None or share.high is None:
        return _NOTHING
    interval = f"{_percent(share.low)} to {_percent(share.high)}"
    return _percent(share.value), f"{share.hits}/{share.total}; {interval}"


def _median_cell(median: Median) -> Cell:
    if median.value is None:
        return _NOTHING
    interval = "no interval" if median.low is None else f"{median.low:g} to {median.high:g}"
    return f"{median.value:g}", f"{interval}; longest {median.largest:g}"


def _mean_cell(mean: Mean) -> Cell:
    left_out = [f"{mean.not_finite} not finite"] if mean.not_finite else []
    if mean.value is None or mean.largest is None:
        return "n/a", "".join(left_out)
    value, largest = (f"{n:.0f}" if 100 <= n < 1e9 else f"{n:.3g}" for n in (mean.value, mean.largest))
    return value, "; ".join([f"worst {largest}", *left_out])


def _cells(summary: Summary) -> dict[str, Cell]:
    has_runs = summary.struck.total or summary.clean_runs_with_alarm.total
    alarms, small_print = share_cell(summary.clean_runs_with_alarm)
    notes = [small_print] if small_print else []
    if summary.alarms_before_strike:
        notes.append(f"{summary.alarms_before_strike} alarm(s) before a strike")
    return {
        "Faults that struck": (str(summary.struck.hits), f"of {summary.struck.total}"),
        "Detected": share_cell(summary.detected),
        "Detected before the run's end": share_cell(summary.detected_in_time),
        "Harmful faults detected": share_cell(summary.harmful_detected),
        "Permanent faults named": share_cell(summary.permanent_named),
        "Steps to detection, median of detected": _median_cell(summary.steps_to_detection),
        "Corrupted steps kept, mean": _mean_cell(summary.corrupted_steps_kept),
        "Right rank named": share_cell(summary.right_rank_named),
        "Healthy ranks blamed": (str(summary.healthy_ranks_blamed), "") if has_runs else _NOTHING,
        "Clean runs with a false alarm": (alarms, "; ".join(notes)),
        "Runs harmed": share_cell(summary.harmed),
        "Final loss gap, mean size": _mean_cell(summary.loss_gap),
        "Runs whose ranks died or hung": (str(summary.lost_runs), "") if has_runs else _NOTHING,
    }


def headline(summaries: Sequence[Summary]) -> dict[str, list[Cell]]:
    """Returns a row for each metric, with a cell for each protection."""
    rows: dict[str, list[Cell]] = {}
    for summary in summaries:
        for name, cell in _cells(summary).items():
            rows.setdefault(name, []).append(cell)
    return rows


def as_markdown(summaries: Sequence[Summary]) -> list[str]:
    names = [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", summary.protection) for summary in summaries]
    lines = [f"| | {' | '.join(names)} |", "|---" * (len(names) + 1) + "|"]
    for name, cells in headline(summaries).items():
        texts = (f"{value} ({small})" if small else value for value, small in cells)
        lines.append(f"| {name} | {' | '.join(texts)} |")
    return lines


def _flat(summary: Summary) -> Iterator[tuple[str, object]]:
    """Yields the name and the value of each column of summary.csv."""
    for name, value in dataclasses.asdict(summary).items():
        if isinstance(value, dict):
            for part, item in value.items():
                yield (name if part == "value" else f"{name}_{part}"), item
        else:
            yield name, value


def _curve_rows(run: Run) -> Iterator[list[object]]:
    steps = itertools.zip_longest(*(getattr(run.curves, name) for name in _CURVES))
    return ([run.id, step, *values] for step, values in enumerate(steps, run.curves.first_step))


def csv_files(campaign: Campaign, summaries: Sequence[Summary]) -> dict[str, bytes]:
    own = [f.name for f in dataclasses.fields(Run) if f.name not in ("fault", "strike_log", "curves")]
    of_fault = [field.name for field in dataclasses.fields(FaultSite)]
    harmful = harmful_faults(campaign)
    runs = (
        [
            *(getattr(run, name) for name in own),
            *(run.fault and getattr(run.fault, name) for name in of_fault),
            run.fault and run.fault.id in harmful,
        ]
        for run in campaign.runs
    )
    flat = [dict(_flat(summary)) for summary in summaries]
    curves = (row for run in campaign.runs for row in _curve_rows(run))
    return {
        "runs.csv": as_csv([*own, *(f"fault_{name}" for name in of_fault), "fault_is_harmful"], runs),
        "summary.csv": as_csv(list(flat[0]) if flat else ["protection"], (list(r.values()) for r in flat)),
        "curves.csv": as_csv(["run", "step", *_CURVES], curves),
    }
