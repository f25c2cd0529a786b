"""Marks on checkpoints that must not be loaded: inside each, and in a list. See docs/checkpoints.md."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_sdc.formats.checkpoints.records import RECORD, SCHEMA, CheckpointRecord
from megatron_sdc.formats.io import UnreadableError, read_record, write_atomically, write_record

LEDGER = "sdc_ledger.json"
MARK = "sdc_mark.json"
SPARED = "sdc_spared.json"
SUSPECT, DAMAGED = "suspect", "damaged"


@dataclass(frozen=True)
class Mark:
    status: str
    reason: str
    allows_fresh_start: bool = False
    """The doubt reaches back to the first step, and a launch without them starts the run again."""


def read_mark(checkpoint: Path) -> Mark | None:
    """A mark counts even if it cannot be read."""
    try:
        (checkpoint / MARK).lstat()
    except OSError:
        return None
    try:
        return _parsed(read_record(checkpoint / MARK, SCHEMA), MARK)
    except UnreadableError:
        return Mark(SUSPECT, f"it is marked, and its {MARK} does not say why")


def write_mark(checkpoint: Path, mark: Mark) -> None:
    try:
        write_record(checkpoint / MARK, SCHEMA, asdict(mark))
    except OSError:
        # A full disk still takes a rename.
        if not (checkpoint / MARK).exists():
            (checkpoint / RECORD).rename(checkpoint / MARK)


def restore_renamed_record(checkpoint: Path) -> None:
    """Before a mark is replaced or removed, since it may be the record under another name."""
    with contextlib.suppress(UnreadableError):
        if not (checkpoint / RECORD).exists():
            CheckpointRecord.read(checkpoint, MARK).write(checkpoint)


def spared_for(checkpoint: Path) -> set[str]:
    """The devices whose fault a stop has dated to after this checkpoint."""
    try:
        return set(read_record(checkpoint / SPARED, SCHEMA, {"devices": (list, str)})["devices"])
    except UnreadableError:
        return set()


def note_spared(checkpoint: Path, devices: Iterable[str]) -> None:
    write_record(checkpoint / SPARED, SCHEMA, {"devices": sorted({*spared_for(checkpoint), *devices})})


def read_marks(folder: Path) -> dict[int, Mark]:
    if not (folder / LEDGER).exists():
        return {}
    try:
        rows = read_record(folder / LEDGER, SCHEMA)["marks"].items()
        return {int(step): _parsed(row, LEDGER) for step, row in rows}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UnreadableError(f"{LEDGER} has no valid 'marks'") from None


def change_marks(folder: Path, *, add: Mapping[int, Mark], remove: Iterable[int] = ()) -> None:
    """In one write, so that a job that is killed has marked all of them or none."""
    try:
        before = read_marks(folder)
    except UnreadableError:
        if not add:
            return
        before = {}
        write_atomically(folder / f"{LEDGER}.unreadable", (folder / LEDGER).read_bytes())
    marks = {step: mark for step, mark in before.items() if step not in set(remove)} | dict(add)
    if marks != before:
        folder.mkdir(parents=True, exist_ok=True)
        write_record(
            folder / LEDGER, SCHEMA, {"marks": {step: asdict(marks[step]) for step in sorted(marks)}}
        )


def _parsed(row: Mapping[str, Any], file: str) -> Mark:
    if row.get("status") not in (SUSPECT, DAMAGED) or "reason" not in row:
        raise UnreadableError(f"{file} has a mark that is neither {SUSPECT!r} nor {DAMAGED!r}")
    return Mark(row["status"], str(row["reason"]), row.get("allows_fresh_start") is True)
