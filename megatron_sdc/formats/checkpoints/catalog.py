"""The checkpoints in one of Megatron's save folders, each with what is known about it."""

import contextlib
import hashlib
import os
import re
import time
import zipfile
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_sdc.formats.checkpoints import marks
from megatron_sdc.formats.checkpoints.marks import Mark
from megatron_sdc.formats.checkpoints.non_persistent import LATEST_RECORD, NonPersistent, latest_record
from megatron_sdc.formats.checkpoints.records import RECORD, CheckpointRecord, write_caveat
from megatron_sdc.formats.io import UnreadableError, write_atomically
from megatron_sdc.python310 import StrEnum

# Megatron's own files. Since 0.21 it reads the second, if that exists, and not the first.
LATEST_STEP = "latest_checkpointed_iteration.txt"
LATEST_STATE = "latest_train_state.pt"
STATE = "train_state.pt"
# Megatron ends with an error on this step. With no tracker at all, it would train from scratch.
_NO_STEP = -1
SET_ASIDE = "sdc_set_aside"
HELD_BACK = "sdc_held_back"
# This ends the name of a checkpoint that was the only usable one when it was set aside.
_ONLY = "-only"


class Status(StrEnum):
    SAFE = "safe"
    UNVERIFIED = "unverified"
    SUSPECT = "suspect"
    DAMAGED = "damaged"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    status: Status
    reason: str = ""
    record: CheckpointRecord | None = None

    @property
    def is_usable(self) -> bool:
        return self.status in (Status.SAFE, Status.UNVERIFIED)

    def was_spared_for(self, devices: Set[str]) -> bool:
        """Returns whether a stop has dated a fault of one of these devices to after this checkpoint."""
        return self.is_usable and not devices.isdisjoint(marks.spared_for(self.path))


def path_of(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:07d}"


def step_of(path: Path) -> int | None:
    """Returns the step of a checkpoint's folder, or None if Megatron would not give it this name."""
    number = re.fullmatch(r"iter_([0-9]+)", path.name)
    return int(number[1]) if number and path_of(path.parent, int(number[1])) == path else None


def is_url(folder: str | Path) -> bool:
    """Returns whether the folder is in object storage. A `Path` keeps only one of a URL's two slashes."""
    return re.match(r"[a-z][a-z0-9]*:/", str(folder)) is not None


def mirror_of(url: str | Path, records: Path) -> Path:
    """Returns the folder in `--sdc-dir` with the records and marks of checkpoints in object storage."""
    return records / "object_storage" / _digest(Path(url))


def _digest(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]


def data_files(checkpoint: Path) -> dict[str, int]:
    """Returns the size of each of a checkpoint's data files, by its path inside the checkpoint."""
    paths = [*checkpoint.glob("*.distcp"), *checkpoint.glob(".metadata"), *checkpoint.glob("mp_rank_*/*.pt")]
    return {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in sorted(paths)}


