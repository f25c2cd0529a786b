"""Keeps the operands on which a device was wrong once, and has it and its peers redo them many times."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, CheckContext
from megatron_sdc.checks.costs import least_cost_of_replay
from megatron_sdc.checks.layer_audit import LayerAudit, audited_share, cost_of_one_layer
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.comparison import is_mismatch
from megatron_sdc.checks.shard_audit import ShardAudit, part_with
from megatron_sdc.comm.packing import cpu_part_of, unpack
from megatron_sdc.verdict import follow_up as rules
from megatron_sdc.verdict.rates import RateTest
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import Vote
from megatron_sdc.workload import Workload

# The largest linear is about this share of a layer.
_LINEAR_IN_LAYERS = 0.4


class Work(NamedTuple):
    """What each rank is to redo. The suspect and its peers have the same."""

    audit: Audit
    buffer: Tensor | None
    peers: Sequence[int]


def time_of_linear(tensor: str, workload: Workload) -> float:
    """Returns the time, in steps, of one run of the linear that a trace point belongs to."""
    layers = _LINEAR_IN_LAYERS if "layers." in tensor else workload.head_in_layers
    return max(layers * cost_of_one_layer(workload), least_cost_of_replay(workload))


def share(audit: Audit, origin: int, suspect: int) -> Work:
    """Gives the origin's recording to its peers. Other ranks keep their own. All ranks call it together."""
    ring = audit.ring
    mp_groups, start = next(
        (own, index) for own in ring.replica_rings for index, group in enumerate(own) if origin in group
    )
    holders = {offset: mp_groups[(start + offset) % len(mp_groups)] for offset in (0, *ring.offsets)}
    buffer = audit.send_recording(0)
    for offset in ring.offsets:
        received = audit.send_recording(offset)
        if ring.mp_group == holders[offset] or received is None:
            buffer = received
    place = next(group.index(suspect) for group in mp_groups if suspect in group)
    return Work(audit, buffer, [group[place] for group in holders.values() if suspect not in group])


def own_work(audit: Audit) -> Work:
    return Work(audit, audit.send_recording(0), ())


def disputed_work(audit: Audit, vote: Vote, suspect: int) -> Work:
    """Shares the work on which the suspect was outvoted, which may be a peer's that it has replayed."""
    device = next(group for ring in audit.ring.replica_rings for group in ring if suspect in group)
    return share(audit, next((run.origin for run in vote.wrong if run.device in device), suspect), suspect)


def record_part(
    whole: Work, attempt: Attempt, part: Audit, recording: contextlib.AbstractContextManager[object]
) -> bool:
    """Records a part of the work in one more replay. Returns to all ranks whether all could."""
    if isinstance(whole.audit, ShardAudit):
        # Its replays run on scratch copies, which no hook sees.
        part.recording = {} if whole.buffer is None else unpack(whole.buffer)[0]
        return whole.buffer is not None
    with recording:
        trace = whole.audit.replay(attempt, whole.buffer)
    # This is no run of the audit.
    whole.audit.failure = None
    return all(part.peers.world.gather(bool(trace and not part.failure)).values())


def count_wrong_runs(work: Work, attempt: Attempt, runs: int) -> Tensor | None:
    """Runs the work so often, with no wait for the device. Returns how many runs, at least, were wrong.

    A linear must repeat bit for bit. In other work, only a difference beyond rounding counts.
    """
    audit, is_tolerant = work.audit, not isinstance(work.audit, ShardAudit)
    cpu_part = None if work.buffer is None else cpu_part_of(work.buffer)
    previous, changes = None, []
    # After a failure it goes on, since the rest of its model-parallel group does.
    for _ in range(runs):
        tracer = audit.new_tracer(attempt, sketch_all=is_tolerant)
        trace = audit.replay(attempt, work.buffer, tracer, cpu_part)
        if previous and trace:
            with audit.failing_softly():
                comparison = replace(audit.comparison(previous, trace, (0, 0)), is_tolerant=is_tolerant)
                changes.append(is_mismatch(comparison.outcome()))
        previous = trace
    audit.failure = None
    # A wrong run differs from the one before it and from the one after it.
    return (torch.stack(changes).sum() + 1) // 2 if changes and len(changes) == runs - 1 else None


