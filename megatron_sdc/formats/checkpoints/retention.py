"""Holds back a trainer's deletion of old checkpoints for as long as a restart may need them."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_sdc.formats.checkpoints.catalog import (
    HELD_BACK,
    Catalog,
    Status,
    is_url,
    mirror_of,
    path_of,
    step_of,
)


class Retention:
    """Keeps the newest checkpoint from before each suspect window, and the next that will be so."""

    def __init__(self, folder: Path, records: Path, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._records = records
        self._say = say
        self.window_starts = {1}
        """The steps to which a fault that is found from now on may reach back, if it lasts or has strikes."""
        self.latest_save = 0

    def wrap_delete(self, delete: Callable[..., None]) -> Callable[..., None]:
        """Wraps a function that deletes a folder, so that it spares the checkpoints that are needed.

        The trainer may call the wrapper in a thread or a forked process.
        """

        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            parent = Path(str(path)).parent
            step = step_of(Path(str(path)))
            folder = mirror_of(parent, self._records) if is_url(parent) else parent
            if step is None or folder.resolve() != self._folder.resolve():
                delete(path, *args, **kwargs)
            else:
                prefix = str(path).rstrip("/").rpartition("iter_")[0]
                self._remove(step, lambda own: delete(f"{prefix}{path_of(Path(), own)}", *args, **kwargs))

        return guarded

    def _remove(self, step: int, delete: Callable[[int], None]) -> None:
        """Deletes or holds back this step's checkpoint. Earlier ones that are needed no more go too."""
        needed = self._needed()
        notes = self._folder / HELD_BACK

        def remove(own: int) -> None:
            delete(own)
            # A deletion in object storage leaves the checkpoint's mirror behind.
            shutil.rmtree(path_of(self._folder, own), ignore_errors=True)
            path_of(notes, own).unlink(missing_ok=True)

        for note in notes.glob("iter_*"):
            if (earlier := step_of(note)) and earlier != step and earlier not in needed:
                # Someone may have deleted it by now.
                with contextlib.suppress(OSError):
                    note.unlink()
                    remove(earlier)
        if step in needed:
            self._say(f"the checkpoint of step {step} is not deleted yet, since a restart may need it")
            notes.mkdir(exist_ok=True)
            path_of(notes, step).touch()
        else:
            remove(step)

    def _needed(self) -> set[int]:
        catalog = Catalog(self._folder, self._records)
        # A trainer that keeps the highest steps would give up the latest for a suspect.
        needed = {self.latest_save}
        for start in self.window_starts:
            earlier = (catalog.checkpoint(step) for step in reversed(catalog.steps) if step < start)
            later = (catalog.checkpoint(step) for step in catalog.steps if step >= start)
            found = (
                catalog.newest_usable(before=start),
                next((checkpoint for checkpoint in earlier if checkpoint.status is Status.SAFE), None),
                next((checkpoint for checkpoint in later if checkpoint.is_usable), None),
            )
            needed |= {checkpoint.step for checkpoint in found if checkpoint}
        return needed
