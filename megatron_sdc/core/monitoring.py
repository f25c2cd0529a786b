"""Publishes the checks' metrics to the log line, TensorBoard, W&B and files, and obeys the pause file."""

from pathlib import Path
from typing import Any

from megatron_sdc.comm.group import Group
from megatron_sdc.core.manager import SDCManager
from megatron_sdc.core.metrics import PauseFile, Publisher
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.formats.status import FINISHED, PAUSE_FILE, PAUSED, RUNNING, STOPPED, Metrics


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
        )
