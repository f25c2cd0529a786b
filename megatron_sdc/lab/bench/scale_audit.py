"""The attribution of a layer audit's finding in a simulated cluster, by the code that a job runs.

Two things are simulated. The transport: a gather is a list of JSON texts. And the arithmetic: a run's result
is just which of its ranks were wrong, and how. A permanent fault also fails the small-integer test.
"""

import copy
import functools
import json
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from megatron_sdc.checks.replay.attribution import REPEATS, ReplayRounds
from megatron_sdc.checks.replay.kernel_tests import KernelTests
from megatron_sdc.checks.replay.known_answers import INTEGERS
from megatron_sdc.comm.ring import Ring
from megatron_sdc.comm.topology import MPGroup
from megatron_sdc.lab.bench.scale_cluster import Cluster, FaultKind
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.suspects import FirstMismatch
from megatron_sdc.verdict.types import Attribution, Incident

_LAYER, _FIRST_POINT = "decoder.layers.17", "self_attention.linear_qkv.output"
_WHERE_IT_STARTS, _AFTER_THE_SUM = "mlp.linear_fc1.output", "mlp.linear_fc2.output"
_NOT_USED: Any = None


class Gathering:
    """Stands in for the world group. `answers` is what the ranks say in the next gather, as JSON."""

    rank = 0

    def __init__(self, answers: Sequence[str] = ()) -> None:
        self.answers = answers
        self.own = ""
        self.most_bytes = 0

    def gather(self, value: Any) -> dict[int, Any]:
        self.own = json.dumps(value)
        size = max(map(len, self.answers), default=0)
        self.most_bytes = max(self.most_bytes, size * len(self.answers))
        return {rank: json.loads(text.ljust(size)) for rank, text in enumerate(self.answers)}


@dataclass(frozen=True)
class _Result:
    """Stands in for one rank's trace of one run. Equal numbers are equal results."""

    of_mp_group: int
    of_rank: int
    points = (SimpleNamespace(name=_FIRST_POINT),)

    def is_finite(self) -> bool:
        return True

    def to_cpu(self) -> "_Result":
        return self


@dataclass(frozen=True)
class _Comparison:
    one: _Result
    other: _Result
    offsets: tuple[int, int]

    def mismatch(self) -> FirstMismatch | None:
        prefix = f"{_LAYER}."
        if self.one.of_rank != self.other.of_rank:
            return FirstMismatch(2, prefix + _WHERE_IT_STARTS, point=_WHERE_IT_STARTS, index=5)
        if self.one.of_mp_group != self.other.of_mp_group:
            return FirstMismatch(3, prefix + _AFTER_THE_SUM, is_shared=True, point=_AFTER_THE_SUM, index=7)
        return None


class _SimulatedRounds(ReplayRounds):
    """One rank's rounds. `results` are those of its work: the original, then the replays by offset."""

    def __init__(self, ring: Any, world: Gathering, results: Sequence[_Result]) -> None:
        self._replays = iter(results[1:])
        audit: Any = SimpleNamespace(
            name="layer_audit",
            has_passed=True,
            model=SimpleNamespace(layers_span_replicas=False),
            peers=SimpleNamespace(world=world),
            tolerances=SimpleNamespace(nondeterministic_ranks={}),
            ring=ring,
            routing_groups=[],
            offset=ring.audit_offsets[0],
            original=results[0],
            replayed=True,
            self_replayed=None,
            send_recording=lambda *_, **__: None,
            new_tracer=lambda *_, **__: None,
            replay=lambda *_, **__: True,
            comparison=_Comparison,
        )
        super().__init__(audit, _NOT_USED)
        self.run()

    def _send_back(self, offset: int, replays: Sequence[Any]) -> list[Any]:
        return [was_run and next(self._replays) for was_run in replays]


