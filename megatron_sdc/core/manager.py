"""The manager of a protected run. Megatron's side calls it around each step and before each save."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from megatron_sdc.checks import build_checks
from megatron_sdc.checks.base import CheckContext
from megatron_sdc.checks.buffers import BufferCheck
from megatron_sdc.checks.failures import Failures
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.state_verifier import StateVerifier
from megatron_sdc.checks.suspect_window import Launch
from megatron_sdc.comm.all_reduce import PiggybackedValues
from megatron_sdc.comm.ring import Peers
from megatron_sdc.config import SDCConfig
from megatron_sdc.core.check_runner import CheckRunner
from megatron_sdc.core.device_history import DeviceHistory
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.core.schedule import Schedule
from megatron_sdc.core.startup_block import Plan
from megatron_sdc.core.step import Step
from megatron_sdc.core.stopwatch import Stopwatch
from megatron_sdc.interfaces import ModelAdapter, ReplayableStep
from megatron_sdc.state.rollback import StateRollback
from megatron_sdc.verdict.policy import ReproduciblePolicy, RetryPolicy
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.types import Action, Incident, Moment
from megatron_sdc.verdict.watch import Watch

# Checkpoint records hold this text, and `inherit` knows it by its wording.
_PAUSED = "the checks were paused"


@dataclass(frozen=True, kw_only=True)
class CheckpointTrust:
    """What the checks can say about the state between two steps. A checkpoint's record holds these fields."""

    last_passes: dict[str, int | None]
    doubt_from: int
    """The first step that a lasting fault, if one is found later, may have reached."""
    update_guard: dict[str, object]
    """What the checks have learned about the run, such as the usual size of an update."""
    caveat: str
    """Why the state cannot be verified, or an empty string."""


