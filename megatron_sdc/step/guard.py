"""The transaction around a step's forward and backward passes. The update comes only after it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from megatron_sdc.checks import CHECKS
from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.fingerprint import derive_key
from megatron_sdc.job import Job, Observers, Work
from megatron_sdc.peers.ring import MAX_SENDS, LinkDownError, Ring
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.report.startup import Plan
from megatron_sdc.step.examine import AuditHearing, NonFiniteHearing, WeightComparison
from megatron_sdc.verdict.policy import Docket
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict
from megatron_sdc.verdict.strikes import Strikes

_PASSED, _FOUND, _FAILED = range(3)


@dataclass
class _Outcome:
    """What one attempt came to. The same on every rank."""

    rulings: list[Ruling] = field(default_factory=list)
    weights: WeightComparison | None = None
    checks_changed: bool = False
    """A finding ended with a check narrowed or switched off, so the attempt is neither good nor bad."""


class Guard:
    def __init__(self, job: Job, ring: Ring, plan: Plan, reporter: Reporter, *, observe: bool) -> None:
        self._job = job
        self._ring = ring
        self._reporter = reporter
        self._observe = observe
        intervals = {check.name: check.interval for check in plan.checks}
        self._checks = [check(job, ring, intervals[check.name]) for check in CHECKS]
        self._weights = next(check for check in self._checks if isinstance(check, WeightsCheck))
        self._strikes = Strikes(len(ring.world))
        self._first_step = 0
        self._attempts = 0
        self.runs = {check.name: 0 for check in self._checks}

    def run(self, work: Work) -> bool:
        """Compute the step's gradients. True if they may be applied, False if the job must stop."""
        self._first_step = self._first_step or work.step
        docket = Docket(work.step, self._strikes)
        repaired = False
        while True:
            outcome = self._attempt(work, also=[self._weights] * repaired)
            # Narrowing a check uses up no attempt. It cannot loop: each time fewer taps are left.
            is_void = outcome.checks_changed and not outcome.rulings
            action = Action.NONE if is_void else docket.decide(outcome.rulings)
            if self._observe or action is Action.STOP:
                break
            if action is Action.REPAIR and outcome.weights:
                outcome.weights.repair()
                repaired = True
            elif action is not Action.RECOMPUTE and not outcome.checks_changed:
                break
        self._reporter.incidents(docket.incidents())
        return self._observe or action is not Action.STOP

    def _attempt(self, work: Work, also: Sequence[Check]) -> _Outcome:
        self._attempts += 1
        attempt = Attempt(work=work, key=derive_key(work.step, self._attempts), observers=Observers())
        due = [check for check in self._checks if check in also or self._is_due(check, work.step)]
        outcome, flags = _Outcome(), {}
        prepared = []
        for check in due:
            with self._watching_links(check, outcome):
                check.prepare(attempt)
                prepared.append(check)
        work.compute(attempt.observers)
        for check in prepared:
            with self._watching_links(check, outcome):
                flags[check] = check.inspect(attempt)
        findings = self._agree(flags, work.step)
        if findings:
            self._cross_examine(findings, attempt, outcome)
        for check in due:
            check.release()
        return outcome

    def _is_due(self, check: Check, step: int) -> bool:
        # Everything runs on the first step: it tries each check on this stack, and the loaded weights.
        return check.interval > 0 and (step % check.interval == 0 or step == self._first_step)

    def _agree(self, flags: dict[Check, torch.Tensor], step: int) -> list[Check]:
        """The checks that found something on any rank, from one small collective."""
        if not flags:
            return []
        own = [flag.long().clamp(min=_FAILED if check.failure else _PASSED) for check, flag in flags.items()]
        states = dict(zip(flags, self._ring.world.maximum(torch.stack(own)).tolist(), strict=True))
        for check, state in states.items():
            if state == _FAILED:
                self._switch_off_if_failed(check, step)
                continue
            self.runs[check.name] += 1
            if state == _PASSED:
                check.last_passes[check.subject] = step
        return [check for check, state in states.items() if state == _FOUND]

    def _cross_examine(self, findings: Sequence[Check], attempt: Attempt, outcome: _Outcome) -> None:
        # Unequal weights explain any other finding, and would make a healthy device lose the vote.
        outcome.weights = WeightComparison(self._weights, attempt)
        unequal = outcome.weights.rulings(self._first_step)
        if unequal:
            outcome.rulings += unequal
            return
        hearings = {c: NonFiniteHearing(c, attempt) for c in findings if isinstance(c, GradientCheck)}
        uses_buffer = hearings or any(isinstance(c, Audit) and c.uses_gradient_buffer for c in findings)
        # A protected step is recomputed after a finding, so its gradients need not survive.
        with self._job.parked_gradients() if self._observe and uses_buffer else contextlib.nullcontext():
            for check in findings:
                with self._watching_links(check, outcome):
                    if isinstance(check, Audit):
                        rulings = self._hear_audit(check, attempt, outcome)
                    elif isinstance(check, GradientCheck):
                        rulings = hearings[check].rulings()
                    else:
                        rulings = [_unexplained(check)]
                    outcome.rulings += [
                        replace(r, last_pass=self._last_audit(check.subject)) for r in rulings
                    ]

    def _hear_audit(self, audit: Audit, attempt: Attempt, outcome: _Outcome) -> list[Ruling]:
        step, hearing = attempt.work.step, AuditHearing(audit, attempt)
        noisy = hearing.noisy_tap()
        names = list(audit.original.readings)
        if noisy == names[0]:
            audit.failure = f"{noisy}, its first tensor, does not repeat on most devices"
        if self._switch_off_if_failed(audit, step):
            outcome.checks_changed = True
        elif noisy:
            audit.noisy_taps.add(noisy)
            outcome.checks_changed = True
            self._reporter.narrowed(step, audit.name, noisy, kept=names.index(noisy), taps=len(names))
        else:
            return hearing.rulings() or [_unexplained(audit)]
        return []

    def _last_audit(self, subject: str) -> int:
        passes = (check.last_pass(subject) for check in self._checks if isinstance(check, Audit))
        return max(filter(None, passes), default=self._first_step)

    def _switch_off_if_failed(self, check: Check, step: int) -> bool:
        failures = {rank: why for rank, why in self._ring.world.gather(check.failure).items() if why}
        if failures:
            check.interval = 0
            self._reporter.switched_off(step, check.name, *next(iter(failures.items())))
        return bool(failures)

    @contextlib.contextmanager
    def _watching_links(self, check: Check, outcome: _Outcome) -> Iterator[None]:
        reason, remedy = "A transfer arrived damaged, and whole when it was sent again.", Action.RESEND
        try:
            yield
        except LinkDownError:
            reason, remedy = (
                f"A transfer arrived damaged all {MAX_SENDS} times that it was sent.",
                Action.STOP,
            )
        if links := tuple(self._ring.take_damage()):
            outcome.rulings.append(
                Ruling(verdict=Verdict.TRANSPORT, check=check.name, reason=reason, links=links, remedy=remedy)
            )


def _unexplained(check: Check) -> Ruling:
    reason = "The check failed, but no difference was left at the cross-examination."
    return Ruling(verdict=Verdict.SOFTWARE, check=check.name, reason=reason)
