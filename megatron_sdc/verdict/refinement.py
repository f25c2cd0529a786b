"""Refines the attributions that a vote left unsettled, with the results of tests of single kernels.

A vote is unsettled if it names no single rank, or if the difference may be rounding. The disputed layer's
kernels are then run with no collective, so that each rank answers only for its own arithmetic:

1. In the shard replay, the ranks run each other's linears on the real operands, and vote again.
   If attention has more replicas than whole layers do, those vote on it likewise.
2. In the known-answer tests, each rank runs its kernels on operands whose result is known.

Before those, the first operator on which two devices differ is judged against a more precise reference.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Action, Attribution, Verdict


class OperatorFinding(NamedTuple):
    """The first operator on which two ranks' runs of the same work differ."""

    ranks: Sequence[int]
    operator: str
    wrong_rank: int | None = None
    """The one of the two whose result is further from the reference than rounding explains, if any is."""
    error: float = 0.0
    """That rank's worst error, as a multiple of what rounding the operands would change."""


def refine_by_operators(
    attribution: Attribution, findings: Sequence[OperatorFinding], *, may_name: bool
) -> list[Attribution]:
    """Returns what becomes of a steady difference, once its first operator has been judged.

    A wrong operator proves a fault, however little of it reaches a trace point. A right one proves nothing.
    """
    if attribution.verdict not in (Verdict.HARDWARE, Verdict.INCONCLUSIVE):
        return [attribution]
    wrong = {f.wrong_rank: f for f in reversed(findings) if f.wrong_rank in attribution.ranks}
    if not wrong:
        first = next((f for f in findings if not set(f.ranks).isdisjoint(attribution.ranks)), None)
        return [replace(attribution, operator=first.operator if first else None)]
    refined = []
    for rank, finding in wrong.items():
        reason = f"On rank {rank}, {finding.operator} is off by {finding.error:.3g} times its rounding error."
        own = replace(
            attribution,
            reason=f"{attribution.reason} {reason}",
            operator=finding.operator,
            severity=Severity.LARGE,
        )
        if not may_name:
            return [own]
        assert rank is not None
        refined.append(replace(own, verdict=Verdict.HARDWARE, ranks=(rank,), proposed_action=Action.STOP))
    return refined


def names_no_rank(attribution: Attribution) -> bool:
    """Returns whether the attribution only lists candidates."""
    return bool(attribution.candidates) or attribution.verdict is Verdict.INCONCLUSIVE


def needs_kernel_tests(attribution: Attribution) -> bool:
    """Returns whether running the kernels alone could change the attribution."""
    return attribution.severity.is_small or names_no_rank(attribution)


def refine_by_shard_replay(
    attribution: Attribution, of_shards: Sequence[Attribution], part: str = "Shard"
) -> list[Attribution]:
    """Replaces an attribution that names no rank by those of the shard replay that name its candidates.

    `of_shards` are the shard replay's attributions. If none of them applies, the attribution stays as it is.
    A replay of the attention serves alike, and `part` then says so in the reason.
    """
    if not names_no_rank(attribution):
        return [attribution]
    candidates = set(attribution.parties)
    refined = []
    for of_shard in of_shards:
        if names_no_rank(of_shard) or candidates.isdisjoint(of_shard.ranks):
            continue
        # One rank's rounding does not explain a large difference.
        if of_shard.severity.is_small and not attribution.severity.is_small:
            continue
        # The candidate has now been wrong twice, unless its group's result was a one-off fault.
        if attribution.verdict is Verdict.INCONCLUSIVE:
            of_shard = replace(of_shard, verdict=Verdict.HARDWARE, proposed_action=Action.STOP)
        refined.append(replace(of_shard, check=attribution.check, reason=f"{part} replay: {of_shard.reason}"))
    return refined or [attribution]


def refine_by_known_answers(
    attribution: Attribution, failed: Mapping[int, str], *, may_name: bool
) -> list[Attribution]:
    """Returns what becomes of an attribution after the known-answer tests, which may be nothing.

    `failed` says what each failing rank does wrong, among the ranks that could have run the work. Each of
    them gets a `hardware` verdict if `may_name` is true. Otherwise the failures are only added to the reason.
    If no rank failed, a difference that may be rounding is taken to be harmless.
    """
    if not failed:
        return _as_harmless(attribution) if attribution.severity.is_small else [attribution]
    reasons = {rank: f"Rank {rank} {failed[rank]}." for rank in sorted(failed)}
    if attribution.verdict is Verdict.HARDWARE and attribution.ranks[0] in failed:
        return [replace(attribution, reason=f"{attribution.reason} {reasons[attribution.ranks[0]]}")]
    if not may_name:
        return [replace(attribution, reason=" ".join([attribution.reason, *reasons.values()]))]
    hardware = replace(attribution, verdict=Verdict.HARDWARE, proposed_action=Action.STOP, candidates=())
    return [replace(hardware, ranks=(rank,), reason=reason) for rank, reason in reasons.items()]


def _as_harmless(attribution: Attribution) -> list[Attribution]:
    """Returns what is still reported of a small difference on devices that pass the known-answer tests."""
    # A nondeterministic tensor's spread depends on the batch, so one rank may well exceed it more than once.
    if attribution.severity == Severity.NOISE:
        return []
    if attribution.verdict is Verdict.TRANSIENT:
        return [replace(attribution, is_strike=False)]
    # A steady difference is healthy too: the device may have another autotuned kernel or order of all-reduce.
    reason = "Results differ by no more than rounding, and the known-answer tests single out no device."
    return [
        replace(
            attribution,
            verdict=Verdict.INCONCLUSIVE,
            proposed_action=Action.NONE,
            reason=reason,
            intermittent=False,
        )
    ]
