"""Renders a report's HTML and CSV files. Text from users is never taken for markup or a formula."""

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
from megatron_sdc.formats.io import now, printable

PAGE_FILE = "report.html"
_MOST_CHARACTERS = 1000
_MOST_LISTED = 8


@dataclass(frozen=True)
class Report:
    folder: Path
    """The folder that the report is about."""
    files: dict[str, bytes]
    lines: list[str]
    """The summary that is printed to the terminal."""


def visible(text: str, most: int = _MOST_CHARACTERS) -> str:
    """Returns the text cut to `most` characters, and with its control characters escaped."""
    if len(text) > most:
        # Names that differ usually do so at one of their ends.
        text = f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
    return printable(text)


def listed(items: Sequence[object]) -> str:
    text = ", ".join(map(str, items[:_MOST_LISTED]))
    if len(items) > _MOST_LISTED:
        text += f" and {len(items) - _MOST_LISTED} more"
    return text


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
    text = printable(value)
    # A spreadsheet would run it as a formula, even in quotes.
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text


def as_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in rows)
    # Without a byte order mark, Excel does not take the file for UTF-8.
    return text.getvalue().encode("utf-8-sig")
