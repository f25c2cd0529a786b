"""Refines the attributions that a vote left unsettled, with the results of two tests of the kernels alone.

A vote is unsettled if it names no single rank, or if the difference may be rounding. The disputed layer's
kernels are then run with no collective, so that each rank answers only for its own arithmetic:

1. In the shard replay, the ranks run each other's linears on the real operands, and vote again.
2. In the known-answer tests, each rank runs its kernels on operands whose result is known.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Action, Attribution, Verdict


def names_no_rank(attribution: Attribution) -> bool:
    """Returns whether the attribution only lists candidates."""
    return bool(attribution.candidates) or attribution.verdict is Verdict.INCONCLUSIVE


def needs_kernel_tests(attribution: Attribution) -> bool:
    """Returns whether running the kernels alone could change the attribution."""
    return attribution.severity.is_small or names_no_rank(attribution)


def refine_by_shard_replay(attribution: Attribution, of_shards: Sequence[Attribution]) -> list[Attribution]:
    """Replaces an attribution that names no rank by those of the shard replay that name its candidates.

    `of_shards` are the shard replay's attributions. If none of them applies, the attribution stays as it is.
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
        refined.append(replace(of_shard, check=attribution.check, reason=f"Shard replay: {of_shard.reason}"))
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
