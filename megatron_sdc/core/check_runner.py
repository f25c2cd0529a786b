"""Runs the checks that are due, has all ranks agree on the findings, and has those attributed."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution, Inspection, Measurement
from megatron_sdc.checks.parking import parked_gradients, without_attribution
from megatron_sdc.checks.replay.memory import AuditMemory
from megatron_sdc.checks.state_verifier import StateVerifier
from megatron_sdc.comm.all_reduce import FusedAllReduce, PiggybackedValues
from megatron_sdc.comm.ring import MAX_SENDS, LinkDownError
from megatron_sdc.interfaces import Observers, ReplayableStep, Update
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.verdict.types import Action, Attribution, Resolution, Verdict


class CheckRunner:
    """Calls the hooks of `Check` for the step loop. All ranks make each call together."""

    def __init__(
        self,
        checks: Sequence[Check],
        context: CheckContext,
        verifier: StateVerifier,
        piggybacks: Sequence[PiggybackedValues] = (),
    ) -> None:
        """`piggybacks` are other values that travel in the all-reduce after each update."""
        self.checks = checks
        self._context = context
        self._verifier = verifier
        self._memory = context.memory = AuditMemory(checks, context)
        self._piggybacks = *piggybacks, self._memory.shortages
        self.runs: Counter[str] = Counter()
        self.before_attribution: Callable[[], None] = lambda: None
        self.after_attribution: Callable[[Check, Attempt, Sequence[Attribution]], None] = lambda *_: None
        """Gets each attributed finding on a pass, while the check still holds the disputed work."""
        self._counted: dict[Check, int] = {}
        self._inspections = 0
        self._first_step = 0
        self._due: list[Check] = []
        self._running: list[Check] = []
        self._resolution = Resolution()
        """What the current attempt has come to so far."""
        self._has_attributed = False

    def start_over(self) -> None:
        """Makes the next step like a launch's first, on which every check runs."""
        self._first_step = 0
        self._memory.look_again()

    def begin_step(self) -> None:
        # An attribution leaves tensors in reference cycles, and a job may never collect those by itself.
        if self._has_attributed:
            self._has_attributed = False
            gc.collect()
        for check in self.checks:
            check.begin_step()

    def before_forward(self, work: ReplayableStep, *, is_after_repair: bool) -> Attempt:
        """Begins an attempt, and returns it with the observers that its pass must serve."""
        attempt = Attempt(step=work.step, key=self._new_key(work.step), work=work, observers=Observers())
        # The first step tries each check on this stack, and on the loaded weights. It need not be the
        # launch's first, which Megatron may have been told to skip.
        self._first_step = self._first_step or work.step
        is_first = work.step == self._first_step
        due = [
            c for c in self.checks if c.is_due(work.step, is_first=is_first, is_after_repair=is_after_repair)
        ]
        self._due = self._memory.admit(due, work.step)
        self._running = []
        self._resolution = Resolution()
        for check in self._due:
            with self._watching_links(check), self._memory.measuring(check, "before_forward"):
                check.before_forward(attempt)
                self._running.append(check)
        return attempt

    def after_backward(self, attempt: Attempt) -> Resolution:
        """Checks the pass, and returns what the attempt has come to."""

        def measure(check: Check) -> Measurement | None:
            with self._memory.measuring(check, "after_backward"):
                return check.after_backward(attempt)

        measurements = self._collect(measure)
        findings = self._findings(attempt, *self.agree(measurements))
        findings = [check for check in findings if check.gather_finding(attempt)]
        if findings:
            self._begin_attribution()
            self._verify_state(findings, attempt)
            if not self._resolution.explains_others:
                self._attribute_backward(findings, attempt)
        for check in self._due:
            check.release()
        self._running = [check for check in self._running if check.interval]
        self._resolution = self._reviewed(self._resolution)
        return self._resolution

    def before_update(self, attempt: Attempt) -> None:
        for check in self._running:
            check.before_update(attempt)

    def after_update(self, attempt: Attempt, update: Update) -> Resolution:
        """Checks the update, and returns what the whole attempt has come to."""
        facts = attempt.facts
        facts.update, reviewed = update, len(self._resolution.attributions)
        measurements = self._collect(lambda check: check.after_update(attempt))
        flags, failed = self.agree(
            measurements, self._piggybacks, until=lambda: facts.update is None or not facts.update.is_applied
        )
        self._memory.after_update()
        for check in self._findings(attempt, flags, failed):
            self._begin_attribution()
            self._attribute(check, attempt)
            if self._resolution.attributions and not self._resolution.can_commit:
                break
        for check in self._running:
            check.release()
        earlier, new = self._resolution.attributions[:reviewed], self._resolution.attributions[reviewed:]
        new = self._reviewed(Resolution(new)).attributions
        return replace(self._resolution, attributions=(*earlier, *new))

    def before_save(self, step: int, *, is_paused: bool) -> Resolution:
        """Checks weights and optimizer state between steps. In a pause, they only have to be finite."""
        _release_cache()
        self._memory.look_again()
        resolution = Resolution()
        if not is_paused:
            inspection = Inspection(step=step, key=self._new_key(step))
            measurements = {check: check.before_save(inspection) for check in self.checks}
            flags, _ = self.agree({check: own for check, own in measurements.items() if own is not None})
            if findings := [check for check, has_found in flags.items() if has_found]:
                self._begin_attribution()
                resolution = self._verifier.compare(findings, inspection)
        if resolution.can_commit:
            resolution += self._verifier.look_for_non_finite()
        return self._reviewed(resolution)

    def agree(
        self,
        measurements: Mapping[Check, Measurement],
        piggybacks: Sequence[PiggybackedValues] = (),
        until: Callable[[], bool] = lambda: False,
    ) -> tuple[dict[Check, bool], list[Check]]:
        """Returns whether each check has a finding on any rank, and the checks that raised an error on any.

        On a healthy step this takes one all-reduce. The totals are evaluated check by check, for as long as
        `until` is false. A check that is not reached, or whose link is down, has no flag.
        """
        all_reduce = FusedAllReduce(self._context.peers.world)
        # The total of a flag is the number of ranks that have raised it.
        contributions = {
            check: own if isinstance(own, Contribution) else Contribution(own, bool)
            for check, own in measurements.items()
        }
        numbers = {check: all_reduce.add(own.values) for check, own in contributions.items()}
        of_failures = (
            all_reduce.add([bool(check.failure) for check in measurements]) if measurements else None
        )
        for piggybacked in piggybacks:
            piggybacked.add_to(all_reduce)
        all_reduce.run()
        if of_failures is None:
            return {}, []
        failed = [
            check
            for check, ranks in zip(measurements, all_reduce[of_failures].tolist(), strict=True)
            if ranks
        ]
        answers: dict[Check, bool | Measurement] = {}
        for check, own in contributions.items():
            with self._watching_links(check):
                answers[check] = own.evaluate(all_reduce[numbers[check]])
            if until():
                break
        # Checks that took a closer look need another all-reduce. With none of those, this returns at once.
        later, failed_later = self.agree({c: a for c, a in answers.items() if not isinstance(a, bool)})
        settled = {check: later.get(check, answer) for check, answer in answers.items()}
        return {c: flag for c, flag in settled.items() if isinstance(flag, bool)}, [*failed, *failed_later]

    def _begin_attribution(self) -> None:
        self._has_attributed = True
        self.before_attribution()
        _release_cache()

    def _reviewed(self, resolution: Resolution) -> Resolution:
        for check in self.checks if resolution.attributions else ():
            resolution = check.review(resolution)
        return resolution

    def _new_key(self, step: int) -> int:
        self._inspections += 1
        return derive_key(step, self._inspections)

    def _collect(self, hook: Callable[[Check], Measurement | None]) -> dict[Check, Measurement]:
        measurements = {}
        for check in self._running:
            with self._watching_links(check):
                if (own := hook(check)) is not None:
                    measurements[check] = own
        return measurements

    def _findings(
        self, attempt: Attempt, flags: Mapping[Check, bool], failed: Sequence[Check]
    ) -> list[Check]:
        """Records the runs and the passes, and returns the checks that have a finding."""
        failures = self._context.failures
        # Nothing that is measured on an update with NaN or Inf in it counts as a pass.
        may_pass = attempt.facts.is_update_finite
        for check, has_found in flags.items():
            if check in failed:
                failures.report(check, attempt.step)
                if not failures.passes_in_part(check):
                    continue
            elif not check.is_part and self._counted.get(check) != attempt.key:
                # A check that looks both before and after the update has run once.
                self.runs[check.name] += 1
                self._counted[check] = attempt.key
            if may_pass and not has_found:
                check.last_passes[check.checked_work] = attempt.step
        for check, has_found in flags.items():
            # A part compares the ranks with each other, which NaN or Inf on all of them does not spoil.
            if (may_pass or check.is_part) and not has_found and (confirmed := check.on_pass()):
                # This attempt was their recompute.
                self._resolution += Resolution([replace(a, is_already_fixed=True) for a in confirmed])
        # A check that raised an error on one rank may still have found something on another.
        return [check for check, has_found in flags.items() if has_found]

    def _verify_state(self, findings: Sequence[Check], attempt: Attempt) -> None:
        # Damaged weights explain any other finding, and would make a healthy device lose the vote.
        self._resolution += self._verifier.compare(findings, attempt)
        if not (self._resolution.explains_others or attempt.facts.are_gradients_finite):
            self._resolution += self._verifier.look_for_non_finite()

    def _attribute_backward(self, findings: Sequence[Check], attempt: Attempt) -> None:
        with contextlib.ExitStack() as stack:
            why_not_parked = ""
            # Only `observe` mode goes on to apply these gradients.
            must_survive = not (self._context.protects or self._context.why_no_replay)
            if must_survive and any(check.uses_gradient_buffer for check in findings):
                why_not_parked = stack.enter_context(parked_gradients(self._context))
            for check in findings:
                if self._resolution.explains_others:
                    break
                if why_not_parked and check.uses_gradient_buffer:
                    self._resolution += without_attribution(check, attempt.step, why_not_parked)
                else:
                    self._attribute(check, attempt, self.after_attribution)

    def _attribute(
        self,
        check: Check,
        attempt: Attempt,
        afterwards: Callable[[Check, Attempt, Sequence[Attribution]], None] = lambda *_: None,
    ) -> None:
        if check.is_last_resort and not self._resolution.can_commit:
            return
        with self._watching_links(check):
            resolution = check.attribute(attempt)
            attributions = check.dated(resolution.attributions)
            self._resolution += replace(resolution, attributions=attributions)
            afterwards(check, attempt, attributions)

    @contextlib.contextmanager
    def _watching_links(self, check: Check) -> Iterator[None]:
        """Turns the transfers that arrived damaged inside into a `transport` attribution."""
        reason, action = "A transfer arrived damaged, and whole when it was sent again.", Action.RESEND
        try:
            yield
        except LinkDownError:
            reason, action = f"A transfer arrived damaged each of {MAX_SENDS} times.", Action.STOP
        if links := (*check.peers.replicas.take_damaged_links(), *check.peers.shards.take_damaged_links()):
            attribution = Attribution(
                verdict=Verdict.TRANSPORT,
                check=check.name,
                reason=reason,
                links=links,
                proposed_action=action,
            )
            self._resolution += Resolution([attribution])


def _release_cache() -> None:
    """Gives torch's unused memory back to the device, before an attribution or a save.

    Those load new kernels, and a save opens new connections. Neither can take memory from torch's cache.
    """
    torch.cuda.empty_cache()
