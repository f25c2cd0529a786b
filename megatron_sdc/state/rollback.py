"""Applies updates so that they can be undone, and keeps earlier states for a rescue checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.interfaces import ModelAdapter, OptimizerCounters, Update, WeightObserver
from megatron_sdc.state.fingerprints import CommittedFingerprints, StateFingerprint
from megatron_sdc.state.snapshots import Snapshot, SnapshotPool, restore
from megatron_sdc.state.update_stats import UpdateStats
from megatron_sdc.verdict import state_rules
from megatron_sdc.verdict.types import Attribution


@dataclass(frozen=True)
class Rescue:
    """All that it takes to write a checkpoint of an earlier step."""

    step: int
    snapshot: Snapshot
    weight_fingerprint: StateFingerprint
    counters: OptimizerCounters
    progress: object
    """The trainer's part of a checkpoint, which only Megatron's side reads."""


class StateRollback:
    """Holds the committed state: the masters and moments that the last good step left.

    An update is committed or undone, or else the job stops. All ranks make each call together.
    """

    def __init__(
        self, model: ModelAdapter, world: Group, place: str, interval: int, host_copies: int, *, rescues: bool
    ) -> None:
        """Allocates the snapshots. `place` is host, device or off, and `interval` is that on the host."""
        self._model = model
        self._world = world
        self._place = place
        self._interval = interval
        self.has_snapshots = place != "off"
        self.can_undo = self.has_snapshots
        """Whether the committed state has a snapshot. With any interval, the launch's first state has one."""
        self.rescues = rescues
        self.fingerprints = CommittedFingerprints(model.optimizer, model.device)
        self.update_stats = UpdateStats(model.optimizer, model.device)
        self.is_updated = False
        """Whether an update has been written that is not yet committed."""
        self.commits_late = False
        """Whether the script changes the state between steps, so that it is committed again before each."""
        self.caveat = ""
        """Why the committed state cannot be verified, or an empty string."""
        size = model.optimizer.state_bytes
        self._host_pool = SnapshotPool(host_copies, size, torch.device("cpu"), model.device)
        self._pool = self._host_pool
        if place == "device":
            self._pool = SnapshotPool(1, size, model.device, model.device)
        self._latest: Snapshot | None = None
        self._counters: OptimizerCounters = None
        self._verified: Rescue | None = None
        """A state from before any suspect window that the checks could open."""
        self._candidate: Rescue | None = None
        """The next state to become that."""

    @property
    def can_always_undo(self) -> bool:
        return self._place == "device" or (self._place == "host" and self._interval == 1)

    def set_interval(self, interval: int) -> None:
        """Changes the steps between two snapshots on the host, and takes one if this state has none.

        The fingerprints stay, so that damage since the commit is still found.
        """
        self._interval = interval
        if self.has_snapshots and not self.can_undo:
            self.can_undo = True
            self._take_snapshot(self._model.optimizer.tensors())

    def before_step(self, step: int) -> None:
        """Takes the snapshot that is due before this step, unless the commit has."""
        if self.has_snapshots and not self.can_undo and step % self._interval == 0:
            self.can_undo = True
            self._take_snapshot(self._model.optimizer.tensors())
        self.fingerprints.before_step()

    def update(self, run: Callable[[WeightObserver | None], Update]) -> Update:
        """Has `run` make Megatron's optimizer step, with an observer of the weights that it gathers."""
        fingerprints = self.fingerprints
        self.wait_for_copies()
        self._counters = self._model.optimizer.counters() if self.can_undo else None
        self.is_updated = True
        fingerprints.before_update()
        update = run(fingerprints.before_gather if fingerprints.are_checked else None)
        if update.is_applied:
            fingerprints.after_update()
        return update

    def commit(self) -> None:
        """Makes the present state the one to go back to."""
        if self.is_updated:
            self.can_undo = self.can_always_undo
        else:
            self._drop_candidate_of_this_state()
        is_as_written = self.is_updated and not self._model.optimizer.changes_after_step
        self.update_stats.commit(is_stale=not is_as_written)
        state = self._model.optimizer.tensors()
        if self.has_snapshots or self.fingerprints.are_checked:
            is_late = self.commits_late and not self.is_updated
            self.fingerprints.take(state, follows_update=is_as_written, is_late=is_late)
        self.is_updated = False
        if self.can_undo:
            self._take_snapshot(state)
        else:
            self._latest = None
            self._pool.forget_tensors()

    def commit_script_changes(self) -> None:
        """Commits what the script has changed, unless that is not finite. It precedes a step or a save."""
        if self.commits_late and not self._world.all_reduce_max(
            (~self.update_stats.is_finite()).long().view(1)
        ):
            self.commit()

    def wait_for_copies(self) -> None:
        """Makes the device finish the snapshots. Call it before anything changes the state."""
        self._pool.wait()
        self._host_pool.wait()

    def undo(self, check: str = "optimizer") -> list[Attribution]:
        """Takes back the update, if there is one. If that fails, it returns why, in the name of `check`.

        Without a snapshot it does nothing, and `is_updated` stays set.
        """
        if not (self.is_updated and self.can_undo):
            return []
        self.is_updated = False
        self._model.optimizer.set_counters(self._counters)
        return state_rules.attribute_lost_snapshot(check, self.restore(is_damaged=True))

    def restore(self, *, is_damaged: bool) -> list[int]:
        """Puts the committed state back on the ranks that pass `is_damaged`. Returns those where that failed.

        The state comes from the snapshot, or else from a replica.
        """
        self.wait_for_copies()
        optimizer = self._model.optimizer
        is_whole = not is_damaged
        if is_damaged and self._latest is not None:
            is_whole = restore(self._latest, optimizer.tensors(), self._model.device)
        if failed := self._failing(is_whole):
            self._drop_candidate_of_this_state()
        if failed and not optimizer.is_sharded:
            self._copy_from_replicas(failed)
            failed = self._failing(not self.fingerprints.state.differs_from(optimizer.tensors()))
            if not failed:
                self.commit()
        if not failed:
            optimizer.rewrite_weights()
        return failed

    def hold_for_rescue(self, step: int, doubt_from: int, progress: Callable[[], object]) -> None:
        """Keeps a state that no suspect window can reach, and the next such state. Call it between steps."""
        if self._candidate and self._candidate.step < doubt_from:
            self._verified, self._candidate = self._candidate, None
        if self._candidate is None and self._latest is not None:
            snapshot, optimizer = self._latest, self._model.optimizer
            if self._pool is not self._host_pool:
                if (step + 1) % self._interval:
                    return
                snapshot = self._host_pool.take(optimizer.tensors(), snapshot.fingerprint, self._held())
            self._candidate = Rescue(
                step, snapshot, self.fingerprints.weights, optimizer.counters(), progress()
            )

    def rescue_before(self, step: int) -> Rescue | None:
        """Returns the newest state that is held from before `step`."""
        return next((r for r in (self._candidate, self._verified) if r and r.step < step), None)

    def go_back_to(self, rescue: Rescue) -> list[int]:
        """Puts an earlier state on the devices, to be saved. Returns the ranks on which that failed."""
        self._latest, self.can_undo, self.is_updated = rescue.snapshot, True, False
        self.fingerprints.state = rescue.snapshot.fingerprint
        self.fingerprints.weights = rescue.weight_fingerprint
        self._candidate = self._verified = None
        self._model.optimizer.set_counters(rescue.counters)
        return self.restore(is_damaged=True)

    def _take_snapshot(self, state: Mapping[str, Tensor]) -> None:
        self._latest = self._pool.take(state, self.fingerprints.state, self._held())

    def _drop_candidate_of_this_state(self) -> None:
        """Gives up a rescue of the committed state, which may have changed while it was being copied."""
        if self._candidate and self._candidate.snapshot.fingerprint is self.fingerprints.state:
            self._candidate = None

    def _held(self) -> list[Snapshot]:
        return [rescue.snapshot for rescue in (self._verified, self._candidate) if rescue]

    def _failing(self, is_whole: bool) -> list[int]:
        return [rank for rank, is_well in self._world.gather(is_whole).items() if not is_well]

    def _copy_from_replicas(self, failed: list[int]) -> None:
        for weights in self._model.weights():
            group = Group(weights.group, self._model.device)
            whole = [rank for rank in group.ranks if rank not in failed]
            if 0 < len(whole) < len(group):
                for tensor in (*weights.tensors.values(), *weights.optimizer_state()):
                    group.broadcast_tensor(whole[0], tensor)
