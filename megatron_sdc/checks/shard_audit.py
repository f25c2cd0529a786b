"""Origin and neighbour each run one layer's linears on the origin's operands, with no collective."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from megatron_sdc.checks.base import Attempt, Contribution
from megatron_sdc.checks.hooks import before_each_backward
from megatron_sdc.checks.layer_audit import LayerAudit, layer_in_turn
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import Linear, ModelAdapter, Tree, Workload


def linears_in(job: ModelAdapter, part: str) -> dict[str, Linear]:
    """The linears of a layer, or the one of this name."""
    return {name: linear for name, linear in job.linears.items() if f"{name}.".startswith(f"{part}.")}


class ShardAudit(Audit):
    name = "shard_audit"
    purpose = "a neighbour runs one layer's linears on this rank's weights and operands"
    budget_share = LayerAudit.budget_share
    needs_hooks = True

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.ring = peers.shards

    @staticmethod
    def cost(workload: Workload) -> float:
        # Two runs of the linears, which are about three quarters of a layer.
        return 1.5 * LayerAudit.cost(workload)

    @staticmethod
    def lacks(workload: Workload) -> str | None:
        return None if workload.mp_group_size > 1 else "it needs tensor, context or expert parallelism"

    def subjects(self) -> Iterable[str]:
        return self.job.layers or [""]

    def prepare(self, attempt: Attempt) -> None:
        subject, turn = layer_in_turn(self.job, attempt.step, self.interval)
        self.choose(subject, turn)
        attempt.observers.first_microbatch.append(lambda _: self.recording_operands())

    def choose(self, subject: str, turn: int = 0) -> None:
        self.begin(turn)
        self.subject, self.recording = subject, {}

    def recording_operands(self) -> AbstractContextManager[None]:
        linears = linears_in(self.job, self.subject)

        def keep(name: str, args: Sequence[Any], output_gradient: Tensor) -> None:
            with self.failing_softly():
                self.recording[name] = linears[name].operands(args, output_gradient)

        modules = {name: linear.module for name, linear in linears.items()}
        return before_each_backward(modules, keep, with_arguments=True)

    def run_original(self, attempt: Attempt, *, sketch_all: bool = False) -> None:
        points = self.new_tracer(attempt, sketch_all=sketch_all)
        with self.failing_softly():
            self.run(attempt, self.recording, points)
            self.original = points.readings()

    def inspect(self, attempt: Attempt) -> Contribution:
        if self.subject and not self.recording:
            self.failure = self.failure or f"no linear of a known kind ran in {self.subject}"
        self.run_original(attempt)
        return self.hand_over(attempt)

    def compares_everything(self) -> bool:
        return False

    def may_abandon_replay(self, place: str) -> bool:
        return True

    def run(self, attempt: Attempt, recording: Tree, points: TraceHooks) -> None:
        for name, linear in linears_in(self.job, self.subject).items():
            for result, tensor in (linear.run(recording[name]) if name in recording else {}).items():
                points.read(f"{name}.{result}".removeprefix(f"{self.subject}."), tensor)
