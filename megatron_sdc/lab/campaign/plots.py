"""A campaign's plots. Each is narrow, so that the page can set them side by side or one below another."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from markupsafe import Markup
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter, StrMethodFormatter

from megatron_sdc.lab.campaign.results import OUTCOMES, Run
from megatron_sdc.lab.campaign.summary import Proportion, delays
from megatron_sdc.ops.html.drawing import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    MOST_POINTS,
    NARROW,
    ORANGE,
    PALE,
    PINK,
    RED,
    SKY,
    YELLOW,
    Points,
    as_svg,
    canvas,
    thinned,
)
from megatron_sdc.ops.html.output import visible

OUTCOME_COLOURS = dict(zip(OUTCOMES, (PALE, SKY, RED, YELLOW, BLUE, BLACK), strict=True))
_LINES = ((GREY, ":"), (ORANGE, "--"), (GREEN, "-."), (BLUE, "-"), (PINK, "--"), (RED, ":"), (BLACK, "-."))
_CURVES = {
    "loss": "Loss",
    "gradient_norm": "Gradient norm",
    "largest_logit": "Largest attention logit",
    "weight_distance": "Weight distance",
}
_MOST_CHARACTERS = 22


def _label(name: str) -> str:
    return visible(name, _MOST_CHARACTERS)


def outcome_bars(title: str, counts: Mapping[str, Counter[str]]) -> Markup:
    with canvas(NARROW, 0.45 + 0.22 * len(counts)) as axes:
        ends = [0.0] * len(counts)
        for outcome, colour in OUTCOME_COLOURS.items():
            for row, count in enumerate(counts.values()):
                if size := count[outcome] / count.total():
                    axes.barh(row, size, 0.8, ends[row], color=colour, edgecolor="white", linewidth=0.5)
                    ends[row] += size
        labels = [f"{_label(name)} ({count.total()})" for name, count in counts.items()]
        axes.set_yticks(range(len(counts)), labels)
        axes.set(xlim=(0, 1), ylim=(len(counts) - 0.5, -0.5), xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        return as_svg(axes, f"Shares of the outcomes: {title}. The table below has the counts.")


def share_intervals(title: str, shares: Mapping[str, Proportion]) -> Markup:
    with canvas(NARROW, 2.6) as axes:
        for row, share in enumerate(shares.values()):
            if share.value is not None and share.low is not None and share.high is not None:
                axes.plot([share.low, share.high], [row, row], color=BLUE, linewidth=1.5)
                axes.plot(share.value, row, "o", color=BLUE, markersize=5)
        axes.set_yticks(range(len(shares)), [f"{_label(name)} ({s.total})" for name, s in shares.items()])
        axes.set(xlim=(-0.04, 1.04), ylim=(len(shares) - 0.5, -0.5), xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
        return as_svg(axes, f"{title}, with 95% intervals. The first table has the figures.")


def detection_curves(struck: Mapping[str, Sequence[Run]]) -> Markup:
    """Plots the share detected within each number of steps. An undetected fault stays in the denominator."""
    found = {name: delays(runs) for name, runs in struck.items()}
    end = max(itertools.chain([4], *found.values())) + 1
    steps = range(0, end + 1, -(-end // MOST_POINTS))
    with canvas(NARROW, 2.1 + 0.17 * math.ceil(len(struck) / 2)) as axes:
        lines = []
        for (name, own), (colour, dashes) in zip(found.items(), itertools.cycle(_LINES)):
            shares = [bisect.bisect(own, step) / len(struck[name]) for step in (*steps, end)]
            lines += axes.step([*steps, end], shares, where="post", color=colour, linestyle=dashes)
        axes.set(xlabel="steps since the first strike", xlim=(0, end), ylim=(-0.03, 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
        # The names are set afterwards, since matplotlib leaves out an entry whose name starts with "_".
        legend = axes.figure.legend(lines, ["x"] * len(lines), loc="outside lower center", ncols=2)
        for text, name in zip(legend.get_texts(), found, strict=True):
            text.set_text(visible(name, 16))
        return as_svg(axes, "Share of faults detected within a number of steps. runs.csv has each delay.")


def naming_curves(medians: Mapping[str, Mapping[float, float]], steps: str = "corrupted steps") -> Markup:
    """Plots each line's median steps before a device is named, against the share of wrong calls."""
    with canvas(NARROW, 2.3 + 0.17 * len(medians)) as axes:
        lines = []
        for own, (colour, dashes) in zip(medians.values(), itertools.cycle(_LINES)):
            # A logarithmic axis has no zero.
            points = {rate: max(value, 1) for rate, value in own.items() if math.isfinite(value)}
            lines += axes.plot(
                [*points], [*points.values()], "o", color=colour, linestyle=dashes, markersize=3
            )
        axes.set(
            xscale="log", yscale="log", xlabel="share of calls that are wrong", ylabel=f"{steps}, median"
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_locator(NullLocator())
        axes.grid()
        legend = axes.figure.legend(lines, ["x"] * len(lines), loc="outside lower center")
        for text, name in zip(legend.get_texts(), medians, strict=True):
            text.set_text(visible(name, 44))
        rows = (
            f"{name}: {', '.join(f'{v:g} at {r:g}' for r, v in own.items())}" for name, own in medians.items()
        )
        return as_svg(axes, f"Median {steps} before a device is named. {'; '.join(rows)}.")


def _points(run: Run | None, name: str) -> Points:
    if run is None:
        return []
    steps = enumerate(getattr(run.curves, name), run.curves.first_step)
    return [(step, value) for step, value in steps if value is not None]


def against_twin(run: Run, twin: Run | None) -> list[Markup]:
    """Returns a plot of each of the run's curves beside its twin's, and one of the gap in the loss."""
    svgs = []
    for name, title in _CURVES.items():
        expected = _points(twin, name)
        own = [point for point in expected if point[0] < run.curves.first_step] + _points(run, name)
        svgs.append(_curve(title, own, expected, run.first_strike))
        if name == "loss":
            # A gap that matters can be far smaller than the fall of the loss.
            clean = dict(expected)
            gaps = [(step, value - clean[step]) for step, value in own if step in clean]
            svgs.append(_curve("Loss less the twin's", gaps, [(s, 0.0) for s in clean], run.first_strike))
    return svgs


def _curve(title: str, own: Points, expected: Points, first_strike: int | None) -> Markup:
    own, expected = thinned(own), thinned(expected)
    values = [value for _, value in own + expected if not math.isnan(value)]
    with canvas(2.3, 1.7) as axes:
        if values and 0 < 100 * min(values) < max(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(numticks=5))
            axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        for points, colour, width in ((expected, PALE, 3.0), (own, BLUE, 1.1)):
            if points:
                axes.plot(*zip(*points, strict=True), color=colour, linewidth=width)
        if broken := [step for step, value in own if math.isnan(value)]:
            top = axes.get_xaxis_transform()
            axes.plot(broken, [0.96] * len(broken), "x", color=RED, markersize=5, transform=top)
        if first_strike is not None:
            axes.axvline(first_strike, color=ORANGE, linestyle="--", linewidth=1, zorder=1)
        if not own:
            axes.text(0.5, 0.5, "not measured", ha="center", color=GREY, transform=axes.transAxes)
        axes.figure.suptitle(title, fontsize=9)
        axes.set_xlabel("step", labelpad=1)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        ends = [f"{points[-1][1]:.4g}" if points else "nothing" for points in (own, expected)]
        return as_svg(axes, f"{title} by step. The run ends at {ends[0]}, and its twin at {ends[1]}.")
