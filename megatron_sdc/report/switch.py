"""A file whose presence pauses the checks."""

import os
import threading
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 1


class Switch:
    """A thread of its own looks for the file, so storage that stalls holds up no step."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_closed = path, threading.Event()
        # Unlike Path.exists, this never raises.
        self.is_on = os.path.lexists(path)
        threading.Thread(target=self._watch, name="megatron_sdc switch", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self) -> None:
        while not self._is_closed.wait(_SECONDS_BETWEEN_LOOKS):
            self.is_on = os.path.lexists(self._path)
