"""Connects a trainer to the manager: what goes around its set-up, load, step, update and save."""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.comm.identity import identify
from megatron_sdc.config import SDCConfig, flag_of
from megatron_sdc.core.device_history import DeviceHistory
from megatron_sdc.core.manager import SDCManager
from megatron_sdc.core.monitoring import Monitoring, log_to_boards
from megatron_sdc.core.reporter import Reporter, say
from megatron_sdc.errors import EXIT_STOPPED, SDCError, exit_with
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.verdict_file import WHY_INCURABLE
from megatron_sdc.kernels.verification import verify_kernels
from megatron_sdc.mcore.checkpoints.folders import Folders
from megatron_sdc.mcore.checkpoints.load import Loads
from megatron_sdc.mcore.checkpoints.reject import RejectedCheckpoint
from megatron_sdc.mcore.checkpoints.save import Saves, UnsafeStateError, Write
from megatron_sdc.mcore.checkpoints.stop import Stopping
from megatron_sdc.mcore.features import check_options
from megatron_sdc.mcore.ft_launcher import FTLauncher
from megatron_sdc.mcore.graphs import capturing_after_snapshots
from megatron_sdc.mcore.launch import start_manager
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.startup import on_all_ranks_or_none, world_group
from megatron_sdc.mcore.train_step import MegatronStep
from megatron_sdc.mcore.trainers.base import Trainer
from megatron_sdc.verdict.types import Action, Incident, Verdict

# Megatron's optimizer returns this for a step that overflows.
_SKIPPED = (False, None, None)


class StopError(Exception):
    """Leaves `train_step` on all ranks, with no update kept."""


