"""One of a campaign's protections at work: Megatron's checks, the published rule, or ours."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.rerun_state_machine import RerunMode, RerunValidationStatus, get_rerun_state_machine
from megatron.core.utils import check_param_hashes_across_dp_replicas
from megatron.training import get_run_config, training

from megatron_sdc.formats.events import latest_events
from megatron_sdc.formats.io import JsonObject
from megatron_sdc.lab.campaign.protections import NO_PROTECTION, Protection
from megatron_sdc.lab.campaign.scoring import Alarm
from megatron_sdc.lab.campaign.trainer import CampaignTrainer, StepOutput
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.trainers.megatron_lm import ProtectionCallback
from megatron_sdc.verdict import strikes
from megatron_sdc.verdict.rates import MOST_CHANCE_OF_STRIKES
from megatron_sdc.verdict.types import Action, Verdict
from megatron_sdc.verdict.update_rules import GRADIENT, PUBLISHED_UPDATE, PublishedRule

_RERUN = "rerun_state_machine"
_PUBLISHED_EPSILON = 1e-8


class ProtectedRun:
    """Trains under one protection. All of its state is in attributes, so a `StateSnapshot` restores it."""

    def __init__(self, trainer: CampaignTrainer, protection: Protection, folder: Path, warm_up: int) -> None:
        # The trainer is behind a function, so that a snapshot of this object does not take it in too.
        self._trainer: Callable[[], CampaignTrainer] = lambda: trainer
        self._protection = protection
        self._folder = folder
        self._rule = PublishedRule(warm_up)
        self._ours: ProtectionCallback | None = None
        self._alarms: list[Alarm] = []
        self._rejections: list[tuple[RerunValidationStatus, str]] = []

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Turns the protection on for the length of the block. All ranks enter it together."""
        context = self._trainer().context
        config = self._protection.sdc
        self._plain_step = training.train_step
        chance = math.inf if self._protection.third_strike_convicts else MOST_CHANCE_OF_STRIKES
        with (
            self._megatrons_checks(),
            patched(training, train_step=training.train_step, save_checkpoint=training.save_checkpoint),
            patched(strikes, MOST_CHANCE_OF_STRIKES=chance),
        ):
            if config:
                self._ours = ProtectionCallback(dataclasses.replace(config, dir=str(self._folder)))
                self._ours.on_setup_start(context)
                self._ours.on_data_init_start(context)
                self._ours.on_train_start(context)
            yield
            if self._ours:
                self._ours.on_train_end(context)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Turns the protection off for the length of the block, inside `in_force`."""
        with (
            patched(self, _protection=NO_PROTECTION, _ours=None),
            patched(training, train_step=self._plain_step),
            self._megatrons_checks(),
        ):
            yield

    @contextlib.contextmanager
    def _megatrons_checks(self) -> Iterator[None]:
        protection = self._protection
        machine = get_rerun_state_machine()
        checks = get_run_config().rerun_state_machine
        ddp = self._trainer().context.model[0].ddp_config
        # Megatron turns its NaN checks off under dynamic loss scaling.
        checks_nan = protection.checks_nan and checks.check_for_nan_in_loss
        mode = RerunMode.VALIDATE_RESULTS if protection.reruns else RerunMode.DISABLED
        with (
            patched(checks, check_for_nan_in_loss=checks_nan, check_for_spiky_loss=protection.checks_loss),
            patched(ddp, check_for_nan_in_grad=checks_nan, check_for_large_grads=protection.checks_gradients),
            patched(machine, mode=mode, _log_validation_error_to_file=lambda **given: self._note(**given)),
        ):
            yield

    def train_step(self) -> StepOutput:
        """Trains the next step under the protection, and notes its alarms. All ranks call it together."""
        trainer = self._trainer()
        step = trainer.step + 1
        trainer.begin_step()
        if self._ours:
            self._ours.on_train_step_start(trainer.context)
        result = self._under_the_rule(step) if self._protection.recomputes_once else trainer.compute_step()
        if self._ours:
            self._ours.on_train_step_end(trainer.context)
        if self._protection.reruns and trainer.passes > 1:
            self._gather_rejections(step, is_stopped=result.is_stopped)
        if result.is_stopped:
            return result
        trainer.end_step()
        interval = self._protection.hash_interval
        if interval and step % interval == 0 and not self._replicas_agree():
            note = "Parameter hashes not matching across DP replicas"
            self._alarms.append(Alarm(step, "weight_hash", verified_step=step - interval, note=note))
            return StepOutput(is_stopped=True)
        return result

    def alarms(self) -> list[Alarm]:
        """Returns the alarms so far, in order. All ranks call it together."""
        incidents = []
        if self._ours:
            world = self._trainer().world
            own = latest_events(self._folder, ["incident"]) if world.rank == 0 else []
            incidents = world.gather(own)[0]
        # A spike that is found to be real and is applied is no finding of a fault.
        ours = [
            _alarm_of(incident)
            for incident in incidents
            if incident["verdict"] != Verdict.REPRODUCIBLE or incident["action"] in (Action.STOP, Action.SKIP)
        ]
        return sorted(self._alarms + ours, key=lambda alarm: alarm.step)

    def _replicas_agree(self) -> bool:
        return bool(check_param_hashes_across_dp_replicas(self._trainer().context.model, cross_check=True))

    def _note(self, status: RerunValidationStatus, result: Any, message: str) -> None:
        self._rejections.append((status, message))

    def _gather_rejections(self, step: int, *, is_stopped: bool) -> None:
        """Makes an alarm of what the rerun state machine has rejected. All ranks call it together."""
        gathered = self._trainer().world.gather(self._rejections)
        self._rejections = []
        rejections = {rank: notes for rank, notes in gathered.items() if notes}
        if not rejections:
            return
        not_reproducible = RerunValidationStatus.FIRST_RERUN_NOT_REPRODUCIBLE
        suspects = [rank for rank, notes in rejections.items() if notes[-1][0] == not_reproducible]
        if not suspects and is_stopped and len(rejections) == 1:
            # After a result that repeats, Megatron's restart tries that rank's batch on another GPU.
            suspects = list(rejections)
        note = next(iter(rejections.values()))[0][1]
        self._alarms.append(Alarm(step, _RERUN, tuple(suspects), step - 1 if is_stopped else None, note))

    def _under_the_rule(self, step: int) -> StepOutput:
        """Computes the step, and once more if the published rule objects. That attempt is always kept."""
        trainer = self._trainer()
        go_back = trainer.mark()
        result = trainer.compute_step()
        signals = self._signals(result)
        if self._rule.excess(signals):
            self._alarms.append(Alarm(step, "published_rule"))
            go_back()
            result = trainer.compute_step()
            signals = self._signals(result)
        if all(map(math.isfinite, signals.values())):
            self._rule.learn(signals)
        return result

    def _signals(self, result: StepOutput) -> dict[str, float]:
        """Returns each signal's largest value on any rank, so that all decide alike. All ranks call it."""
        trainer = self._trainer()
        sizes = []
        for inner in (part.optimizer for part in trainer.optimizers):
            for group in inner.param_groups:
                for state in filter(None, map(inner.state.get, group["params"])):
                    ratio = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + _PUBLISHED_EPSILON)
                    sizes.append(ratio.norm() * (float(group["lr"]) / math.sqrt(ratio.numel())))
        update = float(torch.stack(sizes).amax()) if sizes else 0.0
        norm = math.inf if result.is_skipped or result.gradient_norm is None else result.gradient_norm
        own = torch.tensor([update, norm], dtype=torch.float64).nan_to_num(math.inf, math.inf)
        return dict(
            zip((PUBLISHED_UPDATE, GRADIENT), trainer.world.all_reduce_max(own).tolist(), strict=True)
        )


def _alarm_of(incident: JsonObject) -> Alarm:
    step = incident["step"]
    ranks = () if incident["verdict"] == Verdict.INCONCLUSIVE else tuple(incident["ranks"])
    verified_step = None
    if incident["action"] == Action.STOP:
        verified_step = (incident["suspect_from"] or step) - 1
    return Alarm(step, incident["check"], ranks, verified_step, incident["verdict"])
