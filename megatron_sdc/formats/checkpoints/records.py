"""The record inside each checkpoint. docs/checkpoints.md describes it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megatron_sdc.formats.io import UnreadableError, is_a, read_record, write_record

SCHEMA = 1
RECORD = "sdc_record.json"


class Contents(NamedTuple):
    """Of the items in a distributed checkpoint's files."""

    items: int
    fingerprint: int


@dataclass(frozen=True, kw_only=True)
class CheckpointRecord:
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
    contents: list[int] = field(default_factory=list)
    objects: list[int] = field(default_factory=list)
    """Like `contents`, of the items that are no tensors: RNG, counters and FP8 scales."""
    origin: str = ""
    """That it descends from a load which could not be verified, if it does."""
    is_drill: bool = False

    def saved_contents(self, *, only_objects: bool = False) -> Contents | None:
        values = self.objects if only_objects else self.contents
        return Contents(*values) if len(values) == len(Contents._fields) else None

    def write(self, checkpoint: Path, name: str = RECORD) -> None:
        write_record(checkpoint / name, SCHEMA, asdict(self))

    @staticmethod
    def read(checkpoint: Path, name: str = RECORD) -> "CheckpointRecord":
        found = read_record(checkpoint / name, SCHEMA, _RECORD_FIELDS)
        given = {key: kind for key, kind in _OPTIONAL_FIELDS.items() if key in found}
        for key, kind in given.items():
            if not is_a(found[key], *kind):
                raise UnreadableError(f"{name} has no valid {key!r}")
        return CheckpointRecord(**{key: found[key] for key in (*_RECORD_FIELDS, *given)})


def inherited_caveat(checkpoint: Path, name: str = RECORD) -> str:
    """Returns the caveat of all that descends from a checkpoint. A damaged record may have held one."""
    try:
        return CheckpointRecord.read(checkpoint, name).caveat
    except UnreadableError as error:
        return f"it descends from a checkpoint whose {error}" if (checkpoint / name).exists() else ""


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
_OPTIONAL_FIELDS: dict[str, tuple[type, ...]] = {
    "contents": (list, int),
    "objects": (list, int),
    "origin": (str,),
    "is_drill": (bool,),
}
