"""Passes parcels around the ring of replicas, sealed, and resends those that arrive damaged."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.fingerprint import bytes_of, derive_key, fingerprint
from megatron_sdc.peers.group import Group
from megatron_sdc.peers.offsets import ring_offsets
from megatron_sdc.peers.parcel import SEAL_BYTES

MAX_SENDS = 3


class LinkDownError(Exception):
    """Raised on all ranks together, when a parcel was damaged every time it was sent."""


class Ring:
    def __init__(self, replicas: Group, world: Group, nodes: Sequence[str]) -> None:
        self.replicas = replicas
        self.world = world
        self.offsets = ring_offsets([nodes[rank] for rank in replicas.ranks])
        self._capacities: dict[str, int] = {}
        self._sends = 0
        self._damage: list[tuple[int, int]] = []

    def neighbour(self, offset: int) -> int:
        return self.replicas.ranks[(self.replicas.position + offset) % len(self.replicas)]

    def shift(self, parcel: Tensor, offset: int, channel: str) -> Tensor:
        """Send to the replica `offset` ahead; return the parcel of the one that far behind.

        All parcels on a channel are padded to the largest so far. A size therefore never travels ahead of
        the data, where damage to it would hang the receiver.
        """
        if offset == 0:
            return parcel
        failures = 0
        while failures < MAX_SENDS:
            capacity = self._capacities.get(channel, 0)
            received, damaged = self._exchange(parcel, offset, capacity)
            report = torch.stack([damaged, torch.full_like(damaged, len(parcel))])
            any_damaged, needed = self.world.maximum(report).tolist()
            self._capacities[channel] = max(capacity, needed)
            if any_damaged:
                failures += 1
                links = self.world.gather([self.neighbour(-offset), self.world.rank] if damaged else None)
                self._damage += [(link[0], link[1]) for link in links.values() if link]
            elif needed <= capacity:
                return received
        raise LinkDownError

    def take_damage(self) -> list[tuple[int, int]]:
        """Sender and receiver of each parcel damaged since the last call. The same on all ranks."""
        damage, self._damage = self._damage, []
        return damage

    def _exchange(self, parcel: Tensor, offset: int, capacity: int) -> tuple[Tensor, Tensor]:
        if capacity == 0:
            return parcel, torch.zeros((), dtype=torch.int64, device=parcel.device)
        self._sends += 1
        key = derive_key("transfer", self._sends)
        # A parcel that is too long is cut, and sent again once the capacity has grown.
        outgoing = (
            parcel
            if len(parcel) == capacity
            else torch.nn.functional.pad(parcel, (0, capacity - len(parcel)))
        )
        outgoing[:SEAL_BYTES] = bytes_of(fingerprint(outgoing[SEAL_BYTES:], key))
        group, incoming = self.replicas.handle, torch.empty_like(outgoing, device=self.replicas.wire)
        # One batch: under NCCL a separate send and receive around a ring would deadlock.
        operations = [
            dist.P2POp(dist.isend, outgoing.to(self.replicas.wire), self.neighbour(offset), group),
            dist.P2POp(dist.irecv, incoming, self.neighbour(-offset), group),
        ]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        incoming = incoming.to(parcel.device)
        seal = incoming[:SEAL_BYTES].view(torch.int64)[0]
        return incoming, (fingerprint(incoming[SEAL_BYTES:], key) != seal).long()