class TrainerHooks:
    """The calls that each trainer in `mcore.trainers` makes, on all ranks together.

    The order is `set_up`, `load`, `start`, then for each step `on_train_step_start`, `train_step`,
    `on_train_step_end` and perhaps `save`, and last `end`. The three attributes exist from `start` on.
    """

    model: MegatronModel
    manager: SDCManager
    monitoring: Monitoring

    def __init__(self, config: SDCConfig, trainer: Trainer) -> None:
        self._config = config
        self._trainer = trainer
        self._step = 0
        self._last_checked_step = 0
        self.watches = contextlib.ExitStack()
        """Patches that outlast `end`, for the save that follows the end of training."""
        self._loads: Loads | None = None
        self._stopping: Stopping | None = None
        self._stop = ""
        """The verdict that ends the job, in words."""
        self._is_interrupted = self._has_trainer_failed = False
        self._is_between_steps = True
        """Whether the loop has decided to go on, and not yet begun a step."""

    def set_up(self) -> None:
        """Refuses what cannot work, before the model is built and a checkpoint is loaded."""
        settings, storage = self._trainer.settings, self._trainer.storage
        self._world = world = world_group()
        self._launcher = FTLauncher(self._trainer, world.rank)
        self._require_same_flags()
        # The flag may be given on the faulty node alone.
        is_drill = any(world.gather(bool(self._config.inject)).values())
        with on_all_ranks_or_none(world):
            # A script's defaults and a checkpoint's arguments arrive after the parser has checked the flags.
            check_options(settings)
            if self._config.deterministic and not settings.deterministic_mode:
                raise SDCError("deterministic=True comes too late here; set Megatron's deterministic_mode")
            verify_kernels(world.device)
            self._folder = sdc_folder(self._config, storage.settings.save if storage else None)
            files = EventFiles(self._folder, is_drill=is_drill)
            ledger = _absolute("ledger", self._config.ledger or self._folder / "ledger")
            if world.rank == 0:
                files.open()
        identities = world.gather(dataclasses.astuple(identify(world.device)))
        self._devices = [Identity(*identity) for identity in identities.values()]
        self._reporter = Reporter(self._config, self._devices, files, speaks=world.rank == 0)
        self._history = DeviceHistory(
            ledger, self._folder, self._devices, world, self._reporter, is_drill=is_drill
        )
        if caution := self._trainer.caution():
            self._reporter.notice(0, "megatron", caution)
        self._stop_if_quarantined()
        if storage:
            self._folders = Folders(storage, world, self._reporter, self._folder, is_drill)
            self._folders.synchronize(self._folders.save)
            self._loads = Loads(self._folders, settings, observe=self._config.mode == "observe")

    def load(self, load: Callable[[], Any], *parts: Any, is_elsewhere: bool = False) -> Any:
        """Steers and verifies the trainer's `load`. `parts` are the chunks, optimizer and scheduler."""
        assert self._loads
        try:
            return self._loads.load(load, *parts, is_elsewhere=is_elsewhere)
        except RejectedCheckpoint as rejected:
            self._stop = f"{Verdict.CHECKPOINT} verdict at the load"
            self._launcher.before_exit(self._stop, is_at_fault=False, is_curable=rejected.is_curable)
            self._log_stop({})
            raise

    def start(self, chunks: Sequence[Any], optimizer: Any, scheduler: Any) -> None:
        """Starts the checks on the model as it has been built and loaded."""
        world, loads = self._world, self._loads
        self._step = self._trainer.steps_done()
        self._optimizer = optimizer
        with on_all_ranks_or_none(world):
            self.model = model = MegatronModel(chunks, optimizer, scheduler, world.device, self._trainer)
        record = loads.record if loads else None
        self.manager = manager = start_manager(
            model, world, self._history, self._config, self._reporter, record
        )
        manager.before_stop = self._before_stop
        if loads:
            manager.inherit(loads.caveat, record.update_guard if record else None)
            places = [device.place for device in self._devices]
            self._saves = Saves(model, manager, self._folders, places, loads)
            self._stopping = Stopping(model, scheduler, manager, self._folders, loads, self._saves)
            manager.after_letting_through = self._stopping.add_caveats
        if (committed := manager.rollback.fingerprints).are_checked:
            self.watches.enter_context(
                model.data_parallel.watching_forced_gathers(committed.watching_forced_gather)
            )
        self.watches.enter_context(capturing_after_snapshots())
        self.monitoring = Monitoring(
            manager, world, self._reporter, self._folder, self._step, can_exit=self._trainer.saves
        )
        manager.runner.before_attribution = self._launcher.begin_incident
        if notice := self._launcher.watch_sections():
            self._reporter.notice(self._step, "ft_launcher", notice)
        if self._config.evidence:
            from megatron_sdc.ops.diagnosis.save import EvidenceSaver

            saver = EvidenceSaver(model, world, self._devices, self._folder, self._reporter)
            manager.runner.after_attribution = saver.save

    def on_train_step_start(self, context: Any) -> None:
        self._step = self._trainer.steps_done() + 1
        self._is_interrupted = self._is_between_steps = False

    def train_step(self, train_step: Callable[..., Any], call: inspect.BoundArguments) -> Any:
        """Runs the trainer's `train_step` under the checks, and returns its result or raises StopError."""
        with self.manager.stopwatch.timing(is_ours=True):
            self.monitoring.begin_step(self._step)
        is_stopped = False
        with self.manager.stopwatch.timing(is_ours=False):
            if self.manager.is_paused:
                self._last_checked_step = self._step
                result = train_step(*call.args, **call.kwargs)
            else:
                result, is_stopped = self._checked_train_step(train_step, call)
        with self.manager.stopwatch.timing(is_ours=True):
            self.monitoring.end_step((None, None) if is_stopped else self._trainer.figures(result))
        self._launcher.end_incident()
        if is_stopped:
            self._log_stop(self.monitoring.scalars())
            raise StopError
        self._has_trainer_failed = self._trainer.has_failed(result)
        return result

    def on_train_step_end(self, context: Any) -> None:
        if self._last_checked_step != self._step:
            exit_with("the step ran unchecked: this script replaces Megatron's train_step or its schedule")

    def log_to_boards(self) -> None:
        log_to_boards(*self._trainer.boards(), self._step, self.monitoring.scalars())

    def decide_exit(self, decide: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        """Runs the trainer's `checkpoint_and_decide_exit`, which takes a request to exit for a signal.

        A real signal would also kill the loader's workers and the writer of an asynchronous save.
        """
        settings = self._trainer.loop_settings
        is_last = self._step >= settings.train_iters
        if is_last or not self.monitoring.must_exit:
            exits = decide(*args, **kwargs)
            # Before the last step, only an exit at this interval is meant to end the run.
            is_at_interval = settings.exit_interval and self._step % settings.exit_interval == 0
            self._is_interrupted = bool(exits and not (is_last or is_at_interval))
            self._is_between_steps = not exits
            return exits
        self._reporter.say(f"saving step {self._step} and exiting, on request.")
        handler = types.SimpleNamespace(signals_received=lambda: [True])
        with patched(settings, exit_signal_handler=True), self._trainer.using_signal_handler(handler):
            self._is_interrupted = decide(*args, **kwargs)
        return self._is_interrupted

    def save(self, step: int, write: Write, *, is_regular: bool) -> Any:
        """Checks the state and has the trainer `write` it. If it must not be saved, the job ends here."""
        assert self._trainer.storage
        try:
            result = self._saves.save(step, write, is_regular=is_regular)
        except UnsafeStateError:
            self._log_stop(self.monitoring.scalars())
            self._trainer.storage.finish_saves()
            self.end()
            self._world.gather(None)
            raise SystemExit(EXIT_STOPPED) from None
        self._launcher.end_incident()
        self.monitoring.note_save(step)
        if self._is_between_steps:
            # Megatron 0.21 exits after such a save, to be launched again at a new batch size.
            self._is_interrupted = step < self._trainer.loop_settings.train_iters
        return result

    def end(self) -> None:
        """Ends training. After a stop, it writes the rescue checkpoint and says where a restart resumes."""
        if self._stopping and self._stop:
            self._launcher.begin_incident()
            self._stopping.finish()
            self._launcher.end_incident()
        elif self._has_trainer_failed:
            # A summary would make the run look finished.
            return
        self._reporter.summary(self._step, self.manager.runs, is_interrupted=self._is_interrupted)
        self.monitoring.end(is_interrupted=self._is_interrupted)

    def _checked_train_step(
        self, train_step: Callable[..., Any], call: inspect.BoundArguments
    ) -> tuple[Any, bool]:
        """Runs Megatron's step with our schedule and update in it. Also returns whether to stop."""
        as_ours = functools.partial(self.manager.stopwatch.timing, is_ours=True)
        schedule = call.arguments["forward_backward_func"]
        call.arguments["forward_backward_func"] = as_ours()(
            functools.partial(self._checked_schedule, schedule)
        )
        with as_ours():
            self.manager.begin_step(
                self._step, self._stopping.progress if self._stopping else lambda trust: None
            )
        try:
            with patched(self._optimizer, step=as_ours()(self._checked_update)):
                result, is_stopped = train_step(*call.args, **call.kwargs), False
        except StopError:
            result, is_stopped = None, True
        with as_ours():
            self.manager.end_step()
        return result, is_stopped

    def _checked_schedule(self, schedule: Callable[..., Any], **arguments: Any) -> Any:
        self._last_checked_step = self._step
        try:
            work = MegatronStep(self.model, self._step, schedule, arguments)
        except SDCError as error:
            exit_with(error)
        if self.manager.compute(work).action is Action.STOP:
            raise StopError
        try:
            return work.keep()
        except BaseException:
            # Megatron's own checks end the job here. What was found so far must still be reported.
            self.manager.end_step()
            raise

    def _checked_update(self) -> Any:
        step = self.manager.step
        assert step
        step.update()
        if step.action is Action.STOP:
            raise StopError
        return _SKIPPED if step.is_abandoned else step.latest_update.result

    def _before_stop(self, incident: Incident) -> Incident:
        if self._stopping:
            incident = self._stopping.mark_suspects(incident)
        self._tell_launcher(incident)
        return incident

    def _tell_launcher(self, incident: Incident) -> None:
        nodes = ", ".join(dict.fromkeys(self._devices[rank].node for rank in incident.ranks))
        self._stop = f"{incident.verdict} verdict at step {incident.step}{f', on {nodes}' if nodes else ''}"
        self._launcher.before_exit(
            self._stop,
            is_at_fault=incident.verdict is Verdict.HARDWARE and self._world.rank in incident.ranks,
            is_curable=incident.verdict not in WHY_INCURABLE,
        )

    def _log_stop(self, scalars: dict[str, float]) -> None:
        """Shows the stop on the boards, since the trainer logs nothing of a step that is not finished."""
        try:
            log_to_boards(*self._trainer.boards(), self._step, scalars, self._stop)
        except Exception as error:
            # The rescue is still to be saved.
            say(f"cannot log the stop to TensorBoard or W&B: {type(error).__name__}: {error}")

    def _stop_if_quarantined(self) -> None:
        with on_all_ranks_or_none(self._world):
            self._history.read()
        self._history.share()
        stops = self._config.on_quarantined == "stop" and self._config.mode == "protect"
        if incident := self._history.flag_quarantined(stops=stops):
            self._tell_launcher(incident)
            self._log_stop({})
            self._reporter.incidents([incident])
            self._reporter.summary(0, {})
            self._world.gather(None)
            raise SystemExit(EXIT_STOPPED)

    def _require_same_flags(self) -> None:
        # Ranks that disagreed on when to check would wait for each other forever.
        own = dataclasses.replace(self._config, dir=None, ledger=None, inject=(), hook=None)
        by_rank = self._world.gather(dataclasses.asdict(own))
        with on_all_ranks_or_none(self._world):
            for rank, settings in by_rank.items():
                for field, value in settings.items():
                    if value != by_rank[0][field]:
                        raise SDCError(f"{flag_of(field)} differs between rank 0 and rank {rank}")


def sdc_folder(config: SDCConfig, checkpoints: str | None) -> Path:
    """Returns the folder of the run's records: `--sdc-dir`, or else `sdc` in a local save folder."""
    parent = checkpoints if checkpoints and "://" not in checkpoints else "."
    return _absolute("dir", config.dir or Path(parent) / "sdc")


def _absolute(field: str, path: str | Path) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError as error:
        raise SDCError(f"{flag_of(field)}: cannot find {str(path)!r}: {error}") from error
