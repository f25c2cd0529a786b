"""Keeps the state that the last good step left: sealed, copied, and ready to be put back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.state_fingerprint import StateFingerprint
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.comm.group import Group
from megatron_sdc.core.snapshots import Snapshot, SnapshotPool, restore
from megatron_sdc.core.startup_block import Plan
from megatron_sdc.interfaces import Update


@dataclass(frozen=True)
class Rescue:
    """All that a checkpoint of an earlier step needs."""

    step: int
    snapshot: Snapshot
    weight_fingerprint: StateFingerprint
    counters: Any
    progress: Any
    """What else a checkpoint holds. Only the adapter reads it."""


class StateRollback:
    """All ranks make each call together."""

    def __init__(self, check: OptimizerCheck, update: UpdateCheck, plan: Plan) -> None:
        place = plan.snapshot
        self._update = update
        self.check, self._job, self._world = check, check.job, check.peers.world
        self.can_undo, self.rescues = place != "off", plan.rescues
        self.is_updated = False
        """An update has been written that is not yet part of the kept state."""
        self.seals_late = False
        """The script changes the state between steps, so it is sealed just before a step."""
        self.caveat = ""
        """Why the state that is kept cannot be vouched for, if it cannot."""
        device, size, host = self._job.device, self._job.optimizer.state_bytes, torch.device("cpu")
        self._host = SnapshotPool(plan.host_copies, size, host, device)
        self._pool = SnapshotPool(1, size, device, device) if place == "device" else self._host
        self._latest: Snapshot | None = None
        self._counters: Any = None
        self._vouched: Rescue | None = None
        self._candidate: Rescue | None = None

    def commit(self) -> None:
        if self._update.interval and not self._update.decides_early:
            self._update.written.accept(is_stale=not self.is_updated)
        if self.can_undo or self.check.interval:
            self.check.seal(follows_update=self.is_updated, is_late=self.seals_late and not self.is_updated)
        self.is_updated = False
        if self.can_undo:
            tensors = self._job.optimizer.tensors()
            self._latest = self._pool.take(tensors, self.check.state_fingerprint, self._held())

    def commit_late(self) -> None:
        """Before a step or a save: takes in what the script has changed, unless that is not finite."""
        if self.seals_late and not self._world.maximum((~self._update.written.is_finite()).long().view(1)):
            self.commit()

    def wait_for_copies(self) -> None:
        """Before anything changes the state."""
        self._pool.wait()
        self._host.wait()

    def update(self, before_kernels: Callable[[], None]) -> Update:
        self._counters = self._job.optimizer.counters() if self.can_undo else None
        self.is_updated = True
        update = self._job.optimizer.step(
            before_kernels, self.check.note_weights if self.check.interval else None
        )
        if update.is_applied:
            self.check.note_gathered()
        return update

    def undo(self) -> list[int]:
        """Take back the update, if there is one. Returns the ranks on which that failed."""
        if not (self.is_updated and self.can_undo):
            return []
        self.is_updated = False
        self._job.optimizer.set_counters(self._counters)
        return self.mend(is_damaged=True)

    def mend(self, *, is_damaged: bool) -> list[int]:
        """Put the sealed state back where it is damaged: from the snapshot, or else from a replica."""
        optimizer = self._job.optimizer
        is_whole = not is_damaged or (
            self._latest is not None and restore(self._latest, optimizer.tensors(), self._job.device)
        )
        failed = self._failing(is_whole)
        if failed and not optimizer.is_sharded:
            self._copy_from_replicas(failed)
            failed = self._failing(not self.check.state_fingerprint.is_broken(optimizer.tensors()))
            if not failed:
                self.commit()
        if not failed:
            optimizer.rewrite_weights()
        return failed

    def hold_for_rescue(self, step: int, doubt_from: int, progress: Callable[[], Any]) -> None:
        """Between steps. It keeps a state that no suspect window can reach, and the next such state."""
        if self._candidate and self._candidate.step < doubt_from:
            self._vouched, self._candidate = self._candidate, None
        if self._candidate is None and self._latest is not None:
            snapshot, optimizer = self._latest, self._job.optimizer
            if self._pool is not self._host:
                snapshot = self._host.take(optimizer.tensors(), snapshot.seal, self._held())
            self._candidate = Rescue(
                step, snapshot, self.check.weight_fingerprint, optimizer.counters(), progress()
            )

    def rescue_before(self, step: int) -> Rescue | None:
        return next((r for r in (self._candidate, self._vouched) if r and r.step < step), None)

    def go_back_to(self, rescue: Rescue) -> list[int]:
        """Returns the ranks on which that failed."""
        self._latest, self.check.state_fingerprint = rescue.snapshot, rescue.snapshot.seal
        self.check.weight_fingerprint = rescue.weight_fingerprint
        self._candidate = self._vouched = None
        self._job.optimizer.set_counters(rescue.counters)
        return self.mend(is_damaged=True)

    def _held(self) -> list[Snapshot]:
        return [rescue.snapshot for rescue in (self._vouched, self._candidate) if rescue]

    def _failing(self, is_whole: bool) -> list[int]:
        return [rank for rank, is_well in self._world.gather(is_whole).items() if not is_well]

    def _copy_from_replicas(self, failed: list[int]) -> None:
        for weights in self._job.weights():
            group = Group(weights.group, self._job.device)
            whole = [rank for rank in group.ranks if rank not in failed]
            if 0 < len(whole) < len(group):
                for tensor in (*weights.tensors.values(), *weights.optimizer_state()):
                    group.copy_from(whole[0], tensor)
