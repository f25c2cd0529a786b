"""Prepares the vote on an audit's replays, from each rank's comparison of the runs of its own work.

After an audit's finding, every model-parallel group's work is replayed by the group itself and by its peers,
and the traces go back to the rank that did the original. Each rank compares them pair by pair (`RunDiffs`),
and all ranks gather these comparisons. `ReplayVote` merges them into one result for each run of each group.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import astuple, dataclass
from typing import Any

from megatron_sdc.verdict.suspects import (
    FirstMismatch,
    Severity,
    Suspects,
    earliest_mismatches,
    suspects_in_mp_group,
)
from megatron_sdc.verdict.votes import ReplayResult

type RunPair = tuple[int, int]
"""The numbers of two runs of the same work, the lower one first. Run 0 is the original."""


@dataclass(frozen=True)
class RunDiffs:
    """One rank's comparison of all runs of its own work."""

    offsets: Sequence[int | None]
    """For each run, how far ahead in the replica ring it ran, or None if it failed to run."""
    mismatches: Mapping[RunPair, FirstMismatch]
    """The first mismatch of each pair of runs that differ.

    Runs beyond the end of `offsets` are extra repeats on the rank itself. They have no vote.
    """
    non_finite: Sequence[int] = ()
    """The runs that are known to hold a NaN or Inf."""

    def as_json(self) -> list[Any]:
        """Returns a JSON value that holds each mismatch once, since a gather pads all rows to the longest."""
        pairs_by_mismatch: dict[FirstMismatch, list[RunPair]] = defaultdict(list)
        for pair, mismatch in self.mismatches.items():
            pairs_by_mismatch[mismatch].append(pair)
        entries = [(astuple(mismatch), pairs) for mismatch, pairs in pairs_by_mismatch.items()]
        return [self.offsets, entries, self.non_finite]

    @staticmethod
    def from_json(row: Sequence[Any]) -> "RunDiffs":
        offsets, entries, non_finite = row
        mismatches = {}
        for fields, pairs in entries:
            mismatch = FirstMismatch(*fields)
            for one, other in pairs:
                mismatches[one, other] = mismatch
        return RunDiffs(offsets, mismatches, non_finite)


def drop_propagated_mismatches(
    diffs_by_rank: Mapping[int, RunDiffs], may_be_propagated: Callable[[str], bool]
) -> Mapping[int, RunDiffs]:
    """Drops the mismatches that may have propagated from another replica, unless there are no others.

    If a layer holds a collective over all replicas, some trace points change on all of them when one is
    wrong. `may_be_propagated` recognizes those points by name.
    """
    filtered = {}
    for rank, diffs in diffs_by_rank.items():
        own = {pair: found for pair, found in diffs.mismatches.items() if not may_be_propagated(found.point)}
        filtered[rank] = RunDiffs(diffs.offsets, own, diffs.non_finite)
    return filtered if any(diffs.mismatches for diffs in filtered.values()) else diffs_by_rank


