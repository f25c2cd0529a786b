"""What all of the extension's kernels share: its number types, and a view of memory as through a pointer."""

import enum

import torch
from torch import Tensor


class DType(enum.IntEnum):
    """The engine pickles these into checkpoints, by module and number."""

    __module__ = "transformer_engine_torch"

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat8E8M0 = 9
    kFloat4E2M1 = 10
    kFloat8UE5M3 = 11


TORCH_TYPES: dict[int, torch.dtype] = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}


def raw(tensor: Tensor) -> Tensor:
    """Returns what a kernel sees through a pointer. Writing to it moves no version counter."""
    if not tensor.is_contiguous():
        raise ValueError(f"a kernel would misread strides {tensor.stride()} of shape {tuple(tensor.shape)}")
    return tensor.data


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"CPU mode has no transformer_engine_torch.{what}")


def refuse(kernel: str, **options: object) -> None:
    """Raises if any of these options, which the kernel does not have here, is in use."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise unsupported(f"{kernel} with {name}")
