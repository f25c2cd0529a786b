"""What every rank does: train a healthy beginning once, and branch off it for each fault."""

import contextlib
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.campaign import scoring
from megatron_sdc.lab.campaign.protected import ProtectedRun
from megatron_sdc.lab.campaign.protections import NO_PROTECTION, Protection
from megatron_sdc.lab.campaign.results import RARE_MODES, Run, read_run, run_path
from megatron_sdc.lab.campaign.scoring import (
    DIVERGED_AFTER,
    Alarm,
    GroundTruth,
    Spread,
    StateSample,
    StepMetrics,
    classify,
)
from megatron_sdc.lab.campaign.study import Study, Task
from megatron_sdc.lab.campaign.trainer import CampaignTrainer, StepOutput
from megatron_sdc.lab.faults.injector import Injector

RECORDS_FOLDER = "records"
_STEPS_BETWEEN_POLLS = 5
_LOGGED_STRIKES = 8
# The largest loss whose exponential is a float.
_MOST_LOSS = 709


class RunFolders:
    """Points the link `current`, which is the `--sdc-dir`, at the records of the run under way.

    The trunk is the healthy beginning. A branch starts with a copy of the trunk's records.
    """

    def __init__(self, folder: Path, scratch: Path, *, writes: bool) -> None:
        self._records = folder / RECORDS_FOLDER
        self._scratch = scratch
        self._writes = writes
        self.current = scratch / "current"
        self._trunk = scratch

    def begin_trunk(self) -> None:
        if self._writes:
            self._trunk = Path(tempfile.mkdtemp(dir=self._scratch))
            self.back_to_trunk()

    def branch(self, run_id: str | None) -> None:
        """Begins a branch. Without an id, or if the protection writes nothing, its records are not kept."""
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


@dataclass
class _Progress:
    """One rank's record of a run so far."""

    steps: list[StepMetrics] = field(default_factory=list)
    """The measured steps. They end at the study's last step, even if the run goes on."""
    held_out_loss: float | None = None
    last_step: int = 0
    ending: str | None = None
    non_finite_losses: int = 0
    first_strike: int | None = None


