"""Tells an audit's finding from noise: it is learned and tolerated, or ruled on."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set

from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.shard_audit import ShardAudit
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.step.hearings.audit import AuditHearing
from megatron_sdc.step.hearings.linears import LinearHearings
from megatron_sdc.step.inspector import Inspector
from megatron_sdc.step.outcome import Outcome
from megatron_sdc.step.windows import Windows
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.blame import Size
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict
from megatron_sdc.verdict.strikes import RECENT_STEPS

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
        windows: Windows,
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

    def rulings(self, audit: Audit, attempt: Attempt, outcome: Outcome, non_finite: Set[int]) -> list[Ruling]:
        """`non_finite` are the ranks whose pass has given NaN or Inf."""
        step, hearing = attempt.step, AuditHearing(audit, attempt)
        # One device is most devices, so that it takes more than one difference of unknown size.
        is_alone = audit.peers.layout.replicas == 1
        if not hearing.noisy_taps(counting_originals=False) or (is_alone and not hearing.usual_distances()):
            hearing.look_for_rare_noise(non_finite)
        rulings = hearing.rulings()
        if any(ruling.size != Size.LARGE for ruling in rulings):
            audit.alert_until = step + RECENT_STEPS
        # Until this work has passed once, a replay that misses the original may just be unfaithful.
        noisy = hearing.noisy_taps(counting_originals=not hearing.has_passed)
        if self._inspector.report_failure(audit, step):
            is_trusted = hearing.has_passed or any(ruling.verdict is Verdict.HARDWARE for ruling in rulings)
            if is_trusted and not noisy and not (rulings and all(r.size.is_small for r in rulings)):
                return judge.judge_cut_short(audit.name, rulings)
            # The audit itself is in doubt, and it cannot learn from a hearing that some devices miss.
            return self._void(audit, step, outcome, may_switch_off=True)
        # The originals may have had one-off faults, and so may a lone device's replays.
        may_be_faults = not hearing.noisy_taps(counting_originals=False)
        may_be_faults |= is_alone and (
            not hearing.usual_distances() or any(r.size == Size.LARGE for r in rulings)
        )
        if noisy and may_be_faults and not (self._observe or audit in outcome.held):
            # Another attempt tells which.
            outcome.held[audit] = self._windows.dated(rulings, audit)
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
        taps: Sequence[str],
        distances: Mapping[str, float],
        step: int,
    ) -> bool:
        """Demote the taps. False if that changes nothing."""
        noise, useless = audit.noise, set(audit.noise.useless)
        news = [tap for tap in taps if not noise.is_noisy(tap)]
        noise.noisy.update(news)
        has_widened = noise.widen(distances)
        if lost := sorted(noise.useless & hearing.first_taps):
            self._inspector.switch_off(
                audit, step, f"{lost[0]}, its first tensor, does not repeat on most devices"
            )
        elif news or noise.useless != useless:
            for tap in taps:
                self._reporter.demoted(step, audit.name, tap, is_cut_short=noise.useless != useless)
        return bool(news) or has_widened

    def _rule_on_audit(
        self, audit: Audit, hearing: AuditHearing, attempt: Attempt, outcome: Outcome
    ) -> list[Ruling]:
        noise = audit.noise
        usual = {tap: gap for tap, gap in hearing.usual_distances().items() if gap <= noise.tolerance(tap)}
        if has_widened := noise.widen(usual):
            hearing.testify()
        if not (rulings := hearing.rulings()):
            # What an earlier hearing of this step has learned may explain this finding too.
            if self._hearings_in_step:
                return self._void(audit, attempt.step, outcome, may_switch_off=has_widened)
            return [] if has_widened or audit.is_calibrating else [judge.unexplained(audit.name)]
        rulings = self._linears.on_appeal(rulings, attempt, audit)
        if any(ruling.remedy is not Action.NONE for ruling in rulings):
            return [ruling for ruling in rulings if ruling.remedy is not Action.NONE]
        # All that was found is rounding. It is said once for each rank, and tolerated from now on.
        news = [ruling for ruling in rulings if not noise.odd_ranks.issuperset(ruling.parties)]
        for other in self._audits:
            other.noise.odd_ranks.update(rank for ruling in rulings for rank in ruling.parties)
        noise.widen_for_a_few(hearing.widest_distances())
        if noise.kernels.routers and not self._shards.interval and audit is not self._shards:
            self._shards.interval = audit.interval
            self._reporter.notice(attempt.step, self._shards.name, _PAST_THE_ROUTER)
        return news + self._void(audit, attempt.step, outcome, may_switch_off=False)

    def _void(self, audit: Audit, step: int, outcome: Outcome, *, may_switch_off: bool) -> list[Ruling]:
        """Asks for an attempt that does not count. After too many, it returns a ruling, so that one does."""
        outcome.is_void = True
        self._hearings_in_step[audit] += 1
        if self._hearings_in_step[audit] < _MOST_HEARINGS_IN_A_STEP:
            return []
        why = "its results keep changing by more than it has learned to expect"
        if not may_switch_off:
            reason = f"On some devices, {why}."
            return [Ruling(verdict=Verdict.SOFTWARE, check=audit.name, reason=reason)]
        self._inspector.switch_off(audit, step, why)
        return []
