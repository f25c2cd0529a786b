"""Rulings from the evidence of a cross-examination."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from megatron_sdc.verdict.rulings import Action, Ruling, Verdict
from megatron_sdc.verdict.votes import Trial, Vote, by_origin, count_votes

FINITE, NON_FINITE = 0, 1


def judge_replays(check: str, trials: Sequence[Trial]) -> list[Ruling]:
    """Rule on audited work that was redone by its origin and by witnesses."""
    vote = count_votes(trials)
    # An original knows no difference from itself; the replays that outvoted it do.
    departure = {trial.origin: trial.tensor for trial in vote.right}
    return _rule(check, vote, trials, lambda t: departure.get(t.origin) if t.is_original else t.tensor)


def judge_cut_short(check: str, trials: Sequence[Trial]) -> list[Ruling]:
    """Rule when some replays failed. A device that was wrong once may not have been asked again."""
    rulings = judge_replays(check, trials)
    mismatches = [trial for trial in trials if trial.tensor]
    outvoted = {rank for ruling in rulings for rank in ruling.ranks}
    parties = {rank for trial in mismatches for rank in (trial.origin, trial.device)}
    unsettled = Ruling(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason="A replay differed from the original, and the replays that would settle it could not run.",
        ranks=tuple(sorted(outvoted or parties)),
        tensor=mismatches[0].tensor if mismatches else None,
        remedy=Action.STOP,
    )
    return [ruling for ruling in rulings if ruling.remedy is Action.STOP] or [unsettled]


def unexplained(check: str) -> Ruling:
    reason = "The check failed, but no difference was left at the cross-examination."
    return Ruling(verdict=Verdict.SOFTWARE, check=check, reason=reason)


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
    rulings = _rule(check, vote, trials, lambda trial: trial.tensor)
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


def _rule(
    check: str, vote: Vote, trials: Sequence[Trial], tensor_of: Callable[[Trial], str | None]
) -> list[Ruling]:
    runs = Counter(trial.device for trial in trials)
    mistakes = defaultdict(list)
    for trial in sorted(vote.wrong, key=lambda trial: (trial.device, not trial.is_original)):
        mistakes[trial.device].append(trial)
    tensors = {device: next(filter(None, map(tensor_of, wrong)), None) for device, wrong in mistakes.items()}

    if len(mistakes) > 1 and 2 * len(mistakes) > len(runs):
        reason = f"{len(mistakes)} of {len(runs)} devices gave a wrong result at once, too many for hardware."
        tensor = next(iter(tensors.values()))
        return [Ruling(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=tensor)]

    ever_right = {trial.device for trial in vote.right}
    rulings = []
    for device, wrong in mistakes.items():
        again = len(wrong) > 1
        work = (
            "its own training work" if wrong[0].is_original else f"a replay of rank {wrong[0].origin}'s work"
        )
        reason = (
            f"Rank {device} was outvoted on {len(wrong)} of its {runs[device]} runs of the disputed work."
            if again
            else f"Rank {device} was wrong once, in {work}, and right when the work was redone."
        )
        rulings.append(
            Ruling(
                verdict=Verdict.HARDWARE if again else Verdict.TRANSIENT,
                check=check,
                reason=reason,
                ranks=(device,),
                tensor=tensors[device],
                remedy=Action.STOP if again else Action.RECOMPUTE,
                intermittent=again and device in ever_right,
            )
        )
    if vote.undecided and not any(ruling.verdict is Verdict.HARDWARE for ruling in rulings):
        candidates = tuple(sorted({trial.device for trial in vote.undecided}))
        rulings.append(
            Ruling(
                verdict=Verdict.INCONCLUSIVE,
                check=check,
                reason="The same work gives different results, and no majority agrees on one.",
                ranks=candidates,
                tensor=next((trial.tensor for trial in vote.undecided if trial.tensor), None),
                remedy=Action.STOP,
            )
        )
    return rulings
