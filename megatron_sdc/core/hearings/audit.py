"""Each rank's audited work, redone by its own team and by its peers'. The readings go back to the origin."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.trace import Comparison, TensorTrace
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.replay_vote import ReplayVote, RunDiffs, without_echoes
from megatron_sdc.verdict.suspects import Severity
from megatron_sdc.verdict.types import Attribution
from megatron_sdc.verdict.votes import reached_by_most

REPEATS = 2
# Enough for a kernel that fails to repeat on one call in twenty to do so on most devices.
REPEATS_FOR_RARE_NOISE = 48


class AuditHearing:
    def __init__(self, audit: Audit, attempt: Attempt) -> None:
        self._audit = audit
        self._attempt = attempt
        self._world = audit.peers.world
        self._runs = [(0, audit.original and audit.original.on_host())]
        for offset in (0, *audit.ring.offsets):
            buffer = audit.send(offset, recording=True, readings=False)
            replays = [
                audit.replay(attempt, buffer, audit.new_tracer(attempt, sketch_all=True))
                for _ in range(REPEATS)
            ]
            replays += [audit.replayed] * (offset == audit.offset) + [audit.self_replayed] * (offset == 0)
            self._runs += [(offset, readings) for readings in self._sent_back(offset, replays)]
        self._pairs: dict[tuple[int, int], Comparison] = {}
        for (i, (near, one)), (j, (far, other)) in itertools.combinations(enumerate(self._runs), 2):
            if one and other:
                self._pairs[i, j] = audit.comparison(one, other, (near, far))
        self.testify()

    def testify(self) -> None:
        """Compare the runs under the tolerances as they are now, and tell all ranks."""
        audit = self._audit
        prefix = f"{audit.subject}." if audit.subject else ""
        found = {pair: comparison.mismatch(prefix) for pair, comparison in self._pairs.items()}
        original = self._runs[0][1]
        offsets = [offset if readings else None for offset, readings in self._runs]
        own = {
            "testimony": RunDiffs(offsets, {pair: d for pair, d in found.items() if d}).as_json(),
            "has_passed": audit.subject in audit.last_passes,
            "first_tap": original.points[0].name if original and original.points else None,
        }
        said = self._world.gather(own)
        diffs_by_rank: Mapping[int, RunDiffs] = {
            rank: RunDiffs.from_json(s["testimony"]) for rank, s in said.items()
        }
        self.has_passed = all(said[rank]["has_passed"] for rank, t in diffs_by_rank.items() if t.mismatches)
        """Whether the disputed work has ever passed this audit."""
        if audit.job.layers_span_replicas:
            diffs_by_rank = without_echoes(diffs_by_rank, audit.noise.is_routers_backward)
        self._cases = [ReplayVote(replica_ring, diffs_by_rank) for replica_ring in audit.ring.replica_rings]
        self.first_points = {s["first_tap"] for s in said.values()}

    def attributions(self) -> list[Attribution]:
        name = self._audit.name
        return [
            attribution
            for case in self._cases
            for attribution in judge.judge_replays(name, case.trials, case.suspects)
        ]

    def look_for_rare_noise(self, non_finite: Set[int]) -> None:
        """If a device has failed to repeat itself by what may be rounding, see whether the others do too.

        It cannot be rounding on the ranks whose pass was not finite.
        """
        unsteady = (pair for case in self._cases for pair in case.unsteady(counting_originals=True).items())
        if all(found.size == Severity.LARGE or rank in non_finite for rank, found in unsteady):
            return
        audit, reference = self._audit, self._runs[1][1]
        buffer = audit.send(0, recording=True, readings=False)
        for run in range(len(self._runs), len(self._runs) + REPEATS_FOR_RARE_NOISE):
            points = audit.new_tracer(self._attempt, sketch_all=True, reference=reference)
            readings = audit.replay(self._attempt, buffer, points)
            if (
                reference
                and readings
                and (pair := audit.comparison(reference, readings.on_host(), (0, 0))).distances()
            ):
                self._pairs[1, run] = pair
        self.testify()

    def noisy_points(self, *, counting_originals: bool) -> list[str]:
        """For each circle, the first tap on which most devices disagree with themselves, now or earlier."""
        remembered, points = self._audit.noise.unsteady, []
        for case in self._cases:
            unsteady = case.unsteady(counting_originals=counting_originals)
            index = reached_by_most([-found.index for found in unsteady.values()], len(case.ranks))
            candidates = [found.point for found in unsteady.values() if -found.index == index]
            rounding = {
                rank: found.point for rank, found in unsteady.items() if found.size == Severity.ROUNDING
            }
            for rank, point in rounding.items():
                remembered[point].add(rank)
            for point in dict.fromkeys(rounding.values()):
                if 2 * len(remembered[point] & case.ranks) > len(case.ranks):
                    candidates.append(point)
            points += candidates[:1]
        return list(dict.fromkeys(points))

    def usual_distances(self) -> dict[str, float]:
        """For each tap, how far most devices' runs of their own work are from each other."""
        is_own = [offset == 0 for offset, _ in self._runs] + [True] * REPEATS_FOR_RARE_NOISE
        said = self._world.gather(
            _widest([c for (i, j), c in self._pairs.items() if is_own[i] and is_own[j]])
        )
        usual: dict[str, float] = {}
        for case in self._cases:
            for point, gaps in _by_point([said[rank] for rank in case.ranks]).items():
                usual[point] = max(usual.get(point, 0), reached_by_most(gaps, len(case.ranks)) or 0)
        return usual

    def widest_distances(self) -> dict[str, float]:
        """For each tap, how far any two runs are from each other."""
        said = self._world.gather(_widest(list(self._pairs.values())))
        return {point: max(gaps) for point, gaps in _by_point(list(said.values())).items()}

    def _sent_back(self, offset: int, replays: Sequence[TensorTrace | None]) -> list[TensorTrace | None]:
        audit = self._audit
        if offset:
            buffer = None
            with audit.failing_softly():
                buffer = pack([readings and readings.as_tree() for readings in replays], audit.job.device)
            buffer = audit.ring.send_recv(buffer, -offset, channel=f"{audit.name} hearing")
            replays = [
                tree and TensorTrace.from_tree(tree) for tree in ([] if buffer is None else unpack(buffer))
            ]
        return [audit.faithful(readings and readings.on_host(), audit.original) for readings in replays]


def _by_point(distances: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    gaps = defaultdict(list)
    for point, gap in itertools.chain.from_iterable(row.items() for row in distances):
        gaps[point].append(gap)
    return gaps


def _widest(comparisons: Sequence[Comparison]) -> dict[str, float]:
    return {point: max(gaps) for point, gaps in _by_point([pair.distances() for pair in comparisons]).items()}
