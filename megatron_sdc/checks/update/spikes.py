"""A step whose gradient norm, loss or update stands out from the recent ones may have had a fault."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_sdc.checks.base import Attempt, Check, CheckContext, Contribution, Planning
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.grad_stats import OwnSizes, norm_of
from megatron_sdc.checks.reread import reread_batches
from megatron_sdc.checks.update.residuals import ResidualAttribution
from megatron_sdc.comm.packing import pack, unpack
from megatron_sdc.interfaces import Observers, Tree
from megatron_sdc.verdict import trial, vote_rules
from megatron_sdc.verdict import update_rules as rules
from megatron_sdc.verdict.spikes import OUT_OF_TRIES_NOTICE, PassNorms, SpikeAttributor, SpikeTracker, StepRun
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Action, Attribution, Resolution, Verdict
from megatron_sdc.verdict.votes import Vote
from megatron_sdc.workload import Capability, Workload

# A sum of such powers, over all ranks, is nearly their largest, and needs no collective of its own.
_POWER = 16
# After this many rounds of replays in one step, a spike that is still there is taken for real.
_MOST_ROUNDS_IN_A_STEP = 3
# Two spikes that are no further apart than this share are the same spike.
_ALIKE = 0.1


class UpdateCheck(Check):
    """Finds a step that stands out, undoes it and replays it. If it repeats, other devices replay it too."""

    name = "update"
    purpose = (
        "a step whose gradient norm, loss or update stands out is undone and recomputed; "
        "the ranks' norms must agree"
    )
    # Without a recompute, each real spike would stop the job.
    requires = Capability.RERUN_STEP
    uses_snapshot = True
    checks_forward_backward = False
    sees_only_gross_faults = True

    def __init__(self, context: CheckContext, interval: int) -> None:
        super().__init__(context, interval)
        is_published = context.config.update_rule == "published"
        self._rule: rules.SpikeRule = (
            rules.PublishedRule(self.model.warm_up_steps) if is_published else rules.ScaleFreeRule()
        )
        self.uses_gradient_buffer = True
        self._stats = context.rollback.update_stats
        self._decides_early = False
        """Whether it decides before the update, for lack of a snapshot. The update then goes unseen."""
        self.on_new_plan()
        self._watch = SpikeTracker()
        self._residuals = ResidualAttribution(self)
        replicas, infects = self.peers.layout.by_replica(), self.model.infects_whole_mp_group
        if Capability.STAGE_BOUNDARIES in self.model.unseen and len(replicas[0]) > 1:
            # Without their transfers, the stages cannot be told apart.
            replicas, infects = [(sum(stages, ()),) for stages in replicas], False
        self._attributor = SpikeAttributor(self.name, replicas, infects)
        # Beside a whole iteration's graph there may be no memory for a replay, and a real spike must not end
        # the job.
        self._only_recomputes = (Capability.LAYER_CALLS | Capability.GRAD_BUCKETS) in self.model.unseen
        self._signals: rules.Signals = {}
        self._excess: dict[str, float] = {}
        """The signals that stand out in this attempt, as multiples of the usual. All ranks agree on it."""
        self.begin_step()

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.state_bytes or workload.gradient_bytes, workload)

    @classmethod
    def blind_spots(
        cls, planning: Planning, intervals: Mapping[str, int], why_no_snapshot: str
    ) -> Iterator[str]:
        if not intervals[cls.name]:
            yield "A finite one-off fault between audits is applied, however large it is."
        elif why_no_snapshot:
            yield f"The update check decides early, and does not see what is written: {why_no_snapshot}."

    def begin_step(self) -> None:
        super().begin_step()
        self._residuals.begin_step()
        self._rounds = 0
        self._cleared: dict[str, float] | None = None
        """What stood out in an earlier attempt, if the gradients behind it have proved right."""
        self._own_update_size = 0.0
        self._peers_that_replayed = 0

    def before_forward(self, attempt: Attempt) -> None:
        self._signals, self._excess = {}, {}
        self._stats.forget()
        self._sizes = OwnSizes(self.model, attempt.observers)

    def after_backward(self, attempt: Attempt) -> Contribution | None:
        if not self._decides_early:
            return None
        # Copies of a gradient count as often as they exist, which moves no ratio between steps.
        norm = norm_of(self.model.reduced_gradients(), self.model.device) / self.model.optimizer.loss_scale()

        def evaluate(totals: Tensor) -> bool:
            return self._stands_out(totals[1:], {rules.GRADIENT: float(totals[0].sqrt())})

        return Contribution(torch.cat([norm.double().reshape(1) ** 2, self._of_the_pass(attempt)]), evaluate)

    def after_update(self, attempt: Attempt) -> Contribution | None:
        if self._decides_early:
            return None
        own = self._stats.measure()

        def evaluate(totals: Tensor) -> bool:
            of_slots, of_the_pass, ranks_with_residuals = totals.split([own.numel(), 3, 1])
            slots, update = of_slots.view(-1, 3), attempt.facts.update
            size, published = (slots[:, :2] / slots[:, 2:].clamp_min(1)).sqrt().amax(0).tolist()
            norm = float(update.gradient_norm or 0) if update else 0.0
            signals = {rules.GRADIENT: norm, rules.UPDATE: size, rules.PUBLISHED_UPDATE: published}
            stands_out = self._stands_out(of_the_pass, signals)
            return stands_out or bool(ranks_with_residuals and self._residuals.is_on)

        has_residual = (self._stats.residuals.amax() > 1).double().view(1)
        return Contribution(torch.cat([own.view(-1), self._of_the_pass(attempt), has_residual]), evaluate)

    def attribute(self, attempt: Attempt) -> Resolution:
        if not attempt.facts.is_update_finite:
            return Resolution()
        if self._residuals.is_on and not self._decides_early:
            resolution = self._residuals.attribute(attempt.step)
            if resolution.attributions or resolution.retry:
                return resolution
        if not self._watch.is_worth_a_recompute(self._excess):
            return Resolution(skip=self._skips_this_step())
        if self._repeats() or self._rounds >= _MOST_ROUNDS_IN_A_STEP:
            self.pending = None
            return self._real_spike(attempt)
        if self._only_recomputes and self.context.can_retry:
            self._rounds += 1
            self._cleared = dict(self._excess)
            return Resolution(retry=True)
        if not self.context.can_retry and (self._only_recomputes or not self._decides_early):
            self.context.reporter.notice(
                attempt.step, self.name, f"{self._what()} Protect mode would look into it."
            )
            self._note_real(attempt.step)
            return Resolution()
        return self._replay_step(attempt)

    def on_pass(self) -> list[Attribution]:
        confirmed = super().on_pass()
        if self._cleared is None:
            return confirmed
        self._cleared = None
        if self._only_recomputes:
            everyone = Suspects(tuple(self.peers.world.ranks), is_certain=False)
            return [*confirmed, *self.dated(vote_rules.attribute_one_off(self.name, everyone, "the step"))]
        # The step no longer stands out although its gradients were right, so the update itself was wrong.
        is_other = not math.isclose(self._own_update_size, self._stats.own_size(), rel_tol=_ALIKE)
        ranks = tuple(rank for rank, has_changed in self.peers.world.gather(is_other).items() if has_changed)
        suspects = Suspects(ranks or tuple(self.peers.world.ranks), is_certain=len(ranks) == 1)
        return [*confirmed, *self.dated(vote_rules.attribute_one_off(self.name, suspects, "the update"))]

    def end_step(self, *, is_committed: bool) -> None:
        if is_committed and self._signals and all(map(math.isfinite, self._signals.values())):
            self._rule.learn(self._signals)
        if self._watch.end_step(stood_out=bool(self._excess)):
            self._rule.start_over()

    def switch_off(self, step: int, why: str) -> None:
        super().switch_off(step, why)
        self._stats.is_tracking = False
        self._stats.forget()

    def on_new_plan(self) -> None:
        context = self.context
        is_early = not (context.rollback.can_always_undo or context.config.update_rule == "published")
        if is_early != self._decides_early:
            # The two ways measure the gradient norm differently.
            self._rule.start_over()
        self.is_last_resort = self._decides_early = is_early
        self._stats.is_tracking = bool(self.interval) and not is_early

    def on_pause(self) -> None:
        # What was usual before a pause may not be after it.
        self._rule.start_over()

    def learned_state(self) -> dict[str, object]:
        return self._rule.state()

    def load_learned_state(self, state: Mapping[str, object]) -> None:
        self._rule.load(state)

    def _of_the_pass(self, attempt: Attempt) -> Tensor:
        losses, logit = attempt.work.mean_losses(), self.model.largest_attention_logit()
        power = logit.double().clamp_min(0) ** _POWER
        return torch.stack([losses.sum(), torch.full_like(power, len(losses)), power])

    def _stands_out(self, of_the_pass: Tensor, signals: rules.Signals) -> bool:
        loss, microbatches, powers = of_the_pass.tolist()
        self._signals = {
            rules.LOSS: loss / max(microbatches, 1),
            rules.LOGIT: powers ** (1 / _POWER),
            **signals,
        }
        self._excess = self._rule.excess(self._signals)
        return self._watch.is_worth_a_recompute(self._excess) or self._skips_this_step()

    def _skips_this_step(self) -> bool:
        return bool(self._excess) and self.context.on_reproducible.on_spike is Action.SKIP

    def _repeats(self) -> bool:
        before, now = self._cleared or {}, self._excess
        return any(math.isclose(before[name], now[name], rel_tol=_ALIKE) for name in before.keys() & now)

    def _replay_step(self, attempt: Attempt) -> Resolution:
        """Replays the step on its own devices, and on peers if the spike repeats."""
        self._rounds += 1
        self._cleared = None
        self._own_update_size = self._stats.own_size()
        runs = [self._gather_run(0, self._sizes.read(attempt.work.losses, was_reduced=True))]
        if lost := self.context.rollback.undo(self.name):
            return Resolution(lost)
        recording = attempt.work.whole_step()
        runs.append(self._replay(0, recording, attempt))
        if Capability.GRAD_BUCKETS in self.model.unseen:
            # The real pass has shown only its losses.
            seen = runs[0].sizes
            runs[0] = StepRun(0, {r: own._replace(loss=seen[r].loss) for r, own in runs[1].sizes.items()})
        self.pending = None
        # On kernels that do not repeat, another result proves nothing unless the step stops standing out.
        if (
            self._rounds == 1
            and self.context.can_retry
            and (found := self._attributor.attribute_recompute(*runs))
        ):
            self.pending = self._explained(found)
            return Resolution(retry=True)
        found = self.context.kernel_tests.refine_whole_step(
            self._replay_on_peers(runs, recording, attempt), attempt
        )
        if not (found or self._peers_that_replayed):
            found = self._attributor.attribute_recompute(*runs, large_changes_only=True)
        if found:
            return Resolution(self._explained(found), retry=True)
        self._cleared = dict(self._excess)
        if self.context.can_retry:
            return Resolution(retry=True)
        return replace(self._real_spike(attempt), retry=True)

    def _replay_on_peers(self, runs: list[StepRun], recording: Tree, attempt: Attempt) -> list[Attribution]:
        found: list[Attribution] = []
        for run in self._runs_on_peers(recording, attempt):
            runs.append(run)
            # A whole step is costly, so more peers replay it only if the first disagrees.
            if not (found := self._attributor.attribute_peer_runs(runs)):
                break
        self._peers_that_replayed = len(runs) - 2

        def redo() -> Vote:
            own = self._replay(0, recording, attempt)
            return self._attributor.vote([own, *self._runs_on_peers(recording, attempt)])

        return trial.try_suspects(
            found,
            step=attempt.step,
            strikes=self.context.strikes,
            redo=redo,
            device_of=self.peers.layout.first_of_replica,
            effort=trial.FOR_WHOLE_STEPS,
        )

    def _runs_on_peers(self, recording: Tree, attempt: Attempt) -> Iterator[StepRun]:
        buffer = None
        with contextlib.suppress(TypeError, torch.OutOfMemoryError):
            buffer = pack(recording, self.model.device)
        for offset in self.ring.offsets:
            if (received := self.ring.send_recv(buffer, offset, channel=self.name)) is None:
                return
            yield self._replay(offset, unpack(received), attempt)

    def _replay(self, offset: int, recording: Tree, attempt: Attempt) -> StepRun:
        observers = Observers()
        sizes = OwnSizes(self.model, observers)
        attempt.work.replay_step(recording, observers, 1)
        return self._gather_run(offset, sizes.read(attempt.work.losses, was_reduced=False))

    def _gather_run(self, offset: int, own: PassNorms) -> StepRun:
        return StepRun(
            offset, {rank: PassNorms(*sizes) for rank, sizes in self.peers.world.gather(own).items()}
        )

    def _real_spike(self, attempt: Attempt) -> Resolution:
        action, has_peers = self.context.on_reproducible.on_spike, self._peers_that_replayed > 0
        where = "on other devices too" if has_peers else "again on the same devices; no others could try"
        reason = f"{self._what()} The same batches give it {where}."
        attribution = Attribution(
            verdict=Verdict.REPRODUCIBLE, check=self.name, reason=reason, proposed_action=action
        )
        attribution, *others = reread_batches(self, attempt, attribution)
        if attribution.verdict is not Verdict.REPRODUCIBLE:
            self._cleared = None
            return Resolution([attribution, *others])
        if not has_peers and (faults := self.context.kernel_tests.test_all_linears(attribution, attempt)):
            return Resolution(faults)
        is_news = action is Action.STOP or not self._watch.is_in_spike
        self._note_real(attempt.step)
        self._cleared = None
        return Resolution([attribution] if is_news else [], skip=action is Action.SKIP)

    def _note_real(self, step: int) -> None:
        had_tries = self._watch.has_tries
        self._watch.record_real_spike(self._excess)
        if had_tries and not self._watch.has_tries:
            self.context.reporter.notice(step, self.name, OUT_OF_TRIES_NOTICE)

    def _what(self) -> str:
        name, times = max(self._excess.items(), key=lambda item: item[1])
        return f"The {name} is {times:.3g} times what is usual."

    def _explained(self, attributions: Sequence[Attribution]) -> list[Attribution]:
        return [
            replace(a, reason=f"{self._what()} {a.reason}", last_pass=self.last_pass(""))
            for a in attributions
        ]
