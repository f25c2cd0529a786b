"""A step whose gradient, loss or update stands out from the recent ones may have had a fault."""

import math

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, cost_of_reading
from megatron_sdc.checks.sizes import OwnSizes, norm_of
from megatron_sdc.checks.written import WrittenUpdate
from megatron_sdc.job import Job, Workload
from megatron_sdc.optimizer import Update
from megatron_sdc.peers.ring import Peers
from megatron_sdc.verdict import update_rules as rules
from megatron_sdc.verdict.spike_watch import SpikeWatch

# A sum of such powers, over all ranks, is nearly their largest, and needs no collective of its own.
_POWER = 16


class UpdateCheck(Check):
    name = "update"
    purpose = "a step whose gradient norm, loss or update stands out is undone and recomputed"
    is_of_the_pass = False
    sees_only_gross_faults = True

    def __init__(self, job: Job, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.uses_gradient_buffer = True
        self.rule: rules.Rule = rules.ScaleFreeRule()
        self.watch = SpikeWatch()
        self.decides_early = False
        """Before the update, which then goes unseen."""
        self.watches_masters = True
        self.on_reproducible = "apply"
        self.written = WrittenUpdate(job.optimizer, job.device)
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

    def inspect(self, attempt: Attempt) -> Tensor | None:
        if not self.decides_early:
            return None
        # Copies of a gradient count as often as they exist, which moves no ratio between steps.
        norm = norm_of(self.job.reduced_gradients(), self.job.device) / self.job.optimizer.loss_scale()
        self._judge(attempt, norm.double().reshape(1) ** 2, None)
        return torch.tensor(self.is_worth_a_recompute or self.skips_this_step, device=self.job.device)

    def inspect_update(self, attempt: Attempt, update: Update) -> Tensor | None:
        if self.decides_early:
            return None
        self._judge(attempt, self.written.measure().reshape(-1), update)
        is_finite = math.isfinite(self.signals[rules.GRADIENT])
        strays = (self.written.strays.amax() > 1) & (self.watches_masters and is_finite)
        return strays | (self.is_worth_a_recompute or self.skips_this_step)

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

    def _judge(self, attempt: Attempt, own: Tensor, update: Update | None) -> None:
        losses, logit = attempt.work.mean_losses(), self.job.largest_attention_logit()
        extras = [losses.sum(), losses.new_tensor(len(losses)), logit.double().clamp_min(0) ** _POWER]
        totals = self.peers.world.total(torch.cat([own, torch.stack(extras)]))
        if update is None:
            sizes = totals[:1].sqrt()
        else:
            slots = totals[: len(own)].view(-1, 3)
            sizes = (slots[:, :2] / slots[:, 2:].clamp_min(1)).sqrt().amax(0)
        *found, loss, microbatches, powers = torch.cat([sizes, totals[len(own) :]]).tolist()
        self.signals = {rules.LOSS: loss / max(microbatches, 1), rules.LOGIT: powers ** (1 / _POWER)}
        if update is None:
            self.signals |= {rules.GRADIENT: found[0]}
        else:
            norm = update.gradient_norm or 0
            self.signals |= {rules.GRADIENT: norm, rules.UPDATE: found[0], rules.PUBLISHED_UPDATE: found[1]}
        self.excess = self.rule.excess(self.signals)
