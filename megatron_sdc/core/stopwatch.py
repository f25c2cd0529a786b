"""Measures the share of step time that the plugin's own work takes, without waiting for the device."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

# One long attribution should not colour the figure for ever.
_WEIGHT_OF_THE_PAST = 0.99


class _HostMark:
    """A point in time on the host, with the methods of a CUDA event."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostMark") -> float:
        return 1000 * (later._seconds - self._seconds)


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._is_ours: bool | None = None
        self._marks: deque[tuple[Any, bool | None]] = deque()
        self._ours = self._theirs = 0.0

    @property
    def overhead(self) -> float:
        """The plugin's time for each unit of Megatron's, over about the last 100 steps."""
        return self._ours / self._theirs if self._theirs else 0.0

    @contextlib.contextmanager
    def timing(self, *, is_ours: bool) -> Iterator[None]:
        """Counts the time inside as the plugin's or as Megatron's. Blocks may nest."""
        outer = self._is_ours
        self._switch(is_ours)
        try:
            yield
        finally:
            self._switch(outer)

    def settle(self) -> None:
        """Adds up the time that the device has got through. Call it once a step."""
        self._ours *= _WEIGHT_OF_THE_PAST
        self._theirs *= _WEIGHT_OF_THE_PAST
        while len(self._marks) > 1 and self._marks[1][0].query():
            start, is_ours = self._marks.popleft()
            if is_ours:
                self._ours += start.elapsed_time(self._marks[0][0])
            elif is_ours is not None:
                self._theirs += start.elapsed_time(self._marks[0][0])

    def _switch(self, is_ours: bool | None) -> None:
        mark = torch.cuda.Event(enable_timing=True) if self._is_cuda else _HostMark()
        mark.record()
        self._marks.append((mark, is_ours))
        self._is_ours = is_ours
