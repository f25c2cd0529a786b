"""Turns votes into attributions: the vote on replayed work, and the vote on the replicas' weights.

A rank that is outvoted once is `transient`, and one that is outvoted more often is `hardware`. Work with no
majority is `inconclusive`, and wrong results on most devices at once are `software`. In every function,
`check` is the name of the check that made the finding.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from megatron_sdc.verdict.suspects import Suspects, worst_severity
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import ReplayResult, Vote, by_origin, count_votes, is_majority

# The two values of `ReplayResult.result` in a vote about a NaN or Inf.
FINITE, NON_FINITE = 0, 1

type SuspectFinder = Callable[[ReplayResult, Sequence[ReplayResult]], Suspects]
"""Returns the ranks on which one run began to differ from the given other runs of the same work."""


class _WrongRun(NamedTuple):
    run: ReplayResult
    suspects: Suspects


def _recorded_suspects(run: ReplayResult, _: Sequence[ReplayResult]) -> Suspects:
    return run.suspects or Suspects((run.device,), run.tensor)


def attribute_replays(
    check: str, results: Sequence[ReplayResult], find_suspects: SuspectFinder = _recorded_suspects
) -> list[Attribution]:
    """Attributes the differences between runs of work that its origin and its peers have replayed.

    `results` holds all runs in one replica ring, the originals included. Returns an empty list if they agree.
    A finite result is never outvoted by NaN or Inf.
    """
    vote = count_votes(results)
    non_finite = {run.origin for run in vote.right if not run.is_finite}
    # Nothing is known of whether an original was finite.
    if outvoted := [r for r in vote.wrong if r.origin in non_finite and r.is_finite and not r.is_original]:
        tensor = find_suspects(outvoted[0], by_origin(vote.right)[outvoted[0].origin]).tensor
        reason = "Most devices get NaN or Inf from work that another finds finite."
        return [Attribution(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=tensor)]
    return _attribute_vote(check, vote, results, find_suspects)


def vote_on_finiteness(results: Sequence[ReplayResult]) -> Vote:
    """Sorts the runs of all work that was FINITE on any device into right and wrong ones."""
    vote = Vote()
    for runs in by_origin(results).values():
        if any(run.result == FINITE for run in runs):
            vote.right += [run for run in runs if run.result == FINITE]
            vote.wrong += [run for run in runs if run.result == NON_FINITE]
    return vote


def attribute_non_finite_runs(check: str, results: Sequence[ReplayResult]) -> list[Attribution]:
    """Attributes a NaN or Inf, given which runs of each piece of work were FINITE and which NON_FINITE.

    A finite result is never outvoted. Work that is not finite on any device is `reproducible`.
    """
    vote = Vote()
    never_finite = []
    for runs in by_origin(results).values():
        finite = [run for run in runs if run.result == FINITE]
        failed = [run for run in runs if run.result == NON_FINITE]
        finite_on = {run.device for run in finite}
        if not finite:
            never_finite.append(runs)
        # One device's finite result counts against its own failures. Against another's it takes two devices.
        elif len(finite_on) > 1 or all(run.device in finite_on for run in failed):
            vote.wrong += failed
            vote.right += finite
        else:
            vote.undecided += runs
    attributions = _attribute_vote(check, vote, results, _recorded_suspects)
    # Work that met only bad devices says nothing about the data.
    if never_finite and not any(attribution.proposed_action is Action.STOP for attribution in attributions):
        attributions.append(_attribute_to_data(check, never_finite))
    return attributions


def attribute_incomplete_vote(check: str, attributions: Sequence[Attribution]) -> list[Attribution]:
    """Revises the attributions of a vote in which some replays could not run, so that the job stops.

    A device that was wrong once may not have been asked again, so its fault cannot be called transient.
    """
    stopping = [attribution for attribution in attributions if attribution.proposed_action is Action.STOP]
    if stopping:
        return stopping
    return [
        Attribution(
            verdict=Verdict.INCONCLUSIVE,
            check=check,
            reason="A replay differed from the original, and the replays that would settle it could not run.",
            ranks=tuple(sorted({rank for attribution in attributions for rank in attribution.parties})),
            tensor=attributions[0].tensor if attributions else None,
            proposed_action=Action.STOP,
        )
    ]


def attribute_one_off(check: str, suspects: Suspects, work: str) -> list[Attribution]:
    """Attributes a result that was wrong once, and right when it was redone, as `transient`.

    Returns one attribution for each certain suspect, or else one that lists the candidates. `work` names what
    was wrong, as a noun phrase for the message.
    """

    def transient(who: str, ranks: tuple[int, ...] = (), candidates: tuple[int, ...] = ()) -> Attribution:
        return Attribution(
            verdict=Verdict.TRANSIENT,
            check=check,
            reason=f"{who} was wrong once, in {work}, and right when the work was redone.",
            ranks=ranks,
            candidates=candidates,
            tensor=suspects.tensor,
            severity=suspects.severity,
        )

    if suspects.is_certain:
        return [transient(f"Rank {rank}", ranks=(rank,)) for rank in suspects.ranks]
    return [transient(_one_of(suspects.ranks), candidates=suspects.ranks)]


def attribute_without_replay(check: str, suspects: Suspects, work: str) -> Attribution:
    """Attributes NaN or Inf in a job that cannot replay. The data may be the cause, so no rank is named."""
    return Attribution(
        verdict=Verdict.TRANSIENT,
        check=check,
        reason=f"{work} gave NaN or Inf. If it does so again after a restart, look at this step's data.",
        candidates=suspects.ranks,
        tensor=suspects.tensor,
    )


def attribute_unexplained(check: str) -> Attribution:
    """Attributes to software a finding of which the replays show no trace."""
    reason = "The check failed, but no difference was left in the replays."
    return Attribution(verdict=Verdict.SOFTWARE, check=check, reason=reason)


def attribute_widespread_non_finite(check: str, tensor: str | None) -> Attribution:
    """Attributes to software a NaN or Inf that comes and goes on most devices. That is never noise."""
    reason = "On most devices, the same work gives NaN or Inf in one run and not in another."
    return Attribution(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=tensor)


def majority_holder(digests: Mapping[int, int]) -> int | None:
    """Returns the lowest rank whose digest a majority of the ranks share, or None if there is no majority."""
    digest, holders = Counter(digests.values()).most_common(1)[0]
    if not is_majority(holders, len(digests)):
        return None
    return min(rank for rank in digests if digests[rank] == digest)


def attribute_differing_weights(
    check: str, differing: Mapping[int, str], replicas: Sequence[int], agreed: bool
) -> list[Attribution]:
    """Attributes a difference between the weights of `replicas`, the ranks that must hold them alike.

    `differing` names the first differing tensor of each rank that has one. Those ranks are repaired from the
    majority. `agreed` says whether there is a majority. If not, the job stops.
    """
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


def attribute_differing_casts(check: str, tensor: str, replicas: Sequence[int]) -> Attribution:
    """Attributes casts, scales or buffers that a pass has made from equal ones, if no version has a majority.

    Nobody is named, and the recompute makes them again.
    """
    return Attribution(
        verdict=Verdict.TRANSIENT,
        check=check,
        reason=f"The {len(replicas)} replicas began the step alike, but casts, scales or buffers differ.",
        candidates=tuple(replicas),
        tensor=tensor,
        proposed_action=Action.REPAIR,
    )


def _attribute_vote(
    check: str, vote: Vote, results: Sequence[ReplayResult], find_suspects: SuspectFinder
) -> list[Attribution]:
    """Returns the attributions for each outvoted device, and one for all work that has no majority."""
    run_counts = Counter(run.device for run in results)
    right_runs = by_origin(vote.right)
    wrong_by_device: dict[int, list[_WrongRun]] = defaultdict(list)
    for run in sorted(vote.wrong, key=lambda run: (run.device, not run.is_original)):
        wrong_by_device[run.device].append(_WrongRun(run, find_suspects(run, right_runs[run.origin])))

    outvoted, devices = len(wrong_by_device), len(run_counts)
    if outvoted > 1 and is_majority(outvoted, devices):
        all_suspects = [wrong.suspects for wrong_runs in wrong_by_device.values() for wrong in wrong_runs]
        # Small differences on most devices are left to the known-answer tests, since they may be rounding.
        if not worst_severity(suspects.severity for suspects in all_suspects).is_small:
            reason = f"{outvoted} of {devices} devices gave a wrong result at once, too many for hardware."
            tensor = all_suspects[0].tensor
            return [Attribution(verdict=Verdict.SOFTWARE, check=check, reason=reason, tensor=tensor)]

    ever_right = {run.device for run in vote.right}
    attributions = []
    for device, wrong_runs in wrong_by_device.items():
        attributions += _attribute_device(check, wrong_runs, run_counts[device], device in ever_right)

    if vote.undecided and not any(attribution.verdict is Verdict.HARDWARE for attribution in attributions):
        all_runs = by_origin(results)
        candidates = [
            find_suspects(run, [other for other in all_runs[run.origin] if other.result != run.result])
            for run in vote.undecided
        ]
        reason = "The same work gives different results, and no majority agrees."
        attributions.append(_inconclusive(check, candidates, reason))
    return attributions


def _attribute_device(
    check: str, wrong_runs: Sequence[_WrongRun], run_count: int, was_ever_right: bool
) -> list[Attribution]:
    """Attributes the outvoted runs of one voting device, which may be several ranks, to its ranks."""
    all_suspects = [wrong.suspects for wrong in wrong_runs]
    named = sorted({rank for suspects in all_suspects if suspects.is_certain for rank in suspects.ranks})
    if not named:
        if len(wrong_runs) == 1:
            return attribute_one_off(check, all_suspects[0], _describe_work(wrong_runs[0].run))
        who = _one_of(all_suspects[0].ranks)
        reason = f"{who} was outvoted on {len(wrong_runs)} of {run_count} runs, or their link is bad."
        return [_inconclusive(check, all_suspects, reason)]

    attributions = []
    for rank in named:
        # Once a run has named a rank, the runs in which it is only a candidate count against it too.
        own = [wrong for wrong in wrong_runs if rank in wrong.suspects.ranks]
        tensor = next(wrong.suspects.tensor for wrong in own if wrong.suspects.is_certain)
        worst = worst_severity(wrong.suspects.severity for wrong in own)
        if len(own) == 1:
            suspects = Suspects((rank,), tensor, severity=worst)
            attributions += attribute_one_off(check, suspects, _describe_work(own[0].run))
            continue
        reason = f"Rank {rank} was outvoted on {len(own)} of its {run_count} runs of the disputed work."
        attributions.append(
            Attribution(
                verdict=Verdict.HARDWARE,
                check=check,
                reason=reason,
                ranks=(rank,),
                tensor=tensor,
                severity=worst,
                proposed_action=Action.STOP,
                intermittent=was_ever_right,
            )
        )
    return attributions


def _attribute_to_data(check: str, never_finite: Sequence[Sequence[ReplayResult]]) -> Attribution:
    """Returns the `reproducible` attribution, given the runs of each piece of work that was never finite."""
    runs = never_finite[0]
    devices = len({run.device for run in runs})
    where = f"on all {devices} devices that ran them" if devices > 1 else "again on the only device"
    others = f", as do those of {len(never_finite) - 1} more" if len(never_finite) > 1 else ""
    return Attribution(
        verdict=Verdict.REPRODUCIBLE,
        check=check,
        reason=f"The batches of rank {runs[0].origin} give NaN or Inf {where}{others}.",
        tensor=runs[0].tensor,
        proposed_action=Action.STOP,
    )


def _inconclusive(check: str, candidates: Sequence[Suspects], reason: str) -> Attribution:
    return Attribution(
        verdict=Verdict.INCONCLUSIVE,
        check=check,
        reason=reason,
        ranks=tuple(sorted({rank for suspects in candidates for rank in suspects.ranks})),
        tensor=next((suspects.tensor for suspects in candidates if suspects.tensor), None),
        severity=worst_severity(suspects.severity for suspects in candidates),
        proposed_action=Action.STOP,
    )


def _one_of(ranks: Sequence[int]) -> str:
    return f"One of {len(ranks)} ranks that work together"


def _describe_work(run: ReplayResult) -> str:
    return "its own training work" if run.is_original else f"a replay of rank {run.origin}'s work"
