"""The rules for a spike: a step whose gradient norm, loss or update stands out from the recent ones.

A spike is either a fault or real, that is, caused by the data. The step is run again, first on the same
devices and then on peers, and a few norms from each run tell which it is. update_rules.py decides what stands
out. This module attributes a spike, and limits how much time real ones can cost.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Attribution
from megatron_sdc.verdict.vote_rules import SuspectFinder, attribute_one_off, attribute_replays
from megatron_sdc.verdict.votes import ReplayResult, Vote, count_votes, is_majority

type Replica = Sequence[Sequence[int]]
"""The ranks of one copy of the model: a model-parallel group for each pipeline stage."""


class PassNorms(NamedTuple):
    """The norms that one rank measures in one run of a step's forward and backward passes."""

    norm: float
    """The norm of the rank's own gradient, before the reduction."""
    loss: float
    """The norm of the microbatches' losses, which is zero except on the last pipeline stage."""
    from_earlier_stage: float = 0.0
    """The norm of the activations that the rank received."""
    from_later_stage: float = 0.0
    """The norm of the gradients that the rank received."""


# Two runs differ if the ratio of a norm exceeds these. One device repeats itself but for nondeterministic
# kernels, so a few percent are enough. A spike is ill-conditioned, so another device's rounding may move it
# by much more.
_MAX_RATIOS_ON_ONE_DEVICE = PassNorms(norm=1.03, loss=1.01, from_earlier_stage=1.03, from_later_stage=1.03)
_MAX_RATIOS_BETWEEN_DEVICES = PassNorms(norm=1.5, loss=1.1, from_earlier_stage=1.5, from_later_stage=1.5)


@dataclass(frozen=True)
class StepRun:
    """One run of a whole step on all ranks."""

    offset: int
    """Each replica ran the batches of the replica that is this far behind it in the ring."""
    sizes: Mapping[int, PassNorms]
    """What each rank measured."""


@dataclass(frozen=True)
class SpikeAttributor:
    """Attributes a spike to ranks, by comparing several runs of the step."""

    check: str
    """The name of the check that made the finding."""
    replicas: Sequence[Replica]
    infects_whole_mp_group: bool
    """Whether a wrong value that a rank passes to its model-parallel group always comes back to that rank."""

    def attribute_recompute(
        self, original: StepRun, redone: StepRun, *, large_changes_only: bool = False
    ) -> list[Attribution]:
        """Returns a `transient` attribution for each replica whose norms changed when it redid its batches.

        With `large_changes_only`, only a change that would also count between two devices counts.
        """
        max_ratios = _MAX_RATIOS_BETWEEN_DEVICES if large_changes_only else _MAX_RATIOS_ON_ONE_DEVICE
        changed = []
        for replica in self.replicas:
            if suspects := self._compare(replica, original, replica, redone, max_ratios):
                changed.append(suspects)
        # Work that most replicas cannot repeat says nothing about a device.
        if len(changed) > 1 and is_majority(len(changed), len(self.replicas)):
            return []
        attributions = []
        for suspects in changed:
            attributions += attribute_one_off(self.check, suspects, "its own training work")
        return attributions

    def attribute_peer_runs(self, runs: Sequence[StepRun]) -> list[Attribution]:
        """Holds a vote on several runs, of which the first is the original. Returns nothing if they agree.

        Whole replicas vote, and most must be healthy. With 1% of all ranks faulty and scattered, that holds
        up to about 64 ranks a replica.
        """
        return attribute_replays(self.check, *self._results(runs))

    def vote(self, runs: Sequence[StepRun]) -> Vote:
        """Returns the right and the wrong ones of several runs."""
        return count_votes(self._results(runs)[0])

    def _results(self, runs: Sequence[StepRun]) -> tuple[list[ReplayResult], SuspectFinder]:
        replica_of = {replica[0][0]: replica for replica in self.replicas}
        first_ranks = list(replica_of)

        def compare(device: int, number: int, other: ReplayResult) -> Suspects | None:
            replica, peer = replica_of[device], replica_of[other.device]
            return self._compare(replica, runs[number], peer, runs[other.run], _MAX_RATIOS_BETWEEN_DEVICES)

        def find_suspects(result: ReplayResult, others: Sequence[ReplayResult]) -> Suspects:
            for other in others:
                if suspects := compare(result.device, result.run, other):
                    return suspects
            all_ranks = tuple(rank for mp_group in replica_of[result.device] for rank in mp_group)
            return Suspects(all_ranks, is_certain=False)

        results = []
        for position, origin in enumerate(first_ranks):
            of_origin: list[ReplayResult] = []
            for number, run in enumerate(runs):
                device = first_ranks[(position + run.offset) % len(first_ranks)]
                # A run takes the label of the first earlier run that it agrees with, or else a new one.
                agreeing = (earlier.result for earlier in of_origin if not compare(device, number, earlier))
                label = next(agreeing, number)
                of_origin.append(ReplayResult(origin, device, label, is_original=number == 0, run=number))
            results += of_origin
        return results, find_suspects

    def _compare(
        self, replica: Replica, run: StepRun, peer: Replica, peer_run: StepRun, max_ratios: PassNorms
    ) -> Suspects | None:
        """Returns the ranks of `replica` on which its run began to differ from the peer's, or None."""
        # For each of the four norms, the stage and the rank of every place where it differs.
        changes: list[list[tuple[int, int]]] = [[] for _ in max_ratios]
        for stage, (mp_group, peer_group) in enumerate(zip(replica, peer, strict=True)):
            for rank, peer_rank in zip(mp_group, peer_group, strict=True):
                own, theirs = run.sizes[rank], peer_run.sizes[peer_rank]
                for index, max_ratio in enumerate(max_ratios):
                    if _differ(own[index], theirs[index], max_ratio):
                        changes[index].append((stage, rank))
        gradients, losses, received_activations, received_gradients = changes
        if not (gradients or losses):
            return None

        tensor = "loss" if losses else "gradient norm"
        # Had another rank passed the error to the only rank that shows it, that one would show it too.
        if gradients and sum(map(len, changes)) == 1 and self.infects_whole_mp_group:
            return Suspects((gradients[0][1],), tensor)
        # It began where it first showed, along the forward pass and then along the backward pass.
        if received_activations:
            stage = received_activations[0][0] - 1
        elif losses:
            stage = losses[0][0]
        elif received_gradients:
            stage = received_gradients[-1][0] + 1
        else:
            stage = gradients[-1][0]
        return Suspects(tuple(replica[stage]), tensor, is_certain=len(replica[stage]) == 1)


