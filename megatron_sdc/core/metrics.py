"""Writes status.json and metrics.prom, beside training: a slow file system must not hold up a step."""

import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path

from megatron_sdc.core.reporter import say
from megatron_sdc.formats.io import write_atomically, write_record
from megatron_sdc.formats.status import METRICS_FILE, SCHEMA, STATUS_FILE, Metrics, as_prometheus_text

_SECONDS_BETWEEN_WRITES = 10
_SECONDS_FOR_THE_LAST_WRITE = 30


class Publisher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="megatron_sdc")
        self._writing: Future[None] | None = None
        self._written_at = -math.inf
        self._news: object = None
        self._is_failing = False

    def publish(self, figures: Metrics) -> None:
        news = figures.state, figures.incidents
        is_due = time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES
        if news != self._news or (is_due and self._writing and self._writing.done()):
            self._news, self._written_at = news, time.monotonic()
            self._writing = self._writer.submit(self._write, figures)

    def wait(self) -> None:
        """A launcher may kill this rank as soon as another has ended."""
        if self._writing:
            wait([self._writing], _SECONDS_FOR_THE_LAST_WRITE)

    def _write(self, figures: Metrics) -> None:
        try:
            write_record(self._folder / STATUS_FILE, SCHEMA, asdict(figures))
            text = as_prometheus_text(figures, self._folder, round(time.time()))
            write_atomically(self._folder / METRICS_FILE, text.encode(errors="replace"))
        except OSError as error:
            if not self._is_failing:
                say(f"cannot write {STATUS_FILE} and {METRICS_FILE} ({error.strerror}). The checks go on.")
            self._is_failing = True
        else:
            self._is_failing = False


_SECONDS_BETWEEN_LOOKS = 1


class PauseFile:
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
