"""Takes an attempt's findings through their hearings, and says what the attempt came to."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.peers.ring import MAX_SENDS, LinkDownError
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.step.hearings import AuditHearing, NonFiniteHearing, WeightComparison
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict


@dataclass
class Outcome:
    """What one attempt came to. The same on every rank."""

    rulings: list[Ruling] = field(default_factory=list)
    weights: WeightComparison | None = None
    is_void: bool = False
    """A finding may be the check's own fault, so the attempt is neither good nor bad."""
    held: dict[Check, list[Ruling]] = field(default_factory=dict)
    """Rulings that stand only if their check passes in a later attempt."""

    @contextlib.contextmanager
    def watching_links(self, check: Check) -> Iterator[None]:
        reason, remedy = "A transfer arrived damaged, and whole when it was sent again.", Action.RESEND
        try:
            yield
        except LinkDownError:
            reason, remedy = f"A transfer arrived damaged each of {MAX_SENDS} times.", Action.STOP
        if links := tuple(check.ring.take_damage()):
            self.rulings.append(
                Ruling(verdict=Verdict.TRANSPORT, check=check.name, reason=reason, links=links, remedy=remedy)
            )


class Examiner:
    def __init__(
        self, checks: Sequence[Check], reporter: Reporter, *, first_step: int, observe: bool
    ) -> None:
        self._audits = [check for check in checks if isinstance(check, Audit)]
        self._weights = next(check for check in checks if isinstance(check, WeightsCheck))
        self._reporter = reporter
        self._first_step = first_step
        self._observe = observe
        self._replicas_have_diverged = False

    def examine(self, findings: Sequence[Check], attempt: Attempt, outcome: Outcome) -> None:
        # Unequal weights explain any other finding, and would make a healthy device lose the vote.
        if not self._replicas_have_diverged and self._weights_differ(attempt, outcome):
            return
        hearings = {c: NonFiniteHearing(c, attempt) for c in findings if isinstance(c, GradientCheck)}
        uses_buffer = hearings or any(isinstance(c, Audit) and c.uses_gradient_buffer for c in findings)
        with contextlib.ExitStack() as stack:
            # A protected step is recomputed after a finding, so its gradients need not survive.
            if self._observe and uses_buffer:
                stack.enter_context(self._weights.job.parked_gradients())
            for check in findings:
                with outcome.watching_links(check):
                    if isinstance(check, Audit):
                        rulings = self._hear_audit(check, attempt, outcome)
                    elif isinstance(check, GradientCheck):
                        rulings = hearings[check].rulings()
                    else:
                        rulings = [judge.unexplained(check.name)]
                    outcome.rulings += self._dated(rulings, check)

    def switch_off_if_failed(self, check: Check, step: int) -> bool:
        failures = {rank: why for rank, why in check.ring.world.gather(check.failure).items() if why}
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
        if self._observe and outcome.weights.outlives_update():
            self._replicas_have_diverged = True
            for check in (self._weights, *self._audits):
                self._switch_off(
                    check, attempt.work.step, "observe mode leaves the replicas' weights unequal"
                )
        return bool(rulings)

    def _hear_audit(self, audit: Audit, attempt: Attempt, outcome: Outcome) -> list[Ruling]:
        step, hearing = attempt.work.step, AuditHearing(audit, attempt)
        rulings = judge.judge_replays(audit.name, hearing.trials)
        has_passed = audit.subject in audit.last_passes
        # Until this work has passed once, a replay that misses the original may just be unfaithful.
        noisy = hearing.noisy_tap(counting_originals=not has_passed)
        if self.switch_off_if_failed(audit, step):
            if not noisy and (has_passed or any(ruling.verdict is Verdict.HARDWARE for ruling in rulings)):
                return judge.judge_cut_short(audit.name, hearing.trials)
        elif not noisy:
            return rulings or [judge.unexplained(audit.name)]
        elif self._observe or audit in outcome.held or hearing.noisy_tap(counting_originals=False):
            self._narrow(audit, noisy, step)
            outcome.held[audit] = []
        else:
            # Or the originals had one-off faults. Another attempt tells which.
            outcome.held[audit] = self._dated(rulings, audit)
        outcome.is_void = True
        return []

    def _narrow(self, audit: Audit, noisy: str, step: int) -> None:
        names = list(audit.original.readings)
        if noisy == names[0]:
            self._switch_off(audit, step, f"{noisy}, its first tensor, does not repeat on most devices")
        else:
            audit.noisy_taps.add(noisy)
            self._reporter.narrowed(step, audit.name, noisy, kept=names.index(noisy), taps=len(names))

    def _dated(self, rulings: Sequence[Ruling], check: Check) -> list[Ruling]:
        # Another audit vouches for this work only if it leaves no tensor out.
        vouching = [check, *(audit for audit in self._audits if audit.compares_everything())]
        last_pass = max(filter(None, (other.last_pass(check.subject) for other in vouching)), default=None)
        predates_launch = last_pass is None and self._first_step > 1
        last_pass = last_pass or self._first_step
        return [replace(ruling, last_pass=last_pass, predates_launch=predates_launch) for ruling in rulings]
