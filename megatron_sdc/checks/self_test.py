"""The self-test of replays: if one leaves a trace in the model, there are no more of them."""

import itertools

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.workload import Capability, Workload


class ReplaySelfTest(Check):
    """Looks at what the first replay of each part has changed, and which nothing could put back."""

    name = "replay"
    is_part = True

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval=1)
        self._no_finding = torch.zeros((), dtype=torch.bool, device=self.model.device)
        self._changes: dict[str, Tensor] = {}
        self._step = 0
        self._why = ""

    @staticmethod
    def cost(workload: Workload) -> float:
        return 0

    def fail_replays(self, why: str) -> None:
        """Ends all replays after this step, whose attempts may still need them. All ranks call it."""
        self._why = self._why or why

    def after_update(self, attempt: Attempt) -> Tensor:
        self._step = attempt.step
        self._changes = self.model.take_changes_by_replays()
        return torch.stack([*self._changes.values()]).any() if self._changes else self._no_finding

    def attribute(self, attempt: Attempt) -> Resolution:
        own = next(itertools.compress(self._changes, self._changes.values()), None)
        changed = {rank: name for rank, name in self.peers.world.gather(own).items() if name}
        # What changes on a few ranks is damage, which other checks find.
        if self.peers.layout.are_most_of_a_stage(changed):
            self.fail_replays(f"a replay has changed {next(iter(changed.values()))}")
        return Resolution()

    def end_step(self, *, is_committed: bool) -> None:
        context = self.context
        if not self._why or context.why_no_replay:
            return
        context.why_no_replay = self._why
        context.reporter.notice(
            self._step,
            self.name,
            f"Replays have failed their self-test: {self._why}. So this run may already differ from one "
            "without --sdc. Nothing is replayed from now on, and a finding stops the job before the update.",
        )
        shards, wanted = context.kernel_tests.shard_audit, context.config.checks
        if not shards.interval and (wanted is None or shards.name in wanted):
            # It touches no live state, and takes the place of the other audits.
            shards.interval = min(
                (c.interval for c in context.checks if c.is_audit and c.interval), default=0
            )
        for check in context.checks:
            if Capability.RERUN_STEP in check.requires:
                check.switch_off(self._step, "replays have failed their self-test")
