"""The self-test's programs that need no Megatron.

Usage: python -m MODULE machine|kernels|snapshot cpu|cuda FOLDER. Each rank writes a JSON file to the folder.
"""

import contextlib
import importlib.util
import json
import math
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron_sdc.formats.io import JsonObject
from megatron_sdc.interfaces import Coefficients, Shard
from megatron_sdc.kernels import compiled
from megatron_sdc.kernels.checksum import column_sums
from megatron_sdc.kernels.fingerprint import derive_key, fingerprints
from megatron_sdc.kernels.sketch import sketch
from megatron_sdc.kernels.update_sums import tile_sums
from megatron_sdc.kernels.verification import private_triton_cache
from megatron_sdc.mcore.patch import patched
from megatron_sdc.state.fingerprints import StateFingerprint
from megatron_sdc.state.paced_copy import wait_for_pacer
from megatron_sdc.state.snapshots import SnapshotPool, free_host_bytes, restore

_CPU = torch.device("cpu")
_KEY = derive_key("selftest")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_FLOATS, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64, torch.uint8)
# The timed data is far larger than a GPU's cache, and passes 2**31 bytes if the GPU has room.
_MOST_BYTES = 9 << 28
_BYTES_ON_CPU = 9 << 22
_TENSORS = 96

type Work = Callable[[Tensor], Tensor]


def machine(device: torch.device) -> JsonObject:
    found: JsonObject = {"torch": torch.__version__, "host_bytes": free_host_bytes(), "gpus": []}
    with contextlib.suppress(ImportError):
        # Importing Megatron would take long, and may be what fails.
        if core := importlib.util.find_spec("megatron.core"):
            info = Path(str(core.origin)).with_name("package_info.py")
            found["megatron"] = runpy.run_path(str(info))["VERSION"][:3]
    if device.type == "cuda" and torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            found["gpus"].append({"name": gpu.name, "bytes": gpu.total_memory, "sm": [gpu.major, gpu.minor]})
        found["cuda"] = torch.version.cuda
        with contextlib.suppress(AttributeError):
            found["nccl"] = torch.cuda.nccl.version()
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=driver_version,compute_mode,memory.used", "--format=csv"]
            found["driver"] = subprocess.check_output(query, text=True, timeout=15).splitlines()
    return found


def _shards(*tensors: Tensor, moments: int = 2) -> list[Shard]:
    """Returns a shard for each three tensors."""
    rates = Coefficients(1, 1, 1.7, 1e-6, 1)
    return [
        Shard(
            name="",
            slot=0,
            master=master,
            exp_avg=first if moments > 0 else None,
            exp_avg_sq=second if moments > 1 else None,
            coefficients=rates,
        )
        for master, first, second in zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True)
    ]


def _cases() -> Iterator[tuple[str, Tensor, Work, float]]:
    """Yields each case's name, its data, the work, and the relative error that rounding explains."""
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (600_000,), dtype=torch.uint8, generator=generator)

    def layouts(values: Tensor) -> list[Tensor]:
        return [values, values[1:], values[3::7], values[:5000].view(50, 100).t(), values[7], values[:0]]

    for dtype in _DTYPES:
        yield f"fingerprints of {dtype}", data.view(dtype), lambda t: fingerprints(layouts(t), _KEY), 0
    # These lengths are around the ends of a block and of a program's part.
    for length in (1, 16_383, 16_384, 16_385, 131_071, 131_072, 131_073, 599_000):
        for start in (0, 1, 2, 4, 16):

            def one(values: Tensor, start: int = start, length: int = length) -> Tensor:
                return fingerprints([values[start : start + length]], derive_key(start, length))

            yield f"fingerprint of {length} bytes from byte {start}", data, one, 0
    for dtype in _FLOATS:
        for rows, length, start in ((1, 1, 0), (1, 127, 0), (3, 5000, 1), (70, 2033, 0), (1, 500_000, 1)):

            def checksum(values: Tensor, rows: int = rows, start: int = start) -> Tensor:
                return column_sums(values[start:].view(rows, -1))

            # Sums of small integers are exact in any order.
            integers = (data[: start + rows * length].float() % 17 - 8).to(dtype)
            yield f"checksum of {rows} x {length} {dtype} from element {start}", integers, checksum, 0
    for size, moments in ((1, 2), (1024, 2), (1025, 2), (70_001, 2), (1500, 1), (70, 0)):

        def sums(values: Tensor, moments: int = moments) -> Tensor:
            return tile_sums(_shards(*values, moments=moments))

        state = torch.rand(6, size, generator=generator) + 0.1
        state[3, -1] = math.nan
        yield f"update sums of {size} masters with {moments} moments", state, sums, 1e-4


