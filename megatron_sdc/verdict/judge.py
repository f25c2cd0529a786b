"""Rulings from the evidence of a cross-examination."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from megatron_sdc.verdict.suspects import Suspects, largest
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import ReplayResult, Vote, by_origin, count_votes

FINITE, NON_FINITE = 0, 1

type Mistake = tuple[ReplayResult, Suspects]
type Tracer = Callable[[ReplayResult, Sequence[ReplayResult]], Suspects]
"""Says where a trial departs from others of the same work."""


def _as_stated(trial: ReplayResult, _: Sequence[ReplayResult]) -> Suspects:
    return trial.suspects or Suspects((trial.device,), trial.tensor)


def judge_replays(
    check: str, trials: Sequence[ReplayResult], trace: Tracer = _as_stated
) -> list[Attribution]:
    """Rule on audited work that was redone by its origin and by witnesses."""
    return _rule(check, count_votes(trials), trials, trace) if trials else []


def judge_cut_short(check: str, attributions: Sequence[Attribution]) -> list[Attribution]:
    """Rule again when some replays failed. A device that was wrong once may not have been asked again."""
    unsettled = Attribution(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason="A replay differed from the original, and the replays that would settle it could not run.",
        ranks=tuple(sorted({rank for attribution in attributions for rank in attribution.parties})),
        tensor=next((attribution.tensor for attribution in attributions), None),
        proposed_action=Action.STOP,
    )
    return [attribution for attribution in attributions if attribution.proposed_action is Action.STOP] or [
        unsettled
    ]


def unexplained(check: str) -> Attribution:
    reason = "The check failed, but no difference was left at the cross-examination."
    return Attribution(verdict=Verdict.SOFTWARE, check=check, reason=reason)


def not_finite_on_most(check: str, tensor: str | None) -> Attribution:
    reason = "On most devices, the same work gives NaN or Inf in one run and not in another."
    return Attribution(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=tensor)


def judge_non_finite(check: str, trials: Sequence[ReplayResult]) -> list[Attribution]:
    """Rule on work that gave NaN or Inf. A finite result is never outvoted."""
    vote, everywhere = Vote(), []
    for origin, work in by_origin(trials).items():
        finite_on = {trial.device for trial in work if trial.result == FINITE}
        failed = [trial for trial in work if trial.result == NON_FINITE]
        if not finite_on:
            everywhere.append((origin, work[0].tensor, len({trial.device for trial in work})))
        elif len(finite_on) > 1 or all(trial.device in finite_on for trial in failed):
            vote.wrong += failed
            vote.right += [trial for trial in work if trial.result == FINITE]
        else:
            vote.undecided += work
    attributions = _rule(check, vote, trials, _as_stated)
    # Work that met only bad devices says nothing about the data.
    if everywhere and not any(attribution.proposed_action is Action.STOP for attribution in attributions):
        origin, tensor, devices = everywhere[0]
        where = f"on all {devices} devices that ran them" if devices > 1 else "again on the only device"
        others = f", as do those of {len(everywhere) - 1} more" if everywhere[1:] else ""
        reason = f"The batches of rank {origin} give NaN or Inf {where}{others}."
        attributions.append(
            Attribution(
                verdict=Verdict.REPRODUCIBLE,
                check=check,
                reason=reason,
                tensor=tensor,
                proposed_action=Action.STOP,
            )
        )
    return attributions


def majority_holder(digests: Mapping[int, int]) -> int | None:
    """The lowest rank among those whose weights more than half of the replicas share."""
    digest, holders = Counter(digests.values()).most_common(1)[0]
    return min(rank for rank in digests if digests[rank] == digest) if 2 * holders > len(digests) else None


def judge_weights(
    check: str, differing: Mapping[int, str], replicas: Sequence[int], agreed: bool
) -> list[Attribution]:
    """Rule on replicas' weights, given the first differing tensor of each rank that departs."""
    if not agreed:
        return [
            Attribution(
                verdict=Verdict.INCONCLUSIVE,
                check=check,
                reason=f"The weights of the {len(replicas)} replicas differ, and no version has a majority.",
                ranks=tuple(replicas),
                tensor=next(iter(differing.values()), None),
                proposed_action=Action.STOP,
            )
        ]
    majority = len(replicas) - len(differing)
    return [
        Attribution(
            verdict=Verdict.TRANSIENT,
            check=check,
            reason=f"The weights of rank {rank} differ from those that {majority} other replicas share.",
            ranks=(rank,),
            tensor=tensor,
            proposed_action=Action.REPAIR,
        )
        for rank, tensor in differing.items()
    ]


