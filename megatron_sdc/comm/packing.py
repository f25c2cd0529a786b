"""A tree of tensors and plain values as one flat tensor of bytes.

    seal, length of the outline, length of the host part (3 x int64) | outline | host data | device data

The outline is JSON. The host part comes first, so that it crosses to and from the device in one copy.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.fingerprint import bytes_of

SEAL_BYTES = 8
_HEADER = struct.Struct("<3q")
_ALIGNMENT = 16


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Section:
    def __init__(self) -> None:
        self.size = 0
        self.pieces: list[tuple[int, Tensor]] = []

    def add(self, data: Tensor) -> list[int]:
        start = self.size
        self.pieces.append((start, data))
        self.size = _aligned(start + len(data))
        return [start, start + len(data)]

    def write(self, target: Tensor) -> None:
        for start, data in self.pieces:
            target[start : start + len(data)] = data


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())


def pack(tree: Tree, device: torch.device) -> Tensor:
    """Raises TypeError for a value that cannot travel."""
    return pack_with_host_part(tree, device)[0]


def pack_with_host_part(tree: Tree, device: torch.device) -> tuple[Tensor, Tensor]:
    """The parcel, and a copy on the host of all that comes before its device data."""
    on_host, on_device = _Section(), _Section()
    # A tensor that appears twice is stored once. Holding on to it keeps its id from being reused.
    stored: dict[int, tuple[Tensor, list[int]]] = {}

    def describe_tensor(value: Tensor, *, is_on_host: bool) -> Any:
        if id(value) not in stored:
            stored[id(value)] = value, (on_host if is_on_host else on_device).add(bytes_of(value))
        return {
            "tensor": stored[id(value)][1],
            "on_host": is_on_host,
            "dtype": str(value.dtype).removeprefix("torch."),
            "shape": value.shape,
            # Kernels are chosen by memory layout, and a replay must get the same ones.
            "strides": torch.empty_like(value, device="meta").stride(),
            "requires_grad": value.requires_grad,
        }

    def describe(value: Tree) -> Any:
        match value:
            case np.ndarray() | np.generic():
                return {"array": describe_tensor(torch.from_numpy(np.array(value)), is_on_host=True)}
            case None | bool() | int() | float() | str():
                return value
            case bytes():
                return {"bytes": on_host.add(_as_tensor(value))}
            case Tensor():
                return describe_tensor(value, is_on_host=value.is_cpu and device.type != "cpu")
            case list():
                return [describe(item) for item in value]
            case tuple() if type(value) is tuple:
                return {"tuple": describe(list(value))}
            case Mapping():
                return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        raise TypeError(f"a {type(value).__name__} cannot be sent to a peer")

    outline = json.dumps(describe(tree)).encode()
    data_start = _aligned(_HEADER.size + len(outline))
    host_size = data_start + on_host.size
    host = torch.zeros(host_size, dtype=torch.uint8)
    host[: _HEADER.size + len(outline)] = _as_tensor(_HEADER.pack(0, len(outline), host_size) + outline)
    on_host.write(host[data_start:])
    buffer = torch.zeros(host_size + on_device.size, dtype=torch.uint8, device=device)
    buffer[:host_size].copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)
    on_device.write(buffer[host_size:])
    return buffer, host


def unpack(buffer: Tensor, host: Tensor | None = None) -> Tree:
    """A fresh copy on every call, so a replay may change what it is given.

    With its `host` part at hand, nothing has to be read from the device.
    """
    if host is None:
        host = buffer[: _HEADER.unpack(buffer[: _HEADER.size].cpu().numpy().tobytes())[2]].cpu()
    _, outline_size, host_size = _HEADER.unpack(host[: _HEADER.size].numpy().tobytes())
    outline_end = _HEADER.size + outline_size
    on_host, on_device = host[_aligned(outline_end) :], buffer[host_size:]

    def build(outline: Any) -> Tree:
        match outline:
            case list():
                return [build(item) for item in outline]
            case {"array": inner}:
                return build(inner).numpy()[()]
            case {"bytes": [start, end]}:
                return on_host[start:end].numpy().tobytes()
            case {"tensor": [start, end], "shape": shape, "strides": strides}:
                data = (on_host if outline["on_host"] else on_device)[start:end]
                values = data.view(getattr(torch, outline["dtype"])).view(shape)
                tensor = torch.empty_strided(shape, strides, dtype=values.dtype, device=values.device)
                return tensor.copy_(values).requires_grad_(outline["requires_grad"])
            case {"tuple": items}:
                return tuple(build(items))
            case {"dict": pairs}:
                return dict(build(pairs))
        return outline

    return build(json.loads(host[_HEADER.size : outline_end].numpy().tobytes()))
