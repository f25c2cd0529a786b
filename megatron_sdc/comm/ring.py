"""Sends packed buffers to peers around a ring, under a checksum, and resends those that arrive damaged.

Without the checksum, a bad link would look like a device that computes wrong results.
"""

import copy
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.comm.group import Group
from megatron_sdc.comm.packing import CHECKSUM_BYTES
from megatron_sdc.comm.topology import Layout, MPGroup, ReplicaRing, count_on_same_node, ring_offsets
from megatron_sdc.kernels.fingerprint import bytes_of, derive_key, fingerprint
from megatron_sdc.kernels.transfers import upload

# A link that damages this many transfers in a row is taken to be down.
MAX_SENDS = 3
# The length of a buffer's metadata varies with the digits of its numbers, which should not grow a channel.
_SPARE_BYTES = 1024


class LinkDownError(Exception):
    """Raised on all ranks together, when a buffer was damaged every time that it was sent."""


class Ring:
    """This rank's place in one of the job's replica rings, and its transfers to the peers there.

    All rings have one size and the same offsets. A transfer is a collective over the whole job: every rank
    sends to the peer that is `offset` ahead in its ring, and receives from the one that is as far behind.
    """

    def __init__(self, replica_rings: Sequence[ReplicaRing], world: Group, nodes: Sequence[str]) -> None:
        """Finds this rank's ring and its peers. `nodes` names each rank's node."""
        self.replica_rings = replica_rings
        self.world = world
        self.replica_ring, self.mp_group = next(
            (ring, mp_group) for ring in replica_rings for mp_group in ring if world.rank in mp_group
        )
        self.position = self.replica_ring.index(self.mp_group)
        """The position of this rank's model-parallel group in its ring."""
        node_rings = [
            [nodes[mp_group[group_rank]] for mp_group in ring]
            for ring in replica_rings
            for group_rank in range(len(self.mp_group))
        ]
        self.offsets = ring_offsets(*node_rings)
        """The offsets of all peers, which an attribution uses. There are none with a single replica."""
        on_same_node = {offset: count_on_same_node(offset, node_rings) for offset in self.offsets}
        fewest = min(on_same_node.values(), default=0)
        self.audit_offsets = [offset for offset in self.offsets if on_same_node[offset] == fewest] or [0]
        """The offsets that routine audits use: those that leave the node most often, or else just 0."""
        self._capacities: dict[str, int] = {}
        self._send_count = 0
        self._damaged_links: list[tuple[int, int]] = []

    def mp_group_at(self, offset: int) -> MPGroup:
        """Returns the model-parallel group that is `offset` ahead of this rank's."""
        return self.replica_ring[(self.position + offset) % len(self.replica_ring)]

    def peer_at(self, offset: int) -> int:
        """Returns this rank's counterpart in the model-parallel group that is `offset` ahead."""
        return self.mp_group_at(offset)[self.mp_group.index(self.world.rank)]

    def send_recv(self, buffer: Tensor | None, offset: int, channel: str) -> Tensor | None:
        """Sends a packed buffer to the peer `offset` ahead, and returns that of the peer as far behind.

        All ranks call it together, and it waits until all buffers have arrived whole. If any rank passes
        None, all get None: the peers of its group could not replay without it. At offset 0, each rank gets
        its own buffer back. Raises LinkDownError if the damage does not stop.

        All buffers of one `channel` are padded to its capacity, which grows to fit the largest so far. So a
        size never travels ahead of the data, where damage to it would hang the receiver.
        """
        size = 0 if buffer is None else len(buffer)
        own = upload([size, buffer is None], self.world.device, torch.int64)
        failures = 0
        while failures < MAX_SENDS:
            capacity = self._capacities.get(channel, 0)
            received, is_damaged = self.send_recv_once(buffer, offset, channel)
            needed, any_missing, any_damaged = self.world.all_reduce_max(
                torch.cat([own, is_damaged[None]])
            ).tolist()
            if any_missing:
                return None
            if offset == 0:
                return buffer
            if needed > capacity:
                self._capacities[channel] = needed + _SPARE_BYTES
            if any_damaged:
                failures += 1
                self.record_damaged_links(offset, is_damaged)
            elif needed <= capacity:
                return received
        raise LinkDownError

    def send_recv_once(self, buffer: Tensor | None, offset: int, channel: str) -> tuple[Tensor, Tensor]:
        """Makes one transfer, for which the CPU does not wait. All ranks call it together.

        Returns what arrives, and a boolean scalar on the device that is true if it is damaged. A buffer that
        exceeds the channel's capacity is cut off, and only `send_recv` raises the capacity. At offset 0, and
        on a new channel, nothing is sent and the rank's own buffer comes back.
        """
        capacity = self._capacities.get(channel, 0) if offset else 0
        if buffer is None:
            buffer = torch.zeros(CHECKSUM_BYTES, dtype=torch.uint8, device=self.world.device)
        if capacity == 0:
            return buffer, torch.zeros((), dtype=torch.bool, device=buffer.device)

        self._send_count += 1
        key = derive_key("transfer", self._send_count)
        outgoing = buffer
        if len(buffer) != capacity:
            outgoing = torch.nn.functional.pad(buffer, (0, capacity - len(buffer)))
        outgoing[:CHECKSUM_BYTES] = bytes_of(_checksum(outgoing, key))
        incoming = self._exchange(outgoing, offset)
        sent_checksum = incoming[:CHECKSUM_BYTES].view(torch.int64)[0].clone()
        return incoming, _checksum(incoming, key) != sent_checksum

    def connect(self) -> None:
        """Sends a byte to each peer and one back, as results travel. All ranks call it together."""
        size = len(self.replica_ring)
        for offset in sorted({way * offset % size for offset in self.offsets for way in (1, -1)}):
            self._exchange(torch.zeros(1, dtype=torch.uint8, device=self.world.device), offset)

    def record_damaged_links(self, offset: int, is_damaged: Tensor) -> None:
        """Records which links damaged a transfer. All ranks call it together, once they know that one did."""
        links = self.world.gather([self.peer_at(-offset), self.world.rank] if is_damaged else None)
        self._damaged_links += [(link[0], link[1]) for link in links.values() if link]

    def take_damaged_links(self) -> list[tuple[int, int]]:
        """Returns the sender and receiver of each damaged transfer in the job since the last call."""
        links, self._damaged_links = self._damaged_links, []
        return links

    def _exchange(self, outgoing: Tensor, offset: int) -> Tensor:
        incoming = torch.empty_like(outgoing, device=self.world.wire)
        # They form one batch, since under NCCL a separate send and receive around a ring would deadlock.
        operations = [
            dist.P2POp(dist.isend, outgoing.to(self.world.wire), self.peer_at(offset), self.world.handle),
            dist.P2POp(dist.irecv, incoming, self.peer_at(-offset), self.world.handle),
        ]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        return incoming.to(outgoing.device)


