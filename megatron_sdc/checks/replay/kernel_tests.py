"""Narrows an attribution down to one rank by running the disputed kernels alone, with no collective."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from megatron_sdc.checks.attention_audit import AttentionAudit
from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.follow_up import own_work, record_part
from megatron_sdc.checks.replay.attribution import ReplayRounds, after_trial
from megatron_sdc.checks.replay.audit import Audit
from megatron_sdc.checks.replay.known_answers import INTEGERS, KnownAnswer, known_answer_tests
from megatron_sdc.checks.shard_audit import ShardAudit, linears_in, part_with
from megatron_sdc.interfaces import Attention, Linear
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.verdict import refinement
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.votes import is_majority

# This many rounds catch a linear that is wrong on one call in ten, nine times in ten.
_ROUNDS = 24
_ROUNDS_FOR_ALL_LINEARS = 2


class KernelTests:
    """Runs linears on their real operands across ranks, and linears and attention on known answers.

    All ranks make each call together.
    """

    def __init__(self, shard_audit: ShardAudit) -> None:
        self.shard_audit = shard_audit
        self._model = shard_audit.model
        self._peers = shard_audit.peers
        self._layout = shard_audit.peers.layout

    def refine(
        self, attributions: Sequence[Attribution], attempt: Attempt, audit: Audit | None
    ) -> list[Attribution]:
        """Returns the attributions, with tests run for those that name no rank or may rest on rounding."""
        if not any(map(refinement.needs_kernel_tests, attributions)):
            return list(attributions)
        unnamed = [a for a in attributions if refinement.names_no_rank(a)]
        if unnamed and audit and audit is not self.shard_audit and self._layout.mp_group_size > 1:
            of_shards = self._replay_shards(next(iter(self._parts(unnamed)), ""), attempt, audit)
            attributions = [
                new for a in attributions for new in refinement.refine_by_shard_replay(a, of_shards)
            ]
        unnamed = [a for a in attributions if refinement.names_no_rank(a)]
        if unnamed and self._layout.of_attention and audit and audit.ring is self._peers.replicas:
            layer = next(iter(self._parts(unnamed)), "")
            votes = audit.context.find(AttentionAudit).vote_within(audit, layer, attempt)
            attributions = [
                new for a in attributions for new in refinement.refine_by_shard_replay(a, votes, "Attention")
            ]
        parts = self._parts(filter(refinement.needs_kernel_tests, attributions))
        linears = [linear for part in parts for linear in linears_in(self._model, part).values()]
        attentions = [self._model.attentions[part] for part in parts if part in self._model.attentions]
        failed = self._failing(known_answer_tests(linears, attentions), _ROUNDS, attempt)
        decided = []
        for attribution in attributions:
            if refinement.needs_kernel_tests(attribution):
                decided += refinement.refine_by_known_answers(
                    attribution, failed[self._stage(attribution)], may_name=self._layout.can_name
                )
            else:
                decided.append(attribution)
        return list(dict.fromkeys(decided))

    def refine_whole_step(self, attributions: Sequence[Attribution], attempt: Attempt) -> list[Attribution]:
        """Tests all ranks' linears, if a NaN or a spike is about to stop the job with no rank named."""
        stopping = [
            a for a in attributions if a.proposed_action is Action.STOP and a.verdict is not Verdict.HARDWARE
        ]
        if stopping and (named := self.test_all_linears(stopping[0], attempt)):
            return named
        return list(attributions)

    def test_all_linears(self, attribution: Attribution, attempt: Attempt) -> list[Attribution]:
        """Returns attributions for the ranks that multiply small integers wrongly, in any layer."""
        if self._layout.mp_group_size == 1:
            return []
        failed = self._failing({INTEGERS: self._model.linears.values()}, _ROUNDS_FOR_ALL_LINEARS, attempt)
        ranks = {rank: fault for stage in failed for rank, fault in stage.items()}
        return refinement.refine_by_known_answers(attribution, ranks, may_name=True) if ranks else []

    def _stage(self, attribution: Attribution) -> int:
        return self._layout.stage_and_replica[attribution.parties[0]][0]

    def _parts(self, attributions: Iterable[Attribution]) -> list[str]:
        """Returns the layers of this stage, or its linears outside the layers, that hold those tensors."""
        tensors = [a.tensor or "" for a in attributions if self._stage(a) == self._peers.stage]
        parts = [*self._model.layers, *self._model.linears]
        return list(dict.fromkeys(filter(None, (part_with(self._model, t, parts) for t in tensors))))

    def _replay_shards(self, part: str, attempt: Attempt, audit: Audit) -> list[Attribution]:
        """Records the linears' operands in one more replay, and has the neighbouring ranks vote on them."""
        shards = self.shard_audit
        shards.choose(part)
        record_part(own_work(audit), attempt, shards, shards.recording_operands())
        shards.run_original(attempt, sketch_all=True)
        attributions = after_trial(shards, attempt, ReplayRounds(shards, attempt).run().attributions())
        shards.choose("")
        shards.failure = None
        return attributions

    def _failing(
        self, tests: Mapping[KnownAnswer, Collection[Linear | Attention]], rounds: int, attempt: Attempt
    ) -> list[dict[int, str]]:
        """Returns for each stage what each failing rank does wrong."""
        seeds = [derive_key(attempt.key, number) for number in range(rounds)]
        results = self._peers.world.gather(
            [test.passes(self._model, kernels, seeds) for test, kernels in tests.items()]
        )
        failed: list[dict[int, str]] = [{} for _ in self._layout.stages]
        for stage, faults in enumerate(failed):
            for number, test in enumerate(tests):
                tested = [
                    rank for rank in self._layout.stage_ranks(stage) if results[rank][number] is not None
                ]
                failing = [rank for rank in tested if not results[rank][number]]
                # A test that most ranks fail does not hold for their kernels.
                if not is_majority(len(failing), len(tested)):
                    for rank in failing:
                        faults.setdefault(rank, test.failing)
        return failed
