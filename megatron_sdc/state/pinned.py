"""Pinned host memory of an exact size, which a forked process does not inherit.

torch's own pinned memory comes in powers of two, so it could take twice what was asked for. And Linux cannot
share pinned private pages with a child, so each worker of a data loader would get a copy of them all.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_sdc.errors import SDCError

# Python's mmap object would unmap its addresses in a child too, where they may by then hold something else.
_LIBC = ctypes.CDLL(None, use_errno=True)
_RANGE = ctypes.c_void_p, ctypes.c_size_t
_LIBC.mmap.argtypes = *_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.madvise.argtypes = *_RANGE, ctypes.c_int
_LIBC.munmap.argtypes = _RANGE


def allocate_pinned(size: int) -> Tensor:
    """Returns bytes on pages of their own, freed with their last view. A child must not read them."""
    access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = _LIBC.mmap(None, size, access, kind, -1, 0)
    if address == -1:
        raise _refusal(size, os.strerror(ctypes.get_errno()))
    runtime = torch.cuda.cudart()
    try:
        if _LIBC.madvise(address, size, mmap.MADV_DONTFORK):
            raise _refusal(size, os.strerror(ctypes.get_errno()))
        if error := int(runtime.cudaHostRegister(address, size, 0)):
            raise _refusal(size, f"CUDA error {error}")
    except SDCError:
        _LIBC.munmap(address, size)
        raise
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _free, address, size, runtime.cudaHostUnregister, os.getpid()).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)


def _refusal(size: int, cause: str) -> SDCError:
    return SDCError(f"--sdc-snapshot: cannot pin {size} bytes of host memory ({cause})")


def _free(address: int, size: int, unregister: Callable[[int], object], owner: int) -> None:
    if os.getpid() == owner:
        unregister(address)
        _LIBC.munmap(address, size)
