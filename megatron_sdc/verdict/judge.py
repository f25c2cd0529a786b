"""Rulings from the evidence of a cross-examination."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from megatron_sdc.verdict.blame import Blame, largest
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict
from megatron_sdc.verdict.votes import Trial, Vote, by_origin, count_votes

FINITE, NON_FINITE = 0, 1

type Mistake = tuple[Trial, Blame]
type Tracer = Callable[[Trial, Sequence[Trial]], Blame]
"""Says where a trial departs from others of the same work."""


def _as_stated(trial: Trial, _: Sequence[Trial]) -> Blame:
    return trial.blame or Blame((trial.device,), trial.tensor)


def judge_replays(check: str, trials: Sequence[Trial], trace: Tracer = _as_stated) -> list[Ruling]:
    """Rule on audited work that was redone by its origin and by witnesses."""
    return _rule(check, count_votes(trials), trials, trace) if trials else []


def judge_cut_short(check: str, rulings: Sequence[Ruling]) -> list[Ruling]:
    """Rule again when some replays failed. A device that was wrong once may not have been asked again."""
    unsettled = Ruling(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason="A replay differed from the original, and the replays that would settle it could not run.",
        ranks=tuple(sorted({rank for ruling in rulings for rank in ruling.parties})),
        tensor=next((ruling.tensor for ruling in rulings), None),
        remedy=Action.STOP,
    )
    return [ruling for ruling in rulings if ruling.remedy is Action.STOP] or [unsettled]


def unexplained(check: str) -> Ruling:
    reason = "The check failed, but no difference was left at the cross-examination."
    return Ruling(verdict=Verdict.SOFTWARE, check=check, reason=reason)


def not_finite_on_most(check: str, tensor: str | None) -> Ruling:
    reason = "On most devices, the same work gives NaN or Inf in one run and not in another."
    return Ruling(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=tensor)


def judge_non_finite(check: str, trials: Sequence[Trial]) -> list[Ruling]:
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
    rulings = _rule(check, vote, trials, _as_stated)
    # Work that met only bad devices says nothing about the data.
    if everywhere and not any(ruling.remedy is Action.STOP for ruling in rulings):
        origin, tensor, devices = everywhere[0]
        where = f"on all {devices} devices that ran them" if devices > 1 else "again on the only device"
        others = f", as do those of {len(everywhere) - 1} more" if everywhere[1:] else ""
        reason = f"The batches of rank {origin} give NaN or Inf {where}{others}."
        rulings.append(
            Ruling(
                verdict=Verdict.REPRODUCIBLE, check=check, reason=reason, tensor=tensor, remedy=Action.STOP
            )
        )
    return rulings


def majority_holder(digests: Mapping[int, int]) -> int | None:
    """The lowest rank among those whose weights more than half of the replicas share."""
    digest, holders = Counter(digests.values()).most_common(1)[0]
    return min(rank for rank in digests if digests[rank] == digest) if 2 * holders > len(digests) else None


def judge_weights(
    check: str, differing: Mapping[int, str], replicas: Sequence[int], agreed: bool
) -> list[Ruling]:
    """Rule on replicas' weights, given the first differing tensor of each rank that departs."""
    if not agreed:
        return [
            Ruling(
                verdict=Verdict.INCONCLUSIVE,
                check=check,
                reason=f"The weights of the {len(replicas)} replicas differ, and no version has a majority.",
                ranks=tuple(replicas),
                tensor=next(iter(differing.values()), None),
                remedy=Action.STOP,
            )
        ]
    majority = len(replicas) - len(differing)
    return [
        Ruling(
            verdict=Verdict.TRANSIENT,
            check=check,
            reason=f"The weights of rank {rank} differ from those that {majority} other replicas share.",
            ranks=(rank,),
            tensor=tensor,
            remedy=Action.REPAIR,
        )
        for rank, tensor in differing.items()
    ]


