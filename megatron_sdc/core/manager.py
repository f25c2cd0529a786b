"""Stands over the whole run: begins and ends each step's transaction, and vouches for the state between."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from megatron_sdc.checks import CHECKS
from megatron_sdc.checks.base import find
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.update import UpdateCheck
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.comm.all_reduce import PiggybackedValues
from megatron_sdc.comm.ring import Peers
from megatron_sdc.config import SDCConfig
from megatron_sdc.core.device_history import DeviceHistory
from megatron_sdc.core.examiner import Examiner
from megatron_sdc.core.inspector import Inspector
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.rollback import StateRollback
from megatron_sdc.core.startup_block import Plan
from megatron_sdc.core.step import Transaction, check_state
from megatron_sdc.core.stopwatch import Stopwatch
from megatron_sdc.core.suspect_window import Launch, SuspectWindows
from megatron_sdc.interfaces import ModelAdapter, ReplayableStep
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.types import Action, Incident, Moment
from megatron_sdc.verdict.update_rules import PublishedRule

_PAUSED = "the checks were paused"


@dataclass(frozen=True, kw_only=True)
class CheckpointTrust:
    """What the checks can say about the state between two steps."""

    last_passes: dict[str, int | None]
    doubt_from: int
    update_guard: dict[str, Any]
    caveat: str


class SDCManager:
    def __init__(
        self,
        job: ModelAdapter,
        peers: Peers,
        plan: Plan,
        config: SDCConfig,
        reporter: Reporter,
        launch: Launch,
        history: DeviceHistory,
    ) -> None:
        self._reporter, self._observe = reporter, config.mode == "observe"
        self.protects = not self._observe
        self._planned = {check.name: check.interval for check in plan.checks}
        self._checks = checks = [check(job, peers, self._planned.get(check.name, 0)) for check in CHECKS]
        find(checks, WeightsCheck).runs_before_saves = (
            config.checks is None or WeightsCheck.name in config.checks
        )
        self.update = update = find(checks, UpdateCheck)
        self.rollback = StateRollback(find(checks, OptimizerCheck), update, plan)
        self.rollback.check.audits_slices = self.rollback.can_undo or self._observe
        update.on_reproducible = config.on_reproducible
        if config.update_rule == "published":
            update.rule = PublishedRule(job.warm_up_steps)
        update.decides_early = not self.rollback.can_undo and config.update_rule != "published"
        self._inspector = Inspector(checks, reporter)
        self._windows = SuspectWindows(checks, launch)
        self.examiner = Examiner(
            checks, self._inspector, self.rollback, self._windows, reporter, observe=self._observe
        )
        self._history = history
        self._strikes = Strikes(len(peers.world), peers.nodes, history.earlier_strikes(launch.first_step))
        self.stopwatch = Stopwatch(job.device)
        self.piggybacked = PiggybackedValues(peers.world)
        self.recomputes = 0
        self.is_paused = False
        self.transaction: Transaction | None = None
        self.before_stop: Callable[[Incident], Incident] = lambda incident: incident
        """It may narrow the incident's window."""
        self.after_letting_through: Callable[[Incident], None] = lambda incident: None
        """In observe mode."""
        self._is_quiet = False
        self.caveat = ""
        """Why the state cannot be vouched for, if it cannot."""
        self.rollback.commit()

    @property
    def runs(self) -> dict[str, int]:
        return dict.fromkeys(self._planned, 0) | self._inspector.runs

    def inherit_caveat(self, caveat: str) -> None:
        """From the checkpoint that was loaded. A fault stays in the weights; a pause does not."""
        self.caveat = "" if caveat == _PAUSED else caveat

    def strikes_by_device(self) -> dict[str, int]:
        return self._strikes.tally(lambda rank: self._history.devices[rank].place)

    def window_of_strikes(self) -> list[int]:
        """The first step that would be in doubt if a device were convicted on its strikes, if any has one."""
        ranks = {strike.rank for strike in self._strikes.recent if strike.is_dated}
        return sorted(map(self._strikes.window_start, ranks))[:1]

    def last_clean_audit(self) -> int:
        """Or the step before this launch's first, if no audit has passed."""
        passes = (step for c in self._checks if isinstance(c, Audit) for step in c.last_passes.values())
        return max(passes, default=self._windows.launch.first_step - 1)

    def set_paused(self, is_paused: bool) -> None:
        """Between steps. While it is paused, steps do not come here."""
        self.is_paused = is_paused
        self.rollback.wait_for_copies()
        # What was usual before a pause may not be after it.
        self.update.rule.start_over()
        if not is_paused:
            self.rollback.commit()
            self._inspector.reopen()

    def begin_step(self, step: int, progress: Callable[[CheckpointTrust], Any]) -> None:
        self.rollback.commit_late()
        self.rollback.check.note_step_start()
        if self.rollback.rescues:
            standing = self.standing()
            self.rollback.hold_for_rescue(step - 1, standing.doubt_from, lambda: progress(standing))

    def compute(self, work: ReplayableStep) -> Transaction:
        # Megatron's own rerun may bring a step here a second time.
        self._close()
        self.examiner.begin_step()
        piggybacks = self.piggybacked, self._windows.of_stages
        parts = self._inspector, self.examiner, self.rollback, self.stopwatch, piggybacks
        self.transaction = Transaction(
            work, RetryPolicy(work.step, self._strikes), *parts, observe=self._observe
        )
        self.transaction.compute()
        return self.transaction

    def end_step(self) -> None:
        is_kept = (
            self.rollback.is_updated and self.transaction is not None and not self.transaction.is_abandoned
        )
        self._close()
        self.update.end_step(is_kept=is_kept)
        if is_kept:
            self.rollback.commit()

    def check_before_save(self, step: int) -> bool:
        """False if the state must not be saved, and the job must stop."""
        if not self.is_paused:
            self.rollback.commit_late()
        retry_policy, inspector = (
            RetryPolicy(step, self._strikes, Moment.SAVE),
            None if self.is_paused else self._inspector,
        )
        action = check_state(step, retry_policy, inspector, self.examiner, observe=self._observe)
        self._report(retry_policy)
        return self._observe or action is not Action.STOP

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """After a stop: what the checks still find must not replace its verdict."""
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    def standing(self) -> CheckpointTrust:
        """All ranks call it together."""
        return CheckpointTrust(
            last_passes={
                c.name: max(c.last_passes.values(), default=None)
                for c in self._checks
                if c.name in self._planned
            },
            doubt_from=self._windows.doubt_from(),
            update_guard=self.update.rule.state(),
            caveat=self.caveat or self.rollback.caveat or _PAUSED * self.is_paused,
        )

    def _close(self) -> None:
        if self.transaction:
            self.transaction.decide()
            self.recomputes += max(self.transaction.passes - 1, 0)
            self._report(self.transaction.retry_policy)
            self.transaction = None

    def _report(self, retry_policy: RetryPolicy) -> None:
        incidents = [] if self._is_quiet else retry_policy.incidents()
        if self._observe and any(i.action not in (Action.NONE, Action.RESEND) for i in incidents):
            self.caveat = self.caveat or f"observe mode let a fault at step {incidents[0].step} through"
            for incident in incidents:
                self.after_letting_through(incident)
        elif incidents and incidents[-1].action is Action.STOP:
            incidents[-1] = self.before_stop(incidents[-1])
        # The ledger goes first, so that whatever acts on the verdict finds it there.
        self._history.note(self._strikes.take_new(), incidents)
        self._reporter.incidents(incidents)
