"""The transaction around a step's forward and backward passes. The update comes only after it."""

from collections.abc import Sequence

import torch

from megatron_sdc.checks import CHECKS
from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.fingerprint import derive_key
from megatron_sdc.job import Job, Observers, Work
from megatron_sdc.peers.ring import Peers
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.report.startup import Plan
from megatron_sdc.step.examiner import Examiner
from megatron_sdc.step.outcome import Outcome
from megatron_sdc.verdict.policy import Docket
from megatron_sdc.verdict.rulings import Action
from megatron_sdc.verdict.strikes import Strikes


class Guard:
    def __init__(
        self, job: Job, peers: Peers, plan: Plan, reporter: Reporter, *, first_step: int, observe: bool
    ) -> None:
        self._world = peers.world
        self._reporter = reporter
        self._opening_step = 0
        self._observe = observe
        intervals = {check.name: check.interval for check in plan.checks}
        self._checks = [check(job, peers, intervals.get(check.name, 0)) for check in CHECKS]
        self._examiner = Examiner(self._checks, reporter, first_step=first_step, observe=observe)
        self._strikes = Strikes(len(peers.world))
        self._attempts = 0
        self.runs = dict.fromkeys(intervals, 0)

    def run(self, work: Work) -> bool:
        """Compute the step's gradients. True if they may be applied, False if the job must stop."""
        # Not always `first_step`: Megatron may have been told to skip that one.
        self._opening_step = self._opening_step or work.step
        docket = Docket(work.step, self._strikes)
        self._examiner.begin_step()
        outcome = Outcome()
        repairs: list[Check] = []
        while True:
            outcome = self._attempt(work, outcome, also=repairs)
            # A void attempt is not counted. It cannot loop: the examiner limits how many a check may cause.
            action = docket.decide(outcome.rulings) if outcome.rulings or not outcome.is_void else Action.NONE
            if self._observe or action is Action.STOP:
                break
            if action is Action.REPAIR and outcome.weights:
                outcome.weights.repair()
                repairs = [outcome.weights.check]
            elif action is not Action.RECOMPUTE and not outcome.is_void:
                break
        self._reporter.incidents(docket.incidents())
        return self._observe or action is not Action.STOP

    def _attempt(self, work: Work, previous: Outcome, also: Sequence[Check]) -> Outcome:
        self._attempts += 1
        attempt = Attempt(work=work, key=derive_key(work.step, self._attempts), observers=Observers())
        due = [check for check in self._checks if check in also or self._is_due(check, work.step)]
        outcome, prepared, flags = Outcome(held=previous.held), [], {}
        for check in due:
            with outcome.watching_links(check):
                check.prepare(attempt)
                prepared.append(check)
        work.compute(attempt.observers)
        for check in prepared:
            with outcome.watching_links(check):
                flags[check] = check.inspect(attempt)
        findings = self._agree(flags, work.step)
        for check in flags:
            if check not in findings:
                outcome.rulings += outcome.held.pop(check, [])
        if findings:
            self._examiner.examine(findings, attempt, outcome)
        for check in due:
            check.release()
        return outcome

    def _is_due(self, check: Check, step: int) -> bool:
        # Everything runs on the first step: it tries each check on this stack, and the loaded weights.
        return check.interval > 0 and (step % check.interval == 0 or step == self._opening_step)

    def _agree(self, flags: dict[Check, torch.Tensor], step: int) -> list[Check]:
        """The checks that found something on any rank, from one small collective."""
        if not flags:
            return []
        found = torch.stack(list(flags.values()))
        failed = torch.stack([torch.full_like(flag, bool(check.failure)) for check, flag in flags.items()])
        any_found, any_failed = self._world.maximum(torch.stack([found, failed]).long()).tolist()
        for check, is_found, has_failed in zip(flags, any_found, any_failed, strict=True):
            if has_failed:
                self._examiner.switch_off_if_failed(check, step)
                continue
            self.runs[check.name] = self.runs.get(check.name, 0) + 1
            if not is_found:
                check.last_passes[check.subject] = step
        # A check that broke on one rank may still have found something on another.
        return [check for check, is_found in zip(flags, any_found, strict=True) if is_found]
