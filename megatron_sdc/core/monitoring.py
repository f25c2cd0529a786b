"""Publishes the checks' metrics to the log line, TensorBoard, W&B and files, and hears of requests."""

import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.core.manager import SDCManager
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.run_files import Publisher, Requests
from megatron_sdc.formats.io import UnreadableError, parse, to_json
from megatron_sdc.formats.status import (
    FINISHED,
    INTERRUPTED,
    PAUSE_FILE,
    PAUSED,
    RUNNING,
    STATUS_FILE,
    STOPPED,
    Metrics,
    read_metrics,
)
from megatron_sdc.kernels.transfers import upload

_MOST_CRASHES = 8

type Figures = tuple[Tensor | float | None, Tensor | float | None]
"""A step's loss and gradient norm."""


class Monitoring:
    """Every rank has one, and only rank 0 touches the files. `can_exit` is whether the trainer saves."""

    def __init__(
        self,
        manager: SDCManager,
        world: Group,
        reporter: Reporter,
        folder: Path,
        step: int,
        *,
        can_exit: bool,
    ) -> None:
        self._manager = manager
        self._reporter = reporter
        self._step = step
        self._path = folder / PAUSE_FILE
        self._requests = Requests(folder, can_exit=can_exit) if world.rank == 0 else None
        self._publisher = Publisher(folder, reporter.run) if world.rank == 0 else None
        self._device = world.device
        self._has_losses = world.rank == len(world) - 1
        self._latest: tuple[int, Figures] = 0, (None, None)
        self._began_at = self._step_seconds = self._overhead = 0.0
        self._has_heard = self._must_pause = False
        self.must_exit = False
        """Whether the trainer is to save and exit after this step."""
        earlier = world.broadcast_json(_earlier_metrics(folder) if world.rank == 0 else None)
        earlier = parse(Metrics, earlier, STATUS_FILE) if earlier else None
        self._crashes = _crashes(earlier, step)
        # A finished run's folder may be used for another.
        self._earlier = earlier if earlier and (step or earlier.state != FINISHED) else None
        manager.audit_in_full(self._crashes)
        manager.piggybacked.source = self._news
        self._publish()

    def begin_step(self, step: int) -> None:
        """Pauses or resumes the checks, as rank 0 has said. All ranks call it together."""
        self._step, self._began_at = step, time.monotonic()
        if not self._has_heard:
            self._hear()
        self._has_heard = False
        if self._must_pause != self._manager.is_paused:
            self._manager.set_paused(self._must_pause)
            paused = f"ALL CHECKS ARE PAUSED, until {self._path} is removed."
            self._reporter.notice(step, PAUSE_FILE, paused if self._must_pause else "The checks go on.")

    def end_step(self, figures: Figures) -> None:
        self._manager.stopwatch.settle()
        if self._manager.piggybacked.has_arrived:
            self._hear()
        self._latest = self._step, figures
        self._step_seconds = time.monotonic() - self._began_at
        self._publish()

    def note_save(self, step: int) -> None:
        if self._publisher:
            self._publisher.stretch.saves.append(step)

    def end(self, *, is_interrupted: bool) -> None:
        self._publish(STOPPED if self._reporter.has_stopped else INTERRUPTED if is_interrupted else FINISHED)
        if self._publisher and self._requests:
            self._requests.close()
            self._publisher.wait()

    def log_fragment(self) -> str:
        metrics = self._metrics()
        parts = [f"{name}: {value}" for name, value in metrics.totals().items()]
        parts.append("PAUSED" if metrics.state == PAUSED else f"overhead: {metrics.overhead:.1%}")
        return "".join(f" sdc {part} |" for part in parts)

    def scalars(self) -> dict[str, float]:
        """Returns the values for TensorBoard and W&B."""
        metrics = self._metrics()
        totals = {**metrics.totals(), "overhead": metrics.overhead, "paused": int(metrics.state == PAUSED)}
        return {f"sdc/{name.replace(' ', '-')}": value for name, value in totals.items()}

    def _news(self) -> Tensor:
        """Returns rank 0's requests and overhead, and the last rank's figures of the step before."""
        requests, numbers = self._requests, [0.0] * 6
        if requests:
            numbers[:3] = requests.pause, requests.exit, self._manager.stopwatch.overhead
        step, figures = self._latest
        if self._has_losses:
            numbers[3:] = step, *(value if isinstance(value, int | float) else math.nan for value in figures)
        news = upload(numbers, self._device, torch.float64)
        for place, value in enumerate(figures if self._has_losses else (), 4):
            # To read it here would make the host wait for the device.
            if isinstance(value, Tensor):
                news[place].copy_(value.detach().reshape(()), non_blocking=True)
        return news

    def _hear(self) -> None:
        must_pause, must_exit, self._overhead, step, *figures = self._manager.piggybacked.read()
        self._must_pause, self.must_exit, self._has_heard = bool(must_pause), bool(must_exit), True
        if self._publisher and step:
            stretch = self._publisher.stretch
            loss, norm = (float(f"{value:.6g}") if math.isfinite(value) else None for value in figures)
            stretch.steps.append(int(step))
            stretch.losses.append(loss)
            stretch.gradient_norms.append(norm)
            stretch.step_seconds = min(stretch.step_seconds or math.inf, round(self._step_seconds, 4))

    def _publish(self, state: str = "") -> None:
        if self._publisher:
            self._publisher.publish(self._metrics(state))

    def _metrics(self, state: str = "") -> Metrics:
        manager, earlier = self._manager, self._earlier
        return Metrics(
            state=state or (PAUSED if manager.is_paused else RUNNING),
            step=self._step,
            checks=_added(manager.runs, earlier.checks if earlier else {}),
            incidents=_added(self._reporter.verdicts, earlier.incidents if earlier else {}),
            strikes=manager.strikes_by_device(),
            steps_since_clean_audit=self._step - manager.last_clean_audit(),
            recomputes=manager.recomputes + (earlier.recomputes if earlier else 0),
            overhead=self._overhead,
            watched=manager.watched_devices(),
            follow_up_left=round(manager.watch.time_left, 1),
            crashes=[step for step in self._crashes if step > self._step],
        )


def log_to_boards(writer: Any, wandb: Any, step: int, scalars: dict[str, float], stop: str = "") -> None:
    """Logs to those boards that this rank has. `stop` describes a verdict that ends the job."""
    scalars = scalars | {"sdc/stopped": int(bool(stop))}
    if writer:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)
        if stop:
            writer.add_text("sdc/verdict", stop, step)
            writer.flush()
    if wandb and stop:
        wandb.log({**scalars, "sdc/verdict": stop}, step, commit=True)
    elif wandb:
        wandb.log(scalars, step)


def _added(own: dict[str, int], earlier: dict[str, int]) -> dict[str, int]:
    total = Counter(own)
    total.update(earlier)
    return dict(total)


def _earlier_metrics(folder: Path) -> dict[str, Any] | None:
    try:
        return to_json(read_metrics(folder)[0])
    except UnreadableError:
        return None


def _crashes(earlier: Metrics | None, steps_done: int) -> list[int]:
    """Returns the steps, yet to come, in which earlier launches died. A bad device can cause that too."""
    if not earlier:
        return []
    # A step is audited in full only once, in case that is what the launch has died of.
    steps = {*earlier.crashes} ^ ({earlier.step + 1} if earlier.state == RUNNING else set())
    return sorted(step for step in steps if step > steps_done)[-_MOST_CRASHES:]
