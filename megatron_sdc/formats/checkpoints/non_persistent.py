"""What a save folder says of the run's non-persistent checkpoints, which may lie elsewhere."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.formats.checkpoints.records import SCHEMA, CheckpointRecord
from megatron_sdc.formats.io import UnreadableError, read_record, write_record

NOTE = "sdc_non_persistent.json"
LATEST_RECORD = "sdc_non_persistent_record.json"
DEFAULT_FOLDER = "non_persistent"


@dataclass(frozen=True)
class NonPersistent:
    folder: str = DEFAULT_FOLDER
    """Of those of the type `global`, seen from the save folder. It is empty if the run has none."""
    local_step: int = 0
    """Of the latest of the type `local`, which lies on the nodes."""
    problem: str = ""
    """Why the note cannot be read. The other fields are then guesses."""

    @staticmethod
    def read(save_folder: Path) -> "NonPersistent":
        if not (save_folder / NOTE).exists():
            return NonPersistent()
        try:
            found = read_record(save_folder / NOTE, SCHEMA, {"folder": (str,), "local_step": (int,)})
        except UnreadableError as error:
            latest = latest_record(save_folder)
            return NonPersistent(local_step=latest.step if latest else 0, problem=str(error))
        return NonPersistent(found["folder"], found["local_step"])

    def write(self, save_folder: Path) -> None:
        write_record(save_folder / NOTE, SCHEMA, {"folder": self.folder, "local_step": self.local_step})


def latest_record(save_folder: Path) -> CheckpointRecord | None:
    """That of the non-persistent checkpoint whose save began last."""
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