def wrong_once(check: str, suspects: Suspects, work: str) -> list[Attribution]:
    """Rule on a result that was wrong, and right when it was redone."""
    who = [((rank,), f"Rank {rank}") for rank in suspects.ranks]
    return [
        Attribution(
            verdict=Verdict.TRANSIENT,
            check=check,
            reason=f"{name} was wrong once, in {work}, and right when the work was redone.",
            ranks=ranks,
            candidates=() if suspects.is_certain else suspects.ranks,
            tensor=suspects.tensor,
            size=suspects.size,
        )
        for ranks, name in (who if suspects.is_certain else [((), _one_of(suspects.ranks))])
    ]


def _one_of(ranks: Sequence[int]) -> str:
    return f"One of {len(ranks)} ranks that work together"


def _rule(check: str, vote: Vote, trials: Sequence[ReplayResult], trace: Tracer) -> list[Attribution]:
    runs, works, right = Counter(t.device for t in trials), by_origin(trials), by_origin(vote.right)
    mistakes: dict[int, list[Mistake]] = defaultdict(list)
    for trial in sorted(vote.wrong, key=lambda trial: (trial.device, not trial.is_original)):
        mistakes[trial.device].append((trial, trace(trial, right[trial.origin])))

    suspect_sets = [suspects for wrong in mistakes.values() for _, suspects in wrong]
    if (
        len(mistakes) > 1
        and 2 * len(mistakes) > len(runs)
        and not largest([b.size for b in suspect_sets]).is_small
    ):
        reason = f"{len(mistakes)} of {len(runs)} devices gave a wrong result at once, too many for hardware."
        return [
            Attribution(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=suspect_sets[0].tensor)
        ]

    ever_right = {trial.device for trial in vote.right}
    attributions = [
        attribution
        for device, wrong in mistakes.items()
        for attribution in _rule_on_party(check, wrong, runs[device], is_ever_right=device in ever_right)
    ]
    if vote.undecided and not any(attribution.verdict is Verdict.HARDWARE for attribution in attributions):
        suspect_sets = [
            trace(t, [o for o in works[t.origin] if o.result != t.result]) for t in vote.undecided
        ]
        attributions.append(
            _unsettled(check, suspect_sets, "The same work gives different results, and no majority agrees.")
        )
    return attributions


def _rule_on_party(check: str, wrong: Sequence[Mistake], runs: int, is_ever_right: bool) -> list[Attribution]:
    named = sorted({rank for _, suspects in wrong if suspects.is_certain for rank in suspects.ranks})
    if not named and len(wrong) > 1:
        suspect_sets = [suspects for _, suspects in wrong]
        reason = f"{_one_of(suspect_sets[0].ranks)} was outvoted on {len(wrong)} of {runs} runs, or their link is bad."
        return [_unsettled(check, suspect_sets, reason)]
    if not named:
        ((trial, suspects),) = wrong
        return wrong_once(check, suspects, _work_of(trial))
    attributions = []
    for rank in named:
        own = [(trial, suspects) for trial, suspects in wrong if rank in suspects.ranks]
        tensor = next(suspects.tensor for _, suspects in own if suspects.is_certain)
        size = largest([suspects.size for _, suspects in own])
        if len(own) == 1:
            attributions += wrong_once(check, Suspects((rank,), tensor, size=size), _work_of(own[0][0]))
            continue
        attributions.append(
            Attribution(
                verdict=Verdict.HARDWARE,
                check=check,
                reason=f"Rank {rank} was outvoted on {len(own)} of its {runs} runs of the disputed work.",
                ranks=(rank,),
                tensor=tensor,
                size=size,
                proposed_action=Action.STOP,
                intermittent=is_ever_right,
            )
        )
    return attributions


def _work_of(trial: ReplayResult) -> str:
    return "its own training work" if trial.is_original else f"a replay of rank {trial.origin}'s work"


def _unsettled(check: str, suspect_sets: Sequence[Suspects], reason: str) -> Attribution:
    return Attribution(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason=reason,
        ranks=tuple(sorted({rank for suspects in suspect_sets for rank in suspects.ranks})),
        tensor=next((suspects.tensor for suspects in suspect_sets if suspects.tensor), None),
        size=largest([suspects.size for suspects in suspect_sets]),
        proposed_action=Action.STOP,
    )
