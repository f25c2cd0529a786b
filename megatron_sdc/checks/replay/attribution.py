"""After an audit's finding, each rank's work is replayed on itself and on its peers, and the results vote.

Every rank runs every round. In each, all ranks pass their work the same distance around the ring and replay
what they receive, so nobody waits for a peer that took another path, and healthy ranks serve as the control
group. The traces go back to the work's origin, which compares them. What it finds is gathered on all ranks,
which reach the same attributions.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.replay.comparison import Comparison
from megatron_sdc.checks.replay.trace import TensorTrace
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.verdict import trial, vote_rules
from megatron_sdc.verdict.replay_vote import ReplayVote, RunDiffs, drop_propagated_mismatches
from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Attribution
from megatron_sdc.verdict.votes import Vote, count_votes, is_majority, reached_by_most

if TYPE_CHECKING:
    from megatron_sdc.checks.replay.audit import Audit

REPEATS = 2
"""How often each device replays each piece of work, which tells a lasting fault from a one-off."""
# This many are enough for a kernel that fails to repeat on one call in twenty to do so on most devices.
_REPEATS_FOR_RARE_NOISE = 48


class ReplayRounds:
    """All the runs of the audited work, and the votes on them. All ranks make each call together."""

    def __init__(self, audit: "Audit", attempt: Attempt, *, is_fresh: bool = False) -> None:
        """With `is_fresh`, the runs that have given the finding are left out."""
        self._audit = audit
        self._is_fresh = is_fresh
        self._attempt = attempt
        self._world = audit.peers.world
        self._runs = [(0, audit.original.to_cpu() if audit.original and not is_fresh else None)]
        """Each run of this rank's work, with the offset of the peer that ran it. The original is first."""
        self._pairs: dict[tuple[int, int], Comparison] = {}
        self._votes: list[ReplayVote] = []
        self.has_passed = False
        """Whether the disputed work has ever passed this audit."""
        self.first_points: set[str | None] = set()
        """The name of the first traced tensor on each rank."""

    def run(self) -> "ReplayRounds":
        """Runs all replays, and gathers how they differ."""
        audit, attempt = self._audit, self._attempt
        for offset in (0, *audit.ring.offsets):
            buffer = audit.send_recording(offset)
            replays = [
                audit.replay(attempt, buffer, audit.new_tracer(attempt, sketch_all=True))
                for _ in range(REPEATS)
            ]
            if offset == audit.offset and not self._is_fresh:
                replays.append(audit.replayed)
            if offset == 0 and not self._is_fresh:
                replays.append(audit.self_replayed)
            self._runs += [(offset, trace) for trace in self._send_back(offset, replays)]
        for (i, (near, one)), (j, (far, other)) in itertools.combinations(enumerate(self._runs), 2):
            if one and other:
                self._pairs[i, j] = audit.comparison(one, other, (near, far))
        self._end_at_routers()
        self.gather_diffs()
        return self

    def gather_diffs(self) -> None:
        """Compares the runs under the tolerances as they are now, and tells all ranks."""
        audit = self._audit
        found = {pair: comparison.mismatch() for pair, comparison in self._pairs.items()}
        original = self._runs[0][1]
        offsets = [offset if trace else None for offset, trace in self._runs]
        non_finite = [run for run, (_, trace) in enumerate(self._runs) if trace and not trace.is_finite()]
        mismatches = {pair: first for pair, first in found.items() if first}
        own = {
            "diffs": RunDiffs(offsets, mismatches, non_finite).as_json(),
            "has_passed": audit.has_passed,
            "first_point": original.points[0].name if original and original.points else None,
        }
        gathered = self._world.gather(own)
        diffs: Mapping[int, RunDiffs] = {
            rank: RunDiffs.from_json(row["diffs"]) for rank, row in gathered.items()
        }
        self.has_passed = all(gathered[rank]["has_passed"] for rank in diffs if diffs[rank].mismatches)
        if audit.model.layers_span_replicas:
            diffs = drop_propagated_mismatches(diffs, audit.tolerances.is_router_gradient)
        self._votes = [ReplayVote(replica_ring, diffs) for replica_ring in audit.ring.replica_rings]
        self.first_points = {row["first_point"] for row in gathered.values()}

    def attributions(self) -> list[Attribution]:
        name = self._audit.name
        return [
            a
            for vote in self._votes
            for a in vote_rules.attribute_replays(name, vote.replay_results, vote.suspects)
        ]

    def vote(self) -> Vote:
        """Returns the right and the wrong runs of all rings."""
        votes = [count_votes(vote.replay_results) for vote in self._votes]
        return Vote([run for v in votes for run in v.right], [run for v in votes for run in v.wrong])

    def look_for_rare_noise(self, non_finite_ranks: Set[int]) -> None:
        """If a device has failed to repeat itself by what may be rounding, sees whether the others do too."""
        found = (
            pair
            for vote in self._votes
            for pair in vote.nondeterministic_ranks(include_originals=True).items()
        )
        if all(first.severity == Severity.LARGE or rank in non_finite_ranks for rank, first in found):
            return
        audit, reference = self._audit, self._runs[1][1]
        buffer = audit.send_recording(0)
        for run in range(len(self._runs), len(self._runs) + _REPEATS_FOR_RARE_NOISE):
            tracer = audit.new_tracer(self._attempt, sketch_all=True, reference=reference)
            trace = audit.replay(self._attempt, buffer, tracer)
            if reference and trace:
                pair = audit.comparison(reference, trace.to_cpu(), (0, 0))
                if pair.distances() or pair.first_differing_router() < math.inf:
                    self._pairs[1, run] = pair
        self._end_at_routers()
        self.gather_diffs()

    def noisy_points(self, *, include_originals: bool) -> list[str]:
        """Returns each ring's first tensor on which most devices disagree with themselves, now or earlier.

        It remembers the ranks that have just done so, for later calls.
        """
        remembered, points = self._audit.tolerances.nondeterministic_ranks, []
        for vote in self._votes:
            firsts = vote.nondeterministic_ranks(include_originals=include_originals)
            index = reached_by_most([-first.index for first in firsts.values()], len(vote.ranks))
            candidates = [first.point for first in firsts.values() if -first.index == index]
            rounding = {
                rank: first.point for rank, first in firsts.items() if first.severity == Severity.ROUNDING
            }
            for rank, point in rounding.items():
                remembered[point].add(rank)
            for point in dict.fromkeys(rounding.values()):
                if is_majority(len(remembered[point] & vote.ranks), len(vote.ranks)):
                    candidates.append(point)
            points += candidates[:1]
        return list(dict.fromkeys(points))

    def has_gross_replay(self) -> bool:
        """Returns whether any device's replays of the same work are further apart than rounding explains."""
        firsts = (vote.nondeterministic_ranks(include_originals=False) for vote in self._votes)
        return any(first.severity == Severity.LARGE for own in firsts for first in own.values())

    def usual_distances(self) -> dict[str, float]:
        """Returns for each tensor how far most devices' runs of their own work are from each other."""
        # The search for rare noise adds runs of a rank's own work beyond the end of the list.
        by_peers = {run for run, (offset, _) in enumerate(self._runs) if offset}
        gathered = self._world.gather(
            _widest([c for pair, c in self._pairs.items() if by_peers.isdisjoint(pair)])
        )
        usual: dict[str, float] = {}
        for vote in self._votes:
            for point, gaps in _by_point([gathered[rank] for rank in vote.ranks]).items():
                usual[point] = max(usual.get(point, 0), reached_by_most(gaps, len(vote.ranks)) or 0)
        return usual

    def widest_distances(self) -> dict[str, float]:
        """Returns for each tensor how far any two runs are from each other, on any rank."""
        # An extra repeat has no vote, so nothing has cleared one that is grossly wrong.
        pairs = [c for (_, run), c in self._pairs.items() if run < len(self._runs) or not _is_gross(c)]
        gathered = self._world.gather(_widest(pairs))
        return {point: max(gaps) for point, gaps in _by_point(list(gathered.values())).items()}

    def _end_at_routers(self) -> None:
        """Ends each comparison at the first router that differs on any rank whose tokens this one meets."""
        if not self._audit.routing_groups:
            return
        routers = {pair: comparison.first_differing_router() for pair, comparison in self._pairs.items()}
        gathered = self._world.gather([[*pair, first] for pair, first in routers.items() if first < math.inf])
        for rank in next(group for group in self._audit.routing_groups if self._world.rank in group):
            for one, other, first in gathered[rank]:
                if (comparison := self._pairs.get((one, other))) and first < comparison.last_router:
                    self._pairs[one, other] = replace(comparison, last_router=first)

    def _send_back(self, offset: int, replays: Sequence[TensorTrace | None]) -> list[TensorTrace | None]:
        """Sends the traces to the rank whose work they are, and returns those of this rank's work."""
        audit = self._audit
        if offset:
            buffer = None
            with audit.failing_softly():
                buffer = pack([trace and trace.as_message() for trace in replays], audit.model.device)
            buffer = audit.ring.send_recv(buffer, -offset, channel=f"{audit.name} traces")
            trees = [] if buffer is None else unpack(buffer)
            replays = [tree and TensorTrace.from_message(tree) for tree in trees]
        return [audit.if_complete(trace and trace.to_cpu(), audit.original) for trace in replays]


