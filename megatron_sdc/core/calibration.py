"""Tells an audit's finding from noise: it is learned and tolerated, or ruled on."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.core.hearings.audit import AuditHearing
from megatron_sdc.core.hearings.linears import LinearHearings
from megatron_sdc.core.inspector import Inspector
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.suspect_window import SuspectWindows
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.strikes import RECENT_STEPS
from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Action, Attribution, Verdict

_MOST_HEARINGS_IN_A_STEP = 8
_PAST_THE_ROUTER = (
    "A device that rounds differently routes tokens differently, so replays of its work are compared only up "
    "to the first router. shard_audit is switched on, to cover the linears after it."
)


class Calibration:
    def __init__(
        self,
        audits: Sequence[Audit],
        inspector: Inspector,
        windows: SuspectWindows,
        reporter: Reporter,
        *,
        observe: bool,
    ) -> None:
        self._audits, self._inspector, self._windows, self._reporter = audits, inspector, windows, reporter
        self._shards = next(audit for audit in audits if isinstance(audit, ShardAudit))
        self._linears = LinearHearings(self._shards)
        self._observe = observe
        self._hearings_in_step: Counter[Check] = Counter()

    def begin_step(self) -> None:
        self._hearings_in_step.clear()

    def attributions(
        self, audit: Audit, attempt: Attempt, outcome: Outcome, non_finite: Set[int]
    ) -> list[Attribution]:
        """`non_finite` are the ranks whose pass has given NaN or Inf."""
        step, hearing = attempt.step, AuditHearing(audit, attempt)
        # One device is most devices, so that it takes more than one difference of unknown size.
        is_alone = audit.peers.layout.replicas == 1
        if not hearing.noisy_points(counting_originals=False) or (is_alone and not hearing.usual_distances()):
            hearing.look_for_rare_noise(non_finite)
        attributions = hearing.attributions()
        if any(attribution.size != Severity.LARGE for attribution in attributions):
            audit.alert_until = step + RECENT_STEPS
        # Until this work has passed once, a replay that misses the original may just be unfaithful.
        noisy = hearing.noisy_points(counting_originals=not hearing.has_passed)
        if self._inspector.report_failure(audit, step):
            is_trusted = hearing.has_passed or any(
                attribution.verdict is Verdict.HARDWARE for attribution in attributions
            )
            if is_trusted and not noisy and not (attributions and all(r.size.is_small for r in attributions)):
                return judge.judge_cut_short(audit.name, attributions)
            # The audit itself is in doubt, and it cannot learn from a hearing that some devices miss.
            return self._void(audit, step, outcome, may_switch_off=True)
        # The originals may have had one-off faults, and so may a lone device's replays.
        may_be_faults = not hearing.noisy_points(counting_originals=False)
        may_be_faults |= is_alone and (
            not hearing.usual_distances() or any(r.size == Severity.LARGE for r in attributions)
        )
        if noisy and may_be_faults and not (self._observe or audit in outcome.held):
            # Another attempt tells which.
            outcome.held[audit] = self._windows.dated(attributions, audit)
        elif noisy and math.inf in (usual := hearing.usual_distances()).values():
            outcome.held.pop(audit, None)
            return [judge.not_finite_on_most(audit.name, noisy[0])]
        elif noisy and self._learn(audit, hearing, noisy, usual, step):
            outcome.held[audit] = []
        else:
            return self._rule_on_audit(audit, hearing, attempt, outcome)
        return self._void(audit, step, outcome, may_switch_off=bool(noisy))

    def _learn(
        self,
        audit: Audit,
        hearing: AuditHearing,
        points: Sequence[str],
        distances: Mapping[str, float],
        step: int,
    ) -> bool:
        """Demote the taps. False if that changes nothing."""
        noise, uncomparable = audit.noise, set(audit.noise.uncomparable)
        news = [point for point in points if not noise.is_noisy(point)]
        noise.noisy.update(news)
        has_widened = noise.widen(distances)
        if lost := sorted(noise.uncomparable & hearing.first_points):
            self._inspector.switch_off(
                audit, step, f"{lost[0]}, its first tensor, does not repeat on most devices"
            )
        elif news or noise.uncomparable != uncomparable:
            for point in points:
                self._reporter.demoted(
                    step, audit.name, point, is_cut_short=noise.uncomparable != uncomparable
                )
        return bool(news) or has_widened

    def _rule_on_audit(
        self, audit: Audit, hearing: AuditHearing, attempt: Attempt, outcome: Outcome
    ) -> list[Attribution]:
        noise = audit.noise
        usual = {
            point: gap for point, gap in hearing.usual_distances().items() if gap <= noise.tolerance(point)
        }
        if has_widened := noise.widen(usual):
            hearing.testify()
        if not (attributions := hearing.attributions()):
            # What an earlier hearing of this step has learned may explain this finding too.
            if self._hearings_in_step:
                return self._void(audit, attempt.step, outcome, may_switch_off=has_widened)
            return [] if has_widened or audit.is_calibrating else [judge.unexplained(audit.name)]
        attributions = self._linears.on_appeal(attributions, attempt, audit)
        if any(attribution.proposed_action is not Action.NONE for attribution in attributions):
            return [
                attribution for attribution in attributions if attribution.proposed_action is not Action.NONE
            ]
        # All that was found is rounding. It is said once for each rank, and tolerated from now on.
        news = [
            attribution
            for attribution in attributions
            if not noise.tolerant_ranks.issuperset(attribution.parties)
        ]
        for other in self._audits:
            other.noise.tolerant_ranks.update(
                rank for attribution in attributions for rank in attribution.parties
            )
        noise.widen_for_a_few(hearing.widest_distances())
        if noise.kernels.routers and not self._shards.interval and audit is not self._shards:
            self._shards.interval = audit.interval
            self._reporter.notice(attempt.step, self._shards.name, _PAST_THE_ROUTER)
        return news + self._void(audit, attempt.step, outcome, may_switch_off=False)

    def _void(self, audit: Audit, step: int, outcome: Outcome, *, may_switch_off: bool) -> list[Attribution]:
        """Asks for an attempt that does not count. After too many, it returns a ruling, so that one does."""
        outcome.is_void = True
        self._hearings_in_step[audit] += 1
        if self._hearings_in_step[audit] < _MOST_HEARINGS_IN_A_STEP:
            return []
        why = "its results keep changing by more than it has learned to expect"
        if not may_switch_off:
            reason = f"On some devices, {why}."
            return [Attribution(verdict=Verdict.SOFTWARE, check=audit.name, reason=reason)]
        self._inspector.switch_off(audit, step, why)
        return []