class Catalog:
    """The checkpoints that a save folder holds when this is created. `records` is the job's `--sdc-dir`."""

    def __init__(self, folder: Path, records: Path | None = None) -> None:
        if records and is_url(folder):
            folder = mirror_of(folder, records)
        self.folder = folder
        self.non_persistent = NonPersistent.read(folder)
        """Where the non-persistent checkpoints are. A job replaces this by what its own flags say."""
        steps = (step_of(path) for path in folder.iterdir() if path.is_dir())
        self.steps = sorted(step for step in steps if step is not None)
        self.has_latest = any((folder / name).exists() for name in (LATEST_STEP, LATEST_STATE))
        self.tracked = self._read_tracker()
        """The step in Megatron's tracker, the text file. It is 0 for a release checkpoint."""
        self._state_step = self._step_of_latest_state()
        named = [step for step in (self.tracked, self._state_step) if step is not None]
        self.latest = min(named, default=None)
        """The newest step that a restart may load. Someone may have set either of Megatron's files back."""
        self._list_folders = [folder]
        if records:
            # This list takes the marks that the save folder itself could not.
            self._list_folders.append(records / "marks" / _digest(folder.resolve()))
        inside = {step: marks.read_mark(path_of(folder, step)) for step in self.steps}
        self.marks = {step: mark for step, mark in inside.items() if mark}
        self.problem = ""
        """Why a list of marks cannot be read, or an empty string. With a problem, no checkpoint is safe."""
        for place in self._list_folders:
            try:
                self.marks |= marks.read_marks(place)
            except UnreadableError as error:
                self.problem = f"{error}, so it is not known which checkpoints are suspect"

    @property
    def allows_fresh_start(self) -> bool:
        """Returns whether a launch that finds no usable checkpoint may train from the beginning."""
        # A mark from before an earlier fresh start says nothing about the checkpoints since.
        return any(
            mark.allows_fresh_start for step, mark in self.marks.items() if self.latest in (None, step)
        )

    def of_non_persistent(self) -> "Catalog | None":
        """Returns a catalog of the `global` non-persistent checkpoints, if any. Their marks stay here."""
        with contextlib.suppress(OSError, ValueError):
            if self.non_persistent.folder:
                return Catalog(self.folder / self.non_persistent.folder)
        return None

    def checkpoint(self, step: int) -> Checkpoint:
        found = self._unmarked(step)
        if mark := self.marks.get(step):
            # One that is known to be damaged can be loaded only without its record.
            record = found.record if mark.status == marks.SUSPECT else None
            return Checkpoint(step, found.path, Status(mark.status), mark.reason, record)
        return found

    def newest_usable(self, before: int | None = None) -> Checkpoint | None:
        """Returns the newest usable checkpoint before a step, if any."""
        for step in reversed(self.steps):
            # Someone may have set Megatron's own choice back on purpose, so none beyond it counts.
            if (self.latest and step > self.latest) or (before is not None and step >= before):
                continue
            if (checkpoint := self.checkpoint(step)).is_usable:
                return checkpoint
        return None

    def trouble_with_latest(self) -> str:
        """Returns why a launch without the plugin might miss the latest checkpoint, or an empty string."""
        if self.latest and self.latest > 0 and self.latest not in self.steps:
            return f"Megatron names step {self.latest} as the latest, and that checkpoint is gone."
        if self.tracked is None and (self.folder / LATEST_STEP).exists():
            return f"{LATEST_STEP} holds no step in UTF-8, so it is left out."
        if self.tracked and self._state_step and self.tracked != self._state_step:
            both = f"{LATEST_STEP} names step {self.tracked}, and {LATEST_STATE} step {self._state_step}"
            return f"{both}. The older one counts."
        return ""

    def mark(self, new: Mapping[int, Mark]) -> None:
        """Writes the marks to the first list that takes them, and inside each checkpoint.

        Raises OSError if a mark could be stored in neither.
        """
        self.marks |= new
        failure: OSError | None = None
        for place in self._list_folders:
            try:
                marks.change_marks(place, add=new)
            except OSError as error:
                failure = error
            else:
                failure = None
                break
        for step, mark in new.items():
            with contextlib.suppress(OSError):
                if step in self.steps and marks.read_mark(path := path_of(self.folder, step)) != mark:
                    marks.restore_renamed_record(path)
                    marks.write_mark(path, mark)
        if failure and not all(marks.read_mark(path_of(self.folder, step)) for step in new):
            raise failure

    def settle(self) -> None:
        """Puts each mark inside its checkpoint, and keeps a launch without the plugin from loading one."""
        self.mark(self.marks)
        with contextlib.suppress(UnreadableError):
            for spare in self._list_folders[1:]:
                marks.change_marks(spare, add={}, remove=marks.read_marks(self.folder))
        if (non_persistent := self.of_non_persistent()) and non_persistent.tracked in self.marks:
            for name in (LATEST_STATE, LATEST_STEP):
                (non_persistent.folder / name).unlink(missing_ok=True)
        if {self.tracked, self._state_step}.isdisjoint(self.marks):
            return
        if usable := self.newest_usable():
            self.point_to(usable.step)
        elif self.allows_fresh_start:
            self._set_aside(self.folder / LATEST_STATE)
            self._set_aside(self.folder / LATEST_STEP)
        else:
            self.point_to(_NO_STEP)

    def lift(self, step: int) -> None:
        """Takes a checkpoint's mark off. The checkpoint, and all that descends from it, stays unverified."""
        path = path_of(self.folder, step)
        mark = self.marks[step]
        marks.restore_renamed_record(path)
        self.add_caveat(step, f"the mark on step {step} was lifted ({mark.reason})")
        (path / marks.MARK).unlink(missing_ok=True)
        self._unlist([step])
        if (self.latest or 0) < step and self.checkpoint(step).is_usable:
            self.point_to(step)

    def why_mark_is_unknown(self, step: int) -> str:
        """Returns why a checkpoint that shows no mark may have one all the same, or an empty string."""
        try:
            (path_of(self.folder, step) / marks.MARK).exists()
        except OSError as error:
            return f"it is not known whether step {step} has a mark: {error.strerror}"
        return self.problem

    def add_caveat(self, step: int, caveat: str) -> None:
        """Makes a checkpoint unverified, and all that descends from it."""
        if record := self._unmarked(step).record:
            replace(record, caveat=caveat).write(path_of(self.folder, step))
        elif step in self.steps:
            write_caveat(path_of(self.folder, step), caveat)
        elif (record := latest_record(self.folder)) and record.step == step:
            replace(record, caveat=caveat).write(self.folder, LATEST_RECORD)

    def note_spared(self, step: int, devices: Set[str]) -> None:
        """Records that these devices' fault began after the checkpoint of this step."""
        if step in self.steps:
            marks.note_spared(path_of(self.folder, step), devices)

    def point_to(self, step: int) -> None:
        """Makes this the checkpoint that Megatron resumes from, also without the plugin."""
        state = path_of(self.folder, step) / STATE
        if state.exists():
            write_atomically(self.folder / LATEST_STATE, state.read_bytes())
        write_atomically(self.folder / LATEST_STEP, str(step).encode())
        if not state.exists():
            (self.folder / LATEST_STATE).unlink(missing_ok=True)
        self.latest = self.tracked = step
        self._state_step = step if state.exists() else None

    def make_room(self, step: int) -> None:
        """Sets an earlier checkpoint of this step aside before a save, which would write into it."""
        if step in self.steps:
            is_the_only_one = False
            if self.latest == step and (older := self.newest_usable(before=step)):
                self.point_to(older.step)
            elif self.latest == step and self.checkpoint(step).is_usable:
                is_the_only_one = True
            elif self.latest == step:
                self._set_aside(self.folder / LATEST_STATE)
                self._set_aside(self.folder / LATEST_STEP)
            self._set_aside(path_of(self.folder, step), _ONLY if is_the_only_one else "")
        path_of(self.folder / HELD_BACK, step).unlink(missing_ok=True)
        self._unlist([step])

    def set_aside_marked(self, after: int) -> None:
        """Moves the marked checkpoints beyond a step out of Megatron's sight."""
        later = [step for step in self.steps if step > after and step in self.marks]
        for step in later:
            self._set_aside(path_of(self.folder, step))
        self._unlist(later)

    def undo_unfinished_save(self) -> bool:
        """Puts back the only good checkpoint if a job died while saving over it. Returns whether it did."""
        path = path_of(self.folder, self.latest or 0)
        copies = sorted((self.folder / SET_ASIDE).glob(f"{path.name}-*{_ONLY}"))
        if not copies or zipfile.is_zipfile(path / STATE) or (path / RECORD).exists():
            return False
        self._set_aside(path)
        copies[-1].rename(path)
        return True

    def _set_aside(self, path: Path, suffix: str = "") -> None:
        if path.exists():
            (self.folder / SET_ASIDE).mkdir(exist_ok=True)
            path.rename(self.folder / SET_ASIDE / f"{path.name}-{time.time_ns()}{suffix}")

    def _unlist(self, steps: Iterable[int]) -> None:
        gone = set(steps)
        for place in self._list_folders:
            marks.change_marks(place, add={}, remove=gone)
        self.marks = {step: mark for step, mark in self.marks.items() if step not in gone}

    def _unmarked(self, step: int) -> Checkpoint:
        """Returns a checkpoint with the status that its files and record give it, whatever its mark says."""
        path = path_of(self.folder, step)
        try:
            record = CheckpointRecord.read(path)
        except UnreadableError as error:
            if not self._is_complete(step):
                return Checkpoint(step, path, Status.INCOMPLETE, "its save did not finish")
            return Checkpoint(step, path, Status.UNVERIFIED, str(error))
        if is_rewritten(path):
            return Checkpoint(step, path, Status.UNVERIFIED, "it was saved again by a job without --sdc")
        if record.step != step:
            return Checkpoint(step, path, Status.DAMAGED, f"it holds step {record.step}")
        if damage := wrong_files(path, record):
            return Checkpoint(step, path, Status.DAMAGED, damage)
        caveat = self.why_mark_is_unknown(step) or record.caveat
        return Checkpoint(step, path, Status.UNVERIFIED if caveat else Status.SAFE, caveat, record)

    def _step_of_latest_state(self) -> int | None:
        """Returns the step whose state file `LATEST_STATE` is a copy of. Comparing bytes needs no torch."""
        # A release of Megatron that writes no such files leaves an earlier release's behind.
        if self.tracked in self.steps and not (path_of(self.folder, self.tracked or 0) / STATE).exists():
            return None
        with contextlib.suppress(OSError):
            content = (self.folder / LATEST_STATE).read_bytes()
            likeliest = [self.tracked] if self.tracked else []
            for step in [*likeliest, *reversed(self.steps)]:
                if (own := path_of(self.folder, step) / STATE).exists() and own.read_bytes() == content:
                    return step
        return None

    def _read_tracker(self) -> int | None:
        with contextlib.suppress(OSError, ValueError), (self.folder / LATEST_STEP).open("rb") as file:
            text = file.read(64).decode("utf-8-sig").strip()
            return 0 if text == "release" else int(text)
        return None

    def _is_complete(self, step: int) -> bool:
        path = path_of(self.folder, step)
        if (path / STATE).exists():
            return zipfile.is_zipfile(path / STATE)
        # Earlier releases of Megatron write no such file.
        is_older_format = not (self.folder / LATEST_STATE).exists()
        return step == self.latest or (is_older_format and step < (self.latest or 0))


def is_rewritten(checkpoint: Path) -> bool:
    """Returns whether all of a checkpoint's files are newer than its record.

    A job writes the record after Megatron's last file, so newer files mean that it was saved again.
    """
    with contextlib.suppress(OSError):
        written = (checkpoint / RECORD).stat().st_mtime_ns
        names = list(data_files(checkpoint))
        # Megatron 0.19 writes no state file.
        if (checkpoint / STATE).exists():
            names.append(STATE)
        return bool(names) and all((checkpoint / name).stat().st_mtime_ns > written for name in names)
    return False


def wrong_files(checkpoint: Path, record: CheckpointRecord) -> str:
    """Returns which file is missing or has another size than the record says, or an empty string."""
    sizes = data_files(checkpoint)
    for name, size in record.files.items():
        if name not in sizes:
            return f"{name} is missing"
        if sizes[name] != size:
            return f"{name} has {sizes[name]} bytes, not {size}"
    return ""
