"""Takes an attempt's findings through their hearings, and says what the attempt came to."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.recompute_audit import RecomputeAudit
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.step.hearings.audit import AuditHearing
from megatron_sdc.step.hearings.linears import LinearHearings
from megatron_sdc.step.hearings.non_finite import NonFiniteHearing
from megatron_sdc.step.hearings.recompute import RecomputeHearing
from megatron_sdc.step.hearings.weights import WeightComparison
from megatron_sdc.step.outcome import Outcome
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.blame import Size
from megatron_sdc.verdict.overflow import OverflowWatch
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict
from megatron_sdc.verdict.strikes import RECENT_STEPS

_STEPS_OF_TRACING = 1000
_MOST_HEARINGS_IN_A_STEP = 8
_PAST_THE_ROUTER = (
    "A device that rounds differently routes tokens differently, so replays of its work are compared only up "
    "to the first router. shard_audit is switched on, to cover the linears after it."
)


class Examiner:
    def __init__(
        self, checks: Sequence[Check], reporter: Reporter, *, first_step: int, observe: bool
    ) -> None:
        self._audits = [check for check in checks if isinstance(check, Audit)]
        self._weights = next(check for check in checks if isinstance(check, WeightsCheck))
        self._shards = next(check for check in checks if isinstance(check, ShardAudit))
        self._linears = LinearHearings(self._shards)
        self._peers = self._weights.peers
        replicas = self._peers.layout.replicas
        self._overflows = OverflowWatch(parties=replicas if replicas > 1 else len(self._peers.world))
        self._reporter = reporter
        self._first_step = first_step
        self._observe = observe
        self._replicas_have_diverged = False
        self._hearings_in_step: Counter[Check] = Counter()

    def begin_step(self) -> None:
        self._hearings_in_step.clear()

    def examine(self, findings: Sequence[Check], attempt: Attempt, outcome: Outcome) -> None:
        hearings = {c: NonFiniteHearing(c, attempt) for c in findings if isinstance(c, GradientCheck)}
        routine = [c for c, hearing in hearings.items() if hearing.is_routine_overflow(self._overflows)]
        findings = [check for check in findings if check not in routine]
        # Unequal weights explain any other finding, and would make a healthy device lose the vote.
        if not findings or (not self._replicas_have_diverged and self._weights_differ(attempt, outcome)):
            return
        with contextlib.ExitStack() as stack:
            if any(check.uses_gradient_buffer for check in findings):
                # A protected step is recomputed instead, so its gradients need not survive.
                outcome.is_void = True
                if self._observe:
                    stack.enter_context(self._weights.job.parked_gradients())
            for check in findings:
                with outcome.watching_links(check):
                    if isinstance(check, Audit):
                        rulings = self._hear_audit(check, attempt, outcome)
                    elif isinstance(check, RecomputeAudit):
                        rulings = self._hear_recompute(check, attempt, outcome)
                    elif isinstance(check, GradientCheck):
                        rulings = self._hear_non_finite(check, hearings[check], attempt)
                    else:
                        rulings = [judge.unexplained(check.name)]
                    outcome.rulings += self._dated(rulings, check)

    def switch_off_if_failed(self, check: Check, step: int) -> bool:
        failures = {rank: why for rank, why in self._peers.world.gather(check.failure).items() if why}
        check.failure = None
        if failures:
            rank, why = next(iter(failures.items()))
            self._switch_off(check, step, f"it cannot work on this stack (rank {rank}: {why})")
        return bool(failures)

    def _switch_off(self, check: Check, step: int, why: str) -> None:
        if check.interval:
            check.interval = 0
            self._reporter.switched_off(step, check.name, why)

    def _weights_differ(self, attempt: Attempt, outcome: Outcome) -> bool:
        outcome.weights = WeightComparison(self._weights, attempt)
        rulings = outcome.weights.rulings(self._first_step)
        outcome.rulings += rulings
        # Left unrepaired, the one fault would be found again at every check, and add up to a conviction.
        if self._observe and outcome.weights.outlives_update:
            self._replicas_have_diverged = True
            for check in (self._weights, *self._audits):
                self._switch_off(
                    check, attempt.work.step, "observe mode leaves the replicas' weights unequal"
                )
        return bool(rulings)

    def _hear_audit(self, audit: Audit, attempt: Attempt, outcome: Outcome) -> list[Ruling]:
        step, hearing = attempt.work.step, AuditHearing(audit, attempt)
        if not hearing.noisy_taps(counting_originals=False):
            hearing.look_for_rare_noise()
        rulings = hearing.rulings()
        if any(ruling.size != Size.LARGE for ruling in rulings):
            audit.alert_until = step + RECENT_STEPS
        # Until this work has passed once, a replay that misses the original may just be unfaithful.
        noisy = hearing.noisy_taps(counting_originals=not hearing.has_passed)
        if self.switch_off_if_failed(audit, step):
            is_trusted = hearing.has_passed or any(ruling.verdict is Verdict.HARDWARE for ruling in rulings)
            if is_trusted and not noisy and not (rulings and all(r.size.is_small for r in rulings)):
                return judge.judge_cut_short(audit.name, rulings)
        elif noisy and not (
            self._observe or audit in outcome.held or hearing.noisy_taps(counting_originals=False)
        ):
            # Or the originals had one-off faults. Another attempt tells which.
            outcome.held[audit] = self._dated(rulings, audit)
        elif noisy and self._learn(audit, hearing, noisy, step):
            outcome.held[audit] = []
        else:
            return self._rule_on_audit(audit, hearing, attempt, outcome)
        self._void(audit, step, outcome)
        return []

    def _learn(self, audit: Audit, hearing: AuditHearing, taps: Sequence[str], step: int) -> bool:
        """Demote the taps. False if that changes nothing."""
        noise, useless = audit.noise, set(audit.noise.useless)
        news = [tap for tap in taps if not noise.is_noisy(tap)]
        noise.noisy.update(news)
        has_widened = noise.widen(hearing.usual_distances())
        if lost := sorted(noise.useless & hearing.first_taps):
            self._switch_off(audit, step, f"{lost[0]}, its first tensor, does not repeat on most devices")
        elif news or noise.useless != useless:
            for tap in taps:
                self._reporter.demoted(step, audit.name, tap, is_cut_short=noise.useless != useless)
        return bool(news) or has_widened

    def _rule_on_audit(
        self, audit: Audit, hearing: AuditHearing, attempt: Attempt, outcome: Outcome
    ) -> list[Ruling]:
        noise = audit.noise
        if noise.widen(
            {tap: gap for tap, gap in hearing.usual_distances().items() if gap <= noise.tolerance(tap)}
        ):
            hearing.testify()
        if not (rulings := hearing.rulings()):
            # What an earlier hearing of this step has learned may explain this finding too.
            if self._hearings_in_step:
                self._void(audit, attempt.work.step, outcome)
            return [] if audit.is_calibrating or self._hearings_in_step else [judge.unexplained(audit.name)]
        rulings = self._linears.on_appeal(rulings, attempt, audit)
        if any(ruling.remedy is not Action.NONE for ruling in rulings):
            return [ruling for ruling in rulings if ruling.remedy is not Action.NONE]
        # All that was found is rounding. It is said once for each rank, and tolerated from now on.
        news = [ruling for ruling in rulings if not noise.odd_ranks.issuperset(ruling.parties)]
        for other in self._audits:
            other.noise.odd_ranks.update(rank for ruling in rulings for rank in ruling.parties)
        noise.widen(hearing.widest_distances())
        if noise.kernels.routers and not self._shards.interval and audit is not self._shards:
            self._shards.interval = audit.interval
            self._reporter.notice(attempt.work.step, self._shards.name, _PAST_THE_ROUTER)
        self._void(audit, attempt.work.step, outcome)
        return news

    def _hear_recompute(self, check: RecomputeAudit, attempt: Attempt, outcome: Outcome) -> list[Ruling]:
        step, hearing = attempt.work.step, RecomputeHearing(check)
        check.alert_until = step + _STEPS_OF_TRACING
        if hearing.is_rounding or (hearing.is_widespread and (self._observe or check in outcome.held)):
            self._switch_off(check, step, "the forward does not repeat on most devices")
            outcome.held[check] = []
        elif hearing.is_widespread:
            outcome.held[check] = self._dated(hearing.rulings, check)
        else:
            return self._linears.on_appeal(hearing.rulings, attempt, None)
        outcome.is_void = True
        return []

    def _hear_non_finite(self, check: Check, hearing: NonFiniteHearing, attempt: Attempt) -> list[Ruling]:
        rulings = hearing.without_the_scalers(self._linears.for_non_finite(hearing.rulings(), attempt))
        if any(ruling.candidates for ruling in rulings):
            check.alert_until = attempt.work.step + _STEPS_OF_TRACING
        return rulings

    def _void(self, audit: Audit, step: int, outcome: Outcome) -> None:
        outcome.is_void = True
        self._hearings_in_step[audit] += 1
        if self._hearings_in_step[audit] >= _MOST_HEARINGS_IN_A_STEP:
            self._switch_off(audit, step, "its results keep changing by more than it has learned to expect")

    def _dated(self, rulings: Sequence[Ruling], check: Check) -> list[Ruling]:
        if not rulings:
            return []
        # Another audit vouches for this work only if it leaves nothing out.
        vouching = [check, *(audit for audit in self._audits if audit.compares_everything())]
        own = max(filter(None, (other.last_pass(check.subject) for other in vouching)), default=None)
        # Each stage audits a layer of its own.
        last_passes, dated = self._peers.world.gather(own), []
        for ruling in rulings:
            last_pass = last_passes[(*ruling.parties, 0)[0]]
            predates_launch = last_pass is None and self._first_step > 1
            dated.append(
                replace(ruling, last_pass=last_pass or self._first_step, predates_launch=predates_launch)
            )
        return dated