def after_trial(audit: "Audit", attempt: Attempt, attributions: Sequence[Attribution]) -> list[Attribution]:
    """Has more rounds run, until the rates tell whether a device is faulty. All ranks call it together."""
    if not (attributions and audit.ring.offsets):
        return list(attributions)
    mp_groups = [mp_group for ring in audit.ring.replica_rings for mp_group in ring]
    attributions = trial.try_suspects(
        attributions,
        step=attempt.step,
        strikes=audit.context.strikes,
        redo=lambda: ReplayRounds(audit, attempt, is_fresh=True).run().vote(),
        device_of=lambda rank: next(mp_group[0] for mp_group in mp_groups if rank in mp_group),
        effort=trial.FOR_AUDITS,
    )
    # These replays are no runs of the audit.
    audit.failure = None
    return attributions


def _is_gross(comparison: Comparison) -> bool:
    return (first := comparison.mismatch()) is not None and first.severity == Severity.LARGE


def _by_point(distances: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    gaps = defaultdict(list)
    for row in distances:
        for point, gap in row.items():
            gaps[point].append(gap)
    return gaps


def _widest(comparisons: Sequence[Comparison]) -> dict[str, float]:
    return {point: max(gaps) for point, gaps in _by_point([pair.distances() for pair in comparisons]).items()}
