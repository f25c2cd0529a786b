"""The pictures in a run's report: the timeline of its launches, its curves, and the map of nodes."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from megatron_sdc.ops.html import drawing
from megatron_sdc.ops.html.drawing import BLACK, BLUE, GREEN, GREY, ORANGE, PALE, PINK, RED, SKY
from megatron_sdc.ops.html.run_history import History, LoggedIncident

MOST_LAUNCHES = 12
# Marks of one kind that would cover each other are drawn once, which bounds the size of the page.
_MARKS_PER_INCH = 8
_LEFT_INCHES, _RIGHT_INCHES = 0.9, 0.3
# The gravest is drawn last. Shapes differ too, so that colour is never needed.
_VERDICTS = {
    "transient": ("o", ORANGE),
    "transport": (">", SKY),
    "software": ("p", BLUE),
    "reproducible": ("^", PINK),
    "inconclusive": ("D", GREY),
    "checkpoint": ("v", BLACK),
    "hardware": ("X", RED),
    "other": ("*", BLACK),
}
_CHECKPOINTS = {
    "incomplete": ("s", "white"),
    "unverified": ("h", SKY),
    "safe": ("s", GREEN),
    "suspect": ("d", RED),
    "damaged": ("P", BLACK),
}
# A node's standings, from the gravest to the mildest. Each has a sign for its cell, and a meaning.
STANDINGS = {
    "faulty": ("✕", "named as faulty"),
    "candidate": ("?", "a candidate of an inconclusive verdict"),
    "struck": ("!", "one-off faults or strikes"),
    "link": ("↔", "an end of a damaged transfer"),
    "healthy": ("", "nothing found"),
}


def _merged(windows: Iterable[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    """Returns the ranges of steps in order, with those joined that are at most `gap` apart."""
    merged: list[tuple[float, float]] = []
    for start, end in sorted(windows):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _mark(axes: Axes, places: list[tuple[int, int]], gap: float, label: str, look: tuple[str, str]) -> None:
    """Draws a marker at each (step, row). Those within one `gap` of steps share a marker."""
    if apart := {(step // gap, row): (step, row) for step, row in places}:
        style: dict[str, Any] = {"marker": look[0], "mfc": look[1], "mec": BLACK, "mew": 0.5, "ms": 7.5}
        axes.plot(*zip(*apart.values(), strict=True), linestyle="", label=label, **style)


def _extent(history: History, width: float) -> tuple[int, int, float]:
    """Returns the first and the last step that the plots show, and the steps that one mark covers."""
    launches = history.launches[-MOST_LAUNCHES:]
    doubts = (i.suspect_from for i in history.incidents if i.launch >= launches[0].number)
    first = min([*(launch.first_step for launch in launches), *(d for d in doubts if d is not None)]) - 1
    # Of the checkpoints from before the launches, only the newest matters.
    first = max((c.step for c in history.checkpoints if c.step <= first and c.is_usable), default=first)
    last = max([*(launch.last_step for launch in launches), *(c.step for c in history.checkpoints)])
    return first, last, max(last - first, 1) / (width * _MARKS_PER_INCH)


def _label_steps(axes: Axes, first: int, last: int, gap: float, width: float) -> None:
    """Gives the axes the same steps and side margins in each plot, so that they line up. Call it last."""
    axes.set_xlim(first - gap, last + gap)
    axes.xaxis.set_major_locator(MaxNLocator(round(width), integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.grid(axis="x")
    assert isinstance(axes.figure, Figure)
    axes.figure.draw_without_rendering()
    axes.figure.set_layout_engine("none")
    box = axes.get_position()
    axes.set_position((_LEFT_INCHES / width, box.y0, 1 - (_LEFT_INCHES + _RIGHT_INCHES) / width, box.height))


def timeline(history: History, width: float) -> Markup:
    """Draws the run over its steps, with a row for each launch and one for the checkpoints."""
    launches = history.launches[-MOST_LAUNCHES:]
    rows = {launch.number: row for row, launch in enumerate(launches)}
    incidents = [incident for incident in history.incidents if incident.launch in rows]
    windows = [(i.launch, i.suspect_from, i.step) for i in incidents if i.suspect_from is not None]
    first, last, gap = _extent(history, width)
    checkpoints = [checkpoint for checkpoint in history.checkpoints if checkpoint.step >= first]
    labels = [f"launch {number}" for number in rows]
    if checkpoints:
        labels.append("checkpoints")
    verdicts = [i.verdict if i.verdict in _VERDICTS else "other" for i in incidents]
    entries = 1 + bool(windows) + len(set(verdicts)) + len({c.status for c in checkpoints})
    columns = 6 if width == drawing.WIDE else 2
    with drawing.canvas(width, 0.7 + 0.34 * len(labels) + 0.2 * math.ceil(entries / columns)) as axes:
        # Step N is drawn from N - 1 to N, so the checkpoint of step N lies at its end.
        starts = [launch.first_step - 1 for launch in launches]
        lengths = [launch.last_step - start for launch, start in zip(launches, starts, strict=True)]
        axes.barh(list(rows.values()), lengths, 0.3, starts, color=PALE, label="steps run")
        doubts = [
            (row, end - start, start)
            for number, row in rows.items()
            for start, end in _merged(((a - 1, b) for n, a, b in windows if n == number), gap)
        ]
        if doubts:
            at, sizes, lefts = zip(*doubts, strict=True)
            axes.barh(at, sizes, 0.62, lefts, fc=f"{RED}33", ec=RED, lw=0.8, label="in doubt")
        for verdict, look in _VERDICTS.items():
            own = (i for i, kind in zip(incidents, verdicts, strict=True) if kind == verdict)
            _mark(axes, [(i.step, rows[i.launch]) for i in own], gap, verdict, look)
        for status, look in _CHECKPOINTS.items():
            places = [(c.step, len(rows)) for c in checkpoints if c.status == status]
            _mark(axes, places, gap, f"{status} checkpoint", look)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xlabel="step", ylim=(len(labels) - 0.5, -0.5))
        axes.figure.legend(loc="outside lower center", ncols=columns, columnspacing=1.2, handletextpad=0.4)
        _label_steps(axes, first, last, gap, width)
        return drawing.as_svg(
            axes,
            f"Timeline up to step {last}: {len(launches)} launch(es), {len(incidents)} incident(s) and "
            f"{len(checkpoints)} checkpoint(s). The tables below list them.",
        )


def curves(history: History, width: float) -> list[Markup]:
    """Draws the loss and the gradient norm over the timeline's steps, with a line at each incident."""
    launches = history.launches[-MOST_LAUNCHES:]
    first, last, gap = _extent(history, width)
    marks = {i.step // gap: i.step for i in history.incidents if i.launch >= launches[0].number}
    plots = []
    for title, column in (("loss", "losses"), ("gradient norm", "gradient_norms")):
        pairs = (
            (pair for own in launch.curve for pair in zip(own.steps, getattr(own, column), strict=True))
            for launch in launches
        )
        lines = [[(step, y) for step, y in own if y is not None] for own in pairs]
        if not any(lines):
            continue
        with drawing.canvas(width, 1.7) as axes:
            for launch, line in zip(launches, lines, strict=True):
                if points := drawing.thinned(line):
                    color, marker = BLUE if launch.number % 2 else GREEN, "." * (len(points) == 1)
                    axes.plot(*zip(*points, strict=True), lw=1, color=color, marker=marker)
            axes.vlines([*marks.values()], 0, 1, colors=RED, lw=0.6, transform=axes.get_xaxis_transform())
            axes.set(xlabel="step", ylabel=title)
            _label_steps(axes, first, last, gap, width)
            description = f"The {title} by step, with a line for each launch, and a red one at each incident."
            plots.append(drawing.as_svg(axes, description))
    return plots


@dataclass
class Node:
    name: str
    has_left: bool
    """Whether the node is missing from the latest launch."""
    standing: str = "healthy"
    verdicts: Counter[str] = field(default_factory=Counter)
    strikes: int = 0
    last_step: int | None = None

    def raise_to(self, standing: str) -> None:
        self.standing = min(self.standing, standing, key=list(STANDINGS).index)


def _standing(incident: LoggedIncident) -> str:
    if incident.verdict == "inconclusive":
        # Devices that only round differently are not under suspicion.
        return "healthy" if incident.protect_action == "none" else "candidate"
    return "faulty" if incident.verdict == "hardware" else "struck"


def _in_natural_order(node: Node) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", node.name)]


def map_nodes(history: History) -> tuple[list[Node], dict[str, int]]:
    """Returns the run's nodes, and the strikes of devices whose node no event names, as from the ledger."""
    latest = set(history.launches[-1].nodes) if history.launches else set()
    names = {name for launch in history.launches for name in launch.nodes}
    names |= {name for incident in history.incidents for name in (*incident.nodes, *incident.link_nodes)}
    nodes = {name: Node(name, has_left=bool(latest) and name not in latest) for name in names}
    node_of_device: dict[str, str] = {}
    for incident in history.incidents:
        named = dict.fromkeys(incident.link_nodes, "link")
        named |= dict.fromkeys(incident.nodes, _standing(incident))
        for name, standing in named.items():
            nodes[name].raise_to(standing)
            nodes[name].verdicts[incident.verdict] += 1
            nodes[name].last_step = incident.step
        if len(incident.nodes) == 1:
            node_of_device |= dict.fromkeys(incident.devices, incident.nodes[0])
        elif len(incident.nodes) == len(incident.devices):
            node_of_device |= zip(incident.devices, incident.nodes, strict=True)
    unplaced = {}
    strikes_by_device = history.status.figures.strikes if history.status.figures else {}
    for device, strikes in strikes_by_device.items():
        if node := nodes.get(node_of_device.get(device, device.rpartition("/")[0])):
            node.strikes += strikes
            node.raise_to("struck")
        else:
            unplaced[device] = strikes
    return sorted(nodes.values(), key=_in_natural_order), unplaced
