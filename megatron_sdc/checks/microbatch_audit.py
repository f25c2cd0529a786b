"""The `microbatch_audit` check: a peer replays the step's whole first microbatch, from tokens to gradients.

In a pipeline each stage replays its own part, from the recorded input and output gradient, so no stage waits
for another and a fault stays in its stage. Where no hook sees the real pass, the origin replays it too.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from megatron_sdc.checks.base import Attempt, CheckContext, Contribution
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.group import count_collectives_beyond, timed_barrier
from megatron_sdc.interfaces import Capability, Tree, Workload

# The fingerprints and clearing the gradient buffer make an audit cost this many times the replay itself.
_SURCHARGE = 1.3
_SECONDS_TO_FAIL_TOGETHER = 15


class MicrobatchAudit(Audit):
    name = "microbatch_audit"
    purpose = "a peer replays the whole first microbatch, with embedding, head and loss"
    budget_share = 0.3
    takes_rest_of_budget = True

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self.uses_gradient_buffer = not self.model.records_microbatch
        self._wide_collectives = 0
        """How many collectives beyond the model-parallel group, as in a loss, the replay has begun."""
        self._all_wide_collectives: int | None = None
        """How many of those a whole replay has, once one has ended."""

    @staticmethod
    def cost(workload: Workload) -> float:
        runs = 1
        if Capability.MODULE_HOOKS in workload.unsupported:
            # To get their inputs, the stages must run one after the other.
            runs += workload.stages if Capability.STAGE_BOUNDARIES in workload.unsupported else 1
        return runs * _SURCHARGE / workload.microbatches

    def before_forward(self, attempt: Attempt) -> None:
        self.begin(turn=attempt.step // self.interval)
        self.recording = attempt.work.first_microbatch()
        if not self.sees_real_pass:
            return
        self._tracer = self.new_tracer(attempt)
        # Before the real pass the gradient buffer is free, so the replay needs no memory of its own.
        if self.uses_gradient_buffer:
            attempt.work.gather_weights(attempt.observers)
            self.replayed = self.replay(attempt, self.send_recording(self.offset))
        attempt.observers.first_microbatch.append(self._tracer.attached_to)

    def after_backward(self, attempt: Attempt) -> Contribution:
        if self.sees_real_pass:
            self.keep_original(self._tracer)
        else:
            self.replay_original(attempt, lambda: self.recording)
        return self.send_and_compare(attempt, with_recording=not self.uses_gradient_buffer)

    def may_abandon_replay(self, place: str) -> bool:
        begun, self._wide_collectives = self._wide_collectives, 0
        # A replay that fails before any has ended most likely cannot work, and fails on all replicas alike.
        if self._all_wide_collectives in (None, begun):
            return super().may_abandon_replay(place)
        # The other replicas would wait for this one, unless they have all failed here too.
        ranks = self.peers.layout.stage_ranks(self.peers.stage)
        return timed_barrier(f"{place} {begun} {ranks[0]}", len(ranks), _SECONDS_TO_FAIL_TOGETHER)

    def run(self, attempt: Attempt, recording: Tree, tracer: TraceHooks) -> None:
        @contextlib.contextmanager
        def watching(chunk: nn.Module) -> Iterator[None]:
            before = count_collectives_beyond(self.ring.mp_group)
            try:
                with tracer.attached_to(chunk):
                    yield
            finally:
                self._wide_collectives += count_collectives_beyond(self.ring.mp_group) - before

        attempt.work.replay_microbatch(recording, watching)
        self._all_wide_collectives, self._wide_collectives = self._wide_collectives, 0
