"""The block that says at start-up what is checked, and what is not."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_sdc import __version__

if TYPE_CHECKING:
    from megatron_sdc.checks.base import Planning

_RARE = 1000
_MODES = {
    "protect": "a bad step is recomputed; a bad device stops the job before the step is applied",
    "observe": "faults are reported, and training goes on unchanged: bad steps ARE applied",
}


@dataclass(frozen=True)
class PlannedCheck:
    name: str
    interval: int
    """The steps between two runs of the check, or 0 if it is off."""
    note: str
    """What the check does, or why it is off."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which checks a job runs, what they cost, and what they cannot see."""

    planning: "Planning"
    checks: tuple[PlannedCheck, ...]
    audited_share: float
    estimated_cost: float
    estimated_for: str = "an H100"
    blind_spots: tuple[str, ...]
    snapshot: str = "off"
    snapshot_interval: int = 1
    """The steps between two copies to the host. A snapshot on the device is taken on every step."""
    snapshot_cost: float = 0.0
    """The snapshots' part of `estimated_cost`."""
    snapshot_bytes: int = 0
    why_no_rescue: str = ""
    why_no_replay: str = ""

    @property
    def rescues(self) -> bool:
        """Returns whether the job can save a rescue checkpoint when it stops."""
        return self.snapshot != "off" and not self.why_no_rescue

    @property
    def host_copies(self) -> int:
        """Returns how many copies of the snapshot each rank keeps in CPU memory."""
        copies = 1 if self.snapshot == "host" else 0
        if self.rescues:
            copies += 2
        return copies


def in_words(size: float) -> str:
    """Returns a number of bytes in MiB or GiB."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def count(number: int, noun: str) -> str:
    """Returns the number with its noun, such as "1 rank" or "2 ranks"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _memory(plan: Plan) -> str:
    text = "no snapshot"
    if plan.snapshot != "off":
        text = f"for each rank, {in_words(plan.snapshot_bytes)} on the {plan.snapshot}, to undo an update"
    if plan.rescues:
        return f"{text} and {in_words(2 * plan.snapshot_bytes)} on the host, for a rescue checkpoint"
    return f"{text}; no rescue checkpoint: {plan.why_no_rescue}"


def _how_often(interval: int) -> str:
    return {0: "off", 1: "every step"}.get(interval, f"every {interval} steps")


def _snapshot_cost(plan: Plan) -> list[str]:
    if plan.snapshot == "off":
        return []
    when = _how_often(plan.snapshot_interval if plan.snapshot == "host" else 1)
    if plan.snapshot == "device" and plan.rescues and plan.snapshot_interval > 1:
        when += f", and to the host at most {_how_often(plan.snapshot_interval)}"
    return [f"         with {plan.snapshot_cost:.1%} for the snapshot, copied to the {plan.snapshot} {when}"]


def _audited(plan: Plan) -> list[str]:
    if not plan.audited_share:
        return []
    workload = plan.planning.workload
    # Of a kernel that runs once in each layer and microbatch, the audits see this many real calls in a step.
    calls = plan.audited_share * workload.microbatches * workload.layers
    intervals = {check.name: check.interval for check in plan.checks}
    rounds = [
        intervals.get("shard_audit", 0)
        * workload.layers
        * (workload.mp_group_size * plan.planning.replicas > 1)
    ]
    if plan.planning.replicas > 1:
        rounds += [intervals["layer_audit"] * workload.layers, intervals["microbatch_audit"]]
    lasting = math.ceil(min(filter(None, rounds), default=0) / 2)
    # A device shows its fault in its replays too.
    rare = math.ceil(_RARE / (2 * calls))
    return [
        f"audited: {plan.audited_share:.2%} of the passes' work; on average,",
        *(
            [f"         a lasting fault in one layer is seen after {count(lasting, 'step')}"]
            if lasting
            else []
        ),
        f"         a kernel that is wrong once in {_RARE:,} calls is seen after {count(rare, 'step')}",
    ]


def startup_block(plan: Plan, *, mode: str, budget: float, layout: str, folder: Path) -> list[str]:
    promise = _MODES[mode]
    if mode == "protect" and plan.why_no_replay:
        promise = "a bad step stops the job before it is applied, and the restart recomputes it"
    lines = [
        f"megatron_sdc {__version__} is on",
        f"mode:    {mode}: {promise}",
        f"layout:  {layout}",
        "checks:  each runs on the first step, and then",
    ]
    for check in plan.checks:
        lines.append(f"  {check.name:<17} {_how_often(check.interval):<17} {check.note}")
    return [
        *lines,
        *_audited(plan),
        f"cost:    {plan.estimated_cost:.1%} of step time, as estimated for {plan.estimated_for} "
        f"(budget {budget:g}%)",
        *_snapshot_cost(plan),
        f"memory:  {_memory(plan)}",
        "blind spots:",
        *(f"  - {spot}" for spot in plan.blind_spots),
        f"records: {folder}",
    ]