class Simulation:
    """One finding in a simulated cluster. Every rank would read the evidence alike, so only rank 0 does."""

    def __init__(
        self, cluster: Cluster, faults: Mapping[int, FaultKind], *, are_alike: bool, seed: int
    ) -> None:
        self._cluster, self._faults, self._are_alike = cluster, faults, are_alike
        self._chance = random.Random(seed)
        self._is_over = False
        """Whether the training work is behind, so that no one-off fault strikes any more."""
        self.world = Gathering()
        self.struck: set[int] = set()
        """The ranks that have given a wrong result."""
        self.seconds = 0.0
        """The time that one rank spends on the gathered evidence."""

    def incidents(self) -> list[Incident]:
        cluster, started = self._cluster, time.process_time()
        rounds = self.replay_rounds(cluster.peers.replicas)
        self._is_over = True
        # Faults that were taken for noise would be attributed to nobody.
        attributions = [] if rounds.noisy_points(include_originals=False) else rounds.attributions()
        audit: Any = SimpleNamespace()
        attributions = _SimulatedKernelTests(self, cluster).refine(attributions, audit, audit)
        retry_policy = RetryPolicy(2, Strikes(cluster.ranks, cluster.nodes))
        retry_policy.decide(attributions)
        incidents = retry_policy.incidents()
        self.seconds += time.process_time() - started
        return incidents

    def replay_rounds(self, ring: Ring) -> ReplayRounds:
        started = time.process_time()
        self.world.answers, own = self._diffs_by_rank(ring)
        # That was the other ranks' time.
        self.seconds -= time.process_time() - started
        return _SimulatedRounds(ring, self.world, own)

    def test_on_integers(self) -> None:
        ranks = range(self._cluster.ranks)
        self.world.answers = [
            json.dumps([self._faults.get(rank) is not FaultKind.PERMANENT]) for rank in ranks
        ]

    def _diffs_by_rank(self, ring: Ring) -> tuple[list[str], Sequence[_Result]]:
        alone = SimpleNamespace(offsets=ring.offsets, audit_offsets=ring.audit_offsets, replica_rings=())

        @functools.cache
        def run_diffs(of_mp_group: tuple[int, ...], of_rank: tuple[int, ...]) -> str:
            _SimulatedRounds(alone, world := Gathering(), list(map(_Result, of_mp_group, of_rank)))
            return world.own

        replays = [offset for offset in (0, *ring.offsets) for _ in range(REPEATS)]
        offsets = sorted([0, *replays, ring.audit_offsets[0]], key=[0, *ring.offsets].index)
        healthy, place = (0,) * len(offsets), copy.copy(ring)
        answers = [run_diffs(healthy, healthy)] * self._cluster.ranks
        for replica_ring in ring.replica_rings:
            for position, mp_group in enumerate(replica_ring):
                place.replica_ring, place.position = replica_ring, position
                mp_groups = [place.mp_group_at(offset) for offset in offsets]
                if any(rank in self._faults for other in set(mp_groups) for rank in other):
                    runs = [self._run(other, is_original=not run) for run, other in enumerate(mp_groups)]
                    for rank, own in zip(mp_group, zip(*runs, strict=True), strict=True):
                        answers[rank] = run_diffs(_numbered(runs), _numbered(own))
        # The gather ignores what rank 0 says now: its diffs are among the others'.
        return answers, list(map(_Result, healthy, healthy))

    def _run(self, mp_group: MPGroup, *, is_original: bool) -> tuple[int, ...]:
        """Returns each rank's result, where 0 is the right one."""
        wrong = {rank for rank in mp_group if self._is_wrong(self._faults.get(rank), is_original)}
        self.struck |= wrong
        errors = {rank: 1 if self._are_alike else 1 + rank for rank in wrong}
        return tuple(errors.get(rank, 0) for rank in mp_group)

    def _is_wrong(self, fault: FaultKind | None, is_original: bool) -> bool:
        if fault is FaultKind.INTERMITTENT:
            return self._chance.random() < 0.5
        return fault is FaultKind.PERMANENT or (
            fault is FaultKind.ONE_OFF and is_original and not self._is_over
        )


def _numbered(values: Sequence[object]) -> tuple[int, ...]:
    return tuple(map(values.index, values))


class _SimulatedKernelTests(KernelTests):
    def __init__(self, simulation: Simulation, cluster: Cluster) -> None:
        self._simulation, self._ring = simulation, cluster.peers.shards
        peers = SimpleNamespace(layout=cluster.layout, stage=0, world=simulation.world)
        shard: Any = SimpleNamespace(model=SimpleNamespace(layers={}, linears={}, parameters={}), peers=peers)
        super().__init__(shard)

    def _replay_shards(self, *_: Any) -> list[Attribution]:
        return self._simulation.replay_rounds(self._ring).attributions()

    def _failing(self, *_: Any) -> list[dict[int, str]]:
        self._simulation.test_on_integers()
        return super()._failing({INTEGERS: []}, 0, _NOT_USED)