class FollowUp:
    """All ranks make each call together."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context

    def after_audit(
        self, attributions: Sequence[Attribution], attempt: Attempt, audit: Audit, vote: Vote
    ) -> list[Attribution]:
        """Returns the attributions, with the first strike as `hardware` if its rank keeps failing."""
        context = self._context
        sign = next(
            (a for a in attributions if a.verdict is Verdict.TRANSIENT and a.counts_against_a_rank), None
        )
        is_settled = any(a.proposed_action is Action.STOP for a in attributions)
        if not sign or is_settled or context.strikes.point_to_software() or not context.watch.time_left:
            return list(attributions)
        suspect = sign.ranks[0]
        with contextlib.ExitStack() as parts:
            for work, time in self._narrowed(disputed_work(audit, vote, suspect), attempt, sign, parts):
                if (test := self.redo(work, attempt, suspect, time)).convicts:
                    return [self.convicted(a, test, attempt.step) if a is sign else a for a in attributions]
        return list(attributions)

    def redo(
        self, work: Work, attempt: Attempt, suspect: int, time: float, *, is_second_sign: bool = False
    ) -> RateTest:
        def burst(runs: int) -> dict[int, int | None]:
            wrong = count_wrong_runs(work, attempt, runs)
            counts = self._context.peers.world.gather(None if wrong is None else int(wrong))
            if failed := [rank for rank in (suspect, *work.peers) if counts[rank] is None]:
                text = f"The follow-up of rank {suspect} ends early: rank {failed[0]} cannot redo the work."
                self._context.reporter.notice(attempt.step, work.audit.name, text)
            return counts

        watch = self._context.watch
        return rules.redo_in_bursts(suspect, work.peers, burst, watch, time, is_second_sign=is_second_sign)

    def convicted(self, sign: Attribution, test: RateTest, step: int) -> Attribution:
        workload = self._context.workload
        share = audited_share(workload, {check.name: check.interval for check in self._context.checks})
        # A kernel runs in every layer, and a device is seen both in its own work and in its replays.
        return rules.convicted(sign, test, step, 2 * share * workload.microbatches * workload.layers)

    def lone_linear(self, name: str) -> ShardAudit:
        """Returns an audit, outside the plan, that can record and run this linear alone."""
        linear = ShardAudit(self._context, 0)
        linear.is_calibrating, linear.tolerances = False, self._context.kernel_tests.shard_audit.tolerances
        linear.choose(name)
        return linear

    def _narrowed(
        self, whole: Work, attempt: Attempt, sign: Attribution, parts: contextlib.ExitStack
    ) -> Iterator[tuple[Work, float]]:
        """Yields the disputed linear, and then its layer or else the whole work, each with a run's time.

        The linear is far cheaper, but the fault may have been in what came before it. `parts` frees them.
        """
        context, audit, suspect, tensor = self._context, whole.audit, sign.ranks[0], sign.tensor or ""
        model, workload = context.model, context.workload
        names = part_with(model, tensor, model.linears), part_with(model, tensor, model.layers)
        linear_name, layer_name = context.peers.world.gather(names)[suspect]
        if linear_name:
            linear = self.lone_linear(linear_name)
            parts.callback(linear.release)
            if record_part(whole, attempt, linear, linear.recording_operands()):
                yield share(linear, suspect, suspect), time_of_linear(tensor, workload)
        if isinstance(audit, ShardAudit):
            return
        if layer_name and not isinstance(audit, LayerAudit):
            layer = LayerAudit(context, 0)
            parts.callback(layer.release)
            layer.is_calibrating, layer.tolerances = False, context.find(LayerAudit).tolerances
            module = model.layers.get(layer_name)
            recording = layer.choose(attempt, "" if module is None else layer_name)
            if record_part(
                whole, attempt, layer, contextlib.nullcontext() if module is None else recording(module)
            ):
                whole = Work(layer, layer.send_recording(0), whole.peers)
        yield whole, max(whole.audit.cost(workload), least_cost_of_replay(workload))
