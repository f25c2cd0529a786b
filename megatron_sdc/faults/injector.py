"""Decides when a fault strikes, and says so. Adapters call it where results are produced."""

import contextlib
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.faults.patterns import bit_patterns, corrupted
from megatron_sdc.faults.spec import Fault


def announce(*lines: str) -> None:
    with contextlib.suppress(OSError):
        sys.stdout.write("".join(f"[sdc-inject] {line}\n" for line in lines))
        sys.stdout.flush()


class Site:
    """One fault in one place on this rank."""

    def __init__(self, fault: Fault, place: str) -> None:
        self.fault = fault
        self.place = place
        self.strikes = 0
        self._step = 0
        self._calls_in_step = 0
        self._last_written: Tensor | None = None
        # Generators of its own: drawing from training's would change dropout.
        self._random = random.Random(f"{fault.seed} {place}")
        self._noise = torch.Generator().manual_seed(self._random.getrandbits(63))
        self._index = self._random.getrandbits(62) if fault.index is None else fault.index

    def begin_step(self, step: int) -> None:
        self._step, self._calls_in_step = step, 0

    def visit(self, tensor: Tensor) -> None:
        """Count one execution of this place, and corrupt its result in place if the fault is due."""
        self._calls_in_step += 1
        if not tensor.numel() or not self._is_due():
            return
        before = bit_patterns(tensor.data)
        # A bad weight stays in memory. Flipping its bit a second time would heal it.
        if self._last_written is not None and torch.equal(before, self._last_written):
            return
        after = bit_patterns(corrupted(tensor, self.fault.pattern, self._index, self._noise))
        changed = int((before != after).sum())
        if not changed:
            return
        before.copy_(after)
        if self.fault.phase in ("weight", "moment"):
            self._last_written = after
        self.strikes += 1
        if self.strikes == 1:
            announce(
                f"STRUCK rank {self.fault.rank} at step {self._step}, call {self._calls_in_step}: "
                f"{changed} of {tensor.numel()} values changed in {self.place}"
            )

    def _is_due(self) -> bool:
        fault = self.fault
        if fault.mode == "once":
            return (self._step, self._calls_in_step) == (fault.step, fault.call)
        return self._step >= fault.step and self._random.random() < fault.rate


@dataclass
class Injector:
    """The sites on this rank."""

    sites: list[Site] = field(default_factory=list)

    def add(self, fault: Fault, place: str) -> Site:
        self.sites.append(Site(fault, place))
        return self.sites[-1]

    def begin_step(self, step: int) -> None:
        for site in self.sites:
            site.begin_step(step)

    def report(self) -> None:
        for site in self.sites:
            outcome = f"strikes: {site.strikes}" if site.strikes else "NEVER STRUCK"
            announce(f"rank {site.fault.rank}, {site.place}: {outcome}")


@contextlib.contextmanager
def damaged_transfers(site: Site) -> Iterator[None]:
    """Damage what this rank sends point to point. The sender's own copy stays good, as on a bad link."""
    send_and_receive = dist.batch_isend_irecv

    def with_damage(operations: list[dist.P2POp]) -> Any:
        for operation in operations:
            if operation.op is dist.isend:
                operation.tensor = operation.tensor.clone()
                site.visit(operation.tensor)
        return send_and_receive(operations)

    setattr(dist, "batch_isend_irecv", with_damage)  # noqa: B010
    try:
        yield
    finally:
        dist.batch_isend_irecv = send_and_receive
