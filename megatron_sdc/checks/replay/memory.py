"""Keeps an audit from starting unless every device has room for it.

A rank that runs out of memory inside a replay may leave its model-parallel group waiting in a collective. And
that a replay has once had room proves nothing: the optimizer's moments, NCCL's buffers and the pipeline's all
come later. So each audit's need is measured, and held against what is free before each later run.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from megatron_sdc.checks.base import Check, CheckContext
from megatron_sdc.comm.all_reduce import PiggybackedValues

SURCHARGE = 1.05
"""An audit starts only with this many times its need, since the free memory is in pieces."""
SPARE_BYTES = 256 << 20
"""It also leaves this much for NCCL, whose buffers come from outside torch's cache."""


class _Usage(NamedTuple):
    """The counts of torch's allocator, in bytes."""

    current: int
    peak: int
    total: int
    """All that has ever been allocated."""
    cached: int


def _usage(device: torch.device) -> _Usage | None:
    """Returns the device's counts, or None for a CPU."""
    if not (stats := torch.cuda.memory_stats_as_nested_dict(device)):
        return None
    used, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]["current"]
    return _Usage(used["current"], used["peak"], used["allocated"], reserved - used["current"])


class AuditMemory:
    """Measures what each audit needs on this rank's device, and has all ranks leave out one that lacks it."""

    def __init__(self, checks: Sequence[Check], context: CheckContext) -> None:
        self._context = context
        self._world = context.peers.world
        self._needs = {check: 0 for check in checks if check.is_audit}
        self._measured: set[tuple[Check, str]] = set()
        self._next_step = 0
        self._doubted: set[Check] = set()
        """The audits for which not all ranks had room after the latest update, or did not look."""
        self.shortages = PiggybackedValues(self._world, self._own_shortages)
        """A flag for each audit, for the all-reduce after the update. So enough room costs no collective."""

    @contextlib.contextmanager
    def measuring(self, check: Check, hook: str) -> Iterator[None]:
        """Notes how much memory one hook of a check takes for a while, if the check is an audit."""
        before = _usage(self._world.device) if check in self._needs else None
        yield
        if before is None or (after := _usage(self._world.device)) is None:
            return
        is_first = (check, hook) not in self._measured
        self._measured.add((check, hook))
        # Megatron logs the peak, so it is not reset. Unless the hook has raised it, it is only a bound.
        if is_first or after.peak > before.peak:
            need = min(after.peak - after.current, after.total - before.total)
            # What fits below the training's own peak needs no further margin.
            need = int(SURCHARGE * need) + SPARE_BYTES if after.peak > before.peak else need
            self._needs[check] = max(self._needs[check], need - check.extra_bytes)
        if is_first:
            # NCCL has links still to open, and cannot take back what the replay has left in the cache.
            torch.cuda.empty_cache()

    def after_update(self) -> None:
        """Reads the flags that the all-reduce has brought. All ranks call it together."""
        totals = self.shortages.read()
        self._doubted = {audit for audit, ranks in zip(self._needs, totals, strict=True) if ranks}

    def look_again(self) -> None:
        """Drops what the latest update has shown, since a save or a pause may take memory for good."""
        self._doubted = set(self._needs)

    def admit(self, due: Sequence[Check], step: int) -> list[Check]:
        """Returns those of the checks that may run, and reports the others. All ranks call it together."""
        self._next_step = step + 1
        return [check for check in due if check not in self._doubted or self._has_room_now(check, step)]

    def has_room(self, audit: Check, extra_bytes: int, *, during_pass: int = 0) -> bool:
        """Returns whether all devices have room for a run that needs so much more. All ranks call it.

        `during_pass` is the part of it that must also fit beside the training's own peak.
        """
        if during_pass and (usage := _usage(self._world.device)):
            extra_bytes = max(extra_bytes, usage.peak - usage.current + during_pass - self._needs[audit])
        missing = self._missing_bytes(audit, int(SURCHARGE * extra_bytes))
        return not self._world.all_reduce_max(torch.tensor([missing]))

    def _has_room_now(self, audit: Check, step: int) -> bool:
        # The update's own copies of the gradients have been freed since the flags were raised.
        missing = self._missing_bytes(audit)
        if not self._world.all_reduce_max(torch.tensor([missing])):
            return True
        if missing:
            audit.failure = f"a replay needs {-(-missing >> 20)} MiB more than the device has free"
        audit.has_compared = False
        self._context.failures.report(audit, step, may_pass=True)
        return False

    def _own_shortages(self) -> list[bool]:
        return [
            not audit.is_due(self._next_step, is_first=False, is_after_repair=False)
            or self._missing_bytes(audit) > 0
            for audit in self._needs
        ]

    def _missing_bytes(self, audit: Check, extra_bytes: int = 0) -> int:
        if not (need := self._needs[audit] + extra_bytes) or (usage := _usage(self._world.device)) is None:
            return 0
        missing = need - usage.cached
        # The driver is slower to ask than the allocator.
        return max(missing - torch.cuda.mem_get_info(self._world.device)[0], 0) if missing > 0 else 0