class SDCManager:
    """Owns the checks, the committed state and the strikes, for as long as training lasts.

    All ranks make each call together. A step is `begin_step`, `compute`, the returned step's `update`, and
    `end_step`, which commits it and reports its incidents.
    """

    def __init__(
        self,
        model: ModelAdapter,
        peers: Peers,
        plan: Plan,
        config: SDCConfig,
        reporter: Reporter,
        launch: Launch,
        history: DeviceHistory,
    ) -> None:
        self._reporter = reporter
        self._history = history
        self._launch = launch
        self._intervals = {check.name: check.interval for check in plan.checks}
        earlier, stages = history.earlier_strikes(launch.first_step), len(peers.layout.stages)
        self._strikes = Strikes(len(peers.world), peers.nodes, earlier, stages=stages)
        self.rollback = StateRollback(
            model, peers.world, plan.snapshot, plan.snapshot_interval, plan.host_copies, rescues=plan.rescues
        )
        self._context = context = CheckContext(
            config=config,
            model=model,
            peers=peers,
            reporter=reporter,
            rollback=self.rollback,
            on_reproducible=ReproduciblePolicy(config.on_reproducible),
            failures=Failures(),
            strikes=self._strikes,
            why_no_replay=plan.why_no_replay,
        )
        context.workload = plan.planning.workload
        self.watch = context.watch = Watch(config.follow_up, launch.first_step)
        for strike in earlier:
            # One with no step in this training would start a new watch in every launch for a month.
            if strike.is_dated or strike.rank in history.lately_struck:
                self.watch.add(strike)
        checks = build_checks(context, self._intervals, launch)
        self._schedule = Schedule(plan, checks, context)
        self.piggybacked = PiggybackedValues(peers.world)
        """Values for `Monitoring`, which reach all ranks in each step's last all-reduce."""
        piggybacks = self.piggybacked, context.windows.starts_of_stages, self._schedule.microbatches
        self.runner = CheckRunner(checks, context, StateVerifier(context), piggybacks)
        self.stopwatch = Stopwatch(model.device)
        self.protects = context.protects
        self.step: Step | None = None
        self.recomputes = 0
        self.is_paused = False
        self.before_stop: Callable[[Incident], Incident] = lambda incident: incident
        """Gets the incident that stops the job, before it is reported, and may narrow its suspect window."""
        self.after_letting_through: Callable[[Incident], None] = lambda incident: None
        """Gets each incident of a step whose fault `observe` mode has left in the state."""
        self._is_quiet = False
        self._caveat = ""
        self.rollback.commit()

    def inherit(self, caveat: str, learned: Mapping[str, object] | None) -> None:
        """Takes over what the loaded checkpoint's record says, before the first step."""
        # A fault stays in the weights. A pause does not.
        self._caveat = "" if caveat == _PAUSED else caveat
        if learned is not None:
            for check in self.runner.checks:
                check.load_learned_state(learned)

    def audit_in_full(self, steps: Sequence[int]) -> None:
        """Has all microbatches of these steps audited, in which earlier launches have died."""
        audit = self._context.find(MicrobatchAudit)
        if steps and audit.interval:
            audit.steps_in_full = set(steps)
            extent = "in full" if audit.takes_later else "in its first microbatch"
            text = f"A launch has ended with no verdict in step {steps[-1]}, which will be audited {extent}."
            self._reporter.notice(self._launch.first_step, audit.name, text)

    def begin_step(self, step: int, progress: Callable[[CheckpointTrust], object]) -> None:
        """Runs before Megatron's step. `progress` gives the trainer's part of a rescue checkpoint."""
        self.rollback.commit_script_changes()
        self._schedule.begin_step(step)
        self.rollback.before_step(step)
        if self.rollback.rescues:
            trust = self.checkpoint_trust()
            self.rollback.hold_for_rescue(step - 1, trust.doubt_from, lambda: progress(trust))

    def compute(self, work: ReplayableStep) -> Step:
        """Runs the step's forward and backward passes under the checks, and returns the step."""
        # Megatron's own rerun may bring a step here a second time, and does not put the buffers back.
        if self.step:
            self._context.find(BufferCheck).on_pause()
        self._close_step()
        self._schedule.latest_microbatches = work.microbatches
        self.runner.begin_step()
        policy = RetryPolicy(work.step, self._strikes)
        optimizer = self._context.model.optimizer
        self.step = Step(
            work,
            optimizer,
            self.runner,
            policy,
            self.rollback,
            self.stopwatch,
            protects=self.protects,
            why_no_replay=self._context.why_no_replay,
        )
        self.step.compute()
        return self.step

    def end_step(self) -> None:
        """Reports the step's incidents, and commits its update unless the step was abandoned."""
        is_committed = self.rollback.is_updated and self.step is not None and not self.step.is_abandoned
        self._close_step()
        for check in self.runner.checks:
            check.end_step(is_committed=is_committed)
        if is_committed:
            self.rollback.commit()

    def check_before_save(self, step: int) -> bool:
        """Checks and repairs the state. Returns False if it must not be saved, and the job must stop."""
        if not self.is_paused:
            self.rollback.commit_script_changes()
        policy = RetryPolicy(step, self._strikes, Moment.SAVE)
        while True:
            resolution = self.runner.before_save(step, is_paused=self.is_paused)
            action = policy.choose(resolution)
            if not self.protects or action not in (Action.REPAIR, Action.RECOMPUTE):
                break
            if resolution.repair:
                self.rollback.wait_for_copies()
                resolution.repair()
        self._report(policy)
        return not self.protects or action is not Action.STOP

    def checkpoint_trust(self) -> CheckpointTrust:
        """Returns what a checkpoint of the present state may claim. Call it between steps."""
        planned = [check for check in self._context.checks if check.name in self._intervals]
        return CheckpointTrust(
            last_passes={check.name: max(check.last_passes.values(), default=None) for check in planned},
            doubt_from=self._context.windows.doubt_from(),
            update_guard={key: value for check in planned for key, value in check.learned_state().items()},
            caveat=self._caveat or self.rollback.caveat or (_PAUSED if self.is_paused else ""),
        )

    def set_paused(self, is_paused: bool) -> None:
        """Pauses or resumes the checks between steps. While they are paused, steps bypass the manager."""
        self.is_paused = is_paused
        self.rollback.wait_for_copies()
        for check in self.runner.checks:
            check.on_pause()
        if not is_paused:
            self.rollback.commit()
            self.runner.start_over()

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Goes around the save of a rescue. What the checks find inside cannot replace the stop's verdict."""
        # What they have kept is of later steps.
        for check in self.runner.checks:
            check.on_pause()
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    # Any rank may read these by itself.

    @property
    def runs(self) -> dict[str, int]:
        """How often each planned check has run."""
        return dict.fromkeys(self._intervals, 0) | self.runner.runs

    def strikes_by_device(self) -> dict[str, int]:
        return self._strikes.count_by_device(lambda rank: self._history.devices[rank].place)

    def watched_devices(self) -> dict[str, int]:
        """Returns the last step of each watched device's watch."""
        return {self._history.devices[rank].place: own.until for rank, own in self.watch.ranks.items()}

    def window_of_strikes(self) -> list[int]:
        """Returns the first step in doubt if a device were convicted on its strikes, or an empty list."""
        ranks = {strike.rank for strike in self._strikes.recent if strike.is_dated}
        return sorted(map(self._strikes.first_suspect_step, ranks))[:1]

    def last_clean_audit(self) -> int:
        """Returns the last step on which an audit passed, or else the step before this launch's first."""
        passes = (step for c in self._context.checks if c.is_audit for step in c.last_passes.values())
        return max(passes, default=self._launch.first_step - 1)

    def _close_step(self) -> None:
        if self.step:
            self.step.decide()
            self.recomputes += max(self.step.computes - 1, 0)
            self._report(self.step.policy)
            self.step = None

    def _report(self, policy: RetryPolicy) -> None:
        incidents = [] if self._is_quiet else policy.incidents()
        if not self.protects and any(not incident.action.is_harmless for incident in incidents):
            self._caveat = self._caveat or f"observe mode let a fault at step {incidents[0].step} through"
            for incident in incidents:
                self.after_letting_through(incident)
        elif incidents and incidents[-1].action is Action.STOP:
            incidents[-1] = self.before_stop(incidents[-1])
        # The ledger goes first, so that whatever acts on the verdict finds it there.
        self._history.note(strikes := self._strikes.take_new(), incidents)
        for strike in strikes:
            self.watch.add(strike)
        self._reporter.incidents(incidents)
