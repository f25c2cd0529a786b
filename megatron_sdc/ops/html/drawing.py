"""Matplotlib figures as inline SVG."""

import contextlib
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from megatron_sdc.ops.html.output import visible

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
BLUE, SKY, GREEN, YELLOW = "#0072b2", "#56b4e9", "#009e73", "#f0e442"
ORANGE, RED, PINK = "#e69f00", "#d55e00", "#cc79a7"
BLACK, GREY, PALE = "#1b1f24", "#6a737d", "#d5d9de"
# These widths are in inches. Text in a narrow figure can still be read on a phone.
WIDE, NARROW = 10.0, 3.4
MOST_POINTS = 300
# This is beyond every float32. Matplotlib's own arithmetic overflows near the ends of float64.
_LARGEST = 1e39
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef0",
    "legend.frameon": False,
}

type Points = list[tuple[int, float]]


def thinned(points: Points) -> Points:
    """Keeps the extremes of each stretch, so that no spike is lost, and one NaN or Inf as a NaN."""
    kept = []
    for stretch in itertools.batched(points, max(1, math.ceil(3 * len(points) / MOST_POINTS))):
        finite = sorted((min(max(v, -_LARGEST), _LARGEST), step) for step, v in stretch if math.isfinite(v))
        own = {step: value for value, step in finite[:1] + finite[-1:]}
        own |= dict.fromkeys([step for step, value in stretch if not math.isfinite(value)][:1], math.nan)
        kept += sorted(own.items())
    return kept


@contextlib.contextmanager
def canvas(width: float, height: float) -> Iterator[Axes]:
    """Yields a new figure's axes. Draw and call `as_svg` inside this context, which sets the style."""
    # The user's matplotlibrc is ignored, since it might turn on TeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), layout="constrained").subplots()


def as_svg(axes: Axes, description: str) -> Markup:
    """Returns the figure as inline SVG. `description` is for those who cannot see it."""
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Matplotlib has escaped every "<" in a label, so these find only its own tags.
    opening = re.search(r'<svg [^>]*(viewBox="[^"]*")[^>]*>', text.getvalue())
    assert opening
    body = re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[opening.end() :])
    body = re.sub(r">\s+<", "><", body)
    label = Markup('role="img" aria-label="{}"').format(visible(description))
    return Markup(f"<svg {label} {opening[1]}>{body}")
