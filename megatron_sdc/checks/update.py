"""A step whose gradient, loss or update stands out from the recent ones may have had a fault."""

import math

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, Contribution
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.grad_stats import OwnSizes, norm_of
from megatron_sdc.checks.update_stats import UpdateStats
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Workload
from megatron_sdc.verdict import update_rules as rules
from megatron_sdc.verdict.spikes import SpikeWatch

# A sum of such powers, over all ranks, is nearly their largest, and needs no collective of its own.
_POWER = 16


class UpdateCheck(Check):
    name = "update"
    purpose = "a step whose gradient norm, loss or update stands out is undone and recomputed"
    is_of_the_pass = False
    sees_only_gross_faults = True

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.uses_gradient_buffer = True
        self.rule: rules.Rule = rules.ScaleFreeRule()
        self.watch = SpikeWatch()
        self.decides_early = False
        """Before the update, which then goes unseen."""
        self.watches_masters = True
        self.on_reproducible = "apply"
        self.written = UpdateStats(job.optimizer, job.device)
        self.signals: rules.Signals = {}
        self.excess: dict[str, float] = {}
        """The signals that stand out in the current attempt. The same on all ranks."""

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.state_bytes or workload.gradient_bytes, workload)

    def prepare(self, attempt: Attempt) -> None:
        self.signals, self.excess = {}, {}
        self.written.forget()
        self.sizes = OwnSizes(self.job, attempt.observers)

    def inspect(self, attempt: Attempt) -> Contribution | None:
        if not self.decides_early:
            return None
        # Copies of a gradient count as often as they exist, which moves no ratio between steps.
        norm = norm_of(self.job.reduced_gradients(), self.job.device) / self.job.optimizer.loss_scale()

        def judge(totals: Tensor) -> bool:
            return self._stands_out(totals[1:], {rules.GRADIENT: float(totals[0].sqrt())})

        return Contribution(torch.cat([norm.double().reshape(1) ** 2, self._of_the_pass(attempt)]), judge)

    def inspect_update(self, attempt: Attempt) -> Contribution | None:
        if self.decides_early:
            return None
        own = self.written.measure()

        def judge(totals: Tensor) -> bool:
            of_slots, of_the_pass, strays = totals.split([own.numel(), 3, 1])
            slots, update = of_slots.view(-1, 3), attempt.agreed.update
            size, published = (slots[:, :2] / slots[:, 2:].clamp_min(1)).sqrt().amax(0).tolist()
            norm = float(update.gradient_norm or 0) if update else 0.0
            signals = {rules.GRADIENT: norm, rules.UPDATE: size, rules.PUBLISHED_UPDATE: published}
            stands_out = self._stands_out(of_the_pass, signals)
            return stands_out or bool(strays and self.watches_masters)

        strays = (self.written.strays.amax() > 1).double().view(1)
        return Contribution(torch.cat([own.view(-1), self._of_the_pass(attempt), strays]), judge)

    @property
    def is_worth_a_recompute(self) -> bool:
        return self.watch.is_worth_a_recompute(self.excess)

    @property
    def skips_this_step(self) -> bool:
        return bool(self.excess) and self.on_reproducible == "skip"

    def end_step(self, *, is_kept: bool) -> None:
        if is_kept and self.signals and all(map(math.isfinite, self.signals.values())):
            self.rule.learn(self.signals)
        if self.watch.end_step(stood_out=bool(self.excess)):
            self.rule.start_over()

    def _of_the_pass(self, attempt: Attempt) -> Tensor:
        losses, logit = attempt.work.mean_losses(), self.job.largest_attention_logit()
        power = logit.double().clamp_min(0) ** _POWER
        return torch.stack([losses.sum(), torch.full_like(power, len(losses)), power])

    def _stands_out(self, of_the_pass: Tensor, signals: rules.Signals) -> bool:
        loss, microbatches, powers = of_the_pass.tolist()
        self.signals = {
            rules.LOSS: loss / max(microbatches, 1),
            rules.LOGIT: powers ** (1 / _POWER),
            **signals,
        }
        self.excess = self.rule.excess(self.signals)
        return self.is_worth_a_recompute or self.skips_this_step