def wrong_once(check: str, blame: Blame, work: str) -> list[Ruling]:
    """Rule on a result that was wrong, and right when it was redone."""
    who = [((rank,), f"Rank {rank}") for rank in blame.ranks]
    return [
        Ruling(
            verdict=Verdict.TRANSIENT,
            check=check,
            reason=f"{name} was wrong once, in {work}, and right when the work was redone.",
            ranks=ranks,
            candidates=() if blame.is_certain else blame.ranks,
            tensor=blame.tensor,
            size=blame.size,
        )
        for ranks, name in (who if blame.is_certain else [((), _one_of(blame.ranks))])
    ]


def _one_of(ranks: Sequence[int]) -> str:
    return f"One of {len(ranks)} ranks that work together"


def _rule(check: str, vote: Vote, trials: Sequence[Trial], trace: Tracer) -> list[Ruling]:
    runs, works, right = Counter(t.device for t in trials), by_origin(trials), by_origin(vote.right)
    mistakes: dict[int, list[Mistake]] = defaultdict(list)
    for trial in sorted(vote.wrong, key=lambda trial: (trial.device, not trial.is_original)):
        mistakes[trial.device].append((trial, trace(trial, right[trial.origin])))

    blames = [blame for wrong in mistakes.values() for _, blame in wrong]
    if len(mistakes) > 1 and 2 * len(mistakes) > len(runs) and not largest([b.size for b in blames]).is_small:
        reason = f"{len(mistakes)} of {len(runs)} devices gave a wrong result at once, too many for hardware."
        return [Ruling(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=blames[0].tensor)]

    ever_right = {trial.device for trial in vote.right}
    rulings = [
        ruling
        for device, wrong in mistakes.items()
        for ruling in _rule_on_party(check, wrong, runs[device], is_ever_right=device in ever_right)
    ]
    if vote.undecided and not any(ruling.verdict is Verdict.HARDWARE for ruling in rulings):
        blames = [trace(t, [o for o in works[t.origin] if o.result != t.result]) for t in vote.undecided]
        rulings.append(
            _unsettled(check, blames, "The same work gives different results, and no majority agrees.")
        )
    return rulings


def _rule_on_party(check: str, wrong: Sequence[Mistake], runs: int, is_ever_right: bool) -> list[Ruling]:
    named = sorted({rank for _, blame in wrong if blame.is_certain for rank in blame.ranks})
    if not named and len(wrong) > 1:
        blames = [blame for _, blame in wrong]
        reason = (
            f"{_one_of(blames[0].ranks)} was outvoted on {len(wrong)} of {runs} runs, or their link is bad."
        )
        return [_unsettled(check, blames, reason)]
    if not named:
        ((trial, blame),) = wrong
        return wrong_once(check, blame, _work_of(trial))
    rulings = []
    for rank in named:
        own = [(trial, blame) for trial, blame in wrong if rank in blame.ranks]
        tensor = next(blame.tensor for _, blame in own if blame.is_certain)
        size = largest([blame.size for _, blame in own])
        if len(own) == 1:
            rulings += wrong_once(check, Blame((rank,), tensor, size=size), _work_of(own[0][0]))
            continue
        rulings.append(
            Ruling(
                verdict=Verdict.HARDWARE,
                check=check,
                reason=f"Rank {rank} was outvoted on {len(own)} of its {runs} runs of the disputed work.",
                ranks=(rank,),
                tensor=tensor,
                size=size,
                remedy=Action.STOP,
                intermittent=is_ever_right,
            )
        )
    return rulings


def _work_of(trial: Trial) -> str:
    return "its own training work" if trial.is_original else f"a replay of rank {trial.origin}'s work"


def _unsettled(check: str, blames: Sequence[Blame], reason: str) -> Ruling:
    return Ruling(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason=reason,
        ranks=tuple(sorted({rank for blame in blames for rank in blame.ranks})),
        tensor=next((blame.tensor for blame in blames if blame.tensor), None),
        size=largest([blame.size for blame in blames]),
        remedy=Action.STOP,
    )
