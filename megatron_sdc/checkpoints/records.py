"""The record inside each checkpoint, and the ledger beside them all. docs/checkpoints.md describes both."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatron_sdc.files import write_atomically

SCHEMA = 1
RECORD = "sdc_record.json"
LEDGER = "sdc_ledger.json"
SUSPECT, DAMAGED = "suspect", "damaged"
_MOST_BYTES = 256 << 20


class UnreadableError(Exception):
    """The message names the file and what is wrong with it."""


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
        _write(checkpoint / RECORD, asdict(self))

    @staticmethod
    def read(checkpoint: Path) -> "Record":
        found = _read(checkpoint / RECORD)
        for name, kind in _RECORD_FIELDS.items():
            if not _is_a(found.get(name), *kind):
                raise UnreadableError(f"{RECORD} has no valid {name!r}")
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
        rows = _read(folder / LEDGER)["marks"].items()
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
        _write(folder / LEDGER, {"marks": {step: asdict(marks[step]) for step in sorted(marks)}})


def _is_a(value: Any, kind: type, *contents: type) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return type(value) is kind and (not contents or all(type(item) in contents for item in items))


def _write(path: Path, fields: Mapping[str, Any]) -> None:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    write_atomically(path, json.dumps({"schema": SCHEMA, "time": time, **fields}, indent=1).encode() + b"\n")


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise UnreadableError(f"it has no {path.name}") from None
    except OSError as error:
        raise UnreadableError(f"{path.name} cannot be read: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise UnreadableError(f"{path.name} is larger than {_MOST_BYTES >> 20} MiB")
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        raise UnreadableError(f"{path.name} is cut short or is not JSON") from None
    if not isinstance(found, dict) or "schema" not in found:
        raise UnreadableError(f"{path.name} has no 'schema'")
    if found["schema"] != SCHEMA:
        raise UnreadableError(f"{path.name} has schema {found['schema']!r}, and this release reads {SCHEMA}")
    return found
