"""The step loop: compute, check, update, check again, and retry from the start for as long as that helps."""

import contextlib
import functools
from dataclasses import replace

from megatron_sdc.checks.base import Attempt
from megatron_sdc.core.check_runner import CheckRunner
from megatron_sdc.core.stopwatch import Stopwatch
from megatron_sdc.errors import SDCError
from megatron_sdc.interfaces import OptimizerAdapter, ReplayableStep, Update, WeightObserver
from megatron_sdc.state.rollback import StateRollback
from megatron_sdc.verdict import state_rules
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.types import Action, Resolution


class Step:
    """One training step, over all its attempts. All ranks make each call together.

    Megatron does work of its own between the backward pass and the update, so the loop is two calls:
    `compute` in place of Megatron's schedule, and `update` in place of its optimizer's `step`.

    An attempt whose resolution cannot be committed is followed by another, which is the recompute. Before
    that, the policy may have the weights repaired, or abandon the step by a skip or a stop.
    """

    latest_update: Update

    def __init__(
        self,
        work: ReplayableStep,
        optimizer: OptimizerAdapter,
        checks: CheckRunner,
        policy: RetryPolicy,
        rollback: StateRollback,
        stopwatch: Stopwatch,
        *,
        protects: bool,
        why_no_replay: str,
    ) -> None:
        self._work = work
        self._optimizer = optimizer
        self._checks = checks
        self.policy = policy
        self._rollback = rollback
        self._stopwatch = stopwatch
        self._protects = protects
        self._why_no_replay = why_no_replay
        self.action = Action.NONE
        """The policy's action on the latest attempt. In `observe` mode it stays `NONE`."""
        self.computes = 0
        """How often the real forward and backward passes have run. Replays by a check do not count."""
        self._updates = 0
        self._attempt: Attempt | None = None
        """The attempt on which the policy has yet to decide."""
        self._resolution = Resolution()

    @property
    def is_abandoned(self) -> bool:
        return self.action in (Action.STOP, Action.SKIP)

    def compute(self) -> None:
        """Runs forward and backward until the gradients may be applied, or the step is abandoned."""
        while not self.is_abandoned:
            is_after_repair = self._resolution.repair is not None
            self._attempt = attempt = self._checks.before_forward(self._work, is_after_repair=is_after_repair)
            with self._stopwatch.timing(is_ours=self.computes > 0):
                self._work.compute(attempt.observers)
            self.computes += 1
            self._resolution = self._checks.after_backward(attempt)
            if self._is_accepted():
                return
            self.decide()

    def update(self) -> None:
        """Applies the gradients until an update can be committed, or the step is abandoned."""
        while not self.is_abandoned:
            if self._attempt is None:
                raise SDCError("--sdc does not support a script that calls the optimizer twice in one step")
            self.latest_update = self._rollback.update(self._run_optimizer)
            self._updates += 1
            self._resolution = self._checks.after_update(self._attempt, self.latest_update)
            is_accepted = self._is_accepted()
            self.decide()
            if is_accepted:
                return
            self.compute()

    def decide(self) -> None:
        """Has the policy decide on the latest attempt, unless it already has, and acts on that."""
        if self._attempt is None:
            return
        self._attempt.observers.clear()
        self._attempt = None
        if not self._is_accepted():
            self._resolution += Resolution(self._rollback.undo())
            if self._rollback.is_updated:
                self._resolution = state_rules.stop_instead_of_recompute(
                    self._resolution, state_rules.NO_SNAPSHOT
                )
            elif self._why_no_replay:
                ending = f"The step cannot be recomputed in this job: {self._why_no_replay}."
                self._resolution = state_rules.stop_instead_of_recompute(self._resolution, ending)
        action = self.policy.choose(self._resolution)
        if not self._protects:
            return
        self.action = action
        if self.is_abandoned:
            self._rollback.undo()
        if action is Action.SKIP:
            self._work.discard()
        elif action is Action.REPAIR and self._resolution.repair:
            self._rollback.wait_for_copies()
            self._resolution.repair()

    def _is_accepted(self) -> bool:
        # Where there can be no other attempt, a check's wish for one is no reason to stop.
        resolution = replace(self._resolution, retry=False) if self._why_no_replay else self._resolution
        return resolution.can_commit or not self._protects

    def _run_optimizer(self, before_gather: WeightObserver | None) -> Update:
        assert self._attempt
        as_ours = self._stopwatch.timing(is_ours=True)
        before_kernels = as_ours(functools.partial(self._checks.before_update, self._attempt))
        with contextlib.ExitStack() as stack:
            for observer in self._attempt.observers.whole_update:
                stack.enter_context(observer)
            stack.enter_context(self._stopwatch.timing(is_ours=self._updates > 0))
            return self._optimizer.step(before_kernels, as_ours(before_gather) if before_gather else None)
