"""The `microbatch_audit` check: a peer replays one whole microbatch, from tokens to gradients.

In a pipeline each stage replays its own part, from the recorded input and output gradient, so no stage waits
for another and a fault stays in its stage. Where no hook sees the real pass, the origin replays it too.
"""

import contextlib
from collections import deque
from collections.abc import Iterator

from torch import Tensor, nn

from megatron_sdc.checks.base import Attempt, CheckContext, Contribution, Measurement
from megatron_sdc.checks.costs import REPLAY_OF_A_MICROBATCH
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace_hooks import TraceHooks
from megatron_sdc.comm.group import count_collectives_beyond, timed_barrier
from megatron_sdc.interfaces import Tree
from megatron_sdc.workload import Capability, Workload

# The fingerprints and clearing the gradient buffer make an audit cost this many times the replay itself.
_SURCHARGE = 1.3
_SECONDS_TO_FAIL_TOGETHER = 15
MOST_IN_FULL = 256
"""An audit of a whole step takes at most this many of its microbatches."""


class MicrobatchAudit(Audit):
    name = "microbatch_audit"
    purpose = "a peer replays a whole microbatch, with embedding, head and loss"
    alternates = True
    budget_share = 0.3
    takes_rest_of_budget = True
    host_time = REPLAY_OF_A_MICROBATCH

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self.steps_in_full: set[int] = set()
        """The steps of which all microbatches are audited."""
        self._waiting: deque[tuple[bool, Tree, TraceHooks]] = deque()
        """For each microbatch that has yet to be compared: `is_later`, its recording and its tracer."""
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

    def is_due(self, step: int, *, is_first: bool, is_after_repair: bool) -> bool:
        return super().is_due(step, is_first=is_first or step in self.steps_in_full, is_after_repair=False)

    def before_forward(self, attempt: Attempt) -> None:
        work = attempt.work
        self.begin(turn := attempt.step // self.interval)
        numbers = self._choose(attempt, turn)
        # Before the real pass the gradient buffer is free, so a replay needs no memory of its own.
        self.uses_gradient_buffer = numbers == [0] and not (self.is_later or self.model.records_microbatch)
        is_later, self._waiting = self.is_later, deque()
        for number in numbers:
            self._take(number > 0 or is_later)
            self.recording = (
                work.first_microbatch() if self.uses_gradient_buffer else work.record_microbatch(number)
            )
            self._waiting.append((self.is_later, self.recording, tracer := self.new_tracer(attempt)))
            if self.sees_real_pass:
                attempt.observers.microbatches[number].append(tracer.attached_to)
        if self.uses_gradient_buffer:
            work.gather_weights(attempt.observers)
            self.replayed = self.replay(attempt, self.send_recording(self.offset))

    def after_backward(self, attempt: Attempt) -> Contribution:
        is_later, self.recording, tracer = self._waiting.popleft()
        self._take(is_later)
        self.original = None
        if self.sees_real_pass:
            self.keep_original(tracer)
        else:
            self.replay_original(attempt, lambda: self.recording)
        comparison = self.send_and_compare(attempt, with_recording=not self.uses_gradient_buffer)
        return self._then_the_next(attempt, comparison) if self._waiting else comparison

    def release(self) -> None:
        super().release()
        self._waiting.clear()

    def _choose(self, attempt: Attempt, turn: int) -> list[int]:
        """Returns the numbers of the microbatches to audit. The first comes last, as its pass counts most."""
        model, workload, memory = self.model, self.context.workload, self.context.memory
        scratch = 0 if model.records_microbatch else model.scratch_bytes
        if attempt.step in self.steps_in_full and self.takes_later:
            count = min(*self.peers.world.gather(attempt.work.microbatches).values(), MOST_IN_FULL)
            # Each keeps what it has received from other stages.
            kept = int(workload.boundary_bytes * workload.parameters / 2)
            self.extra_bytes = scratch + kept
            if memory.has_room(self, self.extra_bytes, during_pass=kept):
                return [*reversed(range(count))]
            text = "A device has no room for an audit of the whole step."
            self.context.reporter.notice(attempt.step, self.name, text)
        number = self.microbatch_in_turn(attempt, turn)
        self.extra_bytes = scratch if self.is_later else 0
        if self.is_later and not model.records_microbatch and not memory.has_room(self, scratch):
            self.keep_to_first_microbatch(attempt.step, "a device has no room for the gradients of others")
            self.is_later, self.extra_bytes, number = False, 0, 0
        return [number]

    def _take(self, is_later: bool) -> None:
        # The layer audit compares what later microbatches add to the buffers.
        self.is_later, self.windows = is_later, {} if is_later else None

    def _then_the_next(self, attempt: Attempt, comparison: Contribution) -> Contribution:
        def evaluate(totals: Tensor) -> bool | Measurement:
            answer = comparison.evaluate(totals)
            if isinstance(answer, Contribution):
                return self._then_the_next(attempt, answer)
            return True if answer else self.after_backward(attempt)

        return Contribution(comparison.values, evaluate)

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
