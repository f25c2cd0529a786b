"""The `optimizer` check: its state must not change between updates, and a peer must get the same update."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatron_sdc.checks.base import (
    Attempt,
    Check,
    CheckContext,
    Contribution,
    Inspection,
    Measurement,
    Planning,
)
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.replay.attribution import REPEATS
from megatron_sdc.checks.replay.transfer import PeerTransfer, Unpack
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.shards import Shards
from megatron_sdc.state.update_stats import Place
from megatron_sdc.verdict import vote_rules
from megatron_sdc.verdict.types import Attribution, Resolution
from megatron_sdc.verdict.votes import ReplayResult, is_majority
from megatron_sdc.workload import Capability, Workload

STEPS_BETWEEN_SLICES = 10
SLICE = 1 << 16
"""The number of elements whose update a peer replays."""
# Kernels may round the end of a tensor in another way than its middle.
_ROUNDING = 2**-20
_STATE, _SLICES = "state", "slices"
# In a vote on a slice, this is the result of its origin, and of each replay that agrees with that.
_AS_CLAIMED = 0


class OptimizerCheck(Check):
    """Compares the state with its committed fingerprints, and has a peer replay a slice of the update."""

    name = "optimizer"
    purpose = (
        f"its state must not change between updates; every {STEPS_BETWEEN_SLICES} steps a peer redoes a slice"
    )
    requires = Capability.OPTIMIZER_STATE
    uses_snapshot = True
    checks_forward_backward = False

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._committed = context.rollback.fingerprints
        self._committed.are_checked = bool(interval)
        layout = self.peers.layout
        if layout.replicas <= 2 and layout.mp_group_size > 1:
            # Two replicas give no majority, and any rank can replay any slice.
            self.ring = self.peers.shards
        # In protect mode without snapshots, a wrong update is not worth finding in a slice.
        self._replays_slices = context.rollback.has_snapshots or not context.protects
        self._is_requested = True
        """Whether a slice of the next update is replayed, due or not."""
        self._requested_place: Place | None = None
        self._recording: Tree = None
        self._shard: str | None = None
        """The shard whose slice the recording holds."""
        self._start = 0
        self._offset = 0
        self._transfer = PeerTransfer(self, _SLICES)

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(2 * workload.state_bytes, workload)

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if not intervals[cls.name]:
            yield "The optimizer's state is not checked."
        elif why_no_snapshot and planning.config.mode != "observe":
            yield "The optimizer's kernel is not checked, and damage to state without a copy stops the job."

    def request_slice(self, place: Place | None) -> None:
        """Has a slice of the next update replayed: the one around `place`, on a rank that gives one."""
        self._is_requested = True
        self._requested_place = place or self._requested_place

    @property
    def last_passed_slice(self) -> int | None:
        return self.last_passes.get(_SLICES)

    def has_finite_gradient_in_slice(self) -> bool:
        """Returns whether this rank has recorded a slice of the latest update, with finite gradients."""
        return bool(self._shard) and bool(self._recording["given"]["gradient"].isfinite().all())

    def after_backward(self, attempt: Attempt) -> Tensor:
        self.subject = _STATE
        return self._committed.any_changed()

    def before_save(self, inspection: Inspection) -> Tensor | None:
        return self._committed.any_changed() if self.interval else None

    def before_update(self, attempt: Attempt) -> None:
        if not self._is_slice_due(attempt):
            return
        self._recording = {}
        optimizer = self.model.optimizer
        if self._requested_place and not optimizer.is_elementwise(self._requested_place[0]):
            self._requested_place = None
        shards = Shards.of(optimizer.shards())
        if len(choices := np.flatnonzero(shards.coefficient("reach") == 0)):
            cycle, index = divmod(attempt.step // STEPS_BETWEEN_SLICES, len(choices))
            shard = shards[int(choices[index])]
            slices = -(-len(shard.master) // SLICE)
            self._shard, element = self._requested_place or (shard.name, cycle % slices * SLICE)
            self._requested_place = None
            self._start = element - element % SLICE
            self._recording = {"given": self.model.optimizer.slice_of(self._shard, self._start, SLICE)}

    def after_update(self, attempt: Attempt) -> Contribution | None:
        if not self._is_slice_due(attempt):
            return None
        if self._shard:
            optimizer = self.model.optimizer
            self._recording["result"] = optimizer.values_of(
                optimizer.slice_of(self._shard, self._start, SLICE)
            )
        offsets = self.ring.audit_offsets
        self._offset = offsets[attempt.step // STEPS_BETWEEN_SLICES % len(offsets)]

        def compare(unpack_received: Unpack | None) -> Tensor:
            self.has_compared = unpack_received is not None
            self._is_disputed = self._disputes(unpack_received() if unpack_received else None)
            return self._is_disputed

        contribution = self._transfer.send_and_compare(self._recording, self._offset, compare)

        def evaluate(totals: Tensor) -> bool | Measurement:
            # This is not reached after an overflow, so a request then holds for the next update.
            self._is_requested = False
            self.subject = _SLICES
            return contribution.evaluate(totals)

        return Contribution(contribution.values, evaluate)

    def attribute(self, attempt: Attempt) -> Resolution:
        # `StateVerifier` has attributed a change of the state, as it does before any other finding.
        if self.subject == _STATE or not self._replays_slices:
            return Resolution()
        found = self._vote_on_slices()
        if self.context.failures.report(self, attempt.step):
            return Resolution(
                vote_rules.attribute_incomplete_vote(self.name, found or []) if self.last_passed_slice else []
            )
        if found is None:
            if attempt.facts.is_update_finite:
                self.switch_off(attempt.step, "most devices do not repeat their own update")
            return Resolution()
        self._is_requested = self.context.can_retry
        return Resolution(found or [vote_rules.attribute_unexplained(self.name)])

    def release(self) -> None:
        self._recording = self._shard = None

    def subjects(self) -> Iterable[str]:
        return [_STATE, _SLICES] if self._replays_slices else [_STATE]

    def replaying_peer(self) -> int:
        return self.ring.peer_at(self._offset)

    def switch_off(self, step: int, why: str) -> None:
        """Ends only the replay of slices. The fingerprints of the state need no peer."""
        self._replays_slices = False
        self.context.reporter.switched_off(
            step, self.name, why, part="the peer's redo of a slice of the update"
        )

    def _is_slice_due(self, attempt: Attempt) -> bool:
        return self._replays_slices and (self._is_requested or attempt.step % STEPS_BETWEEN_SLICES == 0)

    def _vote_on_slices(self) -> list[Attribution] | None:
        """Has each rank's slice replayed by itself and by its peers.

        Returns None if most devices miss their own update, so that the replay itself is in doubt.
        """
        ring = self.ring
        own = [(ring.peer_at(-self._offset), bool(self._is_disputed))]
        for offset in (0, *ring.offsets):
            buffer = None
            with self.failing_softly():
                buffer = pack(self._recording, self.model.device)
            received = ring.send_recv(buffer, offset, channel=self.name)
            for _ in range(REPEATS):
                is_disputed = self._disputes(None if received is None else unpack(received))
                own.append((ring.peer_at(-offset), bool(is_disputed)))
        gathered = self.peers.world.gather([self._shard, own])
        found: list[Attribution] = []
        for replica_ring in ring.replica_rings:
            for devices in zip(*replica_ring, strict=True):
                shards = {rank: gathered[rank][0] for rank in devices if gathered[rank][0]}
                results = [
                    ReplayResult(r, r, _AS_CLAIMED, shard, is_original=True) for r, shard in shards.items()
                ]
                results += [
                    ReplayResult(origin, device, int(differs), shards[origin])
                    for device in devices
                    for origin, differs in gathered[device][1]
                    if origin in shards
                ]
                miss_their_own = {r.origin for r in results if r.origin == r.device and r.result}
                is_lone_and_proven = len(devices) == 1 and self.last_passed_slice
                if is_majority(len(miss_their_own), len(devices)) and not is_lone_and_proven:
                    return None
                found += vote_rules.attribute_replays(self.name, results)
        return [replace(a, reason=f"In the optimizer's kernel: {a.reason}") for a in found]

    def _disputes(self, recording: Tree) -> Tensor:
        """Returns a flag on the device: whether it gets another update from a slice than its origin did."""
        flags = [torch.zeros((), dtype=torch.bool, device=self.model.device)]
        if recording:
            with self.failing_softly():
                optimizer = self.model.optimizer
                before = {name: t.abs() for name, t in optimizer.values_of(recording["given"]).items()}
                for name, own in optimizer.update_slice(recording["given"]).items():
                    theirs = recording["result"][name]
                    rounding = max(_ROUNDING, torch.finfo(own.dtype).eps)
                    tolerance = rounding * (before.get(name, 0) + torch.minimum(own.abs(), theirs.abs()))
                    is_close = (own - theirs).abs() <= tolerance + torch.finfo(own.dtype).smallest_normal
                    # The same NaN here clears the origin's kernel. The NaN itself is a finding of its own.
                    flags.append(~(is_close | (own == theirs) | (own.isnan() & theirs.isnan())).all())
        return torch.stack(flags).any()
