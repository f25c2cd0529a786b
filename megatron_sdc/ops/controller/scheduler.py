"""What the controller needs from a scheduler. Every failure is an SDCError."""

import importlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from megatron_sdc.errors import SDCError
from megatron_sdc.ops.controller.verdicts import HardwareVerdict


class RefusedError(SDCError):
    """The verdict is not to be acted on, now or later."""


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    host: str
    """The name by which HyperPod knows it."""
    since: datetime | None
    """When it booted or joined. Before that, its name may have been another machine's."""
    is_isolated: bool
    """It gets no new work."""
    is_being_replaced: bool
    is_being_rebooted: bool
    has_jobs: bool = False
    uid: str = ""


class Scheduler(Protocol):
    name: str
    isolation: str
    """Its word for keeping new work off a node."""

    def job_nodes(self, verdict: HardwareVerdict) -> list[str] | None:
        """Where the run took place, if the scheduler still knows."""

    def node(self, name: str) -> Node | None: ...

    def isolate(self, node: Node, reason: str) -> None: ...

    def mark_for_replacement(self, node: Node) -> None:
        """Sets the mark that HyperPod watches for."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SDCError(f"cannot import {module} ({error}); install this package's extra {extra!r}") from error
