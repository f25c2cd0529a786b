"""The `attention_audit` check: a data-parallel peer replays one layer's attention.

Expert parallelism joins data-parallel ranks into one replica, which may leave a whole layer with no peer, or
too few for a vote. Its attention involves only tensor and context parallelism, and so has more.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from megatron_sdc.checks.base import Attempt, CheckContext, Planning
from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.checks.layer_audit import LayerAudit
from megatron_sdc.checks.replay.attribution import ReplayRounds, after_trial
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.topology import MIN_VOTERS
from megatron_sdc.interfaces import Capability, Workload
from megatron_sdc.verdict.types import Attribution


class _WithoutResidual(TraceHooks):
    """Leaves out the gradient of the root's input, to which the real pass may add that of the residual."""

    @contextlib.contextmanager
    def attached_to(self, root: nn.Module) -> Iterator[None]:
        def note(_: nn.Module, args: Sequence[object]) -> None:
            given = first_tensor(args)
            self._input = (lambda: None) if given is None else weakref.ref(given)

        with root.register_forward_pre_hook(note), super().attached_to(root):
            yield

    def _after_forward(
        self, output_name: str, is_fp8: bool, module: nn.Module, inputs: Sequence[object], outputs: object
    ) -> None:
        if not self.is_paused:
            others = [None if value is self._input() else value for value in inputs]
            super()._after_forward(output_name, is_fp8, module, others, outputs)


class AttentionAudit(LayerAudit):
    """A layer audit of the model's attention modules alone, among the peers that those have."""

    name = "attention_audit"
    purpose = "a data-parallel peer replays one layer's attention"
    requires = Capability.RERUN_STEP | Capability.MODULE_HOOKS
    budget_lead = LayerAudit.name
    tracer_class = _WithoutResidual

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self.model = context.model.attention_only
        self.peers = context.peers.of_attention or context.peers
        self.ring = self.peers.replicas
        self.tolerances = Tolerances(self.model.kernels)

    @staticmethod
    def cost(workload: Workload) -> float:
        # In large models with experts, attention is up to half of a layer's arithmetic.
        return LayerAudit.cost(workload) / 2

    @staticmethod
    def why_not_applicable(workload: Workload) -> str:
        why = "it is for jobs in which expert parallelism leaves under three replicas"
        return "" if workload.attention_replicas else why

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        if planning.given_interval(LayerAudit.name) == 0:
            return "it goes with the layer audit, which is off"
        return super().why_off(planning)

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if not intervals[cls.name]:
            return
        replicas = planning.workload.attention_replicas
        start = f"Attention has {replicas} replicas, but the experts have"
        if planning.replicas == 1:
            linears = " and in the layers' linears" if intervals.get("shard_audit") else ""
            yield (
                f"{start} one, so a fault that repeats is seen only in attention{linears}: "
                "not in routing, activations or residuals."
            )
        else:
            yield (
                f"{start} two, so a permanent fault outside attention and the linears stops the job but is "
                "not pinned on one of them."
            )
        if replicas < MIN_VOTERS:
            yield "With two replicas, a permanent fault in attention may not be pinned on one of them."

    def last_pass(self, subject: str) -> int | None:
        # On a stage with no attention, the empty subject does not stand for the whole model.
        return self.last_passes.get(subject)

    def verifies_other_checks(self) -> bool:
        return False

    def vote_within(self, audit: Audit, layer: str, attempt: Attempt) -> list[Attribution]:
        """Has the peers vote on a layer's attention, as one more replay of the other audit's work runs it.

        All ranks call it together. `layer` is empty on the stages that have no part in the dispute.
        """
        # This check may still hold a finding of its own.
        twin = AttentionAudit(self.context, 0)
        twin.tolerances = self.tolerances
        subject = next((name for name in self.model.layers if name.startswith(f"{layer}.")), "")
        recording = twin.choose(attempt, subject)
        with recording(self.model.layers[subject]) if subject else contextlib.nullcontext():
            audit.replay(attempt, audit.send_recording(0))
        # All runs that vote start from the recording, so that a flaw in it counts against nobody.
        twin.original = twin.replay(attempt, twin.send_recording(0))
        return after_trial(twin, attempt, ReplayRounds(twin, attempt).run().attributions())