def _differ(one: float, other: float, max_ratio: float) -> bool:
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.isfinite(one) != math.isfinite(other)
    return max(abs(one), abs(other)) > max_ratio * min(abs(one), abs(other))


# Examining a real spike costs about three steps' time, so the examinations that find no fault are rationed:
# this many in a row, and then one in so many steps. In the long run that is about 1% of the time.
_MAX_TRIES = 3
_STEPS_PER_NEW_TRY = 300
# A real spike often lasts for several steps. While it does, a step is examined only if it is this many times
# higher than all that has proved real.
_RISE_WITHIN_A_SPIKE = 4
# With no try left, a gross fault must still be caught: a step this many times higher is examined anyway.
_RISE_WITHOUT_TRIES = 100
# A spike is over after this many steps in a row that do not stand out.
_CALM_STEPS = 10
# If this many steps of one spike stand out, training has moved to a new level, and the history is dropped.
_NEW_NORMAL_AFTER = 100

OUT_OF_TRIES_NOTICE = (
    f"Several steps that stood out have proved real. For up to {_STEPS_PER_NEW_TRY} steps, only one that is "
    f"{_RISE_WITHOUT_TRIES} times higher than those is examined."
)


class SpikeTracker:
    """Decides which of the steps that stand out are worth a recompute. It is the same on all ranks.

    A spike lasts from a step that stood out and proved real until enough calm steps have followed. Each step
    that proves real uses up one try. In all methods, `excess` holds each signal that stands out, as a
    multiple of its usual value.
    """

    def __init__(self) -> None:
        self._tries: float = _MAX_TRIES
        self._highest_in_spike: dict[str, float] = {}
        """For each signal, the highest excess that has proved real in the current spike."""
        self._recent: deque[float] = deque(maxlen=_MAX_TRIES)
        """The highest excess of each of the latest real spikes since the tries were last complete."""
        self._calm_steps = 0
        self._spike_steps = 0

    @property
    def is_in_spike(self) -> bool:
        return bool(self._highest_in_spike)

    @property
    def has_tries(self) -> bool:
        return self._tries >= 1

    def is_worth_a_recompute(self, excess: Mapping[str, float]) -> bool:
        """Returns whether a step is so far above all that has proved real that it may be a fault."""
        if not self.has_tries:
            return max(excess.values(), default=0) > _RISE_WITHOUT_TRIES * max([1.0, *self._recent])
        return any(
            value > _RISE_WITHIN_A_SPIKE * self._highest_in_spike.get(name, 0)
            for name, value in excess.items()
        )

    def record_real_spike(self, excess: Mapping[str, float]) -> None:
        """Records that a step stood out because of its data, which uses up a try."""
        if self._tries == _MAX_TRIES:
            self._recent.clear()
        self._recent.append(max(excess.values(), default=1.0))
        self._tries = max(self._tries - 1, 0)
        for name, value in excess.items():
            self._highest_in_spike[name] = max(value, self._highest_in_spike.get(name, 0))

    def end_step(self, stood_out: bool) -> bool:
        """Counts a finished step. Returns whether steps have stood out for so long that they are normal."""
        self._tries = min(_MAX_TRIES, self._tries + 1 / _STEPS_PER_NEW_TRY)
        if stood_out:
            self._calm_steps = 0
            self._spike_steps += 1
        else:
            self._calm_steps += 1
        is_new_normal = self._spike_steps >= _NEW_NORMAL_AFTER
        if is_new_normal or self._calm_steps >= _CALM_STEPS:
            self._highest_in_spike = {}
            self._spike_steps = 0
        return is_new_normal
