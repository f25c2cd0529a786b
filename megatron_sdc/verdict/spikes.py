"""Rulings on a step that stood out, from what each rank measured in several runs of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_sdc.verdict import judge
from megatron_sdc.verdict.blame import Blame
from megatron_sdc.verdict.rulings import Ruling
from megatron_sdc.verdict.votes import Trial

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
    infects_whole_team: bool

    def wrong_when_redone(self, original: Run, redone: Run, *, by_far: bool = False) -> list[Ruling]:
        ratios = _BETWEEN_DEVICES if by_far else _ON_ONE_DEVICE
        blames = (self._blame(r, original, r, redone, ratios) for r in self.replicas)
        found = [blame for blame in blames if blame]
        # Work that most replicas cannot repeat says nothing about a device.
        if len(found) > 1 and 2 * len(found) > len(self.replicas):
            return []
        return [r for blame in found for r in judge.wrong_once(self.check, blame, "its own training work")]

    def outvoted(self, runs: Sequence[Run]) -> list[Ruling]:
        """The first run is the original."""
        by_leader = {replica[0][0]: replica for replica in self.replicas}

        def depart(trial: Trial, other: Trial) -> Blame | None:
            sides = by_leader[trial.device], runs[trial.run], by_leader[other.device], runs[other.run]
            return self._blame(*sides, _BETWEEN_DEVICES)

        def trace(trial: Trial, others: Sequence[Trial]) -> Blame:
            everyone = tuple(rank for team in by_leader[trial.device] for rank in team)
            return next(filter(None, (depart(trial, o) for o in others)), Blame(everyone, is_certain=False))

        trials, leaders = [], list(by_leader)
        for position, origin in enumerate(leaders):
            work: list[Trial] = []
            for number, run in enumerate(runs):
                device = leaders[(position + run.offset) % len(leaders)]
                alike = (t.result for t in work if not depart(Trial(origin, device, 0, run=number), t))
                work.append(Trial(origin, device, next(alike, number), is_original=number == 0, run=number))
            trials += work
        return judge.judge_replays(self.check, trials, trace)

    def _blame(self, replica: Replica, run: Run, peer: Replica, other: Run, ratios: Sizes) -> Blame | None:
        changes = [
            (stage, rank, measure)
            for stage, (team, theirs) in enumerate(zip(replica, peer, strict=True))
            for rank, counterpart in zip(team, theirs, strict=True)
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
        team, tensor = replica[order[0]], "loss" if stages["loss"] else "gradient norm"
        if len(changes) == 1 and stages["norm"] and self.infects_whole_team:
            return Blame((changes[0][1],), tensor)
        return Blame(tuple(team), tensor, is_certain=len(team) == 1)


def _differ(one: float, other: float, ratio: float) -> bool:
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.isfinite(one) != math.isfinite(other)
    return max(abs(one), abs(other)) > ratio * min(abs(one), abs(other))
