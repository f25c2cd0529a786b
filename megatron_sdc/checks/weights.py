"""The `weights` check: all ranks that hold a weight must hold the same bits."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution, Inspection, Planning
from megatron_sdc.checks.costs import READING_OF_WEIGHTS, cost_of_reading
from megatron_sdc.checks.gather import gather_by_group
from megatron_sdc.comm.all_reduce import equality_test_terms
from megatron_sdc.comm.group import Group
from megatron_sdc.interfaces import ModelAdapter, ReplicatedWeights
from megatron_sdc.kernels.fingerprint import derive_key, fingerprint, fingerprints
from megatron_sdc.verdict import state_rules, vote_rules
from megatron_sdc.verdict.types import Attribution, Resolution
from megatron_sdc.workload import Capability, Workload


class WeightsCheck(Check):
    """Compares the fingerprints of all copies of the weights.

    That includes trained buffers, and FP8's scales, transposes and cached casts.
    It runs after the backward pass, because gathered weights are stale until the forward.
    """

    name = "weights"
    purpose = "all copies of each weight are compared, and of each master that is not sharded"
    requires = Capability.REPLICATED_WEIGHTS
    budget_share = 0.1
    host_time = READING_OF_WEIGHTS
    checks_forward_backward = False

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._runs_before_saves = context.config.checks is None or self.name in context.config.checks
        self._compares_tied_weights = True
        self._arrived: list[tuple[Tensor, Tensor]] = []
        """Each bucket of gathered weights, with its fingerprint from before the pass read it."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.weight_bytes, workload)

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        copies = max(planning.replicas, planning.workload.weight_copies)
        return "" if copies > 1 or planning.workload.has_tied_weights else "it needs 2 replicas"

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if not intervals[cls.name]:
            yield "Weights are not compared on a schedule."
        elif intervals[cls.name] > 1:
            yield f"A flip in a 16-bit weight lasts one step; 1 step in {intervals[cls.name]} is checked."

    def is_due(self, step: int, *, is_first: bool, is_after_repair: bool) -> bool:
        return is_after_repair or super().is_due(step, is_first=is_first, is_after_repair=is_after_repair)

    def before_forward(self, attempt: Attempt) -> None:
        if self.context.rollback.fingerprints.are_checked:
            attempt.observers.gathers.append(
                lambda bucket: self._arrived.append((bucket, fingerprint(bucket, attempt.key)))
            )

    def has_changed_since_gather(self, key: int) -> bool | None:
        """Returns whether this rank's gathered weights differ from what arrived, if it has looked."""
        return (
            any(fingerprint(bucket, key) != own for bucket, own in self._arrived) if self._arrived else None
        )

    def release(self) -> None:
        self._arrived = []

    def after_backward(self, attempt: Attempt) -> Contribution:
        return self._contribution(attempt)

    def before_save(self, inspection: Inspection) -> Contribution | None:
        return self._contribution(inspection) if self._runs_before_saves else None

    def attribute(self, attempt: Attempt) -> Resolution:
        """Returns nothing new: `StateVerifier` has attributed this finding, as it does before any other."""
        return Resolution()

    def attribute_tied_weights(self, key: int) -> list[Attribution]:
        """Names the weights whose copies inside one replica differ, and stops comparing such copies."""
        own: list[str] = []
        for group, tensors in self.model.tied_weights() if self._compares_tied_weights else ():
            if group.size() > 1 and tensors:
                values = fingerprints(list(tensors.values()), key)
                # At least one rank of a group that differs sees it.
                differs = torch.ne(Group(group, self.model.device).all_reduce_max(values), values)
                own += itertools.compress(tensors, differs.tolist())
        names = sorted({name for names in self.peers.world.gather(own).values() for name in names})
        # Once some have drifted apart, the gradients of the others differ too.
        self._compares_tied_weights &= not names
        return state_rules.attribute_tied_weight_drift(self.name, names)

    def switch_off(self, step: int, why: str) -> None:
        self._runs_before_saves = False
        super().switch_off(step, why)

    def replicated(self, inspection: Inspection) -> list[ReplicatedWeights]:
        """Returns all that this rank shares with others, and that is valid at the time of the inspection."""
        holder = inspection.work if isinstance(inspection, Attempt) else self.model
        sets = [*self.model.weights(), *holder.other_state()]
        return [weights for weights in sets if weights.tensors and weights.group.size() > 1]

    def _contribution(self, inspection: Inspection) -> Contribution:
        key = inspection.key
        copies = [(weights.group, weights.tensors) for weights in self.replicated(inspection)]
        if self._compares_tied_weights:
            copies += self.model.tied_weights()
        differences = torch.zeros(4, dtype=torch.float64, device=self.model.device)
        for group, tensors in copies:
            if tensors and group.size() > 1:
                differences += equality_test_terms(
                    fingerprint(fingerprints(list(tensors.values()), key), key), group
                )
        return Contribution(differences, lambda totals: bool(totals.any()))


