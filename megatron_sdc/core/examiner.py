"""Takes an attempt's findings through their hearings, and says what the attempt came to."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from megatron_sdc.checks.base import Attempt, Check, Inspection, find
from megatron_sdc.checks.collective import CollectiveCheck
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.recompute_audit import RecomputeAudit
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.core.calibration import Calibration
from megatron_sdc.core.hearings.finite_update import FiniteUpdateHearing
from megatron_sdc.core.hearings.linears import LinearHearings
from megatron_sdc.core.hearings.non_finite import NonFiniteHearing
from megatron_sdc.core.hearings.norm import NormHearing
from megatron_sdc.core.hearings.recompute import RecomputeHearing
from megatron_sdc.core.hearings.reduction import hear_reduction
from megatron_sdc.core.hearings.slice import hear_slices
from megatron_sdc.core.hearings.spike import SpikeHearing
from megatron_sdc.core.hearings.state import StateHearing
from megatron_sdc.core.inspector import Inspector
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.rollback import StateRollback
from megatron_sdc.core.suspect_window import SuspectWindows
from megatron_sdc.verdict import judge, state
from megatron_sdc.verdict.overflow import OverflowWatch
from megatron_sdc.verdict.types import Action, Attribution, Verdict

_STEPS_OF_TRACING = 1000
# Beyond this it is not the data that gives NaN, but the weights.
_MOST_SKIPS_IN_A_ROW = 10


class Examiner:
    def __init__(
        self,
        checks: Sequence[Check],
        inspector: Inspector,
        rollback: StateRollback,
        windows: SuspectWindows,
        reporter: Reporter,
        *,
        observe: bool,
    ) -> None:
        self._inspector, self._rollback, self._windows, self._reporter = (
            inspector,
            rollback,
            windows,
            reporter,
        )
        self._observe = observe
        self._audits = [check for check in checks if isinstance(check, Audit)]
        self._weights, self._update = find(checks, WeightsCheck), find(checks, UpdateCheck)
        self._linears = LinearHearings(find(checks, ShardAudit))
        self._calibration = Calibration(self._audits, inspector, windows, reporter, observe=observe)
        self._state = StateHearing(
            self._weights, rollback, reporter, first_step=windows.launch.first_step, observe=observe
        )
        self._spikes = SpikeHearing(self._update, rollback, self._linears, reporter, observe=observe)
        self.norms = NormHearing(self._update, reporter, compares=rollback.can_undo)
        self.finite = FiniteUpdateHearing(
            self._update, find(checks, GradientCheck), rollback, observe=observe
        )
        peers = self._weights.peers
        self._overflows = OverflowWatch(
            peers.layout.replicas if peers.layout.replicas > 1 else len(peers.world)
        )
        self._skipped: list[int] = []
        self._left_to_scaler = 0
        """The latest step whose NaN or Inf has proved to follow the data."""
        self.after_hearing: Callable[[Check, Attempt, Sequence[Attribution]], None] = lambda *_: None
        """Called on all ranks, while the check still holds the disputed work."""

    def begin_step(self) -> None:
        self._calibration.begin_step()
        self._spikes.begin_step()
        self.norms.begin_step()
        self.finite.begin_step()

    def examine(self, findings: Sequence[Check], attempt: Attempt, outcome: Outcome) -> None:
        """After the real pass."""
        hearings = {c: NonFiniteHearing(c, attempt) for c in findings if isinstance(c, GradientCheck)}
        is_heard = attempt.step == self._left_to_scaler
        routine = [
            c for c, hearing in hearings.items() if is_heard or hearing.is_routine_overflow(self._overflows)
        ]
        findings = [check for check in findings if check not in routine]
        # Damaged weights explain any other finding, and would make a healthy device lose the vote.
        if not findings or self.examine_state(findings, attempt, outcome):
            return
        if hearings and self.examine_values(outcome):
            return
        hearings = {check: hearing for check, hearing in hearings.items() if check in findings}
        with contextlib.ExitStack() as stack:
            if self._observe and any(check.uses_gradient_buffer for check in findings):
                stack.enter_context(self._weights.job.parked_gradients())
            for check in findings:
                # A protected step is recomputed instead, so its gradients need not survive.
                outcome.is_void |= check.uses_gradient_buffer and check is not self._update
                with outcome.watching_links(check):
                    attributions = self._windows.dated(self._hear(check, hearings, attempt, outcome), check)
                    outcome.attributions += attributions
                    self.after_hearing(check, attempt, attributions)

    def examine_state(self, findings: Sequence[Check], occasion: Inspection, outcome: Outcome) -> bool:
        """True if weights or optimizer state are damaged."""
        was_damaged = self._state.has_lasting_damage
        attributions = self._state.attributions(findings, occasion, outcome)
        outcome.attributions += attributions
        # Left unrepaired, the one fault would be found again at every check, and add up to a conviction.
        if self._state.has_lasting_damage and not was_damaged:
            for check in (self._weights, *self._audits):
                self._inspector.switch_off(
                    check, occasion.step, "observe mode leaves the replicas' weights unequal"
                )
        if self._weights in findings and not attributions:
            outcome.attributions += self._state.twins(occasion) or [judge.unexplained(self._weights.name)]
        return bool(attributions)

    def examine_values(self, outcome: Outcome) -> bool:
        """True if weights or optimizer state hold NaN or Inf, which no comparison shows if all ranks do."""
        attributions = self._state.non_finite(outcome)
        outcome.attributions += attributions
        return bool(attributions) or self._state.has_lasting_non_finite

    def examine_non_finite_update(
        self, findings: Sequence[Check], attempt: Attempt, outcome: Outcome
    ) -> None:
        """A peer that gets another result from a slice says more than the NaN itself does."""
        self.examine_update([c for c in findings if isinstance(c, OptimizerCheck)], attempt, outcome)
        if outcome.stands:
            attributions = self.finite.attributions()
            outcome.attributions += self._windows.dated(attributions, self.finite.dating_check)
            outcome.is_void = not attributions
        elif self._observe:
            self.finite.is_reported = True

    def examine_update(self, findings: Sequence[Check], attempt: Attempt, outcome: Outcome) -> None:
        for check in findings:
            with outcome.watching_links(check):
                attributions = (
                    self._hear_slices(check, attempt)
                    if isinstance(check, OptimizerCheck)
                    else self._spikes.attributions(attempt, outcome)
                )
                outcome.attributions += self._windows.dated(attributions, check)
            if outcome.attributions and not outcome.stands:
                return

    def after_passing(self, check: Check) -> list[Attribution]:
        return self._windows.dated(self._spikes.vanished(), check) if check is self._update else []

    def undo(self) -> list[Attribution]:
        """Take back the attempt's update, if it had one. Rules on why that could not be done."""
        return state.snapshot_lost(self._rollback.check.name, self._rollback.undo())

    def _hear(
        self,
        check: Check,
        hearings: dict[GradientCheck, NonFiniteHearing],
        attempt: Attempt,
        outcome: Outcome,
    ) -> list[Attribution]:
        match check:
            case Audit():
                non_finite = {rank for hearing in hearings.values() for rank in hearing.ranks}
                return self._calibration.attributions(check, attempt, outcome, non_finite)
            case RecomputeAudit():
                return self._hear_recompute(check, attempt, outcome)
            case GradientCheck():
                return self._hear_non_finite(check, hearings[check], attempt)
            case CollectiveCheck():
                return hear_reduction(check, attempt.step, outcome, self._reporter, observe=self._observe)
            case UpdateCheck() if outcome.stands:
                return self._spikes.attributions(attempt, outcome)
        return []

    def _hear_slices(self, check: OptimizerCheck, attempt: Attempt) -> list[Attribution]:
        if not check.audits_slices:
            return []
        attributions = hear_slices(check)
        if self._inspector.report_failure(check, attempt.step):
            return judge.judge_cut_short(check.name, attributions or []) if check.has_passed_a_slice else []
        if attributions is None:
            if attempt.agreed.is_finite:
                self._inspector.switch_off(check, attempt.step, "most devices do not repeat their own update")
            return []
        check.is_asked = not self._observe
        return attributions or [judge.unexplained(check.name)]

    def _hear_recompute(self, check: RecomputeAudit, attempt: Attempt, outcome: Outcome) -> list[Attribution]:
        step, hearing = attempt.step, RecomputeHearing(check)
        # Only an alert check knows the size of a difference.
        is_again = check in outcome.held or (self._observe and step <= check.alert_until)
        check.alert_until = step + _STEPS_OF_TRACING
        if hearing.is_widespread and is_again and not hearing.is_finite:
            outcome.held[check] = []
            return [judge.not_finite_on_most(check.name, hearing.attributions[0].tensor)]
        if (hearing.is_rounding and hearing.is_finite) or (hearing.is_widespread and is_again):
            self._inspector.switch_off(check, step, "the forward does not repeat on most devices")
            outcome.held[check] = []
        elif hearing.is_widespread:
            outcome.held[check] = self._windows.dated(hearing.attributions, check)
        else:
            return self._linears.on_appeal(hearing.attributions, attempt, None)
        outcome.is_void = True
        return []

    def _hear_non_finite(
        self, check: Check, hearing: NonFiniteHearing, attempt: Attempt
    ) -> list[Attribution]:
        attributions = hearing.without_the_scalers(
            self._linears.for_whole_step(hearing.attributions(), attempt)
        )
        if any(attribution.candidates for attribution in attributions):
            check.alert_until = attempt.step + _STEPS_OF_TRACING
        if all(attribution.verdict is not Verdict.REPRODUCIBLE for attribution in attributions):
            return attributions
        self._skipped = [*(self._skipped if attempt.step - 1 in self._skipped else ()), attempt.step]
        policy = self._update.on_reproducible
        is_the_scalers = policy == "apply" and hearing.is_skipped_by_the_scaler
        if len(self._skipped) > _MOST_SKIPS_IN_A_ROW or not (policy == "skip" or is_the_scalers):
            return attributions
        if is_the_scalers:
            self._left_to_scaler = attempt.step
        return [
            replace(r, proposed_action=Action.SKIP, is_already_fixed=is_the_scalers)
            if r.verdict is Verdict.REPRODUCIBLE
            else r
            for r in attributions
        ]
