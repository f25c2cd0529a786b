"""Marks on checkpoints that must not be loaded. Each is stored inside its checkpoint, and in a list."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from megatron_sdc.formats.checkpoints.records import RECORD, SCHEMA, CheckpointRecord
from megatron_sdc.formats.io import (
    FieldError,
    Lenient,
    OneOf,
    UnreadableError,
    read_record,
    to_json,
    write_atomically,
    write_record,
)

# Despite its name, this file has nothing to do with the ledger of devices.
MARK_LIST = "sdc_ledger.json"
MARK = "sdc_mark.json"
SPARED = "sdc_spared.json"
SUSPECT, DAMAGED = "suspect", "damaged"


@dataclass(frozen=True)
class Mark:
    status: Annotated[str, OneOf((SUSPECT, DAMAGED))]
    reason: Annotated[str, Lenient()]
    allows_fresh_start: Annotated[bool, Lenient()] = False
    """Whether the doubt reaches the first step, so a launch with no usable checkpoint starts afresh."""


@dataclass(frozen=True)
class _MarkList:
    marks: dict[int, Mark]
    """The mark of each marked step."""


@dataclass(frozen=True)
class _Spared:
    devices: list[str]


def read_mark(checkpoint: Path) -> Mark | None:
    """Returns the mark inside a checkpoint, or None. A mark that cannot be read counts as `suspect`."""
    try:
        (checkpoint / MARK).lstat()
    except OSError:
        return None
    try:
        return read_record(checkpoint / MARK, SCHEMA, Mark)
    except UnreadableError:
        return Mark(SUSPECT, f"it is marked, and its {MARK} does not say why")


def write_mark(checkpoint: Path, mark: Mark) -> None:
    try:
        write_record(checkpoint / MARK, SCHEMA, to_json(mark))
    except OSError:
        # A full disk still takes a rename, and a mark that cannot be read counts too.
        if not (checkpoint / MARK).exists():
            (checkpoint / RECORD).rename(checkpoint / MARK)


def restore_renamed_record(checkpoint: Path) -> None:
    """Restores a record that `write_mark` renamed. Call it before a mark is replaced or removed."""
    with contextlib.suppress(UnreadableError):
        if not (checkpoint / RECORD).exists():
            CheckpointRecord.read(checkpoint, MARK).write(checkpoint)


def spared_for(checkpoint: Path) -> set[str]:
    """Returns the devices whose fault a stop has dated to after this checkpoint."""
    try:
        return set(read_record(checkpoint / SPARED, SCHEMA, _Spared).devices)
    except UnreadableError:
        return set()


def note_spared(checkpoint: Path, devices: Iterable[str]) -> None:
    """Adds these devices to those that `spared_for` returns."""
    spared = _Spared(sorted({*spared_for(checkpoint), *devices}))
    write_record(checkpoint / SPARED, SCHEMA, to_json(spared))


def read_marks(folder: Path) -> dict[int, Mark]:
    """Returns the marks in the folder's list, by step. A damaged list raises UnreadableError."""
    if not (folder / MARK_LIST).exists():
        return {}
    try:
        return read_record(folder / MARK_LIST, SCHEMA, _MarkList).marks
    except FieldError as error:
        if error.path == ("marks",):
            raise
        raise UnreadableError(f"{MARK_LIST} has a mark that is neither {SUSPECT!r} nor {DAMAGED!r}") from None


def change_marks(folder: Path, *, add: Mapping[int, Mark], remove: Iterable[int] = ()) -> None:
    """Changes the folder's list in one write, so that a job that is killed has made all changes or none."""
    try:
        before = read_marks(folder)
    except UnreadableError:
        if not add:
            return
        before = {}
        write_atomically(folder / f"{MARK_LIST}.unreadable", (folder / MARK_LIST).read_bytes())
    marks = {step: mark for step, mark in before.items() if step not in set(remove)} | dict(add)
    if marks != before:
        folder.mkdir(parents=True, exist_ok=True)
        write_record(folder / MARK_LIST, SCHEMA, to_json(_MarkList(dict(sorted(marks.items())))))
