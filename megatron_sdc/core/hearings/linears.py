"""The cross-examination inside a team: the disputed kernels, run alone, on real operands and known ones."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.known_answers import INTEGERS, KnownAnswer, tests_of
from megatron_sdc.checks.shard_audit import ShardAudit, linears_in
from megatron_sdc.core.hearings.audit import AuditHearing
from megatron_sdc.interfaces import Attention, Linear
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.verdict import appeal
from megatron_sdc.verdict.types import Action, Attribution, Verdict

# Enough to catch a linear that is wrong on one call in ten, nine times in ten.
_ROUNDS = 24
_ROUNDS_FOR_ALL_LINEARS = 2


class LinearHearings:
    def __init__(self, shard: ShardAudit) -> None:
        self._shard = shard
        self._job, self._peers = shard.job, shard.peers
        self._layout = shard.peers.layout

    def on_appeal(
        self, attributions: Sequence[Attribution], attempt: Attempt, audit: Audit | None
    ) -> list[Attribution]:
        """For rulings that name no rank, or rest on a difference that may be rounding."""
        if not any(map(appeal.is_open, attributions)):
            return list(attributions)
        unnamed = [attribution for attribution in attributions if appeal.names_no_rank(attribution)]
        if unnamed and audit and audit is not self._shard and self._layout.mp_group_size > 1:
            of_shards = self._replay_shards([*self._parts(unnamed), ""][0], attempt, audit)
            attributions = [
                new
                for attribution in attributions
                for new in appeal.after_shard_replay(attribution, of_shards)
            ]
        parts = self._parts(filter(appeal.is_open, attributions))
        linears = [linear for part in parts for linear in linears_in(self._job, part).values()]
        attentions = [self._job.attentions[part] for part in parts if part in self._job.attentions]
        failed = self._failing(tests_of(linears, attentions), _ROUNDS, attempt)
        # With two replicas of single ranks no second kind of proof is to be had, so no node is drained.
        may_name = self._layout.mp_group_size > 1 or self._layout.replicas > 2
        decided = []
        for attribution in attributions:
            if appeal.is_open(attribution):
                decided += appeal.after_known_answers(
                    attribution, failed[self._stage(attribution)], may_name=may_name
                )
            else:
                decided.append(attribution)
        return list(dict.fromkeys(decided))

    def for_whole_step(self, attributions: Sequence[Attribution], attempt: Attempt) -> list[Attribution]:
        """With too few replicas for a vote, a team's NaN or spike may still be one rank's."""
        stopping = [
            r for r in attributions if r.proposed_action is Action.STOP and r.verdict is not Verdict.HARDWARE
        ]
        return (stopping and self.convicted_by_integers(stopping[0], attempt)) or list(attributions)

    def convicted_by_integers(self, attribution: Attribution, attempt: Attempt) -> list[Attribution]:
        """For a fault whose layer is not known."""
        if self._layout.mp_group_size == 1:
            return []
        failed = self._failing({INTEGERS: self._job.linears.values()}, _ROUNDS_FOR_ALL_LINEARS, attempt)
        ranks = {rank: fault for stage in failed for rank, fault in stage.items()}
        return appeal.after_known_answers(attribution, ranks, may_name=True) if ranks else []

    def _stage(self, attribution: Attribution) -> int:
        return self._layout.places[attribution.parties[0]][0]

    def _parts(self, attributions: Iterable[Attribution]) -> list[str]:
        """The layers of this stage, or its linears outside the layers, in which the rulings' tensors are."""
        tensors = [
            attribution.tensor or ""
            for attribution in attributions
            if self._stage(attribution) == self._peers.stage
        ]
        return list(dict.fromkeys(filter(None, map(self._part_of, tensors))))

    def _part_of(self, tensor: str) -> str | None:
        job = self._job
        # A tied head's weight gradient goes by the embedding's name.
        weight = job.parameters.get(tensor.removesuffix(".grad"))
        tied = (name for name, linear in job.linears.items() if linear.weight is weight)
        named = (name for name in (*job.layers, *job.linears) if tensor.startswith(f"{name}."))
        return next(itertools.chain(named, tied), None)

    def _replay_shards(self, part: str, attempt: Attempt, audit: Audit) -> list[Attribution]:
        shard = self._shard
        shard.choose(part)
        with shard.recording_operands():
            audit.replay(attempt, audit.send(0, recording=True, readings=False))
        shard.run_original(attempt, sketch_all=True)
        attributions = AuditHearing(shard, attempt).attributions()
        shard.choose("")
        shard.failure = None
        return attributions

    def _failing(
        self, tests: Mapping[KnownAnswer, Collection[Linear | Attention]], rounds: int, attempt: Attempt
    ) -> list[dict[int, str]]:
        """By stage, what each rank does wrong. A test that most fail does not hold for their kernels."""
        seeds = [derive_key(attempt.key, number) for number in range(rounds)]
        own = [test.passes(self._job, kernels, seeds) for test, kernels in tests.items()]
        results = self._peers.world.gather(own)
        failed: list[dict[int, str]] = [{} for _ in self._layout.stages]
        for stage, faults in enumerate(failed):
            for number, test in enumerate(tests):
                tested = [
                    rank for rank in self._layout.stage_ranks(stage) if results[rank][number] is not None
                ]
                failing = [rank for rank in tested if not results[rank][number]]
                for rank in failing if 2 * len(failing) <= len(tested) else ():
                    faults.setdefault(rank, test.failing)
        return failed
