"""The `microbatch_audit` check: a peer replays the step's whole first microbatch, from tokens to gradients.

In a pipeline each stage replays its own part, from the recorded input and output gradient, so no stage waits
for another and a fault stays in its stage.
"""

from megatron_sdc.checks.base import Attempt, CheckContext, Contribution
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.interfaces import Tree, Workload

# The fingerprints and clearing the gradient buffer make an audit cost this many times the replay itself.
_SURCHARGE = 1.3


class MicrobatchAudit(Audit):
    name = "microbatch_audit"
    purpose = "a peer replays the whole first microbatch, with embedding, head and loss"
    budget_share = 0.3
    takes_rest_of_budget = True

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self.uses_gradient_buffer = not self.model.records_microbatch

    @staticmethod
    def cost(workload: Workload) -> float:
        return _SURCHARGE / workload.microbatches

    def before_forward(self, attempt: Attempt) -> None:
        self.begin(turn=attempt.step // self.interval)
        self.recording = attempt.work.first_microbatch()
        self._tracer = self.new_tracer(attempt)
        # Before the real pass the gradient buffer is free, so the replay needs no memory of its own.
        if self.uses_gradient_buffer:
            self.replayed = self.replay(attempt, self.send_recording(self.offset))
        attempt.observers.first_microbatch.append(self._tracer.attached_to)

    def after_backward(self, attempt: Attempt) -> Contribution:
        self.keep_original(self._tracer)
        return self.send_and_compare(attempt, with_recording=not self.uses_gradient_buffer)

    def may_abandon_replay(self, place: str) -> bool:
        # The loss may hold a collective over all replicas. But a replay that fails before the audit has ever
        # passed most likely cannot work, and fails on all of them alike.
        return not self.last_passes and super().may_abandon_replay(place)

    def run(self, attempt: Attempt, recording: Tree, tracer: TraceHooks) -> None:
        attempt.work.replay_microbatch(recording, tracer.attached_to)
