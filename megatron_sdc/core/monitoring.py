"""Publishes the checks' metrics to the log line, TensorBoard, W&B and files, and obeys the pause file.

The files are written and watched in threads, so that slow storage holds up no step.
"""

import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from megatron_sdc.comm.group import Group
from megatron_sdc.core.manager import SDCManager
from megatron_sdc.core.reporter import Reporter, say
from megatron_sdc.formats.io import UnreadableError
from megatron_sdc.formats.status import (
    FINISHED,
    METRICS_FILE,
    PAUSE_FILE,
    PAUSED,
    RUNNING,
    STATUS_FILE,
    STOPPED,
    Metrics,
    read_metrics,
    write_metrics,
    write_status,
)

_SECONDS_BETWEEN_WRITES = 10
_SECONDS_FOR_THE_LAST_WRITE = 30
_SECONDS_BETWEEN_POLLS = 1
_MOST_CRASHES = 8


class Monitoring:
    """Every rank has one, and only rank 0 touches the files."""

    def __init__(
        self, manager: SDCManager, world: Group, reporter: Reporter, folder: Path, step: int
    ) -> None:
        self._manager = manager
        self._reporter = reporter
        self._step = step
        self._path = folder / PAUSE_FILE
        self._pause_file = PauseFile(self._path) if world.rank == 0 else None
        self._publisher = Publisher(folder) if world.rank == 0 else None
        self._overhead = 0.0
        self._crashes: list[int] = world.broadcast_json(_crashes(folder, step) if world.rank == 0 else None)
        manager.audit_in_full(self._crashes)
        manager.piggybacked.source = self._news
        self._publish(self._metrics())

    def begin_step(self, step: int) -> None:
        """Pauses or resumes the checks, as rank 0 has said. All ranks call it together."""
        self._step = step
        is_paused, self._overhead = self._manager.piggybacked.read()
        if bool(is_paused) != self._manager.is_paused:
            self._manager.set_paused(bool(is_paused))
            text = (
                f"ALL CHECKS ARE PAUSED, until {self._path} is removed." if is_paused else "The checks go on."
            )
            self._reporter.notice(step, PAUSE_FILE, text)

    def end_step(self) -> None:
        self._manager.stopwatch.settle()
        if self._publisher:
            self._publish(self._metrics())

    def end(self) -> None:
        self._publish(self._metrics(STOPPED if self._reporter.has_stopped else FINISHED))
        if self._publisher and self._pause_file:
            self._pause_file.close()
            self._publisher.wait()

    def log_fragment(self) -> str:
        metrics = self._metrics()
        parts = [f"{name}: {value}" for name, value in metrics.totals().items()]
        parts.append("PAUSED" if metrics.state == PAUSED else f"overhead: {metrics.overhead:.1%}")
        return "".join(f" sdc {part} |" for part in parts)

    def log_to_boards(self, writer: Any, wandb: Any) -> None:
        metrics = self._metrics()
        totals = {**metrics.totals(), "overhead": metrics.overhead, "paused": int(metrics.state == PAUSED)}
        scalars = {f"sdc/{name.replace(' ', '-')}": value for name, value in totals.items()}
        if writer:
            for name, value in scalars.items():
                writer.add_scalar(name, value, self._step)
        if wandb:
            wandb.log(scalars, self._step)

    def _news(self) -> tuple[float, float]:
        """Returns rank 0's view of the pause file, and its overhead, for which later stages wait too."""
        return (self._pause_file.is_on, self._manager.stopwatch.overhead) if self._pause_file else (0, 0)

    def _publish(self, metrics: Metrics) -> None:
        if self._publisher:
            self._publisher.publish(metrics)

    def _metrics(self, state: str = "") -> Metrics:
        manager = self._manager
        return Metrics(
            state=state or (PAUSED if manager.is_paused else RUNNING),
            step=self._step,
            checks=manager.runs,
            incidents=self._reporter.verdicts,
            strikes=manager.strikes_by_device(),
            steps_since_clean_audit=self._step - manager.last_clean_audit(),
            recomputes=manager.recomputes,
            overhead=self._overhead,
            watched=manager.watched_devices(),
            follow_up_left=round(manager.watch.time_left, 1),
            crashes=[step for step in self._crashes if step > self._step],
        )


def _crashes(folder: Path, steps_done: int) -> list[int]:
    """Returns the steps, yet to come, in which earlier launches died. A bad device can cause that too."""
    try:
        earlier, _ = read_metrics(folder)
    except UnreadableError:
        return []
    # A step is audited in full only once, in case that is what the launch has died of.
    steps = {*earlier.crashes} ^ ({earlier.step + 1} if earlier.state == RUNNING else set())
    return sorted(step for step in steps if step > steps_done)[-_MOST_CRASHES:]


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
        """Starts a write if the state or the incidents have changed, or if the last write is done.

        status.json gets every step, since it tells the next launch where this one died.
        """
        news = metrics.state, metrics.incidents
        if news != self._news or (self._writing and self._writing.done()):
            is_due = news != self._news or time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES
            if is_due:
                self._news, self._written_at = news, time.monotonic()
            self._writing = self._writer.submit(self._write, metrics, is_due)

    def wait(self) -> None:
        """Waits for the last write, since a launcher may kill this rank as soon as another has ended."""
        if self._writing:
            wait([self._writing], _SECONDS_FOR_THE_LAST_WRITE)

    def _write(self, metrics: Metrics, is_for_prometheus: bool) -> None:
        try:
            if is_for_prometheus:
                write_metrics(self._folder, metrics, round(time.time()))
            else:
                write_status(self._folder, metrics)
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
