"""sdc_record.json: what a job knew about a checkpoint when it saved it, stored inside that checkpoint."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megatron_sdc.formats.io import UnreadableError, read_record, to_json, write_record

SCHEMA = 1
RECORD = "sdc_record.json"
CAVEAT = "sdc_caveat.json"


class Contents(NamedTuple):
    """The number of items in a distributed checkpoint's files, and a fingerprint over them."""

    items: int
    fingerprint: int


@dataclass(frozen=True, kw_only=True)
class CheckpointRecord:
    step: int
    key: int
    fingerprints: dict[str, int]
    """Each fingerprint is keyed by a digest of what it covers, so another layout finds none to compare."""
    files: dict[str, int]
    """The size of each of the checkpoint's data files."""
    last_passes: dict[str, int | None]
    doubt_from: int
    """A lasting fault that is found later may reach back to this step."""
    devices: list[str]
    update_guard: dict[str, Any]
    caveat: str
    """Why the checkpoint is unverified. It is empty for a safe one."""
    is_rescue: bool
    contents: list[int] = field(default_factory=list)
    """The two numbers of `Contents`, or none if they were not measured."""
    objects: list[int] = field(default_factory=list)
    """The `Contents` of only those items that are no tensors: RNG, counters and FP8 scales."""
    origin: str = ""
    """A note that the checkpoint descends from a load that could not be verified, or an empty string."""
    is_drill: bool = False
    submission: str = ""
    """What the job that saved it shares with a supervisor's restarts of it, or an empty string."""

    def saved_contents(self, *, only_objects: bool = False) -> Contents | None:
        values = self.objects if only_objects else self.contents
        return Contents(*values) if len(values) == len(Contents._fields) else None

    def write(self, checkpoint: Path, name: str = RECORD) -> None:
        write_record(checkpoint / name, SCHEMA, to_json(self))

    @staticmethod
    def read(checkpoint: Path, name: str = RECORD) -> "CheckpointRecord":
        """Returns the checkpoint's record, or raises UnreadableError if it is missing or damaged."""
        return read_record(checkpoint / name, SCHEMA, CheckpointRecord)


@dataclass(frozen=True)
class _Caveat:
    caveat: str


def write_caveat(checkpoint: Path, caveat: str) -> None:
    """Stores the caveat of a checkpoint that has no usable record to hold it."""
    write_record(checkpoint / CAVEAT, SCHEMA, to_json(_Caveat(caveat)))


def inherited_caveat(checkpoint: Path, name: str = RECORD) -> str:
    """Returns the caveat of all that descends from a checkpoint. A damaged record may have held one."""
    try:
        if os.path.lexists(checkpoint / CAVEAT):
            return read_record(checkpoint / CAVEAT, SCHEMA, _Caveat).caveat
        return CheckpointRecord.read(checkpoint, name).caveat
    except UnreadableError as error:
        is_there = any(os.path.lexists(checkpoint / own) for own in (CAVEAT, name))
        return f"it descends from a checkpoint whose {error}" if is_there else ""
