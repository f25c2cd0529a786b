"""Tells an audit's finding from rounding noise, which is learned and tolerated."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.replay.attribution import ReplayRounds, after_trial
from megatron_sdc.checks.replay.first_operator import judge_operators
from megatron_sdc.checks.replay.tolerance import point_of
from megatron_sdc.checks.replay.trace import ACCUMULATED
from megatron_sdc.checks.self_test import ReplaySelfTest
from megatron_sdc.verdict import vote_rules
from megatron_sdc.verdict.strikes import RECENT_STEPS
from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Action, Attribution, Resolution, Verdict
from megatron_sdc.workload import Capability

if TYPE_CHECKING:
    from megatron_sdc.checks.replay.audit import Audit

# An audit may ask for this many uncounted attempts at one step. Each can teach it one more noisy kernel.
_MOST_RETRIES_IN_A_STEP = 8
_PAST_THE_ROUTER = (
    "A device that rounds differently may route tokens differently, and replays of its work are compared "
    "only up to the first router that does. shard_audit is switched on, to cover the linears after it."
)


class Calibration:
    """Decides what one audit's findings mean. All ranks make each call together.

    A difference is noise only if most devices fail to repeat their own result, and never if it is not finite.
    """

    def __init__(self, audit: "Audit") -> None:
        self._audit = audit
        self._context = audit.context
        self.retries_in_step = 0

    def attribute(self, attempt: Attempt) -> Resolution:
        audit, step = self._audit, attempt.step
        rounds = ReplayRounds(audit, attempt).run()
        # One device is most devices, so for it a difference of unknown size is not enough.
        is_alone = audit.peers.layout.replicas == 1
        noisy = rounds.noisy_points(include_originals=False)
        if not noisy or (is_alone and not _has_size(noisy, rounds.usual_distances())):
            rounds.look_for_rare_noise(attempt.facts.non_finite_ranks)
        found = rounds.attributions()
        if any(a.severity != Severity.LARGE for a in found):
            audit.alert_until = step + RECENT_STEPS
        # Until this work has passed once, a replay that misses the original may just be unfaithful.
        noisy = rounds.noisy_points(include_originals=not rounds.has_passed)
        if self._context.failures.report(audit, step):
            return self._after_failure(step, found, is_noisy=bool(noisy), has_passed=rounds.has_passed)
        usual = rounds.usual_distances()
        # The originals may have had one-off faults, and so may a lone device's replays.
        may_be_faults = not rounds.noisy_points(include_originals=False)
        if not noisy:
            return self._attribute_fault(rounds, usual, attempt)
        is_gross = rounds.has_gross_replay() or any(a.severity == Severity.LARGE for a in found)
        if is_alone and (is_gross or not _has_size(noisy, usual)):
            may_be_faults = True
        if may_be_faults and self._context.can_retry and audit.pending is None:
            # Another attempt tells which. A small excess over a tolerance is no fault, whatever that shows.
            audit.pending = audit.dated([a for a in found if a.severity != Severity.NOISE])
        elif math.inf in usual.values():
            audit.pending = None
            return Resolution([vote_rules.attribute_widespread_non_finite(audit.name, noisy[0])])
        elif audit.is_later and not rounds.has_passed and not rounds.noisy_points(include_originals=False):
            audit.keep_to_first_microbatch(step, "later ones depend on something that no recording holds")
            audit.pending = []
        elif self._learn_noise(rounds, noisy, usual, step):
            audit.pending = []
        else:
            return self._attribute_fault(rounds, usual, attempt)
        return self._retry(step, may_switch_off=True)

    def _after_failure(
        self, step: int, found: Sequence[Attribution], *, is_noisy: bool, has_passed: bool
    ) -> Resolution:
        """Decides on replays that some devices have missed because of an error."""
        is_trusted = has_passed or any(a.verdict is Verdict.HARDWARE for a in found)
        is_small = bool(found) and all(a.severity.is_small for a in found)
        if is_trusted and not (is_noisy or is_small):
            return Resolution(vote_rules.attribute_incomplete_vote(self._audit.name, found))
        # The audit itself is in doubt, and it cannot learn from replays that are missing.
        return self._retry(step, may_switch_off=True)

    def _learn_noise(
        self, rounds: ReplayRounds, points: Sequence[str], distances: Mapping[str, float], step: int
    ) -> bool:
        """Compares these tensors with a tolerance from now on. Returns False if that changes nothing."""
        audit, tolerances = self._audit, self._audit.tolerances
        uncomparable_before = set(tolerances.uncomparable)
        new = [point for point in points if not tolerances.is_noisy(point)]
        tolerances.noisy.update(new)
        has_widened = tolerances.widen(distances)
        is_cut_short = any(ACCUMULATED not in p for p in tolerances.uncomparable - uncomparable_before)
        if lost := sorted(tolerances.uncomparable & rounds.first_points):
            audit.switch_off(step, f"{lost[0]}, its first tensor, does not repeat on most devices")
            if Capability.RERUN_STEP in audit.requires:
                # The model may keep state out of reach, which each replay would advance.
                self._context.find(ReplaySelfTest).fail_replays(
                    "the same work gives another result each time"
                )
        elif new or is_cut_short:
            for point in points:
                self._context.reporter.demoted(step, audit.name, point, is_cut_short=is_cut_short)
        return bool(new) or has_widened

    def _attribute_fault(
        self, rounds: ReplayRounds, usual: Mapping[str, float], attempt: Attempt
    ) -> Resolution:
        audit, tolerances = self._audit, self._audit.tolerances
        has_widened = tolerances.widen({k: gap for k, gap in usual.items() if gap <= tolerances.tolerance(k)})
        if has_widened:
            rounds.gather_diffs()
        if not (found := rounds.attributions()):
            # What an earlier attempt at this step has taught any audit may explain this finding too.
            if any(other.calibration.retries_in_step for other in self._all_audits()):
                return self._retry(attempt.step, may_switch_off=has_widened)
            return Resolution(
                [] if has_widened or audit.is_calibrating else [vote_rules.attribute_unexplained(audit.name)]
            )
        found = judge_operators(audit, attempt, after_trial(audit, attempt, found))
        found = self._context.judge_linear(audit, attempt, found, rounds.vote())
        found = self._context.kernel_tests.refine(found, attempt, audit)
        if faults := [a for a in found if a.proposed_action is not Action.NONE]:
            return Resolution(self._context.follow_up.after_audit(faults, attempt, audit, rounds.vote()))
        return self._tolerate_ranks(rounds, found, attempt.step)

    def _tolerate_ranks(self, rounds: ReplayRounds, found: Sequence[Attribution], step: int) -> Resolution:
        """Accepts that some healthy ranks round in their own way. That is reported once for each."""
        audit, tolerances, shards = (
            self._audit,
            self._audit.tolerances,
            self._context.kernel_tests.shard_audit,
        )
        news = [a for a in found if not tolerances.tolerant_ranks.issuperset(a.parties)]
        for other in self._all_audits():
            other.tolerances.tolerant_ranks.update(rank for a in found for rank in a.parties)
        if found:
            tolerances.widen_capped(rounds.widest_distances())
        else:
            tolerances.allow_excursion(rounds.widest_distances())
        if found and tolerances.kernels.routers and not shards.interval and audit is not shards:
            shards.interval = audit.interval
            self._context.reporter.notice(step, shards.name, _PAST_THE_ROUTER)
        return Resolution(news) + self._retry(step, may_switch_off=False)

    def _retry(self, step: int, *, may_switch_off: bool) -> Resolution:
        """Asks for an attempt that does not count. After too many it adds an attribution, so that they do."""
        self.retries_in_step += 1
        if self.retries_in_step < _MOST_RETRIES_IN_A_STEP:
            return Resolution(retry=True)
        why = "its results keep changing by more than it has learned to expect"
        if may_switch_off:
            self._audit.switch_off(step, why)
            return Resolution(retry=True)
        attribution = Attribution(
            verdict=Verdict.SOFTWARE, check=self._audit.name, reason=f"On some devices, {why}."
        )
        return Resolution([attribution], retry=True)

    def _all_audits(self) -> list["Audit"]:
        return [cast("Audit", check) for check in self._context.checks if check.is_audit]


def _has_size(points: Sequence[str], distances: Mapping[str, float]) -> bool:
    """Returns whether the difference at any of these points was measured, and not only at later ones."""
    return any(point_of(key) in points for key in distances)
