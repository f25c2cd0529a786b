"""Buffers that training changes, such as the expert bias, must stay as they are between two steps."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Inspection
from megatron_sdc.checks.weights import WeightsCheck
from megatron_sdc.kernels.fingerprint import fingerprints
from megatron_sdc.kernels.transfers import clone_all, copy_all
from megatron_sdc.verdict import state_rules
from megatron_sdc.verdict.types import Resolution
from megatron_sdc.workload import Workload


class BufferCheck(Check):
    """Keeps a copy of the buffers after each step, and repairs them from it. It needs no replica.

    The `weights` check compares the replicas' buffers with each other, which shows a wrong update of one.
    """

    name = WeightsCheck.name
    is_part = True
    checks_forward_backward = False

    def __init__(self, context: CheckContext, interval: int) -> None:
        is_wanted = context.config.checks is None or self.name in context.config.checks
        super().__init__(context, int(is_wanted and context.model.trains_buffers))
        self._kept: list[Tensor] = []
        self._has_found_damage = False

    @staticmethod
    def cost(workload: Workload) -> float:
        return 0

    def after_backward(self, attempt: Attempt) -> Tensor:
        return self._changes(attempt.work.initial_buffers(), attempt.key).any()

    def before_save(self, inspection: Inspection) -> Tensor | None:
        return self._changes(self.model.trained_buffers(), inspection.key).any() if self.interval else None

    def attribute(self, attempt: Attempt) -> Resolution:
        """Returns nothing new: `StateVerifier` has called `find_damage`, as before any attribution."""
        return Resolution()

    def find_damage(self, inspection: Inspection) -> Resolution:
        """Attributes a finding, with its repair, unless the script has changed the buffers on most ranks."""
        work = inspection.work if isinstance(inspection, Attempt) else None
        buffers = work.initial_buffers() if work else self.model.trained_buffers()
        flags = self._changes(buffers, inspection.key).tolist()
        own = next((name for name, flag in zip(buffers, flags, strict=False) if flag), None)
        changed = {rank: name for rank, name in self.peers.world.gather(own).items() if name}
        kept, self._kept = self._kept, []
        # On a stage of one rank, only a second change is taken for the script's.
        if self.peers.layout.are_most_of_a_stage(changed) and (len(changed) > 1 or self._has_found_damage):
            self.interval = 0
            why, part = "the script changes them between steps", "the check of buffers against their copy"
            self.context.reporter.switched_off(inspection.step, self.name, why, part=part)
            return Resolution()
        self._has_found_damage = True
        return Resolution(
            state_rules.attribute_memory_change(self.name, changed, lost=()),
            repair=lambda: copy_all(list(buffers.values()), kept) if own else None,
        )

    def end_step(self, *, is_committed: bool) -> None:
        if self.interval:
            self._kept = clone_all(list(self.model.trained_buffers().values()))

    def on_pause(self) -> None:
        self._kept = []

    def _changes(self, buffers: Mapping[str, Tensor], key: int) -> Tensor:
        if not self._kept:
            return torch.zeros(0, dtype=torch.bool, device=self.model.device)
        now, before = fingerprints([*buffers.values(), *self._kept], key).chunk(2)
        return now != before
