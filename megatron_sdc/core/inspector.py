"""Runs the checks that are due, and has all ranks agree on what they found."""

from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, Contribution, Inspection
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.core.outcome import Outcome
from megatron_sdc.core.poll import Poll
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.kernels.fingerprint import derive_key

_LASTING_FAILURES = 3


class Inspector:
    def __init__(self, checks: Sequence[Check], reporter: Reporter) -> None:
        self._checks, self._reporter, self.world = checks, reporter, checks[0].peers.world
        self.runs: Counter[str] = Counter()
        self._counted: dict[Check, int] = {}
        self._failures: Counter[Check] = Counter()
        self._passing_in_part: set[Check] = set()
        """Those whose latest run counts although it failed on some ranks."""
        self._keys = 0
        self._opening_step = 0

    def new_key(self, step: int) -> int:
        self._keys += 1
        return derive_key(step, self._keys)

    def reopen(self) -> None:
        """Make the next step like the first."""
        self._opening_step = 0

    def due(self, step: int, *, with_weights: bool) -> list[Check]:
        # Everything runs on the first step: it tries each check on this stack, and the loaded weights.
        # That is not always the launch's first, which Megatron may have been told to skip.
        self._opening_step = self._opening_step or step
        return [
            check
            for check in self._checks
            if (check.interval and (step % check.interval == 0 or step == self._opening_step))
            or (with_weights and isinstance(check, WeightsCheck))
        ]

    def collect(
        self,
        checks: Sequence[Check],
        inspect: Callable[[Check], Tensor | Contribution | None],
        outcome: Outcome,
    ) -> dict[Check, Tensor | Contribution]:
        shares = {}
        for check in checks:
            with outcome.watching_links(check):
                if (share := inspect(check)) is not None:
                    shares[check] = share
        return shares

    def findings(
        self, poll: Poll, attempt: Attempt, outcome: Outcome, *, may_pass: bool = True
    ) -> tuple[list[Check], list[Check]]:
        """Once it is counted: the checks that found something on any rank, and those that passed on all."""
        flags, failed = poll.results(outcome)
        found = [check for check, has_found in flags.items() if has_found]
        for check in flags:
            if check in failed:
                self.report_failure(check, attempt.step)
                if check not in self._passing_in_part:
                    continue
            else:
                # A check that looks both before and after the update has run once.
                self.runs[check.name] += self._counted.get(check) != attempt.key
                self._counted[check] = attempt.key
            if may_pass and check not in found:
                check.last_passes[check.subject] = attempt.step
        # A check that broke on one rank may still have found something on another.
        return found, [check for check in flags if check not in found]

    def findings_on_state(self, occasion: Inspection) -> list[Check]:
        shares: dict[Check, Tensor | Contribution] = {
            check: check.inspect_state(occasion)
            for check in self._checks
            if (isinstance(check, WeightsCheck) and check.runs_before_saves)
            or (isinstance(check, OptimizerCheck) and check.interval)
        }
        flags, _ = Poll(self.world, shares).counted().results(Outcome())
        return [check for check, has_found in flags.items() if has_found]

    def report_failure(self, check: Check, step: int) -> bool:
        """Says whether the check raised an error on any rank. If it did on most, it is switched off."""
        said = self.world.gather([check.failure, check.has_compared, check.replaying_peer()])
        failures = {rank: why for rank, (why, *_) in said.items() if why}
        check.failure = None
        self._passing_in_part.discard(check)
        if not failures:
            return False
        rank, why = next(iter(failures.items()))
        self._failures[check] += 1
        count, is_on_most = self._failures[check], check.peers.layout.are_most_of_a_stage
        is_lasting = count >= _LASTING_FAILURES
        # One rank that cannot record its work keeps all from comparing.
        idle = {*failures, *(rank for rank, (_, has_compared, _) in said.items() if not has_compared)}
        # On a stage of one rank, one error is no proof.
        may_be_rare = len(failures) == 1 < len(self.world) and bool(check.last_passes)
        if (is_on_most(failures) and not may_be_rare) or (is_lasting and is_on_most(idle)):
            self.switch_off(check, step, f"it cannot work on this stack (rank {rank}: {why})")
            return True
        if count.bit_count() == 1:
            text = f"{check.name} misses this step (rank {rank}: {why})."
            self._reporter.notice(step, check.name, text + f" It has failed {count} times." * (count > 1))
        # Or lasting trouble on one rank would leave all later steps in doubt. Each device must still have
        # been compared: as a witness, or by its own witness.
        if is_lasting and idle.isdisjoint(said[rank][2] for rank in idle):
            self._passing_in_part.add(check)
        return True

    def switch_off(self, check: Check, step: int, why: str) -> None:
        if isinstance(check, WeightsCheck):
            check.runs_before_saves = False
        if isinstance(check, OptimizerCheck):
            check.audits_slices = False
            self._reporter.switched_off(
                step, check.name, why, part="the peer's redo of a slice of the update"
            )
        elif check.interval:
            check.interval = 0
            self._reporter.switched_off(step, check.name, why)
