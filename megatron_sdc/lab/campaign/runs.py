"""What every rank does: train a healthy beginning once, and branch off it for each fault."""

import contextlib
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.campaign import scoring
from megatron_sdc.lab.campaign.ground_truth import GroundTruth, Reading
from megatron_sdc.lab.campaign.outcomes import DIVERGED_AFTER, Spread, classify
from megatron_sdc.lab.campaign.protected import ProtectedRun
from megatron_sdc.lab.campaign.protections import NO_PROTECTION, Protection
from megatron_sdc.lab.campaign.results import Run, read_run, run_path
from megatron_sdc.lab.campaign.scoring import Alarm, Step
from megatron_sdc.lab.campaign.study import Study, Task
from megatron_sdc.lab.campaign.trainer import CampaignTrainer

RECORDS_FOLDER = "records"


class RunFolders:
    """The trunk is the healthy beginning. A branch starts with a copy of the trunk's records."""

    def __init__(self, folder: Path, scratch: Path, *, writes: bool) -> None:
        self._records, self._scratch, self._writes = folder / RECORDS_FOLDER, scratch, writes
        self.current = scratch / "current"
        self._trunk = scratch

    def begin_trunk(self) -> None:
        if self._writes:
            self._trunk = Path(tempfile.mkdtemp(dir=self._scratch))
            self.back_to_trunk()

    def branch(self, run_id: str | None) -> None:
        """Without an id, or if the protection writes nothing, the records are not kept."""
        if self._writes and any(self._trunk.iterdir()):
            own = self._records / run_id if run_id else self._scratch / "repeat"
            shutil.rmtree(own, ignore_errors=True)
            # A thread of the checks may be in the middle of writing a hidden draft.
            shutil.copytree(self._trunk, own, ignore=shutil.ignore_patterns(".*"))
            self._point_at(own)

    def back_to_trunk(self) -> None:
        if self._writes:
            self._point_at(self._trunk)

    def _point_at(self, target: Path) -> None:
        draft = self._scratch / "next"
        draft.symlink_to(target)
        draft.replace(self.current)


_STEPS_BETWEEN_LOOKS = 5
_LOGGED_STRIKES = 8
# The largest whose exponential is a float.
_MOST_LOSS = 709


@dataclass
class _Track:
    """One rank's record of a run so far."""

    steps: list[Step] = field(default_factory=list)
    """Up to the study's last step."""
    held_out_loss: float | None = None
    last_step: int = 0
    ending: str | None = None
    non_finite_losses: int = 0
    first_strike: int | None = None


