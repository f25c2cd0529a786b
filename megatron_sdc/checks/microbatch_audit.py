"""A peer replays the step's whole first microbatch, from tokens to loss to every gradient.

In a pipeline each stage replays its own part, from the recorded input and output gradient, so no stage waits
for another and a fault stays in its stage.
"""

from megatron_sdc.checks.base import Attempt, Contribution
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Tree, Workload

# Fingerprints and clearing the gradient buffer, on top of the replay itself.
_SURCHARGE = 1.3


class MicrobatchAudit(Audit):
    name = "microbatch_audit"
    purpose = "a peer replays the whole first microbatch, with embedding, head and loss"
    budget_share = 0.3
    needs_hooks = True

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.uses_gradient_buffer = not job.records_microbatch

    @staticmethod
    def cost(workload: Workload) -> float:
        return _SURCHARGE / workload.microbatches

    def prepare(self, attempt: Attempt) -> None:
        self.begin(turn=attempt.step // self.interval)
        self.recording, self._points = attempt.work.first_microbatch(), self.new_tracer(attempt)
        # Before the real pass the gradient buffer is free, so the replay needs no memory of its own.
        if self.uses_gradient_buffer:
            self.replayed = self.replay(attempt, self.send(self.offset, recording=True, readings=False))
        attempt.observers.first_microbatch.append(self._points.on)

    def inspect(self, attempt: Attempt) -> Contribution:
        self.keep_original(self._points)
        return self.hand_over(attempt, with_recording=not self.uses_gradient_buffer)

    def may_abandon_replay(self, place: str) -> bool:
        # The loss may hold a collective over all replicas. But a replay that fails its first trial most
        # likely cannot work, and fails on all of them alike.
        return not self.last_passes and super().may_abandon_replay(place)

    def run(self, attempt: Attempt, recording: Tree, points: TraceHooks) -> None:
        attempt.work.replay_microbatch(recording, points.on)
