"""On each step of its watch, a device runs the linear in which it was wrong many times, on fresh operands."""

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext
from megatron_sdc.checks.follow_up import Work, count_wrong_runs, share, time_of_linear
from megatron_sdc.checks.shard_audit import ShardAudit, part_with
from megatron_sdc.comm.packing import pack
from megatron_sdc.verdict import vote_rules
from megatron_sdc.verdict.strikes import Strike
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.verdict.watch import WATCH_SHARE, Watched
from megatron_sdc.workload import Workload


class KernelWatch(Check):
    """A run that differs is no strike, since no other device is tried as often. It leads to a follow-up."""

    name = "watch"
    is_part = True

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval=1)
        self._saved_time = 0.0
        """Where a step's share pays for less than two runs, the shares of several add up."""
        self._time = 0.0
        self._linear: ShardAudit | None = None
        self._has_differed = torch.zeros((), dtype=torch.bool, device=self.model.device)

    @staticmethod
    def cost(workload: Workload) -> float:
        return 0

    def begin_step(self) -> None:
        super().begin_step()
        times = [time_of_linear(tensor, self.context.workload) for tensor in self._tensors().values()]
        self._saved_time = self._saved_time + WATCH_SHARE if times else 0
        self._time = 0
        if times and self._saved_time >= 2 * max(times):
            self._time, self._saved_time = self._saved_time, 0
            self.context.watch.spend(self._time)

    def is_due(self, step: int, *, is_first: bool, is_after_repair: bool) -> bool:
        return self._time > 0

    def before_forward(self, attempt: Attempt) -> None:
        tensor = self._tensors().get(self.peers.world.rank, "")
        self._linear = self.context.follow_up.lone_linear(part_with(self.model, tensor, self.model.linears))
        self._linear.record(attempt)

    def after_backward(self, attempt: Attempt) -> Tensor:
        linear, buffer, wrong = self._linear, None, None
        if linear and linear.subject:
            linear.complete_recording(attempt)
            with linear.failing_softly():
                buffer = pack([linear.recording], self.model.device)
            runs = int(self._time / time_of_linear(linear.subject, self.context.workload))
            wrong = count_wrong_runs(Work(linear, buffer, ()), attempt, runs)
            if wrong is None and runs > 1:
                self.fail(RuntimeError(f"it cannot run {linear.subject} again"))
        # A recompute does not pay for it again.
        self._time = 0
        self._has_differed = torch.zeros_like(self._has_differed) if wrong is None else wrong > 0
        return self._has_differed

    def attribute(self, attempt: Attempt) -> Resolution:
        context, linear = self.context, self._linear
        assert linear
        found = self.peers.world.gather(linear.subject if self._has_differed else "")
        rank, linear.subject = next((rank, name) for rank, name in found.items() if name)
        tensor, follow_up = self._tensors()[rank], context.follow_up
        test = follow_up.redo(
            share(linear, rank, rank),
            attempt,
            rank,
            time_of_linear(tensor, context.workload),
            is_second_sign=True,
        )
        if test.convicts:
            (sign,) = vote_rules.attribute_one_off(
                self.name, Suspects((rank,), tensor), "the linear it is watched for"
            )
            return Resolution([follow_up.convicted(sign, test, attempt.step)])
        if test.peer_wrong or not test.peer_runs:
            context.watch.ranks[rank] = Watched(context.watch.ranks[rank].until, "")
        else:
            context.watch.add(Strike(rank, attempt.step, attempt.step))
        text = f"Rank {rank} has failed to repeat {linear.subject}, which proves nothing yet. {test}"
        context.reporter.notice(attempt.step, self.name, text)
        return Resolution()

    def release(self) -> None:
        # It refers to itself, so its tensors would wait for the garbage collector, which may be off.
        if self._linear:
            self._linear.release()
        self._linear = None

    def _tensors(self) -> dict[int, str]:
        return {rank: own.tensor for rank, own in self.context.watch.ranks.items() if own.tensor}
