"""What a stop does to the checkpoints: the marks, the rescue, and the message on where a restart resumes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron.core.rerun_state_machine import RerunState, get_rerun_state_machine
from torch.distributed.checkpoint.api import CheckpointException

from megatron_sdc.core.manager import CheckpointTrust, SDCManager
from megatron_sdc.formats.checkpoints.catalog import Catalog, Checkpoint
from megatron_sdc.formats.checkpoints.choice import fallback_clause, local_checkpoint_clause, resume_point
from megatron_sdc.formats.checkpoints.marks import SUSPECT, Mark
from megatron_sdc.interfaces import Tree
from megatron_sdc.mcore.checkpoints.folders import CHECK, Folders
from megatron_sdc.mcore.checkpoints.load import Loads
from megatron_sdc.mcore.checkpoints.save import Saves, UnsafeStateError
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.trainers.base import Progress
from megatron_sdc.state.rollback import Rescue
from megatron_sdc.verdict.types import Incident, Verdict

_NO_CHECKPOINT = "there is no checkpoint to resume from"


@dataclass(frozen=True)
class _Progress:
    """Holds what a rescue checkpoint needs besides the snapshot, as it was between two steps."""

    of_trainer: Progress
    scheduler_steps: int
    model_state: Tree
    trust: CheckpointTrust


class Stopping:
    """Leaves the checkpoints so that a restart resumes from a good one. All ranks make each call together."""

    def __init__(
        self,
        model: MegatronModel,
        scheduler: Any,
        manager: SDCManager,
        folders: Folders,
        loads: Loads,
        saves: Saves,
    ) -> None:
        self._model = model
        self._scheduler = scheduler
        self._manager = manager
        self._folders = folders
        self._loads = loads
        self._saves = saves
        self._storage = folders.storage
        self._world = folders.world
        self._reporter = folders.reporter
        self._first_step = model.trainer.steps_done() + 1
        loaded = loads.resumed_from
        self._earlier = loaded if loaded and not folders.is_save_folder(loaded) else None
        """The folder that the launch resumed from, unless it is the save folder."""
        self.incident: Incident | None = None
        """The incident that stops the job, once there is one."""

    def progress(self, trust: CheckpointTrust) -> _Progress:
        """Returns what a rescue needs besides the snapshot. The manager calls it between steps."""
        state = self._model.state(self._model.root)
        return _Progress(self._storage.progress(), self._scheduler.num_steps, state, trust)

    def mark_suspects(self, incident: Incident) -> Incident:
        """Marks the checkpoints in the suspect window, and returns the incident with its final window.

        It is called before the verdict is written, so that no restart can resume from one of them.
        """
        for folder in filter(self._folders.may_change, self._own_folders()):
            self._folders.try_to_synchronize(incident.step, folder)
        self.incident = incident = self._within_earlier_stops(incident)
        if (start := incident.suspect_from) is None:
            return incident
        mark = Mark(SUSPECT, self._reason(incident), start == 1 and self._loads.can_start_afresh)
        self._change_reached(incident, lambda catalog, steps: catalog.mark(dict.fromkeys(steps, mark)))
        return incident

    def add_caveats(self, incident: Incident) -> None:
        """Makes the checkpoints in a fault's window unverified, for observe mode, which steers no load."""
        incident = self._within_earlier_stops(incident)
        start = incident.suspect_from
        earlier = self._saves.doubted
        if start is None or (earlier and earlier[0] <= start):
            return
        reason = self._reason(incident)
        self._saves.doubted = start, reason

        def add(catalog: Catalog, steps: set[int]) -> None:
            for step in steps:
                catalog.add_caveat(step, reason)

        self._change_reached(incident, add)

    def _reason(self, incident: Incident) -> str:
        start = incident.suspect_from
        reason = f"{incident.verdict} at step {incident.step} puts the steps from {start} on in doubt"
        return f"{reason}, in a drill" if self._folders.is_drill else reason

    def _change_reached(self, incident: Incident, change: Callable[[Catalog, set[int]], None]) -> None:
        """Calls `change` on rank 0 for each folder, with those of its steps in the suspect window."""
        start = incident.suspect_from or incident.step
        for folder in filter(self._folders.may_change, self._own_folders()):
            task = f"mark the checkpoints from step {start} on in {self._folders.name_of(folder)} as suspect"
            with self._folders.on_rank_0(incident.step, task, folder) as catalog:
                if catalog:
                    steps = {step for step in catalog.steps if step < self._first_step}
                    if folder != self._earlier:
                        # Non-persistent ones have no folder here, and the one that was loaded may be such.
                        steps |= {*self._saves.steps, self._first_step - 1}
                    change(catalog, {step for step in steps if step >= start})

    def finish(self) -> None:
        """Saves the rescue checkpoint, and says where a restart resumes. Without a stop it does nothing.

        It is called at the end of training, once all saves under way are complete.
        """
        if not ((incident := self.incident) and self._own_folders()):
            return
        self._settle(incident)
        if start := incident.suspect_from:
            self._folders.set_aside_local(incident.step, lambda step: step >= start)
        newest = self._first(incident, functools.partial(self._newest_good, incident))
        rescue = self._manager.rollback.rescue_before(incident.suspect_from or incident.step)
        if rescue:
            newest_step = self._world.broadcast_json(newest.step if newest else 0)
            if rescue.step > max(newest_step, self._first_step - 1):
                self._write_rescue(rescue, incident.step)
                newest = self._first(incident, functools.partial(self._newest_good, incident))
        is_dated = incident.verdict in (Verdict.HARDWARE, Verdict.INCONCLUSIVE) or incident.suspect_from
        if newest and is_dated and self._folders.may_change(newest.path.parent):
            task = "note that the stop has spared a checkpoint"
            with self._folders.on_rank_0(incident.step, task, newest.path.parent) as catalog:
                if catalog:
                    catalog.note_spared(newest.step, self._parties(incident))
        advice = self._first(incident, functools.partial(self._restart_advice, newest))
        local = self._first(incident, local_checkpoint_clause) or ""
        self._reporter.resume_point(newest.step if newest else None, (advice or _NO_CHECKPOINT) + local)

    def _own_folders(self) -> list[Path]:
        return [folder for folder in (self._folders.save, self._earlier) if folder]

    def _first[T](self, incident: Incident, find: Callable[[Catalog], T | None]) -> T | None:
        """Returns what rank 0 finds in the save folder, or else in the loaded one. Other ranks get None."""
        for folder in self._own_folders():
            with self._folders.on_rank_0(incident.step, "read the checkpoints", folder) as catalog:
                if catalog and (found := find(catalog)):
                    return found
        return None

    def _parties(self, incident: Incident) -> set[str]:
        """Returns the devices that the incident names. The empty name stands for a fault of no device."""
        return {self._saves.devices[rank] for rank in incident.ranks} or {""}

    def _within_earlier_stops(self, incident: Incident) -> Incident:
        """Returns the incident, with its window cut to after the newest checkpoint that a stop has spared.

        That stop has dated this device's fault. Meeting the fault again says nothing new about the past.
        """
        start = incident.suspect_from
        parties = self._parties(incident)
        if start is None:
            return incident

        def newest_spared(catalog: Catalog) -> int | None:
            steps = (step for step in reversed(catalog.steps) if start <= step < self._first_step)
            return next((step for step in steps if catalog.checkpoint(step).was_spared_for(parties)), None)

        if not (newest := self._world.broadcast_json(self._first(incident, newest_spared))):
            return incident
        attributions = []
        for attribution in incident.attributions:
            suspect_from = attribution.suspect_from
            if suspect_from:
                suspect_from = max(suspect_from, newest + 1)
            attributions.append(replace(attribution, suspect_from=suspect_from, predates_launch=False))
        return replace(incident, attributions=tuple(attributions))

    def _settle(self, incident: Incident) -> None:
        for folder in filter(self._folders.may_change, self._own_folders()):
            task = (
                f"keep a launch without --sdc from the suspect checkpoints in {self._folders.name_of(folder)}"
            )
            with self._folders.on_rank_0(incident.step, task, folder) as catalog:
                if catalog:
                    self._folders.settle(catalog)

    def _newest_good(self, incident: Incident, catalog: Catalog) -> Checkpoint | None:
        """Returns the newest usable checkpoint before the window, even if the marks were not written."""
        end = incident.suspect_from or incident.step + 1
        if catalog.folder == self._earlier:
            end = min(end, self._first_step)
        found = resume_point(catalog)
        return found if found and found.step < end else catalog.newest_usable(before=end)

    def _restart_advice(self, good: Checkpoint | None, catalog: Catalog) -> str | None:
        """Returns what a restart from this folder does, or which flags make it load `good`.

        Returns None if there is nothing to say about this folder.
        """
        non_persistent = catalog.of_non_persistent()
        non_persistent_folder = non_persistent.folder if non_persistent else None
        is_read = self._loads.reads(catalog.folder)
        by_itself = resume_point(catalog)
        if not good:
            ending = f"so a restart {fallback_clause(catalog)}"
            return f"{_NO_CHECKPOINT}, {ending}" if is_read and not by_itself else None
        if good.path.parent not in (catalog.folder, non_persistent_folder):
            return None
        is_rescue = good.record is not None and good.record.is_rescue
        has_optimizer = is_rescue or good.step not in self._saves.steps or self._storage.saves_optimizer()
        flags = []
        if self._earlier or not is_read:
            flags.append(f"--load {self._folders.name_of(catalog.folder)}")
        if not by_itself or by_itself.path != good.path:
            flags.append(f"--ckpt-step {good.step}")
        if not has_optimizer and self._storage.loads_optimizer():
            flags.append("--no-load-optim")
        restart = f"a restart with {' '.join(flags)}" if flags else "a restart"
        if good.path.parent == non_persistent_folder:
            kind = "non-persistent checkpoint"
        elif is_rescue:
            kind = "rescue checkpoint"
        else:
            kind = "checkpoint"
        return f"{restart} resumes from the {kind} of step {good.step}"

    def _write_rescue(self, rescue: Rescue, step: int) -> None:
        """Rolls the model and the trainer back to the snapshot, and saves them. A failure is a notice."""
        progress = rescue.progress
        assert isinstance(progress, _Progress)
        if lost := self._manager.rollback.go_back_to(rescue):
            self._reporter.notice(
                step, CHECK, f"No rescue checkpoint: the snapshot of rank {lost[0]} is damaged."
            )
            return
        self._model.set_state(self._model.root, progress.model_state)
        for holder, values in progress.of_trainer.counters:
            vars(holder).update(values)
        self._scheduler.num_steps = progress.scheduler_steps
        # Saved in the middle of a step, it would make the next launch skip its first forward and backward.
        between_steps = patched(
            get_rerun_state_machine(), state=RerunState.NOT_RUNNING_YET, current_iteration=rescue.step
        )
        write = functools.partial(self._storage.save_rescue, rescue.step, progress.of_trainer)
        try:
            with between_steps, self._manager.quietly(), self._storage.saving_everything():
                self._saves.save(rescue.step, write, is_regular=True, rescued=progress.trust)
        except UnsafeStateError:
            self._reporter.notice(
                step, CHECK, "No rescue checkpoint: its weights do not stay intact on the devices."
            )
        except (OSError, CheckpointException) as error:
            self._reporter.notice(step, CHECK, f"No rescue checkpoint: {str(error).splitlines()[-1]}")
