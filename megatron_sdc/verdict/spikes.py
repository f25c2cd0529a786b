"""Rulings on a step that stood out, from what each rank measured in several runs of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_sdc.verdict import judge
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Attribution
from megatron_sdc.verdict.votes import ReplayResult

type Replica = Sequence[Sequence[int]]
"""A team for each pipeline stage."""


class Sizes(NamedTuple):
    norm: float
    """Of the rank's own gradient, before the reduction."""
    loss: float
    from_earlier_stage: float = 0.0
    from_later_stage: float = 0.0


# As ratios. A spike is ill-conditioned, so another device's rounding may move it by much.
_ON_ONE_DEVICE = Sizes(1.03, 1.01, 1.03, 1.03)
_BETWEEN_DEVICES = Sizes(1.5, 1.1, 1.5, 1.5)


@dataclass(frozen=True)
class Run:
    """Each replica ran the batches of the one that is `offset` behind it."""

    offset: int
    sizes: Mapping[int, Sizes]


@dataclass(frozen=True)
class SpikeJudge:
    check: str
    replicas: Sequence[Replica]
    infects_whole_mp_group: bool

    def wrong_when_redone(self, original: Run, redone: Run, *, by_far: bool = False) -> list[Attribution]:
        ratios = _BETWEEN_DEVICES if by_far else _ON_ONE_DEVICE
        suspect_sets = (self._suspects(r, original, r, redone, ratios) for r in self.replicas)
        found = [suspects for suspects in suspect_sets if suspects]
        # Work that most replicas cannot repeat says nothing about a device.
        if len(found) > 1 and 2 * len(found) > len(self.replicas):
            return []
        return [
            r for suspects in found for r in judge.wrong_once(self.check, suspects, "its own training work")
        ]

    def outvoted(self, runs: Sequence[Run]) -> list[Attribution]:
        """The first run is the original."""
        by_leader = {replica[0][0]: replica for replica in self.replicas}

        def depart(trial: ReplayResult, other: ReplayResult) -> Suspects | None:
            sides = by_leader[trial.device], runs[trial.run], by_leader[other.device], runs[other.run]
            return self._suspects(*sides, _BETWEEN_DEVICES)

        def trace(trial: ReplayResult, others: Sequence[ReplayResult]) -> Suspects:
            everyone = tuple(rank for mp_group in by_leader[trial.device] for rank in mp_group)
            return next(
                filter(None, (depart(trial, o) for o in others)), Suspects(everyone, is_certain=False)
            )

        trials, leaders = [], list(by_leader)
        for position, origin in enumerate(leaders):
            work: list[ReplayResult] = []
            for number, run in enumerate(runs):
                device = leaders[(position + run.offset) % len(leaders)]
                alike = (t.result for t in work if not depart(ReplayResult(origin, device, 0, run=number), t))
                work.append(
                    ReplayResult(origin, device, next(alike, number), is_original=number == 0, run=number)
                )
            trials += work
        return judge.judge_replays(self.check, trials, trace)

    def _suspects(
        self, replica: Replica, run: Run, peer: Replica, other: Run, ratios: Sizes
    ) -> Suspects | None:
        changes = [
            (stage, rank, measure)
            for stage, (mp_group, theirs) in enumerate(zip(replica, peer, strict=True))
            for rank, counterpart in zip(mp_group, theirs, strict=True)
            for measure, *values in zip(
                Sizes._fields, run.sizes[rank], other.sizes[counterpart], ratios, strict=True
            )
            if _differ(*values)
        ]
        stages = {measure: [s for s, _, m in changes if m == measure] for measure in Sizes._fields}
        if not (stages["norm"] or stages["loss"]):
            return None
        # It began where it first showed, along the forward pass and then along the backward pass.
        order = [
            *(stage - 1 for stage in stages["from_earlier_stage"]),
            *stages["loss"],
            *(stage + 1 for stage in reversed(stages["from_later_stage"])),
            *reversed(stages["norm"]),
        ]
        mp_group, tensor = replica[order[0]], "loss" if stages["loss"] else "gradient norm"
        if len(changes) == 1 and stages["norm"] and self.infects_whole_mp_group:
            return Suspects((changes[0][1],), tensor)
        return Suspects(tuple(mp_group), tensor, is_certain=len(mp_group) == 1)


def _differ(one: float, other: float, ratio: float) -> bool:
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.isfinite(one) != math.isfinite(other)
    return max(abs(one), abs(other)) > ratio * min(abs(one), abs(other))


_BURST = 3
_STEPS_PER_FREE_TRY = 300
_CALM_STEPS = 10
_NEW_NORMAL_AFTER = 100
_TIMES_HIGHER = 4
_TIMES_HIGHER_WITHOUT_TRIES = 100
OUT_OF_TRIES = (
    f"Several steps that stood out have proved real. For up to {_STEPS_PER_FREE_TRY} steps, only one that is "
    f"{_TIMES_HIGHER_WITHOUT_TRIES} times higher than those is examined."
)


class SpikeWatch:
    """A spike lasts from a step that stood out and proved real, until enough calm steps have followed."""

    def __init__(self) -> None:
        self._tries: float = _BURST
        self._highest: dict[str, float] = {}
        self._highest_of_late = 1.0
        self._calm = self._length = 0

    @property
    def is_in_spike(self) -> bool:
        return bool(self._highest)

    @property
    def has_tries(self) -> bool:
        return self._tries >= 1

    def is_worth_a_recompute(self, excess: Mapping[str, float]) -> bool:
        """Within a spike, only what is far above all that has proved real may still be a fault."""
        if not self.has_tries:
            return max(excess.values(), default=0) > _TIMES_HIGHER_WITHOUT_TRIES * self._highest_of_late
        return any(value > _TIMES_HIGHER * self._highest.get(name, 0) for name, value in excess.items())

    def proved_real(self, excess: Mapping[str, float]) -> None:
        self._highest_of_late = max(
            1 if self._tries == _BURST else self._highest_of_late, *excess.values(), 1
        )
        self._tries = max(self._tries - 1, 0)
        self._highest |= {name: max(value, self._highest.get(name, 0)) for name, value in excess.items()}

    def end_step(self, stood_out: bool) -> bool:
        """True if steps have stood out for so long that they are the new normal."""
        self._tries = min(_BURST, self._tries + 1 / _STEPS_PER_FREE_TRY)
        self._calm, self._length = (0, self._length + 1) if stood_out else (self._calm + 1, self._length)
        is_new_normal = self._length >= _NEW_NORMAL_AFTER
        if is_new_normal or self._calm >= _CALM_STEPS:
            self._highest, self._length = {}, 0
        return is_new_normal
