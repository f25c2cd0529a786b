"""The ledger of devices' strikes and quarantines, which lasts across jobs. docs/ledger.md describes it.

Each entry is a file of its own that never changes. So jobs need no locks, which shared storage may lack.
"""

import contextlib
import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import UnreadableError, read_record, write_record

SCHEMA = 1
STRIKE, QUARANTINE = "strike", "quarantine"
STRIKES_LAST = timedelta(days=30)
_CLEARED = "cleared"
_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("kind", "device", "node", "training", "reason"), (str,)),
    **dict.fromkeys(("step", "last_pass"), (int,)),
}


@dataclass(frozen=True, kw_only=True)
class Entry:
    kind: str
    device: str
    """The GPU's UUID. A device without one is `NODE/cpu:N`."""
    node: str
    """The name that its node had then."""
    training: str
    """The job's `--sdc-dir`. Steps mean the same only within one."""
    step: int
    last_pass: int
    reason: str
    is_drill: bool = False
    """From a job that injected faults."""


@dataclass(frozen=True)
class Filed:
    entry: Entry
    time: datetime
    path: Path


class DeviceLedger:
    """As its folder is when this is created. A folder that does not exist is an empty ledger."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.filed: list[Filed] = []
        """Oldest first, without strikes that have lapsed."""
        self.problems: list[str] = []
        """One for each entry that cannot be read."""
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
                self.problems += [str(error)] * path.exists()
        self.filed.sort(key=lambda filed: filed.time)

    def entries(self, kind: str) -> list[Entry]:
        return [filed.entry for filed in self.filed if filed.entry.kind == kind]

    def quarantined_nodes(self) -> list[str]:
        """Where each quarantined device was seen last."""
        return sorted(set({entry.device: entry.node for entry in self.entries(QUARANTINE)}.values()))

    def clear(self, chosen: Iterable[Filed]) -> None:
        """The entries move to a folder inside the ledger, so a mistake can be undone."""
        for filed in list(chosen):
            (self.folder / _CLEARED).mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                filed.path.rename(self.folder / _CLEARED / filed.path.name)
            self.filed.remove(filed)

    def _read(self, path: Path) -> None:
        found = read_record(path, SCHEMA, _FIELDS | {"time": (str,)})
        try:
            time = datetime.fromisoformat(found["time"]).astimezone(UTC)
        except (ValueError, OverflowError):
            raise UnreadableError(f"{path.name} has no valid 'time'") from None
        if found["kind"] not in (STRIKE, QUARANTINE):
            raise UnreadableError(f"{path.name} is neither a {STRIKE} nor a {QUARANTINE}")
        if found["kind"] == QUARANTINE or datetime.now(UTC) - time < STRIKES_LAST:
            entry = Entry(**{name: found[name] for name in _FIELDS}, is_drill=found.get("is_drill") is True)
            self.filed.append(Filed(entry, time, path))


def add_entry(folder: Path, entry: Entry) -> None:
    """Raises OSError if it cannot."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{entry.kind}-{uuid.uuid4().hex[:12]}.json"
    write_record(folder / name, SCHEMA, asdict(entry))