class SeriesRunner:
    """Makes runs on one rank. Nearly every method holds a collective, so all ranks make the same calls."""

    def __init__(
        self,
        study: Study,
        trainer: CampaignTrainer,
        folder: Path,
        scratch: Path,
        report: Callable[[int | Task | Run], None],
    ) -> None:
        """Prepares the runs.

        `report` is given the number of each step, each faulty task as it begins, and each finished run.
        """
        self._study = study
        self._trainer = trainer
        self._folder = folder
        self._report = report
        self._world = trainer.world
        self._ground_truth = GroundTruth(trainer.weights)
        self._folders = RunFolders(folder, scratch, writes=self._world.rank == 0)
        self._progress = _Progress()
        self._twin_seed = 0
        self._twin_samples: list[StateSample] = []
        self._usual_alarms: list[Alarm] = []

    def run(self, series: Sequence[Sequence[Task]]) -> None:
        """Makes the runs of one precision. Each series has one seed and protection, in order of onset."""
        # A fault that could never strike is refused before any training.
        for fault in {task.fault for tasks in series for task in tasks if task.fault}:
            with self._trainer.injecting(fault.spec):
                self._report(0)
        first = series[0][0]
        # The twin that is needed first comes last, and so is still in memory.
        twins = sorted(self._study.twins(first.precision), key=lambda twin: twin.seed == first.seed)
        runs = [self._stored(twin) or self._train_twin(twin) for twin in twins]
        runs.sort(key=lambda run: run.seed)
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
        began = time.monotonic()
        self._twin_samples = []
        self._twin_seed = task.seed
        self._trainer.begin(task.seed)
        self._progress = _Progress()
        with self._protected(NO_PROTECTION) as protected:
            self._advance(protected, self._study.steps)
        steps, loss = self._gathered()
        if loss is None or not all(math.isfinite(value) for value in (loss, *(step.loss for step in steps))):
            raise SDCError(f"{task.id} diverges without a fault; lower learning_rate in [training]")
        self._twin_steps = steps
        self._twin_loss = loss
        run = Run(
            **task.labels,
            perplexity=_perplexity(loss),
            last_step=self._study.steps,
            curves=scoring.curves_of(steps, 1),
            loss_gap=0.0,
            seconds=time.monotonic() - began,
        )
        self._report(run)
        return run

    def _run_series(self, tasks: Sequence[Task]) -> None:
        study = self._study
        first = tasks[0]
        faulty = [(task, task.fault) for task in tasks if task.fault]
        assert first.protection
        is_protected = first.protection != NO_PROTECTION
        began = time.monotonic()
        self._progress = _Progress()
        self._trainer.begin(first.seed)
        self._usual_alarms = []
        with self._protected(first.protection) as protected:
            self._advance(protected, min((fault.onset for _, fault in faulty), default=1) - 1)
            # The clean run comes first, even if it is stored: its alarms are no detections.
            clean = Task(first.precision, first.seed, first.protection)
            with self._branch(protected, clean) as go_back:
                self._advance(protected, study.steps + study.follow if is_protected else study.steps)
                self._usual_alarms = protected.alarms()
                self._conclude(clean, protected, go_back, None, began)
            for task, fault in faulty:
                self._advance(protected, fault.onset - 1)
                began = time.monotonic()
                self._report(task)
                # Otherwise a rank could crash in this run before rank 0 has reported the end of the last.
                self._world.gather(None)
                with self._branch(protected, task) as go_back:
                    with self._trainer.injecting(fault.spec) as injector:
                        self._advance(protected, study.steps, injector)
                        if is_protected and fault.mode in study.follow_modes:
                            self._follow(protected, injector, until_named=fault.mode in RARE_MODES)
                    self._conclude(task, protected, go_back, injector, began)

    @contextlib.contextmanager
    def _protected(self, protection: Protection) -> Iterator[ProtectedRun]:
        self._folders.begin_trunk()
        protected = ProtectedRun(self._trainer, protection, self._folders.current, self._study.model.warm_up)
        with protected.in_force():
            yield protected

    @contextlib.contextmanager
    def _branch(self, protected: ProtectedRun, task: Task) -> Iterator[Callable[[], None]]:
        """Restores the state of training after the block. Yields a function that restores it sooner."""
        restore = self._trainer.mark(protected, self._progress)

        def go_back() -> None:
            restore()
            self._folders.branch(None)

        self._folders.branch(task.id)
        yield go_back
        restore()
        self._folders.back_to_trunk()

    def _advance(self, protected: ProtectedRun, last: int, injector: Injector | None = None) -> None:
        """Trains and measures up to the step `last`, unless the run is stopped or diverges before it."""
        trainer = self._trainer
        progress = self._progress
        while trainer.step < last and not progress.ending:
            progress.last_step = step = trainer.step + 1
            self._report(step)
            result = protected.train_step()
            if injector and not progress.first_strike and any(site.strikes for site in injector.sites):
                progress.first_strike = step
            if result.is_stopped:
                progress.ending = "stopped"
                return
            if step <= self._study.steps:
                progress.steps.append(self._measure(step, result))
            if step == self._study.steps:
                progress.held_out_loss = trainer.held_out_loss()
            progress.non_finite_losses = 0 if math.isfinite(result.loss) else progress.non_finite_losses + 1
            if progress.non_finite_losses == DIVERGED_AFTER:
                progress.ending = "crash"

    def _measure(self, step: int, result: StepOutput) -> StepMetrics:
        """Compares the state with the twin's after the same step. The twin's own run records that state."""
        sample = self._ground_truth.read(self._trainer.state())
        if len(self._twin_samples) < step:
            self._twin_samples.append(sample)
        twin = self._twin_samples[step - 1]
        differs = sample.digest != twin.digest
        distance = sample.distance_from(twin) if differs else 0.0
        return StepMetrics(result.loss, result.gradient_norm, self._trainer.largest_logit, distance, differs)

    def _follow(self, protected: ProtectedRun, injector: Injector, *, until_named: bool) -> None:
        """Trains on past the study's last step, for as long as the fault is undetected, or else unnamed."""
        last = self._study.steps + self._study.follow
        while self._trainer.step < last and not self._progress.ending:
            if not until_named and scoring.detections(
                protected.alarms(), self._first_strike(), self._usual_alarms
            ):
                return
            self._advance(protected, min(self._trainer.step + _STEPS_BETWEEN_POLLS, last), injector)

    def _first_strike(self) -> int | None:
        return min(filter(None, self._world.gather(self._progress.first_strike).values()), default=None)

    def _gathered(self) -> tuple[list[StepMetrics], float | None]:
        """Returns the steps and the held-out loss, each of the rank that is worst off."""
        ranks = self._world.gather((self._progress.steps, self._progress.held_out_loss)).values()
        losses = [loss for _, loss in ranks if loss is not None]
        return scoring.merged([steps for steps, _ in ranks]), scoring.worst(losses) if losses else None

    def _conclude(
        self,
        task: Task,
        protected: ProtectedRun,
        go_back: Callable[[], None],
        injector: Injector | None,
        began: float,
    ) -> None:
        """Scores the run that has just ended, and reports it. A stopped run is scored by its restart."""
        fault = task.fault
        alarms = protected.alarms()
        first_strike = self._first_strike()
        ending = self._progress.ending or "finished"
        last_step = self._progress.last_step
        own_strikes = sum(site.strikes for site in injector.sites) if injector else 0
        own_log = injector.strike_log()[:_LOGGED_STRIKES] if injector else []
        strikes, strike_log = self._world.gather((own_strikes, own_log))[fault.rank if fault else 0]
        steps, loss = self._gathered()
        resumed_from = None
        note = ""
        if ending == "stopped":
            stop = [alarm for alarm in alarms if alarm.verified_step is not None][-1]
            resumed_from = stop.verified_step or 0
            note = f"{stop.check}: {stop.note}"
            if last_step > self._study.steps:
                # The run had already delivered its model.
                resumed_from = None
            elif not any(step.is_corrupted for step in steps[:resumed_from][-1:]):
                # A restart from a clean state repeats the twin.
                kept = steps[:resumed_from]
                steps = kept + self._twin_steps[len(kept) :]
                loss = self._twin_loss
            elif resumed_from < self._study.steps:
                go_back()
                steps, loss = self._restart(task, protected, resumed_from)
        elif ending == "crash":
            note = f"the loss was NaN or Inf for {DIVERGED_AFTER} steps"
        first_step = fault.onset if fault else 1
        gap = None
        if loss is not None and math.isfinite(loss) and ending != "crash":
            gap = loss - self._twin_loss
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
            perplexity=None if gap is None else _perplexity(self._twin_loss + gap),
            loss_gap=gap,
            outcome=classify(excess[first_step - 1 :], gap, self._spread),
            ending=ending,
            last_step=last_step,
            resumed_from=resumed_from,
            corrupted_steps_kept=sum(step.is_corrupted for step in steps),
            note=note,
            seconds=time.monotonic() - began,
        )
        self._report(run)

    def _restart(
        self, task: Task, protected: ProtectedRun, step: int
    ) -> tuple[list[StepMetrics], float | None]:
        """Reaches the corrupted state that passed as verified, and trains on from it without the fault."""
        with self._trainer.injecting(task.fault.spec) if task.fault else contextlib.nullcontext():
            self._advance(protected, step)
        self._trainer.take_first_replicas_state()
        self._progress.ending = None
        with protected.lifted():
            self._advance(protected, self._study.steps)
        return self._gathered()


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _MOST_LOSS))
