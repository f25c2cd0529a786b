"""The `shard_audit` check: a rank and its neighbour each run one layer's linears on the rank's operands.

The linears run with no collective, so any rank that holds the layer can be the neighbour. That gives a vote
even with one or two replicas.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, CheckContext, Contribution, Planning
from megatron_sdc.checks.hooks import before_each_backward
from megatron_sdc.checks.layer_audit import LayerAudit, cost_of_one_layer, layer_in_turn
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.topology import MIN_VOTERS
from megatron_sdc.interfaces import Linear, ModelAdapter, Tree
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.workload import Capability, Workload


def linears_in(model: ModelAdapter, part: str) -> dict[str, Linear]:
    """Returns the linears of the layer called `part`, or the one linear of that name."""
    return {name: linear for name, linear in model.linears.items() if f"{name}.".startswith(f"{part}.")}


def part_with(model: ModelAdapter, tensor: str, parts: Collection[str]) -> str:
    """Returns the first of these layers and linears that a trace point belongs to, or an empty string."""
    # A tied head's weight gradient goes by the embedding's name.
    weight = model.parameters.get(tensor.partition("#")[0].removesuffix(".grad"))
    tied = (name for name, linear in model.linears.items() if linear.weight is weight and name in parts)
    return next(itertools.chain((name for name in parts if tensor.startswith(f"{name}.")), tied), "")


class ShardAudit(Audit):
    name = "shard_audit"
    purpose = "a neighbour runs one layer's linears on this rank's weights and operands"
    budget_share = LayerAudit.budget_share
    budget_lead = LayerAudit.name
    host_time = LayerAudit.host_time
    requires = Capability(0)

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self.ring = self.peers.shards
        self.makes_up_operands = not self.sees_real_pass

    @staticmethod
    def cost(workload: Workload) -> float:
        # It runs the linears twice, and they are about three quarters of a layer.
        return 1.5 * cost_of_one_layer(workload)

    @staticmethod
    def why_not_applicable(workload: Workload) -> str:
        is_needed = workload.mp_group_size > 1 or Capability.RERUN_STEP in workload.unsupported
        return "" if is_needed else "it needs tensor, context or expert parallelism"

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        if why := super().why_off(planning):
            return why
        if planning.can_replay and planning.replicas >= MIN_VOTERS and not planning.is_asked_for(cls.name):
            return "the replicas can outvote each other; it runs when a finding needs it"
        if planning.given_interval(LayerAudit.name) == 0 and not planning.given_interval(cls.name):
            return "it goes with the layer audit, which is off"
        return ""

    def subjects(self) -> Iterable[str]:
        return self.model.layers or [""]

    def before_forward(self, attempt: Attempt) -> None:
        self.choose(*layer_in_turn(self.model, attempt.step, self.interval))
        self.record(attempt)

    def record(self, attempt: Attempt) -> None:
        """Has the real pass record the subject's operands. On scratch copies, all microbatches run alike."""
        number = derive_key("microbatch", attempt.step) % attempt.work.microbatches if self.takes_later else 0
        attempt.observers.microbatches[number].append(lambda _: self.recording_operands())

    def choose(self, part: str, turn: int = 0) -> None:
        """Makes a layer, or one linear, the subject."""
        self.begin(turn)
        self.subject = part
        self.recording = {}

    def recording_operands(self) -> AbstractContextManager[None]:
        """Returns a context in which the operands of the subject's linears are recorded."""
        linears = linears_in(self.model, self.subject)

        def keep(name: str, args: Sequence[Any], output_gradient: Tensor) -> None:
            with self.failing_softly():
                self.recording[name] = linears[name].operands(args, output_gradient)

        modules = {name: linear.module for name, linear in linears.items()}
        return before_each_backward(modules, keep, with_arguments=True)

    def run_original(self, attempt: Attempt, *, sketch_all: bool = False) -> None:
        """Runs the recorded linears on this device, since in the real pass they hold collectives."""
        tracer = self.new_tracer(attempt, sketch_all=sketch_all)
        with self.failing_softly():
            self.run(attempt, self.recording, tracer)
            self.original = tracer.get_trace()

    def complete_recording(self, attempt: Attempt) -> None:
        # A partial graph hides some of a layer's linears.
        if self.subject and not (self.recording and self.sees_real_pass):
            with self.failing_softly():
                self._make_up_operands(attempt.key)
        if self.subject and not self.recording:
            self.failure = self.failure or f"{self.subject} has no linear of a known kind"

    def after_backward(self, attempt: Attempt) -> Contribution:
        self.complete_recording(attempt)
        self.run_original(attempt)
        return self.send_and_compare(attempt)

    def verifies_other_checks(self) -> bool:
        return False

    def may_abandon_replay(self, place: str) -> bool:
        return True

    def run(self, attempt: Attempt, recording: Tree, tracer: TraceHooks) -> None:
        for name, linear in linears_in(self.model, self.subject).items():
            if name in recording:
                for result, tensor in linear.run(recording[name]).items():
                    tracer.read(f"{name}.{result}".removeprefix(f"{self.subject}."), tensor)

    def _make_up_operands(self, key: int) -> None:
        """Records the real weights with random operands, for linears that no hook has seen at work."""
        generator = torch.Generator(self.model.device).manual_seed(key % 2**63)
        for name, linear in linears_in(self.model, self.subject).items():
            if name in self.recording:
                continue
            gradient, inputs = (
                torch.empty(
                    *self.model.token_shape, features, dtype=linear.weight.dtype, device=self.model.device
                ).normal_(generator=generator)
                for features in linear.weight.shape
            )
            self.recording[name] = linear.operands([inputs], gradient)
