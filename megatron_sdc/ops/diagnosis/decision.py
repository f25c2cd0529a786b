"""From comparisons and known answers to rulings. Pure Python."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Self

from megatron_sdc.verdict.suspects import FirstMismatch, Severity
from megatron_sdc.verdict.types import Action, Attribution, Verdict


@dataclass(frozen=True)
class Record:
    """How one device's runs compare with one run that was shown to all."""

    runs: int
    wrong: int = 0
    rounded: int = 0
    tensor: str | None = None

    @classmethod
    def of(cls, mismatches: Sequence[FirstMismatch | None]) -> Self:
        found = [mismatch for mismatch in mismatches if mismatch and mismatch.size != Severity.NOISE]
        wrong = [mismatch for mismatch in found if not mismatch.size.is_small]
        first = next((mismatch.tensor for mismatch in (*wrong, *found)), None)
        return cls(len(mismatches), len(wrong), len(found) - len(wrong), first)

    @property
    def agrees(self) -> bool:
        return 2 * self.wrong < self.runs


@dataclass(frozen=True, kw_only=True)
class Tally:
    """The vote on one piece of work, among devices of one kind."""

    ranks: list[int]
    departing: Mapping[int, Record] = field(default_factory=dict)
    """From the majority's result, or if there is none, from the most common one."""
    has_majority: bool = True
    is_blurred: bool = False
    """Most devices repeat the work so badly that a fault would not show."""


def tally(records: Mapping[int, Sequence[Record]], suspects: Set[int]) -> Tally:
    """`records` has a row for each device, and a column for each run that was shown."""
    references = records.keys() - suspects

    def standing(column: Mapping[int, Record]) -> tuple[bool, int, int]:
        agreeing = {rank for rank, record in column.items() if record.agrees}
        # However many the suspects are, they do not outvote all the devices that they are tested against.
        wins = 2 * len(agreeing) > len(column) and not (references and references.isdisjoint(agreeing))
        return wins, len(agreeing), -sum(record.wrong + record.rounded for record in column.values())

    columns = [dict(zip(records, column, strict=True)) for column in zip(*records.values(), strict=True)]
    best = max(columns, key=standing)
    departing = {rank: record for rank, record in best.items() if record.wrong or record.rounded}
    return Tally(ranks=list(records), departing=departing, has_majority=standing(best)[0])


@dataclass(frozen=True, kw_only=True)
class Decision:
    attributions: list[Attribution]
    rounding: dict[int, str]
    """Healthy devices that round in their own way, each with the first such tensor."""
    unheeded: list[str]
    """Known-answer tests that most devices of a kind fail, and that therefore do not hold for its kernels."""

    def under(self, verdict: Verdict) -> list[Attribution]:
        return [attribution for attribution in self.attributions if attribution.verdict is verdict]


def decide(check: str, tallies: Sequence[Tally], failures: Mapping[int, Mapping[str, int]]) -> Decision:
    """`failures` counts each rank's wrong answers, by known-answer test."""
    attributions, unheeded = [], []
    rounding: dict[int, str] = {}
    for ranks in dict.fromkeys(tuple(found.ranks) for found in tallies):
        own = [found for found in tallies if tuple(found.ranks) == ranks]
        failing = Counter(test for rank in ranks for test in failures[rank])
        common = {test for test, devices in failing.items() if 2 * devices > len(ranks)}
        heeded = {rank: {t: n for t, n in failures[rank].items() if t not in common} for rank in ranks}
        # A device that alone knows the right answer may have been outvoted by faulty ones.
        vouched = {rank for rank in ranks if common and not failures[rank]}
        attributions += _rule_on_kind(check, ranks, own, heeded, vouched)
        unheeded += sorted(common)
        for found in reversed(own):
            rounding |= {rank: str(r.tensor) for rank, r in found.departing.items() if not r.wrong}
    named = {rank for attribution in attributions for rank in attribution.ranks}
    rounding = {rank: tensor for rank, tensor in sorted(rounding.items()) if rank not in named}
    return Decision(attributions=attributions, rounding=rounding, unheeded=list(dict.fromkeys(unheeded)))


def _rule_on_kind(
    check: str,
    ranks: Sequence[int],
    tallies: Sequence[Tally],
    failures: Mapping[int, Mapping[str, int]],
    vouched: Set[int],
) -> list[Attribution]:
    def unsettled(reason: str, tensor: str | None) -> Attribution:
        verdict, stop = Verdict.INCONCLUSIVE, Action.STOP
        return Attribution(
            verdict=verdict, check=check, reason=reason, ranks=(*ranks,), tensor=tensor, proposed_action=stop
        )

    attributions, voted = [], [found for found in tallies if found.has_majority]
    for rank in ranks:
        lost = [record for found in voted if (record := found.departing.get(rank)) and record.wrong]
        wrong, runs = sum(record.wrong for record in lost), sum(record.runs for record in lost)
        reasons = [f"Rank {rank} was outvoted on {wrong} of {runs} runs."] * bool(wrong)
        reasons += [f"Rank {rank} gave {n} wrong answer(s) in {test}." for test, n in failures[rank].items()]
        if mistakes := wrong + sum(failures[rank].values()):
            seen = [*lost, *(found.departing[rank] for found in tallies if rank in found.departing)]
            attributions.append(
                Attribution(
                    verdict=Verdict.HARDWARE if mistakes > 1 else Verdict.TRANSIENT,
                    check=check,
                    reason=" ".join(reasons),
                    ranks=(rank,),
                    tensor=seen[0].tensor if seen else None,
                    proposed_action=Action.STOP if mistakes > 1 else Action.NONE,
                )
            )
    if 2 * len(attributions) > len(ranks):
        reason = f"{len(attributions)} of {len(ranks)} devices gave wrong results, too many for hardware."
        return [unsettled(reason, attributions[0].tensor)]
    if doubted := [attribution for attribution in attributions if attribution.ranks[0] in vouched]:
        return [unsettled("Results differ, and the majority fails a known-answer test.", doubted[0].tensor)]
    split = [record for found in tallies if not found.has_majority for record in found.departing.values()]
    if split and not any(attribution.verdict is Verdict.HARDWARE for attribution in attributions):
        tensor = max(split, key=lambda record: record.wrong).tensor
        attributions.append(
            unsettled("The same work gives different results, and no majority agrees.", tensor)
        )
    return attributions
