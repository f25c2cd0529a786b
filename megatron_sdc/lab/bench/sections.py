"""Splits the time of an instrumented step among named sections."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

MEGATRON, SNAPSHOT, REST = "megatron", "snapshot", "rest"


class Sections:
    """They nest, and time belongs to the innermost."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self.current: str | None = None
        """None, unless a step is being recorded."""
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = 0.0

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, float]]:
        self._seconds = defaultdict(float)
        with self.inside(REST):
            yield self._seconds

    @contextlib.contextmanager
    def inside(self, name: str) -> Iterator[None]:
        outer = self.current
        self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """If it returns a context manager, entering and leaving that count too."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.current is None:
                return function(*args, **kwargs)
            with self.inside(name):
                result = function(*args, **kwargs)
            return self.at_both_ends(name, result) if isinstance(result, AbstractContextManager) else result

        return functools.update_wrapper(call, function, updated=())

    @contextlib.contextmanager
    def at_both_ends(self, name: str, manager: AbstractContextManager[Any]) -> Iterator[Any]:
        outer = self.current or REST
        with self.inside(name), manager as value, self.inside(outer):
            yield value

    def _switch(self, name: str | None) -> None:
        if self._is_cuda:
            # Only the main stream: a copy beside it costs nothing until something waits for it.
            torch.cuda.current_stream().synchronize()
        now = time.perf_counter()
        if self.current:
            self._seconds[self.current] += now - self._since
        self.current, self._since = name, now
