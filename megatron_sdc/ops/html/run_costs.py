"""The work that a run has lost to faults and restarts, and the work that repairs and rescues have saved."""

import itertools
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from megatron_sdc.formats.status import FINISHED, STOPPED
from megatron_sdc.ops.html.run_history import History, Launch

_SECONDS_IN_AN_HOUR = 3600
_REPAIRS = ("recompute", "repair")


class Work(NamedTuple):
    steps: int
    gpu_hours: float | None
    """It is None if a launch has not recorded the time of its steps."""


def lost(history: History) -> Work:
    """Returns the steps that were computed again: within a launch, and by the launch after it."""
    again = {launch.number: 0 for launch in history.launches}
    # A step's incidents share its attempts.
    for (number, _), attempts in {(i.launch, i.step): i.attempts for i in history.incidents}.items():
        again[number] += max(attempts - 1, 0)
    for launch, following in _restarts(history):
        again[launch.number] += max(launch.last_step - following.first_step + 1, 0)
    return _total((launch, again[launch.number]) for launch in history.launches)


def saved(history: History) -> Work:
    """Returns the steps between a repair or a rescue and the trainer's last save before it, each once."""
    kept: dict[int, list[int]] = {launch.number: [] for launch in history.launches}
    for incident in history.incidents:
        if incident.action in _REPAIRS:
            kept[incident.launch].append(incident.step - 1)
    for launch, following in _restarts(history):
        resumed = following.first_step - 1
        kept[launch.number] = [step for step in kept[launch.number] if step <= resumed]
        if launch.end == STOPPED:
            kept[launch.number].append(resumed)
    return _total((launch, _since_saves(launch, kept[launch.number])) for launch in history.launches)


def _restarts(history: History) -> Iterable[tuple[Launch, Launch]]:
    """Yields each launch that has not finished, with the next one that has trained."""
    trained = [launch for launch in history.launches if launch.world_size]
    return (pair for pair in itertools.pairwise(trained) if pair[0].end != FINISHED)


def _since_saves(launch: Launch, steps: list[int]) -> int:
    if not launch.curve:
        # Its saves are not known.
        return 0
    saves = [launch.first_step - 1, *(step for stretch in launch.curve for step in stretch.saves)]
    latest = {max((save for save in saves if save <= step), default=step): step for step in sorted(steps)}
    return sum(step - save for save, step in latest.items())


def _total(steps_by_launch: Iterable[tuple[Launch, int]]) -> Work:
    counted = [(launch, steps) for launch, steps in steps_by_launch if steps]
    total = sum(steps for _, steps in counted)
    if not all(launch.world_size and any(own.steps for own in launch.curve) for launch, _ in counted):
        return Work(total, None)
    seconds = sum(
        steps * (launch.world_size or 0) * statistics.median(s.step_seconds for s in launch.curve if s.steps)
        for launch, steps in counted
    )
    return Work(total, seconds / _SECONDS_IN_AN_HOUR)
