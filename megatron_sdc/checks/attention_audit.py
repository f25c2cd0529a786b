"""The `attention_audit` check: a data-parallel peer replays one layer's attention.

Expert parallelism joins data-parallel ranks into one replica, which may leave a whole layer with no peer, or
too few for a vote. Its attention involves only tensor and context parallelism, and so has more.

Where no hook sees the real pass, the attention is recorded in the origin's replay for another audit.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

from torch import nn

from megatron_sdc.checks.base import Attempt, CheckContext, Planning
from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.checks.layer_audit import LayerAudit, cost_of_one_layer, layer_in_turn
from megatron_sdc.checks.microbatch_audit import MicrobatchAudit
from megatron_sdc.checks.replay.attribution import ReplayRounds, after_trial
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.topology import MIN_VOTERS
from megatron_sdc.verdict.types import Attribution
from megatron_sdc.workload import Capability, Workload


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
    requires = Capability.RERUN_STEP
    budget_lead = LayerAudit.name
    host_time = LayerAudit.host_time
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
        return cost_of_one_layer(workload) / 2

    @classmethod
    def goes_with(cls, workload: Workload) -> str:
        return MicrobatchAudit.name if Capability.LAYER_CALLS in workload.unsupported else LayerAudit.name

    @staticmethod
    def why_not_applicable(workload: Workload) -> str:
        why = "it is for jobs in which expert parallelism leaves under three replicas"
        return "" if workload.attention_replicas else why

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        lead, wanted = cls.goes_with(planning.workload), planning.config.checks
        needs_lead = Capability.MODULE_HOOKS in planning.workload.unsupported
        if planning.given_interval(lead) == 0 or (needs_lead and wanted and lead not in wanted):
            return f"it goes with {lead}, which is off"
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
        if cls.goes_with(planning.workload) != LayerAudit.name:
            delay = intervals[cls.name] * planning.workload.layers
            yield f"A permanent fault in a layer's attention can last up to {delay} steps unseen."
        if replicas < MIN_VOTERS:
            yield "With two replicas, a permanent fault in attention may not be pinned on one of them."

    @property
    def sees_real_pass(self) -> bool:
        # It never replays its own work for an original: if need be, it watches another audit do so.
        return True

    def before_forward(self, attempt: Attempt) -> None:
        if Capability.MODULE_HOOKS not in self.model.unseen:
            super().before_forward(attempt)
            return
        # That audit is earlier in `CHECKS`, and has the same interval.
        lead = self.context.find(
            MicrobatchAudit if Capability.LAYER_CALLS in self.model.unseen else LayerAudit
        )
        subject, turn = layer_in_turn(self.model, attempt.step, self.interval)
        if not lead.interval:
            self.switch_off(attempt.step, f"it goes with {lead.name}, which is off")
        if lead.recording is None:
            subject = ""
        elif lead.subject:
            subject = self._attention_in(lead.subject)
        lead.around_original = self._watching(attempt, subject, turn)

    def keep_original(self, tracer: TraceHooks) -> None:
        if self.subject:
            super().keep_original(tracer)
        else:
            self.original = tracer.get_trace()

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
        with twin._watching(attempt, self._attention_in(layer)):
            audit.replay(attempt, audit.send_recording(0))
        # All runs that vote start from the recording, so that a flaw in it counts against nobody.
        twin.original = twin.replay(attempt, twin.send_recording(0))
        return after_trial(twin, attempt, ReplayRounds(twin, attempt).run().attributions())

    def _attention_in(self, layer: str) -> str:
        return next((name for name in self.model.layers if name.startswith(f"{layer}.")), "")

    def _watching(self, attempt: Attempt, subject: str, turn: int = 0) -> AbstractContextManager[object]:
        """Chooses the subject, and returns the context that records it in another audit's replay."""
        recording = self.choose(attempt, subject, turn)
        return recording(self.model.layers[subject]) if subject else contextlib.nullcontext()
