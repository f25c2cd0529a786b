"""The hearings of a cross-examination: each gathers the evidence that one kind of finding calls for.

Every rank runs every round. In each, all ranks pass their work the same distance around the ring and
redo what they receive, so nobody waits for a peer that took another path, and healthy ranks serve as the
control group.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import astuple, replace

import torch

from megatron_sdc.checks.audit import Audit
from megatron_sdc.checks.base import Attempt
from megatron_sdc.checks.gradient import GradientCheck
from megatron_sdc.checks.taps import Taps
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.fingerprint import derive_key, fingerprints
from megatron_sdc.job import Tree
from megatron_sdc.peers.group import Group
from megatron_sdc.peers.parcel import pack, unpack
from megatron_sdc.verdict import judge
from megatron_sdc.verdict.rulings import Action, Ruling, Verdict
from megatron_sdc.verdict.votes import Trial, first_noisy_tap

REPEATS = 2


def _all_trials(world: Group, own: Sequence[Trial]) -> list[Trial]:
    return [Trial(*row) for rows in world.gather([astuple(trial) for trial in own]).values() for row in rows]


def _first_difference(one: Sequence[int], other: Sequence[int]) -> int | None:
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=True)) if a != b), None)


class WeightComparison:
    """Every replica's weights against the majority's."""

    def __init__(self, check: WeightsCheck, attempt: Attempt) -> None:
        self.check = check
        self._replicas = check.ring.replicas
        self._weights = check.job.weights()
        own = fingerprints(list(self._weights.values()), attempt.key)
        self._holder = judge.majority_holder(self._replicas.gather(derive_key(*own.tolist())))
        reference = own.clone()
        self._replicas.copy_from(self._replicas.ranks[0] if self._holder is None else self._holder, reference)
        names = [
            name for name, differs in zip(self._weights, (own != reference).tolist(), strict=True) if differs
        ]
        self._differing = {rank: names for rank, names in self._replicas.gather(names).items() if names}

    def rulings(self, first_step: int) -> list[Ruling]:
        firsts = {rank: names[0] for rank, names in self._differing.items()}
        if not firsts:
            return []
        rulings = judge.judge_weights(self.check.name, firsts, self._replicas.ranks, self._holder is not None)
        last_pass = self.check.last_pass("")
        # Damage that no update overwrites may have fed every step since the last comparison.
        suspect_from = (last_pass + 1 if last_pass else first_step) if self.outlives_update() else None
        return [replace(r, last_pass=last_pass or first_step, suspect_from=suspect_from) for r in rulings]

    def outlives_update(self) -> bool:
        return any(map(self.check.job.outlives_update, self._damaged_names()))

    def repair(self) -> None:
        assert self._holder is not None
        tensors = [self._weights[name] for name in self._damaged_names()]
        if self.outlives_update():
            # What moved a master may sit in the moments, from where it would move the master again.
            tensors += self.check.job.replicated_optimizer_state()
        for tensor in tensors:
            self._replicas.copy_from(self._holder, tensor)

    def _damaged_names(self) -> list[str]:
        return sorted({name for names in self._differing.values() for name in names})


class AuditHearing:
    """Each rank's audited work, redone by itself and by its peers."""

    def __init__(self, audit: Audit, attempt: Attempt) -> None:
        self._audit = audit
        self._own_trials: list[Trial] = []
        # The taps at which this device departed from another replay of its own, and from its original.
        self._unstable: list[int] = []
        self._unfaithful: list[int] = []
        for offset in (0, *audit.ring.offsets):
            parcel = audit.send(offset, recording=True, readings=True)
            replays = []
            for _ in range(REPEATS):
                # Unpacked afresh each time: a replay may change what it is given.
                recording, readings = unpack(parcel)
                replays.append(audit.replay(attempt, recording))
            if offset == audit.offset:
                replays.append(audit.replayed)
            self._record(offset, readings, replays)
        self.trials = _all_trials(audit.ring.world, self._own_trials)

    def noisy_tap(self, *, counting_originals: bool) -> str | None:
        """The first tap on which most devices disagree with themselves."""
        own = min(self._unstable + self._unfaithful * counting_originals, default=None)
        index = first_noisy_tap(list(self._audit.ring.world.gather(own).values()))
        names = list(self._audit.original.readings)
        return None if index is None else names[min(index, len(names) - 1)]

    def _record(self, offset: int, readings: Tree, replays: Sequence[Taps | None]) -> None:
        if readings is None:
            return
        audit, names, original = self._audit, readings[0], readings[1].tolist()
        origin, device = audit.ring.neighbour(-offset), audit.ring.world.rank
        selected = [audit.select(taps, names) for taps in replays]
        results = [digests.tolist() for digests in selected if digests is not None]
        for result in results:
            index = _first_difference(result, original)
            tensor = None if index is None else ".".join(filter(None, (audit.subject, names[index])))
            self._own_trials.append(Trial(origin, device, derive_key(*result), tensor))
            if offset == 0 and index is not None:
                self._unfaithful.append(index)
        if offset == 0:
            self._own_trials.append(Trial(origin, device, derive_key(*original), is_original=True))
        differences = (_first_difference(results[0], result) for result in results[1:])
        self._unstable += [index for index in differences if index is not None]


