"""The checks' life cycle, and what goes around a trainer's load, step, update and save."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_sdc.comm.group import Group
from megatron_sdc.comm.identity import identify
from megatron_sdc.comm.ring import Peers
from megatron_sdc.config import SDCConfig, flag_of
from megatron_sdc.core.device_history import DeviceHistory
from megatron_sdc.core.manager import SDCManager
from megatron_sdc.core.monitoring import Monitoring
from megatron_sdc.core.plan import make_plan
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.snapshots import free_host_bytes
from megatron_sdc.core.startup_block import count, in_words
from megatron_sdc.core.suspect_window import Launch
from megatron_sdc.errors import EXIT_STOPPED, SDCError, exit_with
from megatron_sdc.formats.checkpoints.records import CheckpointRecord
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.formats.identity import Identity
from megatron_sdc.kernels.fingerprint import verify_device
from megatron_sdc.mcore import workload as survey
from megatron_sdc.mcore.checkpoints.folders import Folders
from megatron_sdc.mcore.checkpoints.load import Loads
from megatron_sdc.mcore.checkpoints.save import Saves, UnsafeStateError, Write, rescue_hindrance
from megatron_sdc.mcore.checkpoints.stop import Stopping
from megatron_sdc.mcore.features import check_options
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.startup import on_all_ranks_or_none, world_group
from megatron_sdc.mcore.train_step import MegatronStep
from megatron_sdc.mcore.trainers.base import Trainer, exclude_if_at_fault
from megatron_sdc.verdict.types import Action, Incident


def start_manager(
    job: MegatronModel,
    world: Group,
    history: DeviceHistory,
    config: SDCConfig,
    reporter: Reporter,
    first_step: int,
    record: CheckpointRecord | None,
) -> SDCManager:
    devices = history.devices
    with on_all_ranks_or_none(world):
        layout = survey.find_layout(job, world)
        if config.update_rule == "published" and job.optimizer.unsupported_reason:
            raise SDCError(
                f"--sdc-update-rule published needs a snapshot, but {job.optimizer.unsupported_reason}"
            )
    job.optimizer.number_slots(world)
    workload = survey.measure_workload(job, layout, world, rescue_hindrance(job.host.storage))
    nodes = [device.node for device in devices]
    plan = make_plan(config, workload, layout.replicas, [device.kind for device in devices])
    # All ranks look before any allocates.
    with on_all_ranks_or_none(world):
        _require_room(
            nodes[world.rank], nodes.count(nodes[world.rank]) * plan.host_copies * plan.snapshot_bytes
        )
    launch = Launch(
        first_step=first_step,
        inherited_doubt=record.doubt_from if record else None,
        took_part=not record or devices[world.rank].place in record.devices,
    )
    with on_all_ranks_or_none(world):
        try:
            manager = SDCManager(job, Peers(layout, world, nodes), plan, config, reporter, launch, history)
        except torch.OutOfMemoryError as error:
            size = in_words(plan.snapshot_bytes)
            raise SDCError(
                f"--sdc-snapshot {plan.snapshot}: rank {world.rank} has no room for {size}"
            ) from error
    if record:
        manager.update.rule.load(record.update_guard)
    description = (
        f"{survey.describe(job.config, layout.replicas)} on {count(len(set(nodes)), 'node')} "
        f"({devices[0].kind}), {count(job.config.num_layers, 'layer')}, "
        f"microbatches per step: {workload.microbatches}"
    )
    reporter.start(first_step, plan, description)
    return manager


def _require_room(node: str, needed: int) -> None:
    if needed and (free := free_host_bytes()) is not None and needed > free:
        raise SDCError(
            f"--sdc-snapshot: the ranks on {node} need {in_words(needed)} of host memory, and "
            f"{in_words(free)} is free. Use --use-distributed-optimizer, more memory, or --sdc-snapshot off"
        )


# What Megatron's optimizer returns for a step that overflows.
_SKIPPED = (False, None, None)


class StopError(Exception):
    """Leaves `train_step` with no update kept."""


class TrainerHooks:
    """Each host has a subclass, which calls these methods at the right places. All ranks call them."""

    def __init__(self, config: SDCConfig, host: Trainer) -> None:
        self._config, self._host = config, host
        self._step = 0
        self._guarded_step = 0
        self._watches = contextlib.ExitStack()
        """They outlast `end`, for the save that follows the end of training."""
        self._loads: Loads | None = None
        self._stopping: Stopping | None = None

    def set_up(self) -> None:
        """Fail early, before the model is built and a checkpoint is loaded."""
        settings, storage, self._world = self._host.settings, self._host.storage, world_group()
        self._require_same_flags()
        # The flag may be given on the faulty node alone.
        is_drill = any(self._world.gather(bool(self._config.inject)).values())
        with on_all_ranks_or_none(self._world):
            # Again, because a script's defaults and a checkpoint's arguments arrive after parsing.
            check_options(settings)
            if self._config.deterministic and not settings.deterministic_mode:
                raise SDCError("deterministic=True comes too late here; set Megatron's deterministic_mode")
            verify_device(self._world.device)
            self._files = files = EventFiles(
                sdc_folder(self._config, storage.settings.save if storage else None), is_drill=is_drill
            )
            ledger = _absolute("ledger", self._config.ledger or files.folder / "ledger")
            if self._world.rank == 0:
                files.open()
        identities = self._world.gather(dataclasses.astuple(identify(self._world.device)))
        self._devices = [Identity(*identity) for identity in identities.values()]
        self._reporter = Reporter(self._config, self._devices, files, speaks=self._world.rank == 0)
        self._history = DeviceHistory(
            ledger, files.folder, self._devices, self._world, self._reporter, is_drill=is_drill
        )
        if caution := self._host.caution():
            self._reporter.notice(0, "megatron", caution)
        self._consult_ledger()
        if storage:
            self._folders = Folders(storage, self._world, self._reporter, files.folder, is_drill)
            self._folders.synchronize(self._folders.save)
            self._loads = Loads(self._folders, settings, observe=self._config.mode == "observe")

    def load(self, load: Callable[[], Any], *parts: Any, is_elsewhere: bool = False) -> Any:
        """`parts` are the model's chunks, the optimizer and the scheduler."""
        assert self._loads
        return self._loads.load(load, *parts, is_elsewhere=is_elsewhere)

    def start(self, chunks: Sequence[Any], optimizer: Any, scheduler: Any) -> None:
        self._step, self._optimizer, world = self._host.steps_done(), optimizer, self._world
        with on_all_ranks_or_none(world):
            self._job = job = MegatronModel(chunks, optimizer, scheduler, world.device, self._host)
        loads = self._loads
        self._manager = manager = start_manager(
            job,
            world,
            self._history,
            self._config,
            self._reporter,
            self._step + 1,
            loads.record if loads else None,
        )
        if loads:
            manager.inherit_caveat(loads.caveat)
            self._saves = Saves(
                job, manager, self._folders, [device.place for device in self._devices], loads.origin
            )
            self._stopping = Stopping(job, scheduler, manager, self._folders, loads, self._saves)
            manager.after_letting_through = self._stopping.add_caveats
        if (sealed := manager.rollback.check).interval:
            self._watches.enter_context(job.buffers.watching_forced_gathers(sealed.watching_forced_gather))
        manager.before_stop = self._before_stop
        self._monitoring = Monitoring(manager, world, self._reporter, self._files.folder, self._host)
        if self._config.evidence:
            from megatron_sdc.ops.diagnosis.save import EvidenceKeeper

            evidence = EvidenceKeeper(job, world, self._devices, self._files.folder, self._reporter)
            manager.examiner.after_hearing = evidence.keep

    def on_train_step_start(self, context: Any) -> None:
        self._step = self._host.steps_done() + 1

    def train_step(self, train_step: Callable[..., Any], call: inspect.BoundArguments) -> Any:
        """In place of the trainer's, whose schedule is its `forward_backward_func`. May raise StopError."""
        self._monitoring.begin_step(self._step)
        is_stopped = False
        with self._manager.stopwatch.timing(is_ours=False):
            if self._manager.is_paused:
                self._guarded_step, result = self._step, train_step(*call.args, **call.kwargs)
            else:
                result, is_stopped = self._checked_train_step(train_step, call)
        self._monitoring.end_step()
        if is_stopped:
            raise StopError
        return result

    def on_train_step_end(self, context: Any) -> None:
        if self._guarded_step != self._step:
            exit_with("the step ran unchecked: this script replaces Megatron's train_step or its schedule")

    def save(self, step: int, write: Write, *, is_regular: bool) -> Any:
        assert self._host.storage
        try:
            return self._saves.save(step, write, is_regular=is_regular)
        except UnsafeStateError:
            self._host.storage.finish_saves()
            self.end()
            self._world.gather(None)
            raise SystemExit(EXIT_STOPPED) from None

    def end(self) -> None:
        if self._stopping:
            self._stopping.finish()
        self._reporter.summary(self._step, self._manager.runs)
        self._monitoring.end()

    def _consult_ledger(self) -> None:
        with on_all_ranks_or_none(self._world):
            self._history.read()
        self._history.share()
        stops = (self._config.on_quarantined, self._config.mode) == ("stop", "protect")
        if incident := self._history.flag_quarantined(stops=stops):
            exclude_if_at_fault(incident, self._world.rank, self._host)
            self._reporter.incidents([incident])
            self._reporter.summary(0, {})
            self._world.gather(None)
            raise SystemExit(EXIT_STOPPED)

    def _before_stop(self, incident: Incident) -> Incident:
        if self._stopping:
            incident = self._stopping.mark_suspects(incident)
        exclude_if_at_fault(incident, self._world.rank, self._host)
        return incident

    def _checked_train_step(
        self, train_step: Callable[..., Any], call: inspect.BoundArguments
    ) -> tuple[Any, bool]:
        ours = functools.partial(self._manager.stopwatch.timing, is_ours=True)
        schedule = call.arguments["forward_backward_func"]
        call.arguments["forward_backward_func"] = ours()(functools.partial(self._guarded_schedule, schedule))
        with ours():
            self._manager.begin_step(
                self._step, self._stopping.progress if self._stopping else lambda standing: None
            )
        try:
            with patched(self._optimizer, step=ours()(self._guarded_update)):
                result, is_stopped = train_step(*call.args, **call.kwargs), False
        except StopError:
            result, is_stopped = None, True
        with ours():
            self._manager.end_step()
        return result, is_stopped

    def _guarded_schedule(self, schedule: Callable[..., Any], **arguments: Any) -> Any:
        self._guarded_step = self._step
        try:
            work = MegatronStep(self._job, self._step, schedule, arguments)
        except SDCError as error:
            exit_with(error)
        if self._manager.compute(work).action is Action.STOP:
            raise StopError
        try:
            return work.keep()
        except BaseException:
            # Megatron's own checks end the job here. What was found so far must still be said.
            self._manager.end_step()
            raise

    def _guarded_update(self) -> Any:
        transaction = self._manager.transaction
        assert transaction
        transaction.update()
        if transaction.action is Action.STOP:
            raise StopError
        return _SKIPPED if transaction.is_abandoned else transaction.latest_update.result

    def _require_same_flags(self) -> None:
        """Ranks that disagreed on when to check would wait for each other forever."""
        settings = self._world.gather(
            dataclasses.asdict(dataclasses.replace(self._config, dir=None, ledger=None, inject=()))
        )
        with on_all_ranks_or_none(self._world):
            for rank, own in settings.items():
                for field in own:
                    if own[field] != settings[0][field]:
                        raise SDCError(f"{flag_of(field)} differs between rank 0 and rank {rank}")


def sdc_folder(config: SDCConfig, checkpoints: str | None) -> Path:
    default = Path(checkpoints if checkpoints and "://" not in checkpoints else ".") / "sdc"
    return _absolute("dir", config.dir or default)


def _absolute(field: str, path: str | Path) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError as error:
        raise SDCError(f"{flag_of(field)}: cannot find {str(path)!r}: {error}") from error
