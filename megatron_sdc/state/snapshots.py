"""Copies of the optimizer's masters and moments, from which an update can be undone."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron_sdc.kernels.transfers import copy_all
from megatron_sdc.state.fingerprints import StateFingerprint
from megatron_sdc.state.paced_copy import PacedCopier, pieces_of
from megatron_sdc.state.pinned import allocate_pinned

_ALIGNMENT = 16
# This leaves room for each tensor's alignment.
_SPARE_BYTES = 1 << 20


@dataclass(frozen=True)
class Snapshot:
    tensors: Mapping[str, Tensor]
    fingerprint: StateFingerprint
    buffer: Tensor


class SnapshotPool:
    """A few buffers, allocated once on the device or pinned on the host, and the copies into them."""

    def __init__(self, buffers: int, size: int, place: torch.device, device: torch.device) -> None:
        self._place = place
        self._copier = PacedCopier(device) if place.type == "cpu" and device.type == "cuda" else None
        self._buffers = [self._allocate(size + _SPARE_BYTES) for _ in range(buffers)]
        self._filling: Tensor | None = None
        """The buffer of the latest copy."""
        self._layout: object = None
        self._sources: list[Tensor] = []
        self._targets: dict[int, tuple[Mapping[str, Tensor], list[Tensor]]] = {}
        """For each buffer, the place of each tensor, and the pieces that match `_sources`."""

    def take(
        self, tensors: Mapping[str, Tensor], fingerprint: StateFingerprint, keep: Iterable[Snapshot]
    ) -> Snapshot:
        """Copies `tensors` into a buffer that none of `keep` uses. Call `wait` before they change.

        From a GPU to the host, the copy runs beside whatever comes next. If the tensors change meanwhile,
        the snapshot misses its fingerprint. So does an earlier one that is unfinished and not in `keep`.
        """
        taken = {id(snapshot.buffer) for snapshot in keep}
        if id(self._filling) in taken:
            self.wait()
        index = next(i for i, buffer in enumerate(self._buffers) if id(buffer) not in taken)
        copies, targets = self._places(index, tensors)
        self._filling = self._buffers[index]
        if self._copier:
            self._copier.start(targets, self._sources)
        else:
            copy_all(targets, self._sources)
        return Snapshot(copies, fingerprint, self._filling)

    def wait(self) -> None:
        """Makes later work on the device come after the copy, whose rest now goes at full speed."""
        if self._copier:
            self._copier.finish()

    def forget_tensors(self) -> None:
        """Lets go of the tensors of the latest `take`, which a load may have replaced."""
        self._layout, self._sources, self._targets = None, [], {}

    def _places(self, index: int, tensors: Mapping[str, Tensor]) -> tuple[Mapping[str, Tensor], list[Tensor]]:
        # `_sources` keeps the memory of the earlier tensors, so no other tensor can have got its address.
        layout = [*tensors], [*map(Tensor.data_ptr, tensors.values())], [*map(Tensor.numel, tensors.values())]
        if layout != self._layout:
            self._layout, self._targets = layout, {}
            self._sources = self._pieces(tensor.detach() for tensor in tensors.values())
        if index not in self._targets:
            sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
            if sum(sizes) > len(self._buffers[index]):
                self._buffers[index] = self._allocate(sum(sizes))
            buffer, starts = self._buffers[index], itertools.accumulate(sizes, initial=0)
            places = {
                name: buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for (name, tensor), start in zip(tensors.items(), starts, strict=False)
            }
            self._targets[index] = places, self._pieces(places.values())
        return self._targets[index]

    def _pieces(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return pieces_of(tensors) if self._copier else list(tensors)

    def _allocate(self, size: int) -> Tensor:
        if self._copier:
            return allocate_pinned(size)
        return torch.empty(size, dtype=torch.uint8, device=self._place)


def restore(snapshot: Snapshot, tensors: Mapping[str, Tensor], device: torch.device) -> bool:
    """Copies a snapshot back, and returns whether the result is whole. A damaged snapshot is not copied.

    Call its pool's `wait` first.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    if snapshot.fingerprint.differs_from(snapshot.tensors):
        return False
    for name, saved in snapshot.tensors.items():
        tensors[name].copy_(saved)
    return not snapshot.fingerprint.differs_from(tensors)


# For versions 2 and 1 of control groups: the mount, the limit, and what of the use cannot be reclaimed.
_CONTROLLERS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def free_host_bytes(root: Path = Path("/")) -> int | None:
    """Returns the least of the machine's free memory and what the job's control groups still allow.

    A job whose snapshots exceeded that would be killed without a word.
    """
    amounts = []
    with contextlib.suppress(OSError, KeyError, ValueError):
        amounts.append(1024 * _table(root / "proc/meminfo")["MemAvailable:"])
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CONTROLLERS:
                mount, limit, use = _CONTROLLERS[controller]
                own = Path(path.lstrip("/"))
                for folder in (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents)):
                    with contextlib.suppress(OSError, KeyError, ValueError):
                        amounts.append(
                            int((folder / limit).read_text()) - _table(folder / "memory.stat")[use]
                        )
    return min(amounts, default=None)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
