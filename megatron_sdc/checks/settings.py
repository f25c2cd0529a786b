"""The `settings` check: ranks that do the same work must have the same settings, libraries and tables."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution, Planning
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.topology import Layout
from megatron_sdc.interfaces import TABLE
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.kernels.transfers import upload
from megatron_sdc.verdict import settings_rules
from megatron_sdc.verdict.settings_rules import Difference
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.workload import Workload

# A rank reports at most this many values, so that the gather stays small in the largest job.
_MOST_VALUES = 64


def compare_values(own: Mapping[str, str], world: Group, layout: Layout) -> list[Difference]:
    """Returns the values that differ between the ranks of a stage. All ranks call it together.

    A table is compared only between the ranks that hold the same part of the model.
    """
    first = world.broadcast_json(own)
    names = [name for name in sorted({*own, *first}) if own.get(name) != first.get(name)][:_MOST_VALUES]
    gathered = world.gather({name: own.get(name) for name in names})
    stages = [layout.stage_ranks(stage) for stage in range(len(layout.stages))]
    counterparts = [ranks for ring in layout.stages for ranks in zip(*ring, strict=True)]
    differences = []
    for name in sorted({name for values in gathered.values() for name in values}):
        for ranks in counterparts if name.startswith(TABLE) else stages:
            values = {rank: gathered[rank].get(name, first.get(name)) for rank in ranks}
            if len(set(values.values())) > 1:
                differences.append(Difference(name, values))
    return differences


class SettingsCheck(Check):
    """Compares the optimizer's settings on every step, and all constants before any rank is blamed."""

    name = "settings"
    purpose = "the ranks' learning rates must agree; so must their arguments, libraries and tables"
    checks_forward_backward = False

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        self._reviews = bool(interval)
        ranks = self.peers.layout.stage_ranks(self.peers.stage)
        # The terms of a stage add up to zero if they are equal.
        self._factor = 1 - len(ranks) if self.peers.world.rank == ranks[0] else 1

    @staticmethod
    def cost(workload: Workload) -> float:
        return 0

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if not intervals[cls.name]:
            yield "Settings are not compared, so a rank with other ones may be taken for a faulty device."

    def after_backward(self, attempt: Attempt) -> Contribution:
        digest = derive_key(*self.model.optimizer.settings().values()).to_bytes(8)
        terms = upload([self._factor * byte for byte in digest], self.model.device, torch.float64)
        return Contribution(terms, lambda totals: bool(totals.any()))

    def attribute(self, attempt: Attempt) -> Resolution:
        found = compare_values(self.model.optimizer.settings(), self.peers.world, self.peers.layout)
        found = [difference for difference in found if None not in difference.values.values()]
        if not (found and self.context.protects):
            why = "observe mode leaves them unequal" if found else "the ranks have other parameter groups"
            self.interval = 0
            self.context.reporter.switched_off(attempt.step, self.name, why, part="the comparison of rates")
        if not found:
            return Resolution()
        return Resolution([settings_rules.attribute_difference(self.name, found)], explains_others=True)

    def review(self, resolution: Resolution) -> Resolution:
        if not (self._reviews and any(a.ranks for a in resolution.attributions)):
            return resolution
        found = compare_values(self.model.constants(), self.peers.world, self.peers.layout)
        reviewed = [settings_rules.in_view_of(found, a) for a in resolution.attributions]
        return replace(resolution, attributions=reviewed)
