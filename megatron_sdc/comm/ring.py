"""Passes parcels around a ring of peers, sealed, and resends those that arrive damaged."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.comm.packing import SEAL_BYTES
from megatron_sdc.comm.topology import Circle, Layout, Team, on_same_node, ring_offsets
from megatron_sdc.kernels.fingerprint import bytes_of, derive_key, fingerprint
from megatron_sdc.kernels.transfers import upload

MAX_SENDS = 3
# An outline's length varies with the digits of its numbers.
_SPARE_BYTES = 1024


class LinkDownError(Exception):
    """Raised on all ranks together, when a parcel was damaged every time it was sent."""


class Ring:
    """This rank's place in one of several circles of equal size. All ranks of all circles shift together."""

    def __init__(self, replica_rings: Sequence[Circle], world: Group, nodes: Sequence[str]) -> None:
        self.replica_rings = replica_rings
        self.world = world
        self.replica_ring, self.mp_group = next(
            (c, mp_group) for c in replica_rings for mp_group in c if world.rank in mp_group
        )
        self.position = self.replica_ring.index(self.mp_group)
        group_ranks = [
            [nodes[mp_group[group_rank]] for mp_group in c]
            for c in replica_rings
            for group_rank in range(len(self.mp_group))
        ]
        self.offsets = ring_offsets(*group_ranks)
        sharing = {offset: on_same_node(offset, group_ranks) for offset in self.offsets}
        self.audit_offsets = [o for o in self.offsets if sharing[o] == min(sharing.values())] or [0]
        """Audits use only the peers that leave the node most often. Hearings need all of them."""
        self._capacities: dict[str, int] = {}
        self._sends = 0
        self._damage: list[tuple[int, int]] = []

    def mp_group_at(self, offset: int) -> Team:
        return self.replica_ring[(self.position + offset) % len(self.replica_ring)]

    def neighbour(self, offset: int) -> int:
        return self.mp_group_at(offset)[self.mp_group.index(self.world.rank)]

    def send_recv(self, buffer: Tensor | None, offset: int, channel: str) -> Tensor | None:
        """Send to the team `offset` ahead; return the parcel of the one that far behind.

        If any rank has no parcel, none gets one: its team could not replay without it.

        All parcels on a channel are padded to the largest so far. A size therefore never travels ahead of
        the data, where damage to it would hang the receiver.
        """
        own = upload([0 if buffer is None else len(buffer), buffer is None], self.world.device, torch.int64)
        failures = 0
        while failures < MAX_SENDS:
            capacity = self._capacities.get(channel, 0)
            received, is_damaged = self.send_recv_once(buffer, offset, channel)
            needed, any_missing, any_damaged = self.world.maximum(torch.cat([own, is_damaged[None]])).tolist()
            if any_missing or not offset:
                return None if any_missing else buffer
            if needed > capacity:
                self._capacities[channel] = needed + _SPARE_BYTES
            if any_damaged:
                failures += 1
                self.note_damage(offset, is_damaged)
            elif needed <= capacity:
                return received
        raise LinkDownError

    def take_damage(self) -> list[tuple[int, int]]:
        """Sender and receiver of each parcel damaged since the last call. The same on all ranks."""
        damage, self._damage = self._damage, []
        return damage

    def note_damage(self, offset: int, is_damaged: Tensor) -> None:
        """All ranks call it, once they know that some parcel was."""
        links = self.world.gather([self.neighbour(-offset), self.world.rank] if is_damaged else None)
        self._damage += [(link[0], link[1]) for link in links.values() if link]

    def send_recv_once(self, buffer: Tensor | None, offset: int, channel: str) -> tuple[Tensor, Tensor]:
        """What arrives, and a flag on the device for whether it is damaged. The host does not wait.

        A parcel that is longer than the channel's capacity is cut. Only `send_recv` makes that grow.
        """
        capacity = self._capacities.get(channel, 0) if offset else 0
        if buffer is None:
            buffer = torch.zeros(SEAL_BYTES, dtype=torch.uint8, device=self.world.device)
        if capacity == 0:
            return buffer, torch.zeros((), dtype=torch.bool, device=buffer.device)
        self._sends += 1
        key = derive_key("transfer", self._sends)
        outgoing = (
            buffer
            if len(buffer) == capacity
            else torch.nn.functional.pad(buffer, (0, capacity - len(buffer)))
        )
        outgoing[:SEAL_BYTES] = bytes_of(_seal_for(outgoing, key))
        group, incoming = self.world.handle, torch.empty_like(outgoing, device=self.world.wire)
        # One batch: under NCCL a separate send and receive around a ring would deadlock.
        operations = [
            dist.P2POp(dist.isend, outgoing.to(self.world.wire), self.neighbour(offset), group),
            dist.P2POp(dist.irecv, incoming, self.neighbour(-offset), group),
        ]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        incoming = incoming.to(buffer.device)
        seal = incoming[:SEAL_BYTES].view(torch.int64)[0].clone()
        return incoming, _seal_for(incoming, key) != seal


def _seal_for(buffer: Tensor, key: int) -> Tensor:
    # Cleared and not skipped, because the kernel is several times slower on what is not aligned.
    buffer[:SEAL_BYTES].zero_()
    return fingerprint(buffer, key)


class Peers:
    """All the ways in which this rank reaches the others."""

    def __init__(self, layout: Layout, world: Group, nodes: Sequence[str]) -> None:
        self.layout = layout
        self.world = world
        self.nodes = nodes
        self.stage = layout.places[world.rank][0]
        self.replicas = Ring(layout.stages, world, nodes)
        self.shards = Ring(layout.shard_rings(), world, nodes)
