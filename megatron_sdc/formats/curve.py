"""curve.jsonl: each step's loss and gradient norm, for the report. A line holds a few seconds' steps."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megatron_sdc.formats.events import read_event_lines
from megatron_sdc.formats.io import FieldError, append_line, parse, to_json

SCHEMA = 1
CURVE_FILE = "curve.jsonl"


@dataclass(kw_only=True)
class Stretch:
    """Some steps of one launch. The first three lists are equally long."""

    run: str
    steps: list[int] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)
    gradient_norms: list[float | None] = field(default_factory=list)
    step_seconds: float = 0.0
    """The time of the fastest of these steps."""
    saves: list[int] = field(default_factory=list)
    """The steps at which the trainer has saved since the last line. A rescue is not among them."""


def append_stretch(folder: Path, stretch: Stretch) -> None:
    append_line(folder / CURVE_FILE, json.dumps({"schema": SCHEMA, **to_json(stretch)}).encode())


def read_stretches(folder: Path) -> Iterator[Stretch]:
    """Yields the lines that are whole. Raises OSError if the file exists and cannot be read."""
    if not (folder / CURVE_FILE).exists():
        return
    for line in read_event_lines(folder / CURVE_FILE):
        if line.fields and line.fields.get("schema") == SCHEMA:
            try:
                stretch = parse(Stretch, line.fields, CURVE_FILE)
            except FieldError:
                continue
            if len(stretch.steps) == len(stretch.losses) == len(stretch.gradient_norms):
                yield stretch