def _checksum(buffer: Tensor, key: int) -> Tensor:
    """Clears the checksum field of a packed buffer, and returns the fingerprint of the whole buffer."""
    # The field is not just skipped, because the kernel is several times slower on data that is not aligned.
    buffer[:CHECKSUM_BYTES].zero_()
    return fingerprint(buffer, key)


class Peers:
    """All that a check needs to reach other ranks: the layout, the job's group and the two kinds of ring."""

    def __init__(self, layout: Layout, world: Group, nodes: Sequence[str]) -> None:
        self.layout = layout
        self.world = world
        self.nodes = nodes
        """The name of each rank's node."""
        self.stage = layout.stage_and_replica[world.rank][0]
        """This rank's pipeline stage."""
        self.replicas = Ring(layout.stages, world, nodes)
        """The ring in which whole model-parallel groups replay each other's work."""
        self.shards = Ring(layout.shard_rings(), world, nodes)
        """The ring in which single ranks run each other's shards of a linear."""
        self.of_attention: Peers | None = None
        """The same with the layout and the replicas of attention, if that needs its own peers."""
        if layout.of_attention:
            own = copy.copy(self)
            own.layout, own.replicas = layout.of_attention, Ring(layout.of_attention.stages, world, nodes)
            self.of_attention = own
