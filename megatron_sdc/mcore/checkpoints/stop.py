"""What a stop does to the checkpoints: the marks, the rescue, and the word on where a restart resumes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron.core.rerun_state_machine import RerunState, get_rerun_state_machine
from torch.distributed.checkpoint.api import CheckpointException

from megatron_sdc.core.manager import CheckpointTrust, SDCManager
from megatron_sdc.core.rollback import Rescue
from megatron_sdc.formats.checkpoints.catalog import Catalog, Checkpoint
from megatron_sdc.formats.checkpoints.choice import or_from_the_nodes, resume_point, without_a_checkpoint
from megatron_sdc.formats.checkpoints.marks import SUSPECT, Mark
from megatron_sdc.interfaces import Tree
from megatron_sdc.mcore.checkpoints.folders import CHECK, Folders
from megatron_sdc.mcore.checkpoints.load import Loads
from megatron_sdc.mcore.checkpoints.save import Saves, UnsafeStateError
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.trainers.base import Progress
from megatron_sdc.verdict.types import Incident, Verdict

_NO_CHECKPOINT = "there is no checkpoint to resume from"


@dataclass(frozen=True)
class _Progress:
    of_trainer: Progress
    scheduler_steps: int
    model_state: Tree
    standing: CheckpointTrust


class Stopping:
    """All ranks make each call together."""

    def __init__(
        self,
        job: MegatronModel,
        scheduler: Any,
        manager: SDCManager,
        folders: Folders,
        loads: Loads,
        saves: Saves,
    ) -> None:
        self._job, self._scheduler, self._manager = job, scheduler, manager
        self._folders, self._loads, self._saves = folders, loads, saves
        self._storage, self._world, self._reporter = folders.storage, folders.world, folders.reporter
        self._first_step = job.host.steps_done() + 1
        loaded = loads.resumed_from
        self._earlier = loaded if loaded and not folders.is_save_folder(loaded) else None
        self.incident: Incident | None = None

    def progress(self, standing: CheckpointTrust) -> _Progress:
        """Between steps: what a rescue needs besides the snapshot."""
        state = self._job.state(self._job.root)
        return _Progress(self._storage.progress(), self._scheduler.num_steps, state, standing)

    def mark_suspects(self, incident: Incident) -> Incident:
        """Before the verdict is written, so that nothing that acts on it can resume from one of them.

        Returns the incident with its final window.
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
        """In observe mode, which steers no load, the checkpoints in a fault's window become unverified."""
        incident = self._within_earlier_stops(incident)
        start, earlier, reason = incident.suspect_from, self._saves.doubted, self._reason(incident)
        if start is None or (earlier and earlier[0] <= start):
            return
        self._saves.doubted = start, reason

        def add(catalog: Catalog, steps: set[int]) -> None:
            for step in steps:
                catalog.add_caveat(step, reason)

        self._change_reached(incident, add)

    def _reason(self, incident: Incident) -> str:
        start = incident.suspect_from
        reason = f"{incident.verdict} at step {incident.step} puts the steps from {start} on in doubt"
        return reason + ", in a drill" * self._folders.is_drill

    def _change_reached(self, incident: Incident, change: Callable[[Catalog, set[int]], None]) -> None:
        """On rank 0, `change` gets each folder with those of its steps that lie in the incident's window."""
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
        """Once all saves under way are complete."""
        if not ((incident := self.incident) and self._own_folders()):
            return
        self._settle(incident)
        if start := incident.suspect_from:
            self._folders.set_aside_local(incident.step, lambda step: step >= start)
        newest = self._first(incident, functools.partial(self._newest_good, incident))
        rescue = self._manager.rollback.rescue_before(incident.suspect_from or incident.step)
        if rescue and rescue.step > max(
            self._world.share(newest.step if newest else 0), self._first_step - 1
        ):
            self._write_rescue(rescue, incident.step)
            newest = self._first(incident, functools.partial(self._newest_good, incident))
        is_dated = incident.verdict in (Verdict.HARDWARE, Verdict.INCONCLUSIVE) or incident.suspect_from
        if newest and is_dated and self._folders.may_change(newest.path.parent):
            with self._folders.on_rank_0(
                incident.step, "note that the stop has spared a checkpoint", newest.path.parent
            ) as catalog:
                if catalog:
                    catalog.note_spared(newest.step, self._parties(incident))
        forecast = self._first(incident, functools.partial(self._forecast, newest))
        local = self._first(incident, or_from_the_nodes) or ""
        self._reporter.resume_point(newest.step if newest else None, (forecast or _NO_CHECKPOINT) + local)

    def _own_folders(self) -> list[Path]:
        return [folder for folder in (self._folders.save, self._earlier) if folder]

    def _first[T](self, incident: Incident, find: Callable[[Catalog], T | None]) -> T | None:
        """What rank 0 finds in the save folder, or else in the one that was loaded. None on other ranks."""
        for folder in self._own_folders():
            with self._folders.on_rank_0(incident.step, "read the checkpoints", folder) as catalog:
                if catalog and (found := find(catalog)):
                    return found
        return None

    def _parties(self, incident: Incident) -> set[str]:
        """The empty name stands for a fault that is no device's."""
        return {self._saves.devices[rank] for rank in incident.ranks} or {""}

    def _within_earlier_stops(self, incident: Incident) -> Incident:
        """An earlier stop has dated this device's fault. Meeting it again says nothing new about the past."""
        start, parties = incident.suspect_from, self._parties(incident)
        if start is None:
            return incident

        def newest_spared(catalog: Catalog) -> int | None:
            steps = (step for step in reversed(catalog.steps) if start <= step < self._first_step)
            return next((step for step in steps if catalog.checkpoint(step).was_spared_for(parties)), None)

        if not (newest := self._world.share(self._first(incident, newest_spared))):
            return incident
        attributions = [
            replace(r, suspect_from=r.suspect_from and max(r.suspect_from, newest + 1), predates_launch=False)
            for r in incident.attributions
        ]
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
        """It does not rely on the marks, which may not have been written."""
        end = incident.suspect_from or incident.step + 1
        end = min(end, self._first_step) if catalog.folder == self._earlier else end
        found = resume_point(catalog)
        return found if found and found.step < end else catalog.newest_usable(before=end)

    def _forecast(self, good: Checkpoint | None, catalog: Catalog) -> str | None:
        """What a restart from this folder does, or else what it takes to make it load `good`."""
        temporaries, is_read = catalog.of_non_persistent(), self._loads.reads(catalog.folder)
        temporary, by_itself = temporaries.folder if temporaries else None, resume_point(catalog)
        if not good:
            ending = f"so a restart {without_a_checkpoint(catalog)}"
            return f"{_NO_CHECKPOINT}, {ending}" if is_read and not by_itself else None
        if good.path.parent not in (catalog.folder, temporary):
            return None
        is_rescue = good.record is not None and good.record.is_rescue
        lacks_optimizer = good.step in self._saves.steps and not (
            is_rescue or self._storage.saves_optimizer()
        )
        needs = {
            f"--load {self._folders.name_of(catalog.folder)}": self._earlier or not is_read,
            f"--ckpt-step {good.step}": not by_itself or by_itself.path != good.path,
            "--no-load-optim": lacks_optimizer and self._storage.loads_optimizer(),
        }
        flags = " ".join(flag for flag, is_needed in needs.items() if is_needed)
        kind = "non-persistent " if good.path.parent == temporary else "rescue " * is_rescue
        return (
            f"a restart{f' with {flags}' * bool(flags)} resumes from the {kind}checkpoint of step {good.step}"
        )

    def _write_rescue(self, rescue: Rescue, step: int) -> None:
        progress: _Progress = rescue.progress
        if lost := self._manager.rollback.go_back_to(rescue):
            self._reporter.notice(
                step, CHECK, f"No rescue checkpoint: the snapshot of rank {lost[0]} is damaged."
            )
            return
        self._job.set_state(self._job.root, progress.model_state)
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
                self._saves.save(rescue.step, write, is_regular=True, rescued=progress.standing)
        except UnsafeStateError:
            self._reporter.notice(
                step, CHECK, "No rescue checkpoint: its weights do not stay intact on the devices."
            )
        except (OSError, CheckpointException) as error:
            self._reporter.notice(step, CHECK, f"No rescue checkpoint: {str(error).splitlines()[-1]}")
