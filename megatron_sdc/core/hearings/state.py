"""Weights and optimizer state, against their seals and against the other replicas'."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from megatron_sdc.checks.base import Attempt, Check, Inspection
from megatron_sdc.checks.finite import first_non_finite, trained_weights
from megatron_sdc.checks.twins import differing_twins
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.comm.group import Group
from megatron_sdc.core.hearings.weights import WeightComparison
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.rollback import StateRollback
from megatron_sdc.kernels.fingerprint import fingerprints
from megatron_sdc.verdict import state
from megatron_sdc.verdict.types import Attribution

# A repair rewrites all weights. A full list from one rank would pad the gather to ranks squared.
_MOST_OWNERS = 200
_STEPS_OF_A_REPEAT = 100
_SCRIPT_CHANGES_STATE = (
    "Weights or optimizer state have changed outside Megatron's update and gather, on most ranks, so the "
    "script must have done it. They are kept, and from now on sealed just before each step."
)


class StateHearing:
    def __init__(
        self,
        weights: WeightsCheck,
        rollback: StateRollback,
        reporter: Reporter,
        *,
        first_step: int,
        observe: bool,
    ) -> None:
        self._weights, self._rollback, self._sealed, self._reporter = (
            weights,
            rollback,
            rollback.check,
            reporter,
        )
        self._job, self._world = weights.job, weights.peers.world
        self._first_step, self._observe = first_step, observe
        self.has_lasting_damage = False
        self.has_lasting_non_finite = False
        """Both only in observe mode, which repairs nothing."""
        self._last_changes: dict[str, int] = {}
        """For each of this rank's tensors, the step on which its seal was last found broken."""
        self._layout = weights.peers.layout

    def attributions(
        self, findings: Sequence[Check], occasion: Inspection, outcome: Outcome
    ) -> list[Attribution]:
        """If there are any, they explain all other findings."""
        attributions = self._damage(findings, occasion, outcome)
        # With no other rank that runs the same layers, nothing tells a script's change from a fault.
        if self._layout.replicas == self._layout.mp_group_size == 1:
            return [replace(r, is_strike=False) if len(r.ranks) == 1 else r for r in attributions]
        return attributions

    def non_finite(self, outcome: Outcome) -> list[Attribution]:
        """Reads every value, so it is for incidents and saves."""
        if self.has_lasting_non_finite:
            return []
        optimizer, name = self._job.optimizer, self._weights.name
        said = self._world.gather(
            [first_non_finite(optimizer.readable_state()), first_non_finite(trained_weights(self._job))]
        )
        of_state, of_weights = ({rank: row[i] for rank, row in said.items() if row[i]} for i in (0, 1))
        self.has_lasting_non_finite = self._observe and bool(of_state or of_weights)
        if of_state or (of_weights and optimizer.unsupported_reason):
            return [state.non_finite_state(name, of_state or of_weights)]
        if of_weights:
            outcome.repair = optimizer.rewrite_weights
            return [state.non_finite_weights(name, of_weights)]
        return []

    def _damage(self, findings: Sequence[Check], occasion: Inspection, outcome: Outcome) -> list[Attribution]:
        changed_weights: dict[int, str] = {}
        if self._sealed in findings:
            changed_state, changed_weights, is_the_scripts_doing = self._broken_seals(occasion)
            if is_the_scripts_doing:
                self._adopt(occasion.step)
                changed_weights = {}
            elif changed_state:
                return self._mend(changed_state)
        if self.has_lasting_damage:
            return []
        comparison = WeightComparison(self._weights, occasion)
        by_vote, by_seal = comparison.attributions(self._first_step), self._against_owners(changed_weights)
        self.has_lasting_damage = self._observe and comparison.outlives_update
        # A majority can be wrong: all replicas accept what was damaged before or while it was gathered.
        if by_seal and [(r.verdict, r.ranks) for r in by_seal] != [(r.verdict, r.ranks) for r in by_vote]:
            outcome.repair = self._job.optimizer.rewrite_weights
            return by_seal
        if by_vote:
            outcome.repair = comparison.repair
        return by_vote

    def twins(self, occasion: Inspection) -> list[Attribution]:
        found = differing_twins(self._job, occasion.key) if self._weights.compares_tied_weights else []
        own = [name for names, flags in found for name in itertools.compress(names, flags.tolist())]
        names = sorted({name for names in self._world.gather(own).values() for name in names})
        self._weights.compares_tied_weights &= not names
        return state.drifted(self._weights.name, names)

    def _broken_seals(self, occasion: Inspection) -> tuple[dict[int, str], dict[int, str], bool]:
        """Each rank's first changed state and weight, and whether the script has made these changes."""
        optimizer, check, step = self._job.optimizer, self._sealed, occasion.step
        own_state = check.state_fingerprint.changed(optimizer.tensors())
        own_weights = check.weight_fingerprint.changed(optimizer.own_weights())
        names = [*own_state, *own_weights]
        # A script leaves finite values, and does not work inside the gather.
        is_damage = bool(names) and bool(
            (
                own_weights
                and check.gather_may_have_changed_weights(is_after_forward=isinstance(occasion, Attempt))
            )
            or first_non_finite({**optimizer.tensors(), **optimizer.own_weights()})
        )
        # A fault in memory strikes one tensor, which may be both a master and a part of a bucket. After a
        # repair it seldom comes back soon.
        is_repeat = any(0 < step - self._last_changes.get(name, step) <= _STEPS_OF_A_REPEAT for name in names)
        self._last_changes |= dict.fromkeys(names, step)
        is_broad = len(names) > 1 + optimizer.is_sharded
        said = self._world.gather([own_state[:1], own_weights[:1], is_damage, is_broad, is_repeat])
        of_state, of_weights = ({rank: s[i][0] for rank, s in said.items() if s[i]} for i in (0, 1))
        changed = {*of_state, *of_weights}
        if not self._layout.are_most_of_a_stage(changed) or any(said[rank][2] for rank in changed):
            return of_state, of_weights, False
        *_, is_broad, is_repeat = said[min(changed)]
        is_the_scripts_doing = len(changed) > 1 or is_broad or is_repeat
        if len(changed) == 1 and is_repeat and not (is_broad or self._rollback.seals_late):
            self._rollback.caveat = (
                f"a change to one tensor at step {step} was kept, and may have been a fault"
            )
        return of_state, of_weights, is_the_scripts_doing

    def _adopt(self, step: int) -> None:
        if not self._rollback.seals_late:
            self._reporter.notice(step, self._sealed.name, _SCRIPT_CHANGES_STATE)
        self._rollback.seals_late = True
        self._rollback.commit()

    def _mend(self, changed: dict[int, str]) -> list[Attribution]:
        if self._observe:
            self.has_lasting_damage |= not self._job.optimizer.is_sharded
            self._rollback.commit()
            return state.changed_in_memory(self._sealed.name, changed, lost=())
        lost = self._rollback.mend(is_damaged=self._world.rank in changed)
        return state.changed_in_memory(self._sealed.name, changed, lost)

    def _against_owners(self, changed: dict[int, str]) -> list[Attribution]:
        optimizer, seal = self._job.optimizer, self._sealed
        if not (seal.interval and optimizer.is_sharded):
            return state.changed_in_memory(seal.name, changed, lost=())
        sealed, wrong = seal.weight_fingerprint.values.tolist(), []
        for weights in optimizer.gathered_weights():
            own, sealed = sealed[: len(weights.buckets)], sealed[len(weights.buckets) :]
            by_owner = Group(weights.group, self._job.device).gather(own)
            for row, (owner, expected) in enumerate(by_owner.items()):
                if (
                    fingerprints([b[row] for b in weights.buckets], seal.weight_fingerprint.key).tolist()
                    != expected
                ):
                    wrong.append((owner, len(by_owner)))
        return state.judge_gather(self._world.gather(wrong[:_MOST_OWNERS]))
