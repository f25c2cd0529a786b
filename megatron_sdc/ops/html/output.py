"""The files of a report. Text from users stays text in each."""

import codecs
import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from megatron_sdc import __version__
from megatron_sdc.core.startup_block import count
from megatron_sdc.formats.io import now

PAGE_FILE = "report.html"
_MOST_CHARACTERS = 1000
_MOST_LISTED = 8


@dataclass(frozen=True)
class Report:
    folder: Path
    """The one that it is about."""
    files: dict[str, bytes]
    lines: list[str]
    """For the terminal."""


def visible(text: str, most: int = _MOST_CHARACTERS) -> str:
    """Control characters are spelled out: they could hide or reorder the text around them."""
    if len(text) > most:
        # Names that differ usually do so at one of their ends.
        text = f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(items: Sequence[object]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(map(str, items[:_MOST_LISTED])) + f" and {more} more" * (more > 0)


def _shown(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def as_html(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"listed": listed, "minute": lambda time: time[:16].replace("T", " ")}
    environment.globals["count"] = count
    return environment.get_template(template).render(version=__version__, made=now(), **values).encode()


def _cell(value: object) -> object:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = visible(value, len(value))
    # A spreadsheet would run it as a formula, even in quotes.
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text


def as_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in rows)
    # Without the mark, Excel does not take the file for UTF-8.
    return codecs.BOM_UTF8 + text.getvalue().encode()
