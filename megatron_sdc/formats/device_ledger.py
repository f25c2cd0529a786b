"""The ledger of devices' strikes and quarantines, which lasts across jobs.

Each entry is a file of its own that never changes. So jobs need no locks, which shared storage may lack.
"""

import contextlib
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import (
    Lenient,
    Timestamp,
    UnreadableError,
    parse,
    read_json,
    to_json,
    write_record,
)
from megatron_sdc.python310 import UTC

SCHEMA = 1
STRIKE, QUARANTINE = "strike", "quarantine"
STRIKES_LAST = timedelta(days=30)
_CLEARED = "cleared"


@dataclass(frozen=True, kw_only=True)
class Entry:
    kind: str
    """`STRIKE` or `QUARANTINE`."""
    device: str
    """The GPU's UUID. A device without one is `NODE/cpu:N`."""
    node: str
    """The name that the device's node had when the entry was made."""
    training: str
    """The job's `--sdc-dir`. Steps can be compared only between entries that share it."""
    step: int
    last_pass: int
    reason: str
    is_drill: Annotated[bool, Lenient()] = False
    """Whether the job that made the entry injected faults."""
    tensor: Annotated[str, Lenient()] = ""
    """For a strike, the first tensor that was wrong."""


@dataclass(frozen=True)
class StoredEntry:
    entry: Entry
    time: datetime
    path: Path


class DeviceLedger:
    """The entries that a folder holds when this is created. A missing folder is an empty ledger."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.filed: list[StoredEntry] = []
        """The entries, oldest first. Strikes that have lapsed are left out."""
        self.problems: list[str] = []
        """A message for each entry that cannot be read."""
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208
        except FileNotFoundError:
            names = []
        except OSError as error:
            raise SDCError(f"cannot read the ledger {str(folder)!r}: {error.strerror}") from error
        for path in (folder / name for name in names if name.endswith(".json") and name[0] != "."):
            try:
                self._read(path)
            except UnreadableError as error:
                # Someone may have cleared it just now.
                if path.exists():
                    self.problems.append(str(error))
        self.filed.sort(key=lambda filed: filed.time)

    def entries(self, kind: str) -> list[Entry]:
        return [filed.entry for filed in self.filed if filed.entry.kind == kind]

    def quarantined_nodes(self) -> list[str]:
        """Returns the nodes on which the quarantined devices were seen last."""
        return sorted(set({entry.device: entry.node for entry in self.entries(QUARANTINE)}.values()))

    def clear(self, chosen: Iterable[StoredEntry]) -> None:
        """Moves the entries to a folder inside the ledger, so that a mistake can be undone."""
        for filed in list(chosen):
            (self.folder / _CLEARED).mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                filed.path.rename(self.folder / _CLEARED / filed.path.name)
            self.filed.remove(filed)

    def _read(self, path: Path) -> None:
        fields = read_json(path, SCHEMA)
        entry = parse(Entry, fields, path.name)
        try:
            time = datetime.fromisoformat(parse(Timestamp, fields, path.name).time).astimezone(UTC)
        except (ValueError, OverflowError):
            raise UnreadableError(f"{path.name} has no valid 'time'") from None
        if entry.kind not in (STRIKE, QUARANTINE):
            raise UnreadableError(f"{path.name} is neither a {STRIKE} nor a {QUARANTINE}")
        if entry.kind == QUARANTINE or datetime.now(UTC) - time < STRIKES_LAST:
            self.filed.append(StoredEntry(entry, time, path))


def add_entry(folder: Path, entry: Entry) -> None:
    """Adds an entry to the ledger in `folder`, or raises OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{entry.kind}-{uuid.uuid4().hex[:12]}.json"
    write_record(folder / name, SCHEMA, to_json(entry))
