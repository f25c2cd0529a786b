"""Every replica's weights against the majority's."""

import itertools
from dataclasses import replace

from megatron_sdc.checks.base import Inspection
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.comm.group import Group
from megatron_sdc.core.hearings import gather_by_group
from megatron_sdc.interfaces import ReplicatedWeights
from megatron_sdc.kernels.fingerprint import derive_key, fingerprints
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.types import Attribution


class _Copies:
    """One set of weights, on the ranks that must hold it alike."""

    def __init__(self, check: WeightsCheck, weights: ReplicatedWeights, key: int) -> None:
        self._weights = weights
        self.group = Group(weights.group, check.job.device)
        own = fingerprints(list(weights.tensors.values()), key)
        self.holder = judge.majority_holder(self.group.gather(derive_key(*own.tolist())))
        reference = own.clone()
        self.group.copy_from(self.group.ranks[0] if self.holder is None else self.holder, reference)
        differs = zip(weights.tensors, (own != reference).tolist(), strict=True)
        self.differing = [name for name, is_different in differs if is_different]
        anywhere = self.group.maximum((own != reference).long()).tolist()
        self._damaged = sorted(itertools.compress(weights.tensors, anywhere))
        self.outlives_update = any(map(check.job.outlives_update, self._damaged))

    def repair(self) -> None:
        assert self.holder is not None
        tensors = [self._weights.tensors[name] for name in self._damaged]
        tensors += [tensor for name in self._damaged for tensor in self._weights.derived(name)]
        if self.outlives_update:
            # What moved a master may sit in the moments, from where it would move the master again.
            tensors += self._weights.optimizer_state()
        for tensor in tensors:
            self.group.copy_from(self.holder, tensor)


class WeightComparison:
    def __init__(self, check: WeightsCheck, attempt: Inspection) -> None:
        self.check = check
        sets = [weights for weights in check.job.weights() if weights.tensors and weights.group.size() > 1]
        self._copies = [_Copies(check, weights, attempt.key) for weights in sets]
        damage = [
            (c.group.ranks, c.differing and (c.holder is not None, c.differing[0], c.outlives_update))
            for c in self._copies
        ]
        self._firsts: dict[tuple[tuple[int, ...], bool], dict[int, str]] = {}
        self.outlives_update = False
        for group, findings in gather_by_group(check.peers.world, damage):
            firsts: dict[bool, dict[int, str]] = {}
            for rank, (is_agreed, name, outlives_update) in findings:
                firsts.setdefault(is_agreed, {}).setdefault(rank, name)
                self.outlives_update |= outlives_update
            self._firsts |= {(group, is_agreed): names for is_agreed, names in firsts.items()}

    def attributions(self, first_step: int) -> list[Attribution]:
        last_pass = self.check.last_pass("")
        # Damage that no update overwrites may have fed every step since the last comparison.
        suspect_from = (last_pass + 1 if last_pass else first_step) if self.outlives_update else None
        return [
            replace(attribution, last_pass=last_pass or first_step, suspect_from=suspect_from)
            for (group, is_agreed), firsts in self._firsts.items()
            for attribution in judge.judge_weights(self.check.name, firsts, group, is_agreed)
        ]

    def repair(self) -> None:
        for copies in self._copies:
            copies.repair()
