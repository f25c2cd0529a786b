"""Rank 0's threads that write a run's status and watch its folder, so that slow storage holds up no step."""

import contextlib
import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from megatron_sdc.core.reporter import OptionalWrites
from megatron_sdc.formats.curve import Stretch, append_stretch
from megatron_sdc.formats.status import (
    EXIT_FILE,
    METRICS_FILE,
    PAUSE_FILE,
    STATUS_FILE,
    Metrics,
    write_metrics,
    write_status,
)

_SECONDS_BETWEEN_WRITES = 10
_SECONDS_FOR_THE_LAST_WRITE = 30
_SECONDS_BETWEEN_POLLS = 1


class Publisher:
    """Writes the status, the metrics and the curve. A write that fails is reported, and raises nothing."""

    def __init__(self, folder: Path, run: str) -> None:
        self._folder = folder
        self.stretch = Stretch(run=run)
        """The part of the curve that is not yet written."""
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="megatron_sdc")
        self._writing: Future[None] | None = None
        self._written_at = -math.inf
        self._news: object = None
        self._writes = OptionalWrites(f"{STATUS_FILE} and {METRICS_FILE}", "The checks go on.")

    def publish(self, metrics: Metrics) -> None:
        """Starts a write if the state or the incidents have changed, or if the last write is done.

        status.json gets every step, since it tells the next launch where this one died.
        """
        news = metrics.state, metrics.incidents
        if news != self._news or (self._writing and self._writing.done()):
            stretch = None
            is_old = time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES
            if news != self._news or is_old or self.stretch.saves:
                self._news, self._written_at = news, time.monotonic()
                stretch, self.stretch = self.stretch, Stretch(run=self.stretch.run)
            self._writing = self._writer.submit(self._write, metrics, stretch)

    def wait(self) -> None:
        """Waits for the last write, since a launcher may kill this rank as soon as another has ended."""
        if self._writing:
            wait([self._writing], _SECONDS_FOR_THE_LAST_WRITE)

    def _write(self, metrics: Metrics, stretch: Stretch | None) -> None:
        with self._writes:
            if stretch:
                write_metrics(self._folder, metrics, round(time.time()))
                if stretch.steps or stretch.saves:
                    append_stretch(self._folder, stretch)
            else:
                write_status(self._folder, metrics)


class Requests:
    """Polls for the files by which people and launchers ask for a pause, or for a save and an exit."""

    def __init__(self, folder: Path, *, can_exit: bool) -> None:
        self._folder = folder
        self._can_exit = can_exit
        self._is_closed = threading.Event()
        self.pause = self.exit = False
        self._look()
        threading.Thread(target=self._watch, name="megatron_sdc requests", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self) -> None:
        while not self._is_closed.wait(_SECONDS_BETWEEN_POLLS):
            self._look()

    def _look(self) -> None:
        with contextlib.suppress(OSError):
            # NFS would remember for a while that a name was missing, but not that it was unlisted.
            names = os.listdir(self._folder)  # noqa: PTH208
            self.pause = PAUSE_FILE in names
            if self._can_exit and EXIT_FILE in names:
                self.exit = True
                # This tells the launcher that no signal is needed.
                (self._folder / EXIT_FILE).unlink()
