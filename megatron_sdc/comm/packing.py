"""Packs a tree of tensors and plain values into one flat tensor of bytes, which can be sent to a peer.

Unlike pickling, it leaves device tensors on the device, keeps their strides, and runs no code that it is
sent. A packed buffer is laid out as:

    header | metadata | CPU data | device data

The header is three int64: a checksum, which ring.py fills in, the length of the metadata, and the length of
the CPU part. The metadata is JSON that describes the tree. The CPU part is all that precedes the device data.
It comes first, so that it crosses to and from the device in one copy.

Evidence bundles store packed buffers, so the layout and the metadata's keys must stay as they are.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.fingerprint import bytes_of

CHECKSUM_BYTES = 8
"""The length of the checksum at the start of a packed buffer."""
_HEADER = struct.Struct("<3q")
# Every tensor starts at a multiple of this, so that its bytes can be viewed as any dtype.
_ALIGNMENT = 16
# Most of a tree is lists of these, which are not worth a call each.
_PLAIN = {type(None), bool, int, float, str}


def pack(tree: Tree, device: torch.device) -> Tensor:
    """Returns the tree as a tensor of bytes on `device`. Raises TypeError for a value of any other type."""
    return pack_with_cpu_part(tree, device)[0]


def pack_with_cpu_part(tree: Tree, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the packed buffer, and a copy of its CPU part with which it can be unpacked without a wait."""
    packer = _Packer(device)
    metadata = json.dumps(packer.describe(tree)).encode()
    cpu_data, device_data = packer.cpu_data, packer.device_data
    metadata_end = _HEADER.size + len(metadata)
    cpu_size = _aligned(metadata_end) + cpu_data.size
    cpu_part = torch.zeros(cpu_size, dtype=torch.uint8)
    cpu_part[:metadata_end] = _as_tensor(_HEADER.pack(0, len(metadata), cpu_size) + metadata)
    cpu_data.write(cpu_part[_aligned(metadata_end) :])
    buffer = torch.zeros(cpu_size + device_data.size, dtype=torch.uint8, device=device)
    buffer[:cpu_size].copy_(cpu_part.pin_memory() if buffer.is_cuda else cpu_part, non_blocking=True)
    device_data.write(buffer[cpu_size:])
    return buffer, cpu_part


def cpu_part_of(buffer: Tensor) -> Tensor:
    """Returns the part of a packed buffer that the host needs. It waits for the device."""
    _, _, cpu_size = _HEADER.unpack(buffer[: _HEADER.size].cpu().numpy().tobytes())
    return buffer[:cpu_size].cpu()


def unpack(buffer: Tensor, cpu_part: Tensor | None = None) -> Tree:
    """Returns a fresh copy of the packed tree, so a replay may change what it is given.

    Without `cpu_part`, it reads that part from the buffer, and so waits for the device.
    """
    if cpu_part is None:
        cpu_part = cpu_part_of(buffer)
    _, metadata_size, cpu_size = _HEADER.unpack(cpu_part[: _HEADER.size].numpy().tobytes())
    metadata_end = _HEADER.size + metadata_size
    unpacker = _Unpacker(cpu_part[_aligned(metadata_end) :], buffer[cpu_size:])
    return unpacker.build(json.loads(cpu_part[_HEADER.size : metadata_end].numpy().tobytes()))


# These are classes because a closure that calls itself is a reference cycle, which would keep the tensors.
class _Packer:
    """Describes a tree for the metadata, and lays out its data."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.cpu_data, self.device_data = _Section(), _Section()
        # A tensor that appears twice is stored once. Holding on to it keeps its id from being reused.
        self._stored: dict[int, tuple[Tensor, list[int]]] = {}

    def describe(self, value: Tree) -> object:
        match value:
            case np.ndarray() | np.generic():
                return {"array": self._describe_tensor(torch.from_numpy(np.array(value)), is_on_cpu=True)}
            case None | bool() | int() | float() | str():
                return value
            case bytes():
                return {"bytes": self.cpu_data.add(_as_tensor(value))}
            case Tensor():
                return self._describe_tensor(value, is_on_cpu=value.is_cpu and self._device.type != "cpu")
            case list():
                return [item if type(item) in _PLAIN else self.describe(item) for item in value]
            case tuple() if type(value) is tuple:
                return {"tuple": self.describe(list(value))}
            case Mapping():
                return {"dict": [[self.describe(key), self.describe(item)] for key, item in value.items()]}
        raise TypeError(f"a {type(value).__name__} cannot be sent to a peer")

    def _describe_tensor(self, value: Tensor, *, is_on_cpu: bool) -> dict[str, object]:
        if id(value) not in self._stored:
            section = self.cpu_data if is_on_cpu else self.device_data
            self._stored[id(value)] = value, section.add(bytes_of(value))
        return {
            "tensor": self._stored[id(value)][1],
            "on_host": is_on_cpu,
            "dtype": str(value.dtype).removeprefix("torch."),
            "shape": value.shape,
            # Kernels are chosen by memory layout, and a replay must get the same ones.
            "strides": (value if value.is_contiguous() else torch.empty_like(value, device="meta")).stride(),
            "requires_grad": value.requires_grad,
        }


class _Unpacker(NamedTuple):
    """Builds a tree from its metadata."""

    cpu_data: Tensor
    device_data: Tensor

    def build(self, node: Any) -> Tree:
        match node:
            case list():
                return [item if type(item) in _PLAIN else self.build(item) for item in node]
            case {"array": inner}:
                # The empty index turns an array of no dimensions back into a NumPy scalar.
                return self.build(inner).numpy()[()]
            case {"bytes": [start, end]}:
                return self.cpu_data[start:end].numpy().tobytes()
            case {"tensor": [start, end], "shape": shape, "strides": strides}:
                data = self.cpu_data if node["on_host"] else self.device_data
                values = data[start:end].view(getattr(torch, node["dtype"])).view(shape)
                tensor = torch.empty_strided(shape, strides, dtype=values.dtype, device=values.device)
                return tensor.copy_(values).requires_grad_(node["requires_grad"])
            case {"tuple": items}:
                return tuple(self.build(items))
            case {"dict": pairs}:
                return dict(self.build(pairs))
        return node


class _Section:
    """Lays out the CPU data or the device data, before the buffer that will hold it exists."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: list[tuple[int, Tensor]] = []

    def add(self, data: Tensor) -> list[int]:
        """Reserves room for some bytes, and returns their start and end in the section."""
        start = self.size
        self._pieces.append((start, data))
        self.size = _aligned(start + len(data))
        return [start, start + len(data)]

    def write(self, target: Tensor) -> None:
        for start, data in self._pieces:
            target[start : start + len(data)] = data


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())
