"""When devices steadily disagree, finds the first operator that differs, and judges their results there.

The size of a difference at a distant trace point cannot tell a fault from another order of summation.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.replay import operators
from megatron_sdc.checks.replay.operators import Call, Dispute, OperatorJudge, OperatorLog
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import Tree
from megatron_sdc.verdict import refinement
from megatron_sdc.verdict.refinement import OperatorFinding
from megatron_sdc.verdict.types import Attribution, Verdict

if TYPE_CHECKING:
    from megatron_sdc.checks.replay.audit import Audit

# A device is wrong only if its error is this many times its peer's, so that no borderline case counts.
_TIMES_THE_PEER = 4


def judge_operators(audit: "Audit", attempt: Attempt, found: Sequence[Attribution]) -> list[Attribution]:
    """Returns the attributions with the first operator that differs, and what it shows. All ranks call it."""
    if not any(a.verdict in (Verdict.HARDWARE, Verdict.INCONCLUSIVE) for a in found):
        return list(found)
    findings: list[OperatorFinding] = []
    for offset in audit.ring.offsets:
        own = _compare_with_peer(audit, attempt, offset)
        findings += [OperatorFinding(*row) for row in audit.peers.world.gather(own).values() if row]
        if any(finding.wrong_rank is not None for finding in findings):
            break
    # These replays are no runs of the audit.
    audit.failure = None
    layout = audit.peers.layout
    return [
        new for a in found for new in refinement.refine_by_operators(a, findings, may_name=layout.can_name)
    ]


def _compare_with_peer(audit: "Audit", attempt: Attempt, offset: int) -> OperatorFinding | None:
    """Has this rank and its peer log this rank's work, and then judge the calls on which they differ."""
    own_work, their_work = audit.send_recording(0), audit.send_recording(offset)

    def replay[M: TorchDispatchMode](work: Tensor | None, mode: M) -> M:
        tracer = audit.new_tracer(attempt)
        tracer.end()
        with operators.beneath_other_modes(mode):
            audit.replay(attempt, work, tracer)
        return mode

    def exchange(rows: Tree, distance: int) -> Tree:
        buffer = None
        with contextlib.suppress(RuntimeError):
            buffer = pack(rows, audit.model.device)
        received = audit.ring.send_recv(buffer, distance, channel=f"{audit.name} operators")
        return [] if received is None else unpack(received)

    own_calls, calls_for_them = (
        replay(work, OperatorLog(attempt.key, audit.model.device)).calls() for work in (own_work, their_work)
    )
    peers_calls = [Call(*row) for row in exchange([list(call) for call in calls_for_them], -offset)]
    disputes = operators.find_disputes(own_calls, peers_calls)
    their_disputes = [Dispute(*row) for row in exchange([list(dispute) for dispute in disputes], offset)]
    judge = replay(own_work, OperatorJudge(disputes))
    peers_errors = exchange(replay(their_work, OperatorJudge(their_disputes)).errors, -offset)

    ranks, first = (audit.peers.world.rank, audit.ring.peer_at(offset)), None
    for dispute, own, theirs in zip(disputes, judge.errors, peers_errors, strict=False):
        if own is None or theirs is None:
            continue
        finding = OperatorFinding(ranks, judge.places[dispute.label])
        if first is None and dispute.label == dispute.until:
            before = "" if dispute.has_equal_inputs else "a kernel before "
            first = finding._replace(operator=before + finding.operator)
        (less, _), (more, rank) = sorted(zip((own, theirs), ranks, strict=True))
        if less <= 1 and more > max(1, _TIMES_THE_PEER * less):
            return finding._replace(wrong_rank=rank, error=operators.MARGIN * more)
    return first