class _Damage(NamedTuple):
    """How one rank's copy of a set of weights differs from the others'."""

    first_tensor: str
    has_majority: bool
    outlives_update: bool
    is_recomputed: bool


class WeightVote:
    """Compares every replica's weights with the majority's. All ranks create it and call it together."""

    def __init__(self, check: WeightsCheck, inspection: Inspection) -> None:
        self._check = check
        self._copies = [
            _Copies(check.model, weights, inspection.key) for weights in check.replicated(inspection)
        ]
        self._first_differing: dict[tuple[tuple[int, ...], bool], dict[int, str]] = {}
        """Each rank's first differing weight, by its group and by whether that has a majority."""
        self._differing_casts: dict[tuple[int, ...], str] = {}
        """The first differing cast of each group in which that has no majority."""
        self.outlives_update = False
        """Whether any of the damage would survive the next update."""
        own = [(copies.group.ranks, copies.damage()) for copies in self._copies]
        for group, findings in gather_by_group(check.peers.world, own):
            for rank, fields in findings:
                damage = _Damage(*fields)
                self.outlives_update |= damage.outlives_update
                if damage.is_recomputed and not damage.has_majority:
                    self._differing_casts.setdefault(group, damage.first_tensor)
                else:
                    names = self._first_differing.setdefault((group, damage.has_majority), {})
                    names.setdefault(rank, damage.first_tensor)

    def attributions(self, first_step: int) -> list[Attribution]:
        name, last_pass, suspect_from = self._check.name, self._check.last_pass(""), None
        # Damage that no update overwrites may have fed every step since the last comparison.
        if self.outlives_update:
            suspect_from = last_pass + 1 if last_pass else first_step
        found = [
            attribution
            for (group, has_majority), names in self._first_differing.items()
            for attribution in vote_rules.attribute_differing_weights(name, names, group, has_majority)
        ]
        # A damaged weight or scale explains a differing cast.
        found = found or [
            vote_rules.attribute_differing_casts(name, tensor, group)
            for group, tensor in self._differing_casts.items()
        ]
        return [replace(a, last_pass=last_pass or first_step, suspect_from=suspect_from) for a in found]

    def repair(self) -> None:
        """Copies each damaged weight from a rank of the majority."""
        for copies in self._copies:
            copies.repair()


class _Copies:
    """One set of weights, on the ranks that must hold it alike."""

    def __init__(self, model: ModelAdapter, weights: ReplicatedWeights, key: int) -> None:
        self._weights = weights
        self.group = Group(weights.group, model.device)
        own = fingerprints(list(weights.tensors.values()), key)
        self._holder = vote_rules.majority_holder(self.group.gather(derive_key(*own.tolist())))
        reference = own.clone()
        self.group.broadcast_tensor(self.group.ranks[0] if self._holder is None else self._holder, reference)
        self._differing = list(itertools.compress(weights.tensors, (own != reference).tolist()))
        anywhere = self.group.all_reduce_max((own != reference).long()).tolist()
        self._damaged = sorted(itertools.compress(weights.tensors, anywhere))
        self._outlives_update = any(map(weights.outlives_update, self._damaged))

    def damage(self) -> _Damage | None:
        if not self._differing:
            return None
        has_majority = self._holder is not None
        return _Damage(self._differing[0], has_majority, self._outlives_update, self._weights.is_recomputed)

    def repair(self) -> None:
        if self._weights.is_recomputed:
            return
        assert self._holder is not None
        tensors = [self._weights.tensors[name] for name in self._damaged]
        if self._outlives_update:
            # What moved a master may sit in the moments, from where it would move the master again.
            tensors += self._weights.optimizer_state()
        for tensor in tensors:
            self.group.broadcast_tensor(self._holder, tensor)
