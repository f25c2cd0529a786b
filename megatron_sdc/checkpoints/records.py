"""The record inside each checkpoint, and the ledger beside them all. docs/checkpoints.md describes both."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_sdc.files import write_atomically
from megatron_sdc.records import UnreadableError, read_record, write_record

SCHEMA = 1
RECORD = "sdc_record.json"
LEDGER = "sdc_ledger.json"
SUSPECT, DAMAGED = "suspect", "damaged"


@dataclass(frozen=True, kw_only=True)
class Record:
    step: int
    key: int
    fingerprints: dict[str, int]
    """By a digest of what each covers, so that a job in another layout finds none to compare."""
    files: dict[str, int]
    """The size of each of the checkpoint's data files."""
    last_passes: dict[str, int | None]
    doubt_from: int
    """A lasting fault that is found later may reach back to this step."""
    devices: list[str]
    update_guard: dict[str, Any]
    caveat: str
    """Why the checkpoint is not vouched for, if it is not."""
    is_rescue: bool

    def write(self, checkpoint: Path) -> None:
        write_record(checkpoint / RECORD, SCHEMA, asdict(self))

    @staticmethod
    def read(checkpoint: Path) -> "Record":
        found = read_record(checkpoint / RECORD, SCHEMA, _RECORD_FIELDS)
        return Record(**{name: found[name] for name in _RECORD_FIELDS})


# The type of each field, and the types of what it holds.
_RECORD_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("step", "key", "doubt_from"), (int,)),
    **dict.fromkeys(("fingerprints", "files"), (dict, int)),
    "last_passes": (dict, int, type(None)),
    "devices": (list, str),
    "update_guard": (dict,),
    "caveat": (str,),
    "is_rescue": (bool,),
}


@dataclass(frozen=True)
class Mark:
    status: str
    reason: str
    allows_fresh_start: bool = False
    """The doubt reaches back to the first step of a run that loaded nothing."""


def read_marks(folder: Path) -> dict[int, Mark]:
    if not (folder / LEDGER).exists():
        return {}
    try:
        rows = read_record(folder / LEDGER, SCHEMA)["marks"].items()
        marks = {
            int(step): Mark(row["status"], str(row["reason"]), row.get("allows_fresh_start") is True)
            for step, row in rows
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UnreadableError(f"{LEDGER} has no valid 'marks'") from None
    if any(mark.status not in (SUSPECT, DAMAGED) for mark in marks.values()):
        raise UnreadableError(f"{LEDGER} has a mark that is neither {SUSPECT!r} nor {DAMAGED!r}")
    return marks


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
        write_record(
            folder / LEDGER, SCHEMA, {"marks": {step: asdict(marks[step]) for step in sorted(marks)}}
        )
