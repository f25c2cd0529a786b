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
    """The name by which HyperPod knows the node."""
    since: datetime | None
    """When the node booted or joined. Before that, its name may have been another machine's."""
    is_isolated: bool
    """Whether the scheduler gives the node no new work."""
    is_being_replaced: bool
    is_being_rebooted: bool
    has_jobs: bool = False
    is_down: bool = False
    uid: str = ""


class Scheduler(Protocol):
    """Slurm or Kubernetes. The controller calls it during a pass, and only reads from it in a dry run."""

    name: str
    isolation: str
    """The scheduler's word for keeping new work off a node."""

    def job_nodes(self, verdict: HardwareVerdict) -> list[str] | None:
        """Returns the nodes that the verdict's job ran on, or None if the scheduler no longer knows."""

    def node(self, name: str) -> Node | None:
        """Returns the node as it is now, or None if there is none. A malformed name raises RefusedError."""

    def isolate(self, node: Node, reason: str) -> None:
        """Keeps new work off the node, and leaves its running jobs alone."""

    def mark_for_replacement(self, node: Node) -> None:
        """Sets the mark on which HyperPod replaces the node."""

    def readmit(self, name: str, reason: str, job: str) -> None:
        """Lifts what keeps work off a new machine with this name: `isolate`, and the job's exclusion."""


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional module, or raises an SDCError that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SDCError(f"cannot import {module} ({error}); install this package's extra {extra!r}") from error