class ReplayVote:
    """The input of the vote in one replica ring: the model-parallel groups that can redo each other's work.

    A group votes as one device, identified by its first rank. Two runs of its work agree only if they agree
    on all of its ranks.
    """

    def __init__(self, mp_groups: Sequence[Sequence[int]], diffs_by_rank: Mapping[int, RunDiffs]) -> None:
        self._ring = mp_groups
        self._mp_group_of = {mp_group[0]: mp_group for mp_group in mp_groups}
        self._diffs_by_rank = diffs_by_rank
        self.ranks = {rank for mp_group in mp_groups for rank in mp_group}
        """All ranks of the ring."""
        self.replay_results = [
            result for position in range(len(mp_groups)) for result in self._results_of(position)
        ]
        """One result for each run of each group's work, except for runs that failed or take no side."""

    def suspects(self, result: ReplayResult, others: Sequence[ReplayResult]) -> Suspects:
        """Returns the ranks on which one run began to differ from other runs of the same work.

        It prefers a comparison that shows how large the difference is.
        """
        origin, runner = self._mp_group_of[result.origin], self._mp_group_of[result.device]
        fallback = None
        for other in others:
            mismatches = self._mismatches(origin, result.run, other.run)
            if not mismatches:
                continue
            found = suspects_in_mp_group(
                {runner[group_rank]: first for group_rank, first in mismatches.items()}, runner
            )
            if found.severity != Severity.UNKNOWN:
                return found
            fallback = fallback or found
        return fallback or Suspects(tuple(runner), is_certain=len(runner) == 1, severity=Severity.UNKNOWN)

    def nondeterministic_ranks(self, *, include_originals: bool) -> dict[int, FirstMismatch]:
        """Returns the ranks that disagreed with themselves on the same work, each with its first mismatch.

        The run that was part of training is compared with the replays only if `include_originals` is true.
        """
        found = []
        for position, origin in enumerate(self._ring):
            offsets = dict(enumerate(self._diffs_by_rank[origin[0]].offsets))
            for one, other in sorted(self._differing_pairs(origin)):
                # The extra repeats, which have no entry, ran on the origin.
                offset = offsets.get(one, 0)
                if offset is None or offset != offsets.get(other, 0):
                    continue
                if one == 0 and not include_originals:
                    continue
                runner = self._mp_group_at(position + offset)
                earliest = earliest_mismatches(self._mismatches(origin, one, other))
                found += [(runner[group_rank], mismatch) for group_rank, mismatch in earliest.items()]
        # A rank's last entry wins: that of the earliest trace point, and among those one of known severity.
        found.sort(key=lambda item: (item[1].index, item[1].severity == Severity.UNKNOWN), reverse=True)
        return dict(found)

    def _results_of(self, position: int) -> list[ReplayResult]:
        """Returns the results of all runs of the work of the group at this position in the ring."""
        origin = self._ring[position]
        differing = self._differing_pairs(origin)
        offsets_by_run = [*zip(*(self._diffs_by_rank[rank].offsets for rank in origin), strict=True)]
        # An extra repeat is compared with only one run, so all others would seem to agree with it.
        far_apart = [p for p in differing if p[1] < len(offsets_by_run) and self._is_large(origin, p)]
        non_finite = {run for rank in origin for run in self._diffs_by_rank[rank].non_finite}
        runs_by_label: list[list[int]] = []
        results = []
        for run, offsets in enumerate(offsets_by_run):
            if offsets[0] is None or None in offsets:
                continue
            # A run that agrees with both sides was not compared where they differ, say past a router.
            if any(
                _agrees(run, one, differing) and _agrees(run, other, differing) for one, other in far_apart
            ):
                continue
            runner = self._mp_group_at(position + offsets[0])
            label = _label_run(run, runs_by_label, differing) if differing else 0
            is_finite = run not in non_finite
            results.append(
                ReplayResult(origin[0], runner[0], label, is_original=run == 0, is_finite=is_finite, run=run)
            )
        return results

    def _is_large(self, origin: Sequence[int], pair: RunPair) -> bool:
        earliest = earliest_mismatches(self._mismatches(origin, *pair))
        return any(mismatch.severity == Severity.LARGE for mismatch in earliest.values())

    def _mp_group_at(self, position: int) -> Sequence[int]:
        return self._ring[position % len(self._ring)]

    def _differing_pairs(self, origin: Sequence[int]) -> set[RunPair]:
        return {pair for rank in origin for pair in self._diffs_by_rank[rank].mismatches}

    def _mismatches(self, origin: Sequence[int], one: int, other: int) -> dict[int, FirstMismatch]:
        """Returns the first mismatches between two runs of a group's work, by rank in the group."""
        pair = (min(one, other), max(one, other))
        found = (self._diffs_by_rank[rank].mismatches.get(pair) for rank in origin)
        return {group_rank: mismatch for group_rank, mismatch in enumerate(found) if mismatch}


def _agrees(one: int, other: int, differing: Set[RunPair]) -> bool:
    return (min(one, other), max(one, other)) not in differing


def _label_run(run: int, runs_by_label: list[list[int]], differing: Set[RunPair]) -> int:
    """Files a run under the first label whose runs it agrees with, or a new one, and returns that label."""
    # Within a tolerance, equality is not transitive: a run must agree with all that share its label.
    for label, runs in enumerate(runs_by_label):
        if not any((earlier, run) in differing for earlier in runs):
            runs.append(run)
            return label
    runs_by_label.append([run])
    return len(runs_by_label) - 1
