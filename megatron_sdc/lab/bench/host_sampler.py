"""A sampling profiler that tells the plugin's CPU time from Megatron's, on the paths that a GPU takes."""

import contextlib
import functools
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

import megatron_sdc
from megatron_sdc.kernels import (
    checksum,
    checksum_triton,
    fingerprint_cpu,
    fingerprint_triton,
    update_sums,
    update_sums_triton,
)
from megatron_sdc.mcore.patch import patched

# A signal takes about 50 microseconds in a virtual machine, which count as the sampled code's.
_SECONDS_BETWEEN_SAMPLES = 0.002
_PACKAGE = f"{Path(megatron_sdc.__file__).parent}/"
# Time in these is the model's or the optimizer's, also when a replay has asked for it.
_OTHERS = (
    *("/megatron/", "/transformer_engine/", f"{_PACKAGE}lab/demo/"),
    *("/torch/autograd/graph.py", "/torch/optim/"),
)
_CPU = torch.device("cpu")


@functools.cache
def _owner(path: str) -> str | None:
    """Returns a file's name in the plugin, "" for another's work, or None if its caller decides."""
    if path.startswith(_PACKAGE) and not path.startswith(f"{_PACKAGE}lab/"):
        return path.removeprefix(_PACKAGE)
    return "" if any(part in path for part in _OTHERS) else None


class HostSampler:
    """Charges the main thread's CPU time since the last sample to the file that is running at the next."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        """The plugin's time in the latest `sampling`, by file."""
        self.launches = 0
        """The launches of Triton kernels in it."""
        self.is_left_out = False
        """Whether a CPU's kernel is running in place of a GPU's."""
        self._since = 0.0

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        self.seconds, self.launches = defaultdict(float), 0
        signal.signal(signal.SIGALRM, self._sample)
        self._since = time.thread_time()
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_SAMPLES, _SECONDS_BETWEEN_SAMPLES)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    @contextlib.contextmanager
    def as_on_a_gpu(self) -> Iterator[None]:
        """Runs each kernel's Triton wrapper up to its launch. The CPU's kernel gives the result, untimed."""
        launch = _Launch(self)
        hash_on_gpu = functools.partial(fingerprint_triton.hash_spans, device=_CPU)
        with (
            patched(fingerprint_triton, hash_one=launch, hash_many=launch),
            patched(checksum_triton, column_kernel=launch),
            patched(update_sums_triton, tile_kernel=launch),
            patched(fingerprint_cpu, hash_spans=self._both(hash_on_gpu, fingerprint_cpu.hash_spans)),
            patched(checksum, _on_cpu=self._both(checksum_triton.column_sums, checksum._on_cpu)),
            patched(update_sums, tile_sums=self._both(update_sums_triton.tile_sums, update_sums.tile_sums)),
        ):
            yield

    def _both(self, on_gpu: Callable[..., Tensor], on_cpu: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*args: Any) -> Tensor:
            on_gpu(*args)
            self.is_left_out = True
            result = on_cpu(*args)
            self.is_left_out = False
            return result

        return call

    def _sample(self, _: int, frame: FrameType | None) -> None:
        seconds = time.thread_time() - self._since
        # A signal waits for native code. If that then calls a hook, the time was not the hook's.
        if frame and frame.f_lineno == frame.f_code.co_firstlineno:
            frame = frame.f_back
        owner = None
        while frame and (owner := _owner(frame.f_code.co_filename)) is None:
            frame = frame.f_back
        if owner and not self.is_left_out:
            self.seconds[owner] += seconds
        self._since = time.thread_time()


class _Launch:
    """Stands in for a Triton kernel, and only counts its launches."""

    def __init__(self, sampler: HostSampler) -> None:
        self._sampler = sampler

    def __getitem__(self, grid: object) -> "_Launch":
        return self

    def __call__(self, *args: object, **options: object) -> None:
        self._sampler.launches += 1
