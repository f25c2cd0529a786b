"""The `collective` check: a sum of gradients must have the sum of their checksums.

Every replica would accept a damaged sum alike, so no comparison of weights shows one.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution, Planning
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.gather import gather_by_group
from megatron_sdc.checks.grad_stats import Summed, summed_reductions
from megatron_sdc.checks.replay.tolerance import MARGIN
from megatron_sdc.comm.all_reduce import equality_test_terms
from megatron_sdc.comm.group import Group
from megatron_sdc.kernels.checksum import COLUMNS, ROW_BUCKETS, SQUARES, SUMS
from megatron_sdc.kernels.fingerprint import fingerprint
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict import state_rules
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.verdict.votes import reached_by_most
from megatron_sdc.workload import Capability, Workload

# The tolerance is this many times the rounding error that is expected of the reduction and of the checksum.
_UNITS_OF_ROUNDING = 4
# A group's tolerance may be raised to at most this many times that.
_MOST_TOLERANCE_SCALE = 64
# Each group has a turn with a fine slot at least this often.
_MOST_STEPS_BETWEEN_TURNS = 100


class _GroupChecksum(NamedTuple):
    """The checksums of this rank's part in the reductions of one group."""

    sent: Tensor
    squared_tolerance: Tensor
    received: Tensor
    rows: int
    band: int
    """The bucket of rows in which this rank's own row is summed."""