class Trials:
    def __init__(
        self,
        study: Study,
        trainer: CampaignTrainer,
        folder: Path,
        scratch: Path,
        tell: Callable[[str, Any], None],
    ) -> None:
        """`tell` hears of each `step`, each task that it is to `begin`, and each `run` that is done."""
        self._study, self._trainer, self._folder, self._tell = study, trainer, folder, tell
        self._world, self._gauge = trainer.world, GroundTruth(trainer.weights)
        self._folders = RunFolders(folder, scratch, writes=self._world.rank == 0)
        self._track, self._twin_seed = _Track(), 0
        self._readings: list[Reading] = []
        self._usual_alarms: list[Alarm] = []

    def run(self, series: Sequence[Sequence[Task]]) -> None:
        """All of one precision. Each series is of one seed and protection, by onset."""
        for fault in {task.fault for tasks in series for task in tasks if task.fault}:
            with self._trainer.injecting(fault.spec):
                self._tell("step", 0)
        first = series[0][0]
        # The one that is needed first comes last, and so is still in memory.
        twins = sorted(self._study.twins(first.precision), key=lambda twin: twin.seed == first.seed)
        runs = sorted(
            (self._stored(twin) or self._train_twin(twin) for twin in twins), key=lambda run: run.seed
        )
        losses = [[loss or 0.0 for loss in run.curves.loss] for run in runs]
        self._spread = Spread.of([math.log(run.perplexity or 1) for run in runs], losses)
        for tasks in series:
            if self._twin_seed != tasks[0].seed:
                self._train_twin(Task(tasks[0].precision, tasks[0].seed))
            self._run_series(tasks)

    def _stored(self, twin: Task) -> Run | None:
        # Another part of the campaign may be writing it, so one rank looks for all.
        path = run_path(self._folder, twin.id)
        return read_run(path) if self._world.gather(path.exists())[0] else None

    def _train_twin(self, task: Task) -> Run:
        began, self._readings, self._twin_seed = time.monotonic(), [], task.seed
        self._trainer.begin(task.seed)
        self._track = _Track()
        with self._protected(NO_PROTECTION) as protected:
            self._advance(protected, self._study.steps)
        steps, loss = self._gathered()
        if loss is None or not all(math.isfinite(value) for value in (loss, *(step.loss for step in steps))):
            raise SDCError(f"{task.id} diverges without a fault; lower learning_rate in [training]")
        self._twin_steps, self._twin_loss = steps, loss
        figures: dict[str, Any] = {
            "perplexity": math.exp(min(loss, _MOST_LOSS)),
            "last_step": self._study.steps,
        }
        run = Run(
            **task.labels,
            **figures,
            curves=scoring.curves_of(steps, 1),
            loss_gap=0.0,
            seconds=time.monotonic() - began,
        )
        self._tell("run", run)
        return run

    def _run_series(self, tasks: Sequence[Task]) -> None:
        study, first, faulty = self._study, tasks[0], [task for task in tasks if task.fault]
        assert first.protection
        began, self._track = time.monotonic(), _Track()
        self._trainer.begin(first.seed)
        self._usual_alarms = []
        with self._protected(first.protection) as protected:
            self._advance(protected, faulty[0].fault.onset - 1 if faulty and faulty[0].fault else 0)
            # The clean run comes first, even if it is stored: its alarms are no detections.
            with self._branch(
                protected, clean := Task(first.precision, first.seed, first.protection)
            ) as go_back:
                self._advance(protected, study.steps + study.follow * (first.protection != NO_PROTECTION))
                self._usual_alarms = protected.alarms()
                self._conclude(clean, protected, go_back, None, began)
            for task in faulty:
                assert task.fault
                self._advance(protected, task.fault.onset - 1)
                began = time.monotonic()
                self._tell("begin", task.id)
                # Or a rank could crash in this run before rank 0 has reported the end of the last.
                self._world.gather(None)
                with self._branch(protected, task) as go_back:
                    with self._trainer.injecting(task.fault.spec) as injector:
                        self._advance(protected, study.steps, injector)
                        if task.fault.mode in study.follow_modes and task.protection != NO_PROTECTION:
                            self._follow(protected, injector)
                    self._conclude(task, protected, go_back, injector, began)

    @contextlib.contextmanager
    def _protected(self, protection: Protection) -> Iterator[ProtectedRun]:
        self._folders.begin_trunk()
        protected = ProtectedRun(self._trainer, protection, self._folders.current, self._study.model.warm_up)
        with protected.in_force():
            yield protected

    @contextlib.contextmanager
    def _branch(self, protected: ProtectedRun, task: Task) -> Iterator[Callable[[], None]]:
        """Afterwards all is as it was before. Yields a function that does that sooner."""
        restore = self._trainer.mark(protected, self._track)

        def go_back() -> None:
            restore()
            self._folders.branch(None)

        self._folders.branch(task.id)
        yield go_back
        restore()
        self._folders.back_to_trunk()

    def _advance(self, protected: ProtectedRun, last: int, injector: Any = None) -> None:
        trainer, track = self._trainer, self._track
        while trainer.step < last and not track.ending:
            track.last_step = step = trainer.step + 1
            self._tell("step", step)
            result = protected.train_step()
            if injector and not track.first_strike and any(site.strikes for site in injector.sites):
                track.first_strike = step
            if result.is_stopped:
                track.ending = "stopped"
                return
            if step <= self._study.steps:
                reading = self._gauge.read(trainer.state())
                if len(self._readings) < step:
                    self._readings.append(reading)
                twin = self._readings[step - 1]
                differs = reading.digest != twin.digest
                distance = reading.distance_from(twin) if differs else 0.0
                track.steps.append(
                    Step(result.loss, result.gradient_norm, trainer.largest_logit, distance, differs)
                )
            if step == self._study.steps:
                track.held_out_loss = trainer.held_out_loss()
            track.non_finite_losses = 0 if math.isfinite(result.loss) else track.non_finite_losses + 1
            if track.non_finite_losses == DIVERGED_AFTER:
                track.ending = "crash"

    def _follow(self, protected: ProtectedRun, injector: Any) -> None:
        """Past the study's last step, for as long as the fault is undetected."""
        last = self._study.steps + self._study.follow
        while self._trainer.step < last and not self._track.ending:
            if scoring.detections(protected.alarms(), self._first_strike(), self._usual_alarms):
                return
            self._advance(protected, min(self._trainer.step + _STEPS_BETWEEN_LOOKS, last), injector)

    def _first_strike(self) -> int | None:
        return min(filter(None, self._world.gather(self._track.first_strike).values()), default=None)

    def _gathered(self) -> tuple[list[Step], float | None]:
        """The steps and the held-out loss, each of the rank that is worst off."""
        ranks = self._world.gather((self._track.steps, self._track.held_out_loss)).values()
        losses = [loss for _, loss in ranks if loss is not None]
        return scoring.merged([steps for steps, _ in ranks]), scoring.worst(losses) if losses else None

    def _conclude(
        self, task: Task, protected: ProtectedRun, go_back: Callable[[], None], injector: Any, began: float
    ) -> None:
        fault, alarms, first_strike = task.fault, protected.alarms(), self._first_strike()
        ending, last_step = self._track.ending or "finished", self._track.last_step
        own = (
            (sum(site.strikes for site in injector.sites), injector.strike_log()[:_LOGGED_STRIKES])
            if injector
            else (0, [])
        )
        strikes, strike_log = self._world.gather(own)[fault.rank if fault else 0]
        steps, loss = self._gathered()
        resumed_from, note = None, ""
        if ending == "stopped":
            stop = [alarm for alarm in alarms if alarm.vouches_for is not None][-1]
            resumed_from, note = stop.vouches_for or 0, f"{stop.check}: {stop.note}"
            if last_step > self._study.steps:
                # The run had already delivered its model.
                resumed_from = None
            elif not any(step.is_corrupted for step in steps[:resumed_from][-1:]):
                kept = steps[:resumed_from]
                steps, loss = kept + self._twin_steps[len(kept) :], self._twin_loss
            elif resumed_from < self._study.steps:
                go_back()
                steps, loss = self._restart(task, protected, resumed_from)
        elif ending == "crash":
            note = f"the loss was NaN or Inf for {DIVERGED_AFTER} steps"
        first_step = fault.onset if fault else 1
        gap = (
            loss - self._twin_loss if loss is not None and math.isfinite(loss) and ending != "crash" else None
        )
        excess = [own.loss - twin.loss for own, twin in zip(steps, self._twin_steps, strict=False)]
        run = Run(
            **task.labels,
            **scoring.detection_fields(
                alarms, first_strike, fault.rank if fault else None, self._usual_alarms
            ),
            strikes=strikes,
            first_strike=first_strike,
            strike_log=strike_log,
            curves=scoring.curves_of(steps, first_step),
            perplexity=None if gap is None else math.exp(min(self._twin_loss + gap, _MOST_LOSS)),
            loss_gap=gap,
            outcome=classify(excess[first_step - 1 :], gap, self._spread),
            ending=ending,
            last_step=last_step,
            resumed_from=resumed_from,
            corrupted_steps_kept=sum(step.is_corrupted for step in steps),
            note=note,
            seconds=time.monotonic() - began,
        )
        self._tell("run", run)

    def _restart(self, task: Task, protected: ProtectedRun, step: int) -> tuple[list[Step], float | None]:
        """The state that was vouched for is corrupted. Reach it again, and go on without the fault."""
        with self._trainer.injecting(task.fault.spec) if task.fault else contextlib.nullcontext():
            self._advance(protected, step)
        self._trainer.take_rank_0s_state()
        self._track.ending = None
        with protected.lifted():
            self._advance(protected, self._study.steps)
        return self._gathered()
