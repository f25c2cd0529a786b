"""Checkpoints in object storage. Their records and marks are kept in a folder that mirrors its layout."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_sdc.formats.checkpoints.catalog import (
    LATEST_STATE,
    LATEST_STEP,
    STATE,
    Catalog,
    path_of,
    step_of,
)
from megatron_sdc.formats.checkpoints.non_persistent import DEFAULT_FOLDER
from megatron_sdc.formats.checkpoints.records import RECORD
from megatron_sdc.formats.io import write_atomically

# This file holds when the checkpoint was saved. If that changes, its record is that of another save.
_SAVED_AT = "saved_at.txt"
# This file holds the storage's tracker as it was last seen, which tells on which side it has changed.
_LAST_SEEN = "tracker_in_storage.txt"


class Mirror:
    """The local mirror of a save folder in object storage.

    Only rank 0 changes it. Its methods raise OSError if the storage fails.
    """

    def __init__(self, url: str, folder: Path) -> None:
        self.url = url.rstrip("/")
        self._folder = folder

    def synchronize(self) -> None:
        """Mirrors the storage's checkpoints, and copies the tracker from the side where it has changed."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with _client() as msc:
            names = [] if msc.is_empty(self.url) else [path.name for path in msc.Path(self.url).iterdir()]
        theirs = self._read(LATEST_STEP) if LATEST_STEP in names else b""
        if (self._folder / _LAST_SEEN).exists() and theirs == (self._folder / _LAST_SEEN).read_bytes():
            self._push_tracker(theirs)
        else:
            self._take_tracker(theirs)
        catalog = Catalog(self._folder)
        steps = {step_of(Path(name)) for name in names}
        for step in set(catalog.steps) - steps:
            shutil.rmtree(path_of(self._folder, step))
        for step in filter(None, steps):
            own = path_of(self._folder, step)
            saved_at = self._saved_at(step)
            # An upload that did not finish has no metadata.
            if saved_at or step == catalog.tracked:
                own.mkdir(exist_ok=True)
            if (own / _SAVED_AT).exists() and (own / _SAVED_AT).read_text() != saved_at:
                (own / RECORD).unlink(missing_ok=True)
        if DEFAULT_FOLDER in names:
            Mirror(f"{self.url}/{DEFAULT_FOLDER}", self._folder / DEFAULT_FOLDER).synchronize()

    def add(self, step: int) -> None:
        """Adds a checkpoint to the mirror. Call it once Megatron has completed the save."""
        path_of(self._folder, step).mkdir(exist_ok=True)
        self._take_tracker(str(step).encode())
        write_atomically(path_of(self._folder, step) / _SAVED_AT, self._saved_at(step).encode())

    def path_of(self, step: int) -> Any:
        """Returns the client's path of a checkpoint in the storage. It can be read like a `Path`."""
        with _client() as msc:
            return msc.Path(f"{self.url}/{path_of(Path(), step)}")

    def _take_tracker(self, content: bytes) -> None:
        if content:
            write_atomically(self._folder / LATEST_STEP, content)
        else:
            (self._folder / LATEST_STEP).unlink(missing_ok=True)
        write_atomically(self._folder / _LAST_SEEN, content)

    def _push_tracker(self, theirs: bytes) -> None:
        tracker = self._folder / LATEST_STEP
        ours = tracker.read_bytes() if tracker.exists() else b""
        if ours == theirs:
            return
        state = f"{path_of(Path(), Catalog(self._folder).tracked or 0)}/{STATE}"
        with _client() as msc:
            has_state = bool(ours) and msc.is_file(f"{self.url}/{state}")
            latest_state = self._read(state) if has_state else b""
            for name, content in ((LATEST_STATE, latest_state), (LATEST_STEP, ours)):
                if content:
                    msc.write(f"{self.url}/{name}", content)
                elif msc.is_file(f"{self.url}/{name}"):
                    msc.delete(f"{self.url}/{name}")
        self._take_tracker(ours)

    def _read(self, name: str) -> bytes:
        with _client() as msc, msc.open(f"{self.url}/{name}", "rb") as file:
            return bytes(file.read())

    def _saved_at(self, step: int) -> str:
        url = f"{self.url}/{path_of(Path(), step)}/.metadata"
        with _client() as msc:
            return str(msc.info(url).last_modified) if msc.is_file(url) else ""


@contextlib.contextmanager
def _client() -> Iterator[Any]:
    """Yields the storage client, and turns the errors of its various providers into OSError."""
    try:
        import multistorageclient

        yield multistorageclient
    except Exception as error:
        raise OSError(
            getattr(error, "errno", None), getattr(error, "strerror", None) or str(error)
        ) from error
