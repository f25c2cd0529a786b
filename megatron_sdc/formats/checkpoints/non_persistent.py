"""What a save folder says of the run's non-persistent checkpoints, which may lie elsewhere."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.formats.checkpoints.records import SCHEMA, CheckpointRecord
from megatron_sdc.formats.io import UnreadableError, read_record, to_json, write_record

NOTE = "sdc_non_persistent.json"
LATEST_RECORD = "sdc_non_persistent_record.json"
DEFAULT_FOLDER = "non_persistent"


@dataclass(frozen=True)
class _Note:
    """The fields that are stored in sdc_non_persistent.json."""

    folder: str = DEFAULT_FOLDER
    """Where the `global` checkpoints are, seen from the save folder. It is empty if the run has none."""
    local_step: int = 0
    """The step of the latest `local` checkpoint, which is stored on the nodes."""


@dataclass(frozen=True)
class NonPersistent(_Note):
    problem: str = ""
    """Why the note cannot be read, or an empty string. With a problem, the other fields are guesses."""

    @staticmethod
    def read(save_folder: Path) -> "NonPersistent":
        if not (save_folder / NOTE).exists():
            return NonPersistent()
        try:
            note = read_record(save_folder / NOTE, SCHEMA, _Note, require_all=True)
        except UnreadableError as error:
            latest = latest_record(save_folder)
            return NonPersistent(local_step=latest.step if latest else 0, problem=str(error))
        return NonPersistent(note.folder, note.local_step)

    def write(self, save_folder: Path) -> None:
        write_record(save_folder / NOTE, SCHEMA, to_json(_Note(self.folder, self.local_step)))


def latest_record(save_folder: Path) -> CheckpointRecord | None:
    """Returns the record of the non-persistent checkpoint whose save began last, if it can be read."""
    try:
        return CheckpointRecord.read(save_folder, LATEST_RECORD)
    except UnreadableError:
        return None


def set_aside_local(rank_folder: Path, is_suspect: Callable[[int], bool]) -> None:
    """Renames one rank's local checkpoints, so that no launch loads them and a later save deletes them.

    The names are those of NVIDIA's Resiliency Extension. It raises OSError if one cannot be renamed.
    """
    for path in rank_folder.glob("iter_[0-9]*_local.pt"):
        # The extension deletes older ones in a thread.
        with contextlib.suppress(FileNotFoundError):
            if is_suspect(int(path.name.split("_")[1])):
                path.rename(path.with_suffix(".suspect.pt"))