class NonFiniteHearing:
    """Where a NaN or Inf came from. Create it before anything overwrites the step's gradients."""

    def __init__(self, check: GradientCheck, attempt: Attempt) -> None:
        self._check = check
        self._work = attempt.work
        self._original = check.local_failure(attempt.work.losses)
        self._after_reduction = check.first_non_finite([])

    def rulings(self) -> list[Ruling]:
        check, ring = self._check, self._check.ring
        trials = _all_trials(ring.world, [self._trial(0, self._original, is_original=True)])
        if all(trial.result == judge.FINITE for trial in trials):
            return [self._damaged_in_reduction()]
        recording = self._work.recording(whole_step=True)
        trials += self._redo(0, recording)
        # A whole step is costly, so witnesses are called only if the origin fails again.
        if any(trial.result == judge.NON_FINITE and not trial.is_original for trial in trials):
            parcel = None
            with contextlib.suppress(TypeError, torch.OutOfMemoryError):
                parcel = pack(recording, check.job.device)
            if any(ring.world.gather(parcel is None).values()) or parcel is None:
                return [self._without_witnesses(trials)]
            for offset in ring.offsets:
                trials += self._redo(offset, unpack(ring.shift(parcel, offset, channel=check.name)))
        return judge.judge_non_finite(check.name, trials)

    def _redo(self, offset: int, recording: Tree) -> list[Trial]:
        self._work.replay(recording)
        trial = self._trial(offset, self._check.first_non_finite(self._work.losses))
        return _all_trials(self._check.ring.world, [trial])

    def _trial(self, offset: int, failure: str | None, is_original: bool = False) -> Trial:
        ring, result = self._check.ring, judge.NON_FINITE if failure else judge.FINITE
        return Trial(ring.neighbour(-offset), ring.world.rank, result, failure, is_original)

    def _damaged_in_reduction(self) -> Ruling:
        seen = {
            rank: name for rank, name in self._check.ring.world.gather(self._after_reduction).items() if name
        }
        return Ruling(
            verdict=Verdict.TRANSPORT,
            check=self._check.name,
            reason=f"Gradients were finite before the reduction, but not on {len(seen)} rank(s) after it.",
            tensor=next(iter(seen.values()), None),
        )

    def _without_witnesses(self, trials: Sequence[Trial]) -> Ruling:
        failed = [trial for trial in trials if trial.result == judge.NON_FINITE]
        return Ruling(
            verdict=Verdict.INCONCLUSIVE,
            check=self._check.name,
            reason="The NaN or Inf repeats, and the batches cannot be sent to a witness.",
            ranks=tuple(sorted({trial.device for trial in failed})),
            tensor=failed[0].tensor,
            remedy=Action.STOP,
        )
