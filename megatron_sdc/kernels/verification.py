"""Compiles every kernel for a device, and compares its results there with the CPU's."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_sdc.errors import SDCError
from megatron_sdc.interfaces import Coefficients, Shard
from megatron_sdc.kernels.checksum import ROW_BUCKETS, column_sums
from megatron_sdc.kernels.fingerprint import derive_key, fingerprint, fingerprints
from megatron_sdc.kernels.fingerprint_scheme import TILE_BYTES
from megatron_sdc.kernels.update_sums import TILE, tile_sums

_CPU = torch.device("cpu")
_CACHE = "TRITON_CACHE_DIR"


def _integers(count: int) -> Tensor:
    """Returns integers from 0 to 250, which every type of gradient holds exactly."""
    return torch.arange(count).remainder(251)


def _fingerprints(device: torch.device) -> Tensor:
    # The samples take several programs, and include a partial tile and an address that is not aligned.
    data = _integers(80 * TILE_BYTES + 7).to(device, torch.uint8)
    key = derive_key("start-up")
    return torch.cat([fingerprint(data, key)[None], fingerprints([data, data[1:], data[:5]], key)])


def _checksums(device: torch.device) -> Tensor:
    # Rows share a bucket and end in a partial block. The sums are small enough to be exact in any order.
    rows, length = ROW_BUCKETS + 1, 2101
    sums = []
    # Triton compiles a variant for each type, and for an address that is aligned or is not.
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        data = _integers(rows * length + 1).to(device, dtype)
        sums += [column_sums(part.view(rows, length)) for part in (data[:-1], data[1:])]
    return torch.stack(sums)


def _update_sums(device: torch.device) -> Tensor:
    coefficients = Coefficients(keep=1, rate=1, unbias=1.7, epsilon=0.01, learning_rate=1)
    shards = []
    for size, moments in ((3 * TILE + 5, 2), (TILE, 1), (70, 0)):
        master, first, second = (_integers(3 * size).view(3, size) / 64).to(device, torch.float32)
        shards.append(
            Shard(
                name="",
                slot=0,
                master=master - 3,
                exp_avg=first if moments >= 1 else None,
                exp_avg_sq=second if moments == 2 else None,
                coefficients=coefficients,
            )
        )
    return tile_sums(shards)


class Trial(NamedTuple):
    """A kernel's work on fixed samples, which takes every compiled variant that a job can use."""

    run: Callable[[torch.device], Tensor]
    tolerance: float = 0
    """How far a result may be from the CPU's, relative to it. With 0, the two must be equal."""


TRIALS: Mapping[str, Trial] = {
    "fingerprint": Trial(_fingerprints),
    "checksum": Trial(_checksums),
    # A GPU's square root and division are approximate.
    "update sums": Trial(_update_sums, tolerance=1e-4),
}


def verify_kernel(name: str, device: torch.device) -> None:
    """Raises SDCError unless one kernel of `TRIALS` gives the CPU's results on the device."""
    run, tolerance = TRIALS[name]
    try:
        with private_triton_cache():
            found = run(device).cpu()
    except Exception as error:
        raise SDCError(f"the {name} kernel does not run on {device}: {error!r}") from error
    expected = run(_CPU)
    if not (torch.allclose(found, expected, tolerance, 0) if tolerance else torch.equal(found, expected)):
        raise SDCError(f"the {name} kernel gives wrong results on {device}")


def verify_kernels(device: torch.device) -> None:
    """Raises SDCError unless all kernels give the CPU's results on the device. Every verdict rests on them.

    Each rank calls it at start-up. Triton keeps in memory what it has compiled, so no step compiles these.
    """
    for name in TRIALS:
        verify_kernel(name, device)


@contextlib.contextmanager
def private_triton_cache() -> Iterator[None]:
    """Has Triton compile into a temporary folder of this process, unless the user has chosen a folder.

    Triton's default is in the home folder. On a network file system all nodes would write the same files at
    once, and some would fail to read them.
    """
    # Triton loads libraries from its cache, which a `noexec` mount forbids.
    is_noexec = os.statvfs(tempfile.gettempdir()).f_flag & getattr(os, "ST_NOEXEC", 0)
    if is_noexec or _CACHE in os.environ or "TRITON_HOME" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="megatron-sdc-triton-", ignore_cleanup_errors=True) as folder:
        os.environ[_CACHE] = folder
        try:
            yield
        finally:
            os.environ.pop(_CACHE, None)
