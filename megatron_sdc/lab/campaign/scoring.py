"""From what the ranks measured to the figures of a run."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_sdc.lab.campaign.results import Curves


class Step(NamedTuple):
    """What one rank measured after one step."""

    loss: float
    gradient_norm: float | None
    largest_logit: float
    weight_distance: float
    is_corrupted: bool


@dataclass(frozen=True)
class Alarm:
    step: int
    check: str
    ranks: tuple[int, ...] = ()
    """Those held responsible, not mere candidates."""
    vouches_for: int | None = None
    """If it stopped the run: the last step that a restart may keep."""
    note: str = ""


def worst(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


def merged(ranks: Sequence[Sequence[Step]]) -> list[Step]:
    """All ranks' steps as one: the worst of each figure."""
    steps = []
    for same in zip(*ranks, strict=True):
        losses, norms, logits, distances, corrupted = zip(*same, strict=True)
        norm = None if None in norms else worst(norms)
        steps.append(Step(worst(losses), norm, worst(logits), worst(distances), any(corrupted)))
    return steps


def curves_of(steps: Sequence[Step], first_step: int) -> Curves:
    shown = steps[first_step - 1 :]
    return Curves(
        first_step=first_step,
        loss=[step.loss for step in shown],
        gradient_norm=[step.gradient_norm for step in shown],
        largest_logit=[step.largest_logit for step in shown],
        weight_distance=[step.weight_distance for step in shown],
    )


def detections(alarms: Sequence[Alarm], first_strike: int | None, usual: Collection[Alarm]) -> list[Alarm]:
    """An alarm that the clean run raises too, at the same step, owes nothing to the fault."""
    return [a for a in alarms if first_strike is not None and a.step >= first_strike and a not in usual]


def detection_fields(
    alarms: Sequence[Alarm], first_strike: int | None, rank: int | None, usual: Collection[Alarm]
) -> dict[str, Any]:
    found = detections(alarms, first_strike, usual)
    named = sorted({named for alarm in alarms for named in alarm.ranks})
    is_right = any(rank in alarm.ranks for alarm in found)
    return {
        "detected": bool(found),
        "steps_to_detection": found[0].step - first_strike if found and first_strike else None,
        "detected_by": found[0].check if found else None,
        "false_alarms": len({a.step for a in alarms if first_strike is None or a.step < first_strike}),
        "ranks_named": named,
        "right_rank_named": is_right,
        "healthy_ranks_blamed": len(named) - is_right,
    }
