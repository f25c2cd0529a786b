"""Rules out damaged weights and optimizer state, before any finding is held against a device's arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Inspection
from megatron_sdc.checks.buffers import BufferCheck
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.weights import WeightsCheck, WeightVote
from megatron_sdc.comm.group import Group
from megatron_sdc.kernels.fingerprint import fingerprints
from megatron_sdc.state.finite import first_non_finite, trained_weights
from megatron_sdc.verdict import state_rules, vote_rules
from megatron_sdc.verdict.types import Attribution, Resolution

# A repair rewrites all weights anyway, and a full list from one rank would pad the gather to ranks squared.
_MOST_OWNERS = 200
# A tensor that changes again within this many steps is more likely changed by the script than by a fault.
_STEPS_OF_A_REPEAT = 100
_SCRIPT_CHANGES_STATE = (
    "Weights or optimizer state have changed outside Megatron's update and gather, on most ranks, so the "
    "script must have done it. They are kept, and from now on fingerprinted just before each step."
)


class _Changes(NamedTuple):
    """What differs from the committed fingerprints. The first two hold each rank's first changed tensor."""

    of_state: dict[int, str]
    of_weights: dict[int, str]
    are_the_scripts: bool


class StateVerifier:
    """Compares the state with its committed fingerprints and with other replicas'. All ranks call it."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._model = context.model
        self._world = context.peers.world
        self._layout = context.peers.layout
        self._rollback = context.rollback
        self._weights = context.find(WeightsCheck)
        self._optimizer = context.find(OptimizerCheck)
        self._buffers = context.find(BufferCheck)
        # `observe` mode repairs nothing, so the same damage would be found again and again.
        self._replicas_stay_unequal = False
        self._stays_non_finite = False
        self._last_changes: dict[str, int] = {}
        """For each of this rank's tensors, the step on which it was last found changed."""

    def compare(self, findings: Sequence[Check], inspection: Inspection) -> Resolution:
        """Looks for damage after any finding. What it finds explains the others."""
        were_unequal = self._replicas_stay_unequal
        resolution = self._find_damage(findings, inspection)
        found = resolution.attributions
        # With no other rank that runs the same layers, nothing tells a script's change from a fault.
        if self._layout.replicas == self._layout.mp_group_size == 1:
            found = [replace(a, is_strike=False) if len(a.ranks) == 1 else a for a in found]
        # Left unrepaired, the one fault would be found at every check, and add up to a conviction.
        if self._replicas_stay_unequal and not were_unequal:
            for check in (self._weights, *(check for check in self._context.checks if check.is_audit)):
                check.switch_off(inspection.step, "observe mode leaves the replicas' weights unequal")
        if self._weights in findings and not found:
            tied = self._weights.attribute_tied_weights(inspection.key)
            return Resolution(tied or [vote_rules.attribute_unexplained(self._weights.name)])
        return replace(resolution, attributions=found, explains_others=bool(found))

    def look_for_non_finite(self) -> Resolution:
        """Looks for NaN and Inf, which no comparison shows if all ranks hold them. It reads every value."""
        if self._stays_non_finite:
            return Resolution(explains_others=True)
        optimizer, name = self._model.optimizer, self._weights.name
        own = [first_non_finite(optimizer.readable_state()), first_non_finite(trained_weights(self._model))]
        gathered = self._world.gather(own)
        of_state = {rank: tensor for rank, (tensor, _) in gathered.items() if tensor}
        of_weights = {rank: tensor for rank, (_, tensor) in gathered.items() if tensor}
        if not (of_state or of_weights):
            return Resolution()
        self._stays_non_finite = not self._context.protects
        if of_state or optimizer.unsupported_reason:
            return Resolution(
                [state_rules.attribute_non_finite_state(name, of_state or of_weights)], explains_others=True
            )
        attribution = state_rules.attribute_non_finite_weights(name, of_weights)
        return Resolution([attribution], repair=optimizer.rewrite_weights, explains_others=True)

    def _find_damage(self, findings: Sequence[Check], inspection: Inspection) -> Resolution:
        if self._buffers in findings and (damage := self._buffers.find_damage(inspection)).attributions:
            return damage
        changed_weights: dict[int, str] = {}
        if self._optimizer in findings:
            changes = self._changes_since_commit(inspection)
            if changes.are_the_scripts:
                self._adopt(inspection.step)
            elif changes.of_state:
                return Resolution(self._restore(changes.of_state))
            else:
                changed_weights = changes.of_weights
        if self._replicas_stay_unequal:
            return Resolution()
        vote = WeightVote(self._weights, inspection)
        by_vote = vote.attributions(self._context.windows.launch.first_step)
        by_owners = self._compare_with_owners(changed_weights, inspection.key)
        self._replicas_stay_unequal = not self._context.protects and vote.outlives_update
        # A majority can be wrong: all replicas accept what was damaged before or while it was gathered.
        if by_owners and [*map(_blame, by_owners)] != [*map(_blame, by_vote)]:
            return Resolution(by_owners, repair=self._model.optimizer.rewrite_weights)
        return Resolution(by_vote, repair=vote.repair) if by_vote else Resolution()

    def _changes_since_commit(self, inspection: Inspection) -> _Changes:
        optimizer, committed, step = self._model.optimizer, self._rollback.fingerprints, inspection.step
        own_state = committed.state.changed(optimizer.tensors())
        own_weights = committed.weights.changed(optimizer.own_weights())
        names = [*own_state, *own_weights]
        # A script leaves finite values, and does not work inside the gather.
        is_damage = bool(own_weights) and committed.gather_may_have_changed_weights(
            is_after_forward=isinstance(inspection, Attempt)
        )
        if names and not is_damage:
            is_damage = first_non_finite({**optimizer.tensors(), **optimizer.own_weights()}) is not None
        # A fault in memory strikes one tensor, which may be both a master and a part of a bucket. After a
        # repair it seldom comes back soon.
        is_broad = len(names) > (2 if optimizer.is_sharded else 1)
        is_repeat = any(0 < step - self._last_changes.get(name, step) <= _STEPS_OF_A_REPEAT for name in names)
        self._last_changes |= dict.fromkeys(names, step)
        gathered = self._world.gather([own_state[:1], own_weights[:1], is_damage, is_broad, is_repeat])
        of_state = {rank: row[0][0] for rank, row in gathered.items() if row[0]}
        of_weights = {rank: row[1][0] for rank, row in gathered.items() if row[1]}
        changed = {*of_state, *of_weights}
        if not self._layout.are_most_of_a_stage(changed) or any(gathered[rank][2] for rank in changed):
            return _Changes(of_state, of_weights, are_the_scripts=False)
        *_, is_broad, is_repeat = gathered[min(changed)]
        if len(changed) == 1 and is_repeat and not (is_broad or self._rollback.commits_late):
            self._rollback.caveat = (
                f"a change to one tensor at step {step} was kept, and may have been a fault"
            )
        return _Changes(of_state, of_weights, are_the_scripts=len(changed) > 1 or is_broad or is_repeat)

    def _adopt(self, step: int) -> None:
        if not self._rollback.commits_late:
            self._context.reporter.notice(step, self._optimizer.name, _SCRIPT_CHANGES_STATE)
        self._rollback.commits_late = True
        self._rollback.commit()

    def _restore(self, changed: dict[int, str]) -> list[Attribution]:
        lost: list[int] = []
        if self._context.protects:
            lost = self._rollback.restore(is_damaged=self._world.rank in changed)
        else:
            self._replicas_stay_unequal |= not self._model.optimizer.is_sharded
            self._rollback.commit()
        return state_rules.attribute_memory_change(self._optimizer.name, changed, lost)

    def _compare_with_owners(self, changed: dict[int, str], key: int) -> list[Attribution]:
        """Compares each gathered part of the weights with the fingerprint that its owner took."""
        optimizer, committed = self._model.optimizer, self._rollback.fingerprints
        if not (committed.are_checked and optimizer.gathered_weights()):
            return state_rules.attribute_memory_change(self._optimizer.name, changed, lost=())
        values, wrong = committed.weights.values.tolist(), []
        for weights in optimizer.gathered_weights():
            own, values = values[: len(weights.buckets)], values[len(weights.buckets) :]
            by_owner = Group(weights.group, self._model.device).gather(own)
            for row, (owner, expected) in enumerate(by_owner.items()):
                if (
                    fingerprints([b[row] for b in weights.buckets], committed.weights.key).tolist()
                    != expected
                ):
                    wrong.append((owner, len(by_owner)))
        since_gather = self._world.gather(self._weights.has_changed_since_gather(key))
        return state_rules.attribute_gathered_weights(self._world.gather(wrong[:_MOST_OWNERS]), since_gather)


def _blame(attribution: Attribution) -> object:
    return attribution.verdict, attribution.ranks, attribution.is_strike