def _agrees(data: Tensor, work: Work, error: float, device: torch.device) -> bool:
    found = work(data.to(device)).cpu()
    with patched(compiled, is_wanted=False):
        expected = work(data.cpu())
    if not error:
        return torch.equal(found, expected)
    return torch.allclose(found, expected, rtol=error, atol=0, equal_nan=True)


def _seconds(device: torch.device, work: Callable[[], object], calls: int = 1) -> float:
    """Returns the time of a call, until the device has done its work."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def _large_state(device: torch.device) -> Tensor:
    size = _BYTES_ON_CPU
    if device.type == "cuda":
        size = min(_MOST_BYTES, torch.cuda.get_device_properties(device).total_memory // 16)
    # Its parts are aligned, as an optimizer's tensors are.
    return torch.rand(size // (4096 * _TENSORS) * 1024 * _TENSORS, device=device)


def kernels(device: torch.device) -> JsonObject:
    """Compares the device's kernels with NumPy's on the CPU, and times them. A CPU has Numba's kernels."""
    compiled.is_wanted = device.type == "cpu"
    if compiled.is_wanted and not compiled.loops():
        return {"cases": 0}
    flat = _large_state(device)
    cases = [*_cases(), (f"fingerprint of {flat.nbytes} bytes", flat, lambda t: fingerprints([t], _KEY), 0)]
    wrong = [name for name, data, work, error in cases if not _agrees(data, work, error, device)]

    def speed(size: int, work: Callable[[], object]) -> float:
        # The first round compiles. A GPU's calls are queued, so that it never waits for the host.
        return size / min(_seconds(device, work, 20 if device.type == "cuda" else 1) for _ in range(3))

    target, halves, parts = torch.empty_like(flat), flat.bfloat16(), flat.chunk(_TENSORS)
    shards = _shards(*parts)
    copy = speed(2 * flat.nbytes, lambda: target.copy_(flat))
    shares = {
        "fingerprint": speed(flat.nbytes, lambda: fingerprints(parts, _KEY)) / copy,
        "checksum": speed(flat.nbytes, lambda: column_sums(flat.view(8, -1))) / copy,
        "update sums": speed(flat.nbytes, lambda: tile_sums(shards)) / copy,
    }
    others = {
        "fingerprint of one tensor": speed(flat.nbytes, lambda: fingerprints([flat], _KEY)) / copy,
        "fingerprint, not aligned": speed(flat.nbytes, lambda: fingerprints([flat[1:]], _KEY)) / copy,
        "checksum of BF16": speed(halves.nbytes, lambda: column_sums(halves.view(8, -1))) / copy,
        "sketch of BF16": speed(halves.nbytes, lambda: sketch(halves)) / copy,
    }
    return {
        "cases": len(cases),
        "wrong": wrong,
        "copy_bytes_per_second": copy,
        "shares": shares,
        "others": others,
    }


def snapshot(device: torch.device) -> JsonObject:
    """Takes a snapshot and restores it. Measures how long it holds up a read and a fork."""
    flat, scalar = _large_state(device), torch.ones(1, device=device)
    state = {str(index): part for index, part in enumerate(flat.chunk(_TENSORS))}
    fingerprint = StateFingerprint(state, _KEY, device)
    start = time.perf_counter()
    pool = SnapshotPool(1, flat.nbytes, _CPU, device)
    found: JsonObject = {"bytes": flat.nbytes, "pin_seconds": time.perf_counter() - start}
    copies, reads = [], []
    for _ in range(5):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        taken = pool.take(state, fingerprint, [])
        # Megatron reads the loss scale right after a step. This gives the copy time to get ahead of it.
        time.sleep(0.002)
        before = time.perf_counter()
        scalar.item()
        reads.append(time.perf_counter() - before)
        # `wait` would hurry the rest.
        wait_for_pacer()
        _seconds(device, pool.wait)
        copies.append(time.perf_counter() - start)
    found |= {"copy_seconds": sorted(copies)[2], "read_seconds": sorted(reads)[2]}

    # A data loader forks its workers.
    free, start = free_host_bytes() or 0, time.perf_counter()
    if not (child := os.fork()):
        time.sleep(1)
        os._exit(0)
    found |= {"fork_seconds": time.perf_counter() - start, "fork_bytes": free - (free_host_bytes() or 0)}
    os.waitpid(child, 0)

    expected = flat.clone()
    flat.zero_()
    return found | {"is_restored": restore(taken, state, device) and torch.equal(flat, expected)}


if __name__ == "__main__":
    name, kind, folder = sys.argv[1:]
    rank = int(os.environ.get("RANK", "0"))
    own = _CPU if kind == "cpu" else torch.device("cuda", rank)
    if kind == "cuda" and name != "machine":
        torch.cuda.set_device(own)
    with private_triton_cache():
        result = {"machine": machine, "kernels": kernels, "snapshot": snapshot}[name](own)
    Path(folder, f"{rank}.json").write_text(json.dumps(result))
