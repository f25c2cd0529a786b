"""From what each rank saw of its own work's runs, to trials that teams can be voted on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import astuple, dataclass
from typing import Any

from megatron_sdc.verdict.suspects import FirstMismatch, Severity, Suspects, earliest, trace
from megatron_sdc.verdict.votes import ReplayResult

type Team = Sequence[int]


@dataclass(frozen=True)
class RunDiffs:
    """One rank's comparison of all runs of its own work. Run 0 is the original."""

    offsets: Sequence[int | None]
    """For each run, how far ahead in the ring it ran; None if it failed."""
    mismatches: Mapping[tuple[int, int], FirstMismatch]
    """For each two runs that differ, the earlier first. Runs beyond `offsets` are its own, with no vote."""

    def as_json(self) -> list[Any]:
        """Each departure once, with its pairs of runs: a gather pads every rank's row to the longest."""
        pairs: dict[FirstMismatch, list[tuple[int, int]]] = defaultdict(list)
        for pair, mismatch in self.mismatches.items():
            pairs[mismatch].append(pair)
        return [self.offsets, [(astuple(mismatch), runs) for mismatch, runs in pairs.items()]]

    @staticmethod
    def from_json(row: Sequence[Any]) -> "RunDiffs":
        found = [(FirstMismatch(*fields), runs) for fields, runs in row[1]]
        return RunDiffs(row[0], {(i, j): mismatch for mismatch, runs in found for i, j in runs})


def without_echoes(
    diffs_by_rank: Mapping[int, RunDiffs], may_be_echo: Callable[[str], bool]
) -> Mapping[int, RunDiffs]:
    """Some taps change on all replicas when one is wrong. They count only if nothing else departs."""
    own = {
        rank: RunDiffs(said.offsets, {p: d for p, d in said.mismatches.items() if not may_be_echo(d.point)})
        for rank, said in diffs_by_rank.items()
    }
    return own if any(said.mismatches for said in own.values()) else diffs_by_rank


class ReplayVote:
    """The testimonies of teams that can redo each other's work. In trials, a team goes by its first rank."""

    def __init__(self, mp_groups: Sequence[Team], diffs_by_rank: Mapping[int, RunDiffs]) -> None:
        self._mp_groups = {mp_group[0]: mp_group for mp_group in mp_groups}
        self._diffs_by_rank = diffs_by_rank
        self.ranks = {rank for mp_group in mp_groups for rank in mp_group}
        self.trials: list[ReplayResult] = []
        for position, mp_group in enumerate(mp_groups):
            results: list[list[int]] = []
            differing = {pair for rank in mp_group for pair in diffs_by_rank[rank].mismatches}
            for run, offsets in enumerate(
                zip(*(diffs_by_rank[rank].offsets for rank in mp_group), strict=True)
            ):
                if offsets[0] is not None and None not in offsets:
                    device = mp_groups[(position + offsets[0]) % len(mp_groups)][0]
                    result = _classify(run, results, differing) if differing else 0
                    self.trials.append(
                        ReplayResult(mp_group[0], device, result, is_original=run == 0, run=run)
                    )

    def suspects(self, trial: ReplayResult, others: Sequence[ReplayResult]) -> Suspects:
        """Where `trial` departs from other runs of the same work."""
        origin, mp_group = self._mp_groups[trial.origin], self._mp_groups[trial.device]
        suspect_sets = []
        for other in others:
            if mismatches := self._between(origin, trial.run, other.run):
                suspect_sets.append(
                    trace({mp_group[group_rank]: found for group_rank, found in mismatches.items()}, mp_group)
                )
                if suspect_sets[-1].size != Severity.UNKNOWN:
                    return suspect_sets[-1]
        return (
            suspect_sets[0]
            if suspect_sets
            else Suspects(tuple(mp_group), is_certain=len(mp_group) == 1, size=Severity.UNKNOWN)
        )

    def unsteady(self, *, counting_originals: bool) -> dict[int, FirstMismatch]:
        """The ranks on which two runs of the same work began to differ, each with its first such tap."""
        mp_groups, found = list(self._mp_groups.values()), []
        for position, mp_group in enumerate(mp_groups):
            offsets = dict(enumerate(self._diffs_by_rank[mp_group[0]].offsets))
            for one, other in sorted(
                {pair for rank in mp_group for pair in self._diffs_by_rank[rank].mismatches}
            ):
                offset = offsets.get(one, 0)
                if offset is not None and offset == offsets.get(other, 0) and (one or counting_originals):
                    device = mp_groups[(position + offset) % len(mp_groups)]
                    found += [
                        (device[s], d) for s, d in earliest(self._between(mp_group, one, other)).items()
                    ]
        return dict(
            sorted(found, key=lambda item: (item[1].index, item[1].size == Severity.UNKNOWN), reverse=True)
        )

    def _between(self, mp_group: Team, one: int, other: int) -> dict[int, FirstMismatch]:
        pair = (min(one, other), max(one, other))
        found = (self._diffs_by_rank[rank].mismatches.get(pair) for rank in mp_group)
        return {group_rank: mismatch for group_rank, mismatch in enumerate(found) if mismatch}


def _classify(run: int, results: list[list[int]], differing: Set[tuple[int, int]]) -> int:
    # Within a tolerance, equality is not transitive: a run must agree with all that share its result.
    for result, runs in enumerate(results):
        if not any((earlier, run) in differing for earlier in runs):
            runs.append(run)
            return result
    results.append([run])
    return len(results) - 1