class CollectiveCheck(Check):
    """Sums over the job what all ranks sent into the reductions, less what they received. That must be zero.

    Each data-parallel group has its own slot in the step's all-reduce, of the same size for any number of
    replicas. With many groups a slot is coarse, so the groups take turns with a fine one. If a slot's sum is
    more than rounding explains, each group all-reduces its own checksums, which tell where the damage is.

    The slots take at most 128 KiB, plus under 3 KiB for each group beyond 32. Where N shards share a set of
    rows, the smallest visible error grows with the root of N.
    """

    name = "collective"
    requires = Capability.GRAD_BUCKETS
    purpose = "a checksum goes through the gradient reduction"
    checks_forward_backward = False

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._tolerance_scales: dict[ProcessGroup, float] = defaultdict(lambda: 1.0)
        """The factor on each group's tolerance. It grows if healthy reductions round more than expected."""
        self._gaps: dict[ProcessGroup, Tensor] = {}
        """After a finding, this rank's error in each of its groups, in units of the tolerance."""
        self.slots: dict[ProcessGroup, int] = {}
        self.slot_count = 0

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.reduced_bytes, workload)

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if not intervals[cls.name]:
            yield "The gradient reduction is not checked."
        elif planning.workload.has_tied_weights:
            yield "The later sums of tied embeddings and of norms' gradients have no checksum."

    @classmethod
    def why_off(cls, planning: Planning) -> str:
        return "" if max(planning.replicas, planning.workload.weight_copies) > 1 else "it needs 2 replicas"

    def before_forward(self, attempt: Attempt) -> None:
        self._summed = summed_reductions(attempt.observers, with_results=True)

    def after_backward(self, attempt: Attempt) -> Contribution:
        # One group may scatter some buckets and reduce others whole, as in a compact layer-wise layout.
        by_kind: dict[tuple[ProcessGroup, int], list[Summed]] = defaultdict(list)
        for summed in self._summed:
            if summed.reduction.group.size() > 1:
                by_kind[summed.reduction.group, len(summed.reduction.rows)].append(summed)
        checksums = [(group, self._checksum(group, buckets)) for (group, _), buckets in by_kind.items()]
        if not self.slot_count:
            self._number_slots([group for group, _ in checksums])
        bands = max(ROW_BUCKETS // self.slot_count, 1)
        fine_count = math.ceil(self.slot_count / _MOST_STEPS_BETWEEN_TURNS) if bands < ROW_BUCKETS else 0
        sizes = [self.slot_count * bands, fine_count * ROW_BUCKETS]
        own = torch.zeros(2 * sum(sizes) * COLUMNS + 4, dtype=torch.float64, device=self.model.device)
        (slots, fine_slots), digests = own[:-4].view(2, -1, COLUMNS).split(sizes, dim=1), own[-4:]
        for group, checksum in checksums:
            slot, difference = self.slots.get(group, 0), _sent_less_received(checksum, group)
            place, turn = divmod(slot, _MOST_STEPS_BETWEEN_TURNS)
            if fine_count and turn == attempt.step % min(self.slot_count, _MOST_STEPS_BETWEEN_TURNS):
                fine_slots[:, place * ROW_BUCKETS :][:, : len(checksum.sent)] += difference
            padded = torch.nn.functional.pad(difference, (0, 0, 0, -len(checksum.sent) % bands))
            slots[:, slot * bands : (slot + 1) * bands] += padded.view(2, -1, bands, COLUMNS).sum(1)
            if checksum.rows < group.size():
                digests += equality_test_terms(
                    fingerprint(checksum.received, attempt.key), group, checksum.rows
                )

        def evaluate(totals: Tensor) -> bool | Tensor:
            is_zero = self._gap(*totals[:-4].view(2, -1)) <= 1 and not totals[-4:].any()
            return False if is_zero else self._look_closer(checksums)

        return Contribution(own, evaluate)

    def attribute(self, attempt: Attempt) -> Resolution:
        ranks_of = {group: tuple(get_process_group_ranks(group)) for group in self._gaps}
        own = [
            (ranks_of[group], (float(gap), self._tolerance_scales[group]))
            for group, gap in self._gaps.items()
        ]
        found, wider = [], {}
        for ranks, results in gather_by_group(self.peers.world, own):
            if not (receivers := [rank for rank, (gap, _) in results if gap > 1]):
                continue
            found.append(state_rules.attribute_damaged_reduction(self.name, receivers, ranks))
            # Rounding shows on most ranks of a group. A miss on a few is damage, however small.
            # Dense and expert gradients may be reduced among the same ranks. Then a rank's larger gap counts.
            gaps = dict(sorted((rank, gap * scale) for rank, (gap, scale) in results)).values()
            needed = MARGIN * (reached_by_most(gaps, len(gaps)) or 0)
            if max(gaps) <= min(needed, _MOST_TOLERANCE_SCALE):
                wider[ranks] = needed
        if len(wider) < len(found):
            return Resolution(found)
        if self.context.can_retry and self.pending is None:
            self.pending = found
            return Resolution(retry=True)
        # A near miss that comes back is how these groups' reductions round.
        self.pending = None
        self._tolerance_scales |= {group: wider[ranks] for group, ranks in ranks_of.items() if ranks in wider}
        text = f"The gradient reduction of {len(wider)} group(s) rounds more than expected."
        self.context.reporter.notice(attempt.step, self.name, f"{text} Their tolerance is raised.")
        return Resolution()

    def _number_slots(self, groups: Sequence[ProcessGroup]) -> None:
        """Gives each group its own slot. In a shared one, large gradients would hide another's errors."""
        names = [(group.size(), *get_process_group_ranks(group)[:2]) for group in groups]
        known = sorted({tuple(name) for theirs in self.peers.world.gather(names).values() for name in theirs})
        self.slots = {group: known.index(name) for group, name in zip(groups, names, strict=True)}
        self.slot_count = max(len(known), 1)

    def _look_closer(self, checksums: Sequence[tuple[ProcessGroup, _GroupChecksum]]) -> Tensor:
        self._gaps = {}
        for group, checksum in checksums:
            own = torch.cat([_sent_less_received(checksum, group), checksum.sent[None]])
            own = torch.nn.functional.pad(own, (0, 0, 0, ROW_BUCKETS - len(checksum.sent)))
            difference, squared_tolerance, expected = Group(group, self.model.device).all_reduce_sum(own)[
                :, checksum.band
            ]
            # Unless other rows share its band, a rank can tell whether its own copy is the wrong one.
            gap = self._gap(
                checksum.received - expected if checksum.rows <= ROW_BUCKETS else difference,
                squared_tolerance,
            )
            self._gaps[group] = gap.maximum(self._gaps.get(group, gap))
        return torch.stack([torch.zeros((), device=self.model.device), *self._gaps.values()]).amax() > 1

    def _gap(self, difference: Tensor, squared_tolerance: Tensor) -> Tensor:
        # What is not finite is the gradient check's finding, or the loss scaler's business.
        return (difference.abs() / squared_tolerance.sqrt()).nan_to_num(0, 0).amax()

    def _checksum(self, group: ProcessGroup, buckets: Sequence[Summed]) -> _GroupChecksum:
        before = [summed for summed in buckets if not summed.reduction.is_done]
        results = [summed for summed in buckets if summed.reduction.is_done]
        # FSDP reduces each microbatch by itself, and adds up the results.
        additions = math.ceil(len(before) / len(results)) - 1
        accumulation = additions * max(torch.finfo(done.rows.dtype).eps for done, _ in results) / 4
        terms = []
        for reduction, _ in before:
            kind = torch.finfo(reduction.rows.dtype)
            # Each of a ring's additions rounds, in any order. So does the checksum itself.
            unit = _UNITS_OF_ROUNDING * (math.sqrt(group.size()) * kind.eps / 2 + 4 * torch.finfo().eps)
            unit = (unit + _UNITS_OF_ROUNDING * accumulation) * self._tolerance_scales[group]
            underflow = kind.smallest_normal**2 * reduction.rows.shape[1]
            terms.append((reduction.factor, group.size() * unit**2, underflow))
        factor, squared_unit, underflows = upload(terms, self.model.device, torch.float64).t()[
            ..., None, None
        ]
        columns = torch.stack([summed.columns for summed in before])
        sent = columns[:, SUMS] * factor
        squared_tolerance = squared_unit * (columns[:, SQUARES] * factor**2 + sent**2 + underflows)
        after = torch.stack([summed.columns[SUMS, 0] for summed in results])
        rows, row = len(before[0].reduction.rows), before[0].reduction.own_row
        return _GroupChecksum(sent.sum(0), squared_tolerance.sum(0), after.sum(0), rows, row % ROW_BUCKETS)


def _sent_less_received(checksum: _GroupChecksum, group: ProcessGroup) -> Tensor:
    """Returns this rank's two terms for its group's slot: the difference, and the squared tolerance."""
    terms = torch.stack([checksum.sent, checksum.squared_tolerance])
    terms[0, checksum.band] -= checksum.received * (checksum.rows / group.size())
    return terms
