"""One step: compute, check, update, check again; and once more from the start, for as long as that helps."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_sdc.checks.base import Attempt, Check, Inspection
from megatron_sdc.comm.all_reduce import PiggybackedValues
from megatron_sdc.core.examiner import Examiner
from megatron_sdc.core.inspector import Inspector
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.poll import Poll
from megatron_sdc.core.rollback import StateRollback
from megatron_sdc.core.stopwatch import Stopwatch
from megatron_sdc.interfaces import Observers, ReplayableStep
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.types import Action


class Transaction:
    """Megatron does work of its own between `compute` and `update`, so those are two calls."""

    def __init__(
        self,
        work: ReplayableStep,
        retry_policy: RetryPolicy,
        inspector: Inspector,
        examiner: Examiner,
        rollback: StateRollback,
        stopwatch: Stopwatch,
        piggybacks: Sequence[PiggybackedValues],
        *,
        observe: bool,
    ) -> None:
        self.retry_policy = retry_policy
        self.action = Action.NONE
        """`STOP` or `SKIP` once the step has come to that."""
        self._work, self._inspector, self._examiner, self._rollback = work, inspector, examiner, rollback
        self._stopwatch, self._piggybacks, self._observe = stopwatch, piggybacks, observe
        self.passes = self._updates = 0
        self._outcome = Outcome()
        self._is_decided = True

    @property
    def is_abandoned(self) -> bool:
        return self.action in (Action.STOP, Action.SKIP)

    def compute(self) -> None:
        """Until the gradients may be applied, or the step is abandoned."""
        while not self.is_abandoned:
            self._check_a_pass()
            if self._observe or self._outcome.stands:
                return
            self.decide()

    def update(self) -> None:
        """Until an update stands, or the step is abandoned."""
        while not self.is_abandoned:
            self._check_an_update()
            stands = self._observe or self._outcome.stands
            self.decide()
            if stands:
                return
            self.compute()

    def decide(self) -> None:
        """Act on what the latest attempt came to."""
        outcome, is_open, self._is_decided = self._outcome, not self._is_decided, True
        if not is_open:
            return
        if not (self._observe or outcome.stands):
            outcome.attributions += self._examiner.undo()
        # A void attempt is not counted. It cannot loop: the examiner limits how many a check may cause.
        action = (
            self.retry_policy.decide(outcome.attributions)
            if outcome.attributions or not outcome.is_void
            else Action.NONE
        )
        if self._observe:
            return
        self.action = Action.SKIP if outcome.is_skipped and action is not Action.STOP else action
        if self.is_abandoned:
            self._rollback.undo()
        if self.action is Action.SKIP:
            self._work.discard()
        elif action is Action.REPAIR and outcome.repair:
            outcome.repair()

    def _check_a_pass(self) -> None:
        work, inspector, was_repaired = self._work, self._inspector, self._outcome.repair is not None
        self._attempt = attempt = Attempt(
            step=work.step, key=inspector.new_key(work.step), work=work, observers=Observers()
        )
        self._outcome = outcome = Outcome(held=self._outcome.held)
        self._is_decided = False
        due = inspector.due(work.step, with_weights=was_repaired)
        self._running: list[Check] = []
        for check in due:
            with outcome.watching_links(check):
                check.prepare(attempt)
                self._running.append(check)
        with self._stopwatch.timing(is_ours=self.passes > 0):
            work.compute(attempt.observers)
        self.passes += 1
        shares = inspector.collect(self._running, lambda check: check.inspect(attempt), outcome)
        findings, passed = inspector.findings(Poll(inspector.world, shares).counted(), attempt, outcome)
        self._release(passed)
        if findings:
            self._examiner.examine(findings, attempt, outcome)
        for check in due:
            check.release()

    def _check_an_update(self) -> None:
        attempt, outcome, running = self._attempt, self._outcome, [c for c in self._running if c.interval]

        def before_kernels() -> None:
            with self._stopwatch.timing(is_ours=True):
                for check in running:
                    check.before_kernels(attempt)

        self._rollback.wait_for_copies()
        with self._stopwatch.timing(is_ours=self._updates > 0):
            self.latest_update = self._rollback.update(before_kernels)
        self._updates += 1
        inspector, norms, finite = self._inspector, self._examiner.norms, self._examiner.finite
        poll = Poll(inspector.world, inspector.collect(running, lambda c: c.inspect_update(attempt), outcome))
        of_norms, of_state = poll.tally.add(norms.share(self.latest_update)), poll.tally.add(finite.share())
        for piggybacked in self._piggybacks:
            piggybacked.join(poll.tally)
        poll.tally.count()
        update = norms.agreed(self.latest_update, poll.tally[of_norms], attempt.step, outcome)
        attempt.agreed.update = update
        if update and update.is_applied:
            is_finite = attempt.agreed.is_finite = finite.holds(update, poll.tally[of_state])
            findings, passed = inspector.findings(poll, attempt, outcome, may_pass=is_finite)
            if is_finite:
                self._release(passed)
                outcome.attributions += finite.vanished()
                self._examiner.examine_update(findings, attempt, outcome)
            else:
                self._examiner.examine_non_finite_update(findings, attempt, outcome)
        for check in running:
            check.release()

    def _release(self, passed: Sequence[Check]) -> None:
        """The rulings that waited for a check to pass. This attempt is their recompute."""
        for check in passed:
            attributions = [*self._outcome.held.pop(check, []), *self._examiner.after_passing(check)]
            self._outcome.attributions += [
                replace(attribution, is_already_fixed=True) for attribution in attributions
            ]


def check_state(
    step: int, retry_policy: RetryPolicy, inspector: Inspector | None, examiner: Examiner, *, observe: bool
) -> Action:
    """Between steps: check and repair weights and state, until they are good or the job must stop.

    Without an inspector, as in a pause, they only have to be finite.
    """
    while True:
        outcome = Outcome()
        if inspector:
            occasion = Inspection(step=step, key=inspector.new_key(step))
            if findings := inspector.findings_on_state(occasion):
                examiner.examine_state(findings, occasion, outcome)
        if outcome.stands:
            examiner.examine_values(outcome)
        action = retry_policy.decide(outcome.attributions)
        if observe or action not in (Action.REPAIR, Action.RECOMPUTE):
            return action
        if outcome.repair:
            outcome.repair()
