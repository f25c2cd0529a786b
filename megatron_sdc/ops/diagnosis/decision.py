"""Turns comparisons and known-answer tests into attributions. It needs neither torch nor other ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Self

from megatron_sdc.verdict.suspects import FirstMismatch, Severity
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import is_majority

type Failures = Mapping[int, Mapping[str, int]]
"""Each rank's number of wrong answers, by known-answer test."""


@dataclass(frozen=True)
class MismatchCounts:
    """How one device's runs compare with one run that was broadcast to all devices."""

    runs: int
    wrong: int = 0
    """The number of runs that differ by more than rounding."""
    rounded: int = 0
    """The number of runs that differ only by rounding."""
    tensor: str | None = None
    """The first tensor that differs, in a wrong run if there is one."""

    @classmethod
    def of(cls, mismatches: Sequence[FirstMismatch | None]) -> Self:
        """Counts the first mismatch of each run. None stands for a run that matches."""
        found = [mismatch for mismatch in mismatches if mismatch and mismatch.severity != Severity.NOISE]
        wrong = [mismatch for mismatch in found if not mismatch.severity.is_small]
        first = next((mismatch.tensor for mismatch in (*wrong, *found)), None)
        return cls(len(mismatches), len(wrong), len(found) - len(wrong), first)

    @property
    def agrees(self) -> bool:
        return 2 * self.wrong < self.runs


@dataclass(frozen=True, kw_only=True)
class Vote:
    """The vote on one piece of work, among devices of one kind."""

    ranks: list[int]
    differing: Mapping[int, MismatchCounts] = field(default_factory=dict)
    """The ranks that differ from the majority's result or, with no majority, from the most common one."""
    has_majority: bool = True
    is_uncomparable: bool = False
    """Whether most devices repeat the work so badly that a fault would not show."""


def count_votes(counts: Mapping[int, Sequence[MismatchCounts]], candidates: Set[int]) -> Vote:
    """Votes on which broadcast run is right. `counts` has a row for each rank and a column for each such run.

    `candidates` are the ranks under suspicion. All others are references.
    """
    references = counts.keys() - candidates

    def support(column: Mapping[int, MismatchCounts]) -> tuple[bool, int, int]:
        agreeing = {rank for rank, own in column.items() if own.agrees}
        # However many the candidates are, they do not outvote all the devices that they are tested against.
        wins = is_majority(len(agreeing), len(column)) and not (
            references and references.isdisjoint(agreeing)
        )
        return wins, len(agreeing), -sum(own.wrong + own.rounded for own in column.values())

    columns = [dict(zip(counts, column, strict=True)) for column in zip(*counts.values(), strict=True)]
    best = max(columns, key=support)
    differing = {rank: own for rank, own in best.items() if own.wrong or own.rounded}
    return Vote(ranks=list(counts), differing=differing, has_majority=support(best)[0])


@dataclass(frozen=True, kw_only=True)
class Decision:
    attributions: list[Attribution]
    rounding: dict[int, str]
    """The healthy ranks that round in their own way, each with the first tensor that shows it."""
    ignored_tests: list[str]
    """The known-answer tests that most devices of a kind fail, which thus do not hold for its kernels."""

    def with_verdict(self, verdict: Verdict) -> list[Attribution]:
        return [attribution for attribution in self.attributions if attribution.verdict is verdict]


def decide(check: str, votes: Sequence[Vote], failures: Failures) -> Decision:
    """Names the devices that are at fault, separately for each kind of device."""
    attributions: list[Attribution] = []
    ignored_tests: list[str] = []
    rounding: dict[int, str] = {}
    for ranks in dict.fromkeys(tuple(vote.ranks) for vote in votes):
        kind_votes = [vote for vote in votes if tuple(vote.ranks) == ranks]
        failing = Counter(test for rank in ranks for test in failures[rank])
        ignored = {test for test, devices in failing.items() if is_majority(devices, len(ranks))}
        counted = {
            rank: {test: wrong for test, wrong in failures[rank].items() if test not in ignored}
            for rank in ranks
        }
        # A device that passes a test that most others fail may have been outvoted by faulty ones.
        verified = {rank for rank in ranks if ignored and not failures[rank]}
        attributions += _attribute_kind(check, ranks, kind_votes, counted, verified)
        ignored_tests += sorted(ignored)
        for vote in reversed(kind_votes):
            rounding |= {rank: str(own.tensor) for rank, own in vote.differing.items() if not own.wrong}
    named = {rank for attribution in attributions for rank in attribution.ranks}
    return Decision(
        attributions=attributions,
        rounding={rank: tensor for rank, tensor in sorted(rounding.items()) if rank not in named},
        ignored_tests=list(dict.fromkeys(ignored_tests)),
    )


def _attribute_kind(
    check: str, ranks: Sequence[int], votes: Sequence[Vote], failures: Failures, verified: Set[int]
) -> list[Attribution]:
    """Returns the attributions among the devices of one kind. No rank in `verified` is named."""

    def inconclusive(reason: str, tensor: str | None) -> Attribution:
        return Attribution(
            verdict=Verdict.INCONCLUSIVE,
            check=check,
            reason=reason,
            ranks=(*ranks,),
            tensor=tensor,
            proposed_action=Action.STOP,
        )

    attributions = [found for rank in ranks if (found := _attribute_rank(check, rank, votes, failures[rank]))]
    if is_majority(len(attributions), len(ranks)):
        reason = f"{len(attributions)} of {len(ranks)} devices gave wrong results, too many for hardware."
        return [inconclusive(reason, attributions[0].tensor)]
    if doubted := [attribution for attribution in attributions if attribution.ranks[0] in verified]:
        reason = "Results differ, and the majority fails a known-answer test."
        return [inconclusive(reason, doubted[0].tensor)]
    split = [own for vote in votes if not vote.has_majority for own in vote.differing.values()]
    if split and not any(attribution.verdict is Verdict.HARDWARE for attribution in attributions):
        reason = "The same work gives different results, and no majority agrees."
        attributions.append(inconclusive(reason, max(split, key=lambda own: own.wrong).tensor))
    return attributions


def _attribute_rank(
    check: str, rank: int, votes: Sequence[Vote], failures: Mapping[str, int]
) -> Attribution | None:
    """Returns `hardware` for a rank that made several mistakes, `transient` for one, and None for none."""
    differing = [vote for vote in votes if rank in vote.differing]
    outvoted = [
        vote.differing[rank] for vote in differing if vote.has_majority and vote.differing[rank].wrong
    ]
    wrong = sum(own.wrong for own in outvoted)
    mistakes = wrong + sum(failures.values())
    if not mistakes:
        return None
    reasons = []
    if outvoted:
        reasons.append(f"Rank {rank} was outvoted on {wrong} of {sum(own.runs for own in outvoted)} runs.")
    reasons += [f"Rank {rank} gave {n} wrong answer(s) in {test}." for test, n in failures.items()]
    seen = outvoted or [vote.differing[rank] for vote in differing]
    return Attribution(
        verdict=Verdict.HARDWARE if mistakes > 1 else Verdict.TRANSIENT,
        check=check,
        reason=" ".join(reasons),
        ranks=(rank,),
        tensor=seen[0].tensor if seen else None,
        proposed_action=Action.STOP if mistakes > 1 else Action.NONE,
    )
