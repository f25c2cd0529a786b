"""Compares a device's linear with a peer's value by value, before a steady difference passes for rounding.

A sketch can miss one wrong value among millions. The operator judge sees no kernel of Transformer Engine, and
the known answers miss a fault that needs certain operands.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.follow_up import disputed_work, record_part, share
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.tolerance import FP8_DRIFT
from megatron_sdc.checks.shard_audit import part_with
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import Linear
from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Attribution, Verdict
from megatron_sdc.verdict.votes import Vote

# Rounding may move a value by this many units in the last place of the largest in its row or its column.
_UNITS = 8
_TF32_EPSILON = 2**-10


def judge_linear(
    audit: Audit, attempt: Attempt, found: Sequence[Attribution], vote: Vote
) -> list[Attribution]:
    """Returns the attributions, with a difference as large if one value shows it. All ranks call it."""
    doubtful = next((a for a in found if a.verdict is Verdict.HARDWARE and a.severity.is_small), None)
    if not doubtful:
        return list(found)
    context, suspect = audit.context, doubtful.ranks[0]
    world, linears = context.peers.world, context.model.linears
    if not (name := world.gather(part_with(context.model, doubtful.tensor or "", linears))[suspect]):
        return list(found)
    alone = context.follow_up.lone_linear(name)
    is_recorded = record_part(disputed_work(audit, vote, suspect), attempt, alone, alone.recording_operands())
    work, results, buffer = share(alone, suspect, suspect), {}, None
    alone.release()
    gap = f"The values of {name} on rank {suspect} could not be compared with a peer's."
    if not is_recorded:
        context.reporter.notice(attempt.step, audit.name, gap)
        return list(found)
    with alone.failing_softly():
        if work.buffer is not None and world.rank in (suspect, *work.peers):
            results = dict(linears[name].run(unpack(work.buffer)[0][name]))
        buffer = pack(results, context.model.device)
    excess = []
    for offset in alone.ring.offsets:
        received = alone.ring.send_recv(buffer, -offset, channel="values of a linear")
        with alone.failing_softly():
            if world.rank == suspect and received is not None:
                excess.append(worst_excess(results, unpack(received), rounding_of(linears[name])))
    # It must be as far from every peer.
    if not (least := world.gather(min(excess, default=None))[suspect]):
        context.reporter.notice(attempt.step, audit.name, gap)
    times, result = least or (0, "")
    if times <= 1:
        return list(found)
    proof = f"a value of {name}.{result} is off by {times:.3g} times what rounding explains"
    reason = f"{doubtful.reason} On rank {suspect}, {proof}."
    return [replace(a, severity=Severity.LARGE, reason=reason) if a is doubtful else a for a in found]


def rounding_of(linear: Linear) -> float:
    if linear.is_fp8:
        return FP8_DRIFT
    return _UNITS * max(torch.finfo(linear.weight.dtype).eps, _TF32_EPSILON)


def worst_excess(
    own: Mapping[str, Tensor], theirs: Mapping[str, Tensor], rounding: float
) -> tuple[float, str]:
    """Returns the largest difference as a multiple of what rounding explains, and the result that has it."""
    worst = [(0.0, "")]
    for name in own.keys() & theirs.keys():
        if not own[name].numel():
            continue
        one, other = (results[name].float().reshape(-1, results[name].shape[-1]) for results in (own, theirs))
        sizes = other.abs()
        scale = sizes.amax(0, keepdim=True).maximum(sizes.amax(1, keepdim=True))
        floor = torch.finfo(own[name].dtype).smallest_normal
        excess = (one - other).abs_().div_(scale.add_(floor).mul_(rounding))
        # What is not finite is judged elsewhere, since under loss scaling it may be an overflow.
        worst.append((float(excess.nan_to_num_(0, 0).amax()), name))
    return max(worst)
