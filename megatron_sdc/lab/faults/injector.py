"""Decides when a fault strikes, and says so. The `*_sites` modules call it where results are produced."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.lab.cpu.graphs import defer_to_replays
from megatron_sdc.lab.faults.patterns import Change, Damage, bit_patterns
from megatron_sdc.lab.faults.spec import Fault
from megatron_sdc.lab.faults.strike_log import StrikeLog, StrikeRecord, describe


def announce(*lines: str) -> None:
    """Prints lines in one write, so that those of several ranks do not mix."""
    with contextlib.suppress(OSError):
        sys.stdout.write("".join(f"[sdc-inject] {line}\n" for line in lines))
        sys.stdout.flush()


class Site:
    """One fault in one place on this rank."""

    def __init__(self, fault: Fault, place: str, log: StrikeLog | None = None) -> None:
        self.fault = fault
        self.place = place
        self.strikes = 0
        self._log = log or StrikeLog()
        self._step = 0
        self._calls_in_step = 0
        self._burst_end = 0
        self._last_written: Tensor | None = None
        self.microbatch: int | None = None
        """The real microbatch that is running, counted from 1. It is kept only if the fault asks for it."""
        self._bad_values: set[int] = set()
        # A site has its own generators, since drawing from training's would change dropout.
        self._random = random.Random(f"{fault.seed} {place}")
        noise = torch.Generator().manual_seed(self._random.getrandbits(63))
        index = self._random.getrandbits(62) if fault.index is None else fault.index
        self._damage = Damage(fault, index, noise)

    def begin_step(self, step: int) -> None:
        if self.fault.mode == "burst":
            self._follow_bursts(step)
        self._step = step
        self._calls_in_step = 0
        self._bad_values.clear()

    @property
    def has_begun(self) -> bool:
        return self._step >= self.fault.step

    def visit(self, tensor: Tensor) -> None:
        """Counts one execution of this place, and corrupts its result in place if the fault is due."""
        self.strike(tensor)

    def strike(self, tensor: Tensor) -> Change | None:
        """Does what `visit` does, and returns the change, or None if no bit has changed."""
        if defer_to_replays(self.strike, tensor):
            return None
        self._calls_in_step += 1
        if not (tensor.numel() and self._is_due(tensor)):
            return None
        # A bad weight stays in memory. Flipping its bit a second time would heal it.
        if self._last_written is not None and torch.equal(bit_patterns(tensor.data), self._last_written):
            return None
        change = self._damage.change_of(tensor)
        if not (strike := describe(change)):
            return None
        change.apply()
        if self.fault.phase in ("weight", "moment"):
            self._last_written = bit_patterns(tensor.data).clone()
        self.strikes += 1
        if self.strikes == 1:
            announce(
                f"STRUCK rank {self.fault.rank} at step {self._step}, call {self._calls_in_step}: "
                f"{strike['changed']} of {tensor.numel()} values changed in {self.place}"
            )
        heading = {"rank": self.fault.rank, "step": self._step, "place": self.place}
        if problem := self._log.add(self, heading | strike):
            announce(f"{problem}; strikes go on, but not into that file")
        return change

    def _is_due(self, tensor: Tensor) -> bool:
        fault = self.fault
        if self._step < fault.step or self._calls_in_step <= fault.load:
            return False
        if fault.microbatch is not None:
            if self.microbatch in fault.microbatch:
                self._bad_values.add(self._digest(tensor))
            elif self._digest(tensor) not in self._bad_values:
                return False
        match fault.mode:
            case "once" if fault.microbatch is not None:
                return self._step == fault.step and not self.strikes
            case "once":
                return (self._step, self._calls_in_step) == (fault.step, fault.call)
            case "burst":
                return self._step < self._burst_end
            case "values":
                return self._digest(tensor) < fault.rate * 2**64
        return self._random.random() < fault.rate

    def _digest(self, tensor: Tensor) -> int:
        """Returns 64 bits that the right result decides, and so its operands."""
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy()
        salt = str(self.fault.seed).encode()[:16]
        return int.from_bytes(hashlib.blake2b(data.data, digest_size=8, salt=salt).digest())

    def _follow_bursts(self, step: int) -> None:
        """Finds the end of the latest burst that has begun by this step.

        Bursts depend on the seed and the step alone, so all layers and a resumed job see the same ones.
        """
        fault = self.fault
        unseen = self._step + 1
        if step < self._step:
            self._burst_end = unseen = 0
        for start in range(max(unseen, fault.step, step - fault.length + 1), step + 1):
            if start == fault.step or random.Random(f"{fault.seed} burst {start}").random() < fault.rate:
                self._burst_end = start + fault.length


def visit_all(sites: Sequence[Site], phase: str, tensor: Tensor) -> list[Change]:
    """Visits those of the sites that have this phase, and returns the changes that they made."""
    changes = (site.strike(tensor) for site in sites if site.fault.phase == phase)
    return [change for change in changes if change]


@dataclass
class Injector:
    """The fault sites on this rank, and the log that they share."""

    sites: list[Site] = field(default_factory=list)
    log: StrikeLog = field(default_factory=StrikeLog)

    def add(self, fault: Fault, place: str) -> Site:
        self.sites.append(Site(fault, place, self.log))
        return self.sites[-1]

    def strike_log(self) -> list[StrikeRecord]:
        """Returns what was changed, oldest first, with the running step. A long run's middle is left out."""
        return self.log.records()

    def begin_step(self, step: int) -> None:
        for site in self.sites:
            site.begin_step(step)

    def report(self) -> None:
        for site in self.sites:
            outcome = f"strikes: {site.strikes}" if site.strikes else "NEVER STRUCK"
            announce(f"rank {site.fault.rank}, {site.place}: {outcome}")


@contextlib.contextmanager
def damaged_transfers(site: Site) -> Iterator[None]:
    """Damages what this rank sends point to point. The sender's own copy stays good, as on a bad link."""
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
