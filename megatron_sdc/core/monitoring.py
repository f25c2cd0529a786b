"""The checks' figures in Megatron's log line, TensorBoard, W&B and files; and the switch that pauses them."""

from pathlib import Path

from megatron_sdc.comm.group import Group
from megatron_sdc.core.manager import SDCManager
from megatron_sdc.core.metrics import PauseFile, Publisher
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.formats.status import FINISHED, PAUSE_FILE, PAUSED, RUNNING, STOPPED, Metrics
from megatron_sdc.mcore.trainers.base import Trainer


class Monitoring:
    def __init__(
        self, manager: SDCManager, world: Group, reporter: Reporter, folder: Path, host: Trainer
    ) -> None:
        self._manager, self._world, self._reporter, self._host = manager, world, reporter, host
        self._step = host.steps_done()
        self._path = folder / PAUSE_FILE
        self._switch = PauseFile(self._path) if world.rank == 0 else None
        self._publisher = Publisher(folder) if world.rank == 0 else None
        self._overhead = 0.0
        manager.piggybacked.source = self._news
        self._publish(self._figures())

    def begin_step(self, step: int) -> None:
        self._step, manager = step, self._manager
        is_paused, self._overhead = manager.piggybacked.read()
        if bool(is_paused) != manager.is_paused:
            manager.set_paused(bool(is_paused))
            text = (
                f"ALL CHECKS ARE PAUSED, until {self._path} is removed." if is_paused else "The checks go on."
            )
            self._reporter.notice(step, PAUSE_FILE, text)

    def end_step(self) -> None:
        self._manager.stopwatch.settle()
        if self._publisher:
            self._publish(self._figures())

    def end(self) -> None:
        self._publish(self._figures(STOPPED if self._reporter.has_stopped else FINISHED))
        if self._publisher and self._switch:
            self._switch.close()
            self._publisher.wait()

    def log_fragment(self) -> str:
        figures = self._figures()
        parts = [f"{name}: {value}" for name, value in figures.totals().items()]
        parts.append("PAUSED" if figures.state == PAUSED else f"overhead: {figures.overhead:.1%}")
        return "".join(f" sdc {part} |" for part in parts)

    def log_to_boards(self) -> None:
        figures = self._figures()
        totals = {**figures.totals(), "overhead": figures.overhead, "paused": int(figures.state == PAUSED)}
        scalars = {f"sdc/{name.replace(' ', '-')}": value for name, value in totals.items()}
        writer, wandb = self._host.boards()
        if writer:
            for name, value in scalars.items():
                writer.add_scalar(name, value, self._step)
        if wandb:
            wandb.log(scalars, self._step)

    def _news(self) -> tuple[float, float]:
        """Rank 0 looks at the switch for all. Its overhead counts, since later stages also wait for it."""
        return (self._switch.is_on, self._manager.stopwatch.overhead) if self._switch else (0, 0)

    def _publish(self, figures: Metrics) -> None:
        if self._publisher:
            self._publisher.publish(figures)

    def _figures(self, state: str = "") -> Metrics:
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
