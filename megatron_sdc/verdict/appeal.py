"""What becomes of a ruling once the disputed linears have been run alone, without collectives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Action, Attribution, Verdict


def names_no_rank(attribution: Attribution) -> bool:
    return bool(attribution.candidates) or attribution.verdict is Verdict.INCONCLUSIVE


def is_open(attribution: Attribution) -> bool:
    """Whether running the linears alone could change it."""
    return attribution.size.is_small or names_no_rank(attribution)


def after_shard_replay(attribution: Attribution, of_shards: Sequence[Attribution]) -> list[Attribution]:
    """A ruling that names no rank gives way to the shard replay's, if that names one of its candidates."""
    parties = set(attribution.parties)
    named = [other for other in of_shards if not (names_no_rank(other) or parties.isdisjoint(other.ranks))]
    # A neighbour's rounding does not explain a large difference.
    named = [other for other in named if attribution.size.is_small or not other.size.is_small]
    if not (named and names_no_rank(attribution)):
        return [attribution]
    # The candidate has now been wrong twice, unless its team's result was a one-off.
    if attribution.verdict is Verdict.INCONCLUSIVE:
        named = [replace(other, verdict=Verdict.HARDWARE, proposed_action=Action.STOP) for other in named]
    return [
        replace(other, check=attribution.check, reason=f"Shard replay: {other.reason}") for other in named
    ]


def after_known_answers(
    attribution: Attribution, failed: Mapping[int, str], *, may_name: bool
) -> list[Attribution]:
    """`failed` says what each rank does wrong, among those that could have run the work."""
    if not failed:
        return _as_harmless(attribution) if attribution.size.is_small else [attribution]
    reasons = {rank: f"Rank {rank} {failed[rank]}." for rank in sorted(failed)}
    if attribution.verdict is Verdict.HARDWARE and attribution.ranks[0] in failed:
        return [replace(attribution, reason=f"{attribution.reason} {reasons[attribution.ranks[0]]}")]
    if not may_name:
        return [replace(attribution, reason=" ".join([attribution.reason, *reasons.values()]))]
    convicted = replace(attribution, verdict=Verdict.HARDWARE, proposed_action=Action.STOP, candidates=())
    return [replace(convicted, ranks=(rank,), reason=reason) for rank, reason in reasons.items()]


def _as_harmless(attribution: Attribution) -> list[Attribution]:
    # How far a noisy tensor strays depends on the batch, so one rank's may well stray more than once.
    if attribution.size == Severity.NOISE:
        return []
    if attribution.verdict is Verdict.TRANSIENT:
        return [replace(attribution, is_strike=False)]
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
