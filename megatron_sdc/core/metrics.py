"""Publishes a job's metrics and watches its pause file, in threads, so that slow storage holds up no step."""

import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from megatron_sdc.core.reporter import say
from megatron_sdc.formats.status import METRICS_FILE, STATUS_FILE, Metrics, write_metrics

_SECONDS_BETWEEN_WRITES = 10
_SECONDS_FOR_THE_LAST_WRITE = 30
_SECONDS_BETWEEN_POLLS = 1


class Publisher:
    """Writes status.json and metrics.prom in a thread. A write that fails is reported, and raises nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="megatron_sdc")
        self._writing: Future[None] | None = None
        self._written_at = -math.inf
        self._news: object = None
        self._is_failing = False

    def publish(self, metrics: Metrics) -> None:
        """Starts a write if the state or the incidents have changed, or if the last write is old and done."""
        news = metrics.state, metrics.incidents
        is_due = time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES
        if news != self._news or (is_due and self._writing and self._writing.done()):
            self._news = news
            self._written_at = time.monotonic()
            self._writing = self._writer.submit(self._write, metrics)

    def wait(self) -> None:
        """Waits for the last write, since a launcher may kill this rank as soon as another has ended."""
        if self._writing:
            wait([self._writing], _SECONDS_FOR_THE_LAST_WRITE)

    def _write(self, metrics: Metrics) -> None:
        try:
            write_metrics(self._folder, metrics, round(time.time()))
        except OSError as error:
            if not self._is_failing:
                say(f"cannot write {STATUS_FILE} and {METRICS_FILE} ({error.strerror}). The checks go on.")
            self._is_failing = True
        else:
            self._is_failing = False


class PauseFile:
    """Polls for the pause file in a thread, and keeps in `is_on` whether it exists."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_closed = threading.Event()
        # Unlike Path.exists, this never raises.
        self.is_on = os.path.lexists(path)
        threading.Thread(target=self._watch, name="megatron_sdc switch", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def _watch(self) -> None:
        while not self._is_closed.wait(_SECONDS_BETWEEN_POLLS):
            self.is_on = os.path.lexists(self._path)
