"""What each arm holds and briefly needs, in tensors on the device and in the host's resident pages."""

import contextlib
import ctypes
import gc
import re
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_sdc.lab.bench.arm import Arm

_RESET_PEAK = "5"


@dataclass
class MemoryUse:
    """The bytes that a block of code has kept, and needed at its peak, above the level at its start."""

    kept: int = 0
    peak: int = 0


def _status(name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def resident_bytes() -> int:
    """Returns the process's resident memory, without what the allocator merely keeps for later."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def levels(device: torch.device) -> dict[str, int | None]:
    """Returns the memory that the whole process holds now."""
    on_device = torch.cuda.memory_allocated() if device.type == "cuda" else None
    return {"host": resident_bytes(), "device": on_device, "python_blocks": sys.getallocatedblocks()}


@contextlib.contextmanager
def _to_cpu() -> Iterator[MemoryUse]:
    use = MemoryUse()
    start = resident_bytes()
    peak_field = "VmRSS"
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
        # Only after a reset is the kernel's peak that of this block.
        peak_field = "VmHWM"
    yield use
    use.peak = max(_status(peak_field), _status("VmRSS")) - start
    use.kept = resident_bytes() - start


class _LiveTensors(TorchDispatchMode):
    """Counts the storage that operations have returned, until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.level = self.peak = 0
        self.sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(tree: Any) -> dict[int, torch.UntypedStorage]:
            found = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
            return {id(storage): storage for storage in found}

        result = func(*args, **kwargs or {})
        given = storages((args, kwargs))
        for key, storage in storages(result).items():
            if key not in given and key not in self.sizes:
                self.sizes[key] = storage.nbytes()
                self.level += storage.nbytes()
                weakref.finalize(storage, self._free, key).atexit = False
        self.peak = max(self.peak, self.level)
        return result

    def _free(self, key: int) -> None:
        self.level -= self.sizes.pop(key)


class TensorMeter:
    """Reads the allocator's own counts on a GPU. On CPU it counts live tensors, and no kernel's workspace."""

    def __init__(self, device: torch.device) -> None:
        self._live = None if device.type == "cuda" else _LiveTensors()

    def level(self) -> int:
        return self._live.level if self._live else torch.cuda.memory_allocated()

    def host_blocks(self) -> dict[int, int]:
        """Returns the sizes of the counted blocks that are in host memory."""
        return dict(self._live.sizes) if self._live else {}

    @contextlib.contextmanager
    def measuring(self) -> Iterator[MemoryUse]:
        gc.collect()
        use = MemoryUse()
        start = self.level()
        if self._live:
            self._live.peak = start
        else:
            torch.cuda.reset_peak_memory_stats()
        with self._live or contextlib.nullcontext():
            yield use
        gc.collect()
        use.kept = self.level() - start
        use.peak = (self._live.peak if self._live else torch.cuda.max_memory_allocated()) - start


def one_layer(arm: Arm, meter: TensorMeter) -> int:
    """Returns the bytes of one layer's weight gradients, plus those that its forward keeps for backward."""
    marks: list[int] = []

    def mark(*_: Any) -> None:
        if torch.is_grad_enabled():
            marks.append(meter.level())

    if not arm.trainer.layers:
        return 0
    layer: nn.Module = arm.trainer.layers[-1]
    with (
        arm.turn(),
        layer.register_forward_pre_hook(mark),
        layer.register_forward_hook(mark),
        meter.measuring(),
    ):
        arm.step(arm.steps.following())
    gradients = sum(getattr(weight, "main_grad", weight).nbytes for weight in layer.parameters())
    return sum(marks[1:2]) - sum(marks[:1]) + gradients


def start_and_measure(arm: Arm, meter: TensorMeter) -> dict[str, int]:
    """Attaches the arm. Returns its peaks, above what a plain model and optimizer hold between steps."""
    earlier = meter.host_blocks()
    with _to_cpu() as host_at_start, meter.measuring() as start:
        arm.attach()
    if arm.plan:
        # On CPU the snapshots are tensors like any other.
        sizes = [size for key, size in meter.host_blocks().items() if key not in earlier]
        start.kept -= sum(sorted(sizes, reverse=True)[: arm.plan.host_copies])
    with arm.turn():
        with _to_cpu() as host_at_first, meter.measuring() as first:
            arm.step(arm.steps.following())
        with meter.measuring() as busiest:
            arm.step(arm.steps.busiest())
        with _to_cpu() as host:
            arm.step(arm.steps.busiest())
        arm.drain()
    return {
        "device_first_step": start.kept + first.peak,
        "device": start.kept + first.kept + busiest.peak,
        "host": host_at_start.kept + host_at_first.kept + host.peak,
    }
