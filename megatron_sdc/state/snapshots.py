"""Copies of the optimizer's masters and moments, from which an update can be undone."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron_sdc.errors import SDCError
from megatron_sdc.kernels.transfers import copy_all
from megatron_sdc.state.fingerprints import StateFingerprint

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
        self.place, self._is_pinned = place, place.type == "cpu" and device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers = [self._allocate(size + _SPARE_BYTES) for _ in range(buffers)]
        self._layouts: dict[int, tuple[object, Mapping[str, Tensor]]] = {}

    def take(
        self, tensors: Mapping[str, Tensor], fingerprint: StateFingerprint, keep: Iterable[Snapshot]
    ) -> Snapshot:
        """Copies `tensors` into a buffer that none of `keep` uses. Call `wait` before the next update.

        On a GPU the copy runs beside the next forward and backward.
        """
        taken = {id(snapshot.buffer) for snapshot in keep}
        index = next(i for i, buffer in enumerate(self._buffers) if id(buffer) not in taken)
        copies = self._places(index, tensors)
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                self._stream.wait_stream(torch.cuda.current_stream())
                stack.enter_context(torch.cuda.stream(self._stream))
            copy_all(list(copies.values()), list(tensors.values()))
        return Snapshot(copies, fingerprint, self._buffers[index])

    def wait(self) -> None:
        """Makes later work on the device come after the copies. The host does not wait."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _places(self, index: int, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        layout = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
        if index not in self._layouts or self._layouts[index][0] != layout:
            sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
            if sum(sizes) > len(self._buffers[index]):
                self._buffers[index] = self._allocate(sum(sizes))
            buffer, starts = self._buffers[index], itertools.accumulate(sizes, initial=0)
            places = {
                name: buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for (name, tensor), start in zip(tensors.items(), starts, strict=False)
            }
            self._layouts[index] = layout, places
        return self._layouts[index][1]

    def _allocate(self, size: int) -> Tensor:
        buffer = torch.empty(size, dtype=torch.uint8, device=self.place)
        if self._is_pinned:
            # torch's own pinned memory comes in powers of two, so it could take twice what was asked for.
            runtime = torch.cuda.cudart()
            if error := int(runtime.cudaHostRegister(buffer.data_ptr(), size, 0)):
                raise SDCError(f"--sdc-snapshot: cannot pin {size} bytes of host memory (CUDA error {error})")
            weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
        return buffer


def restore(snapshot: Snapshot, tensors: Mapping[str, Tensor], device: torch.device) -> bool:
    """Copies a snapshot back, and returns whether the result is whole. A damaged snapshot is not copied."""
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
