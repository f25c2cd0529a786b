"""What goes around a trainer's load: choose a checkpoint, load it, verify it, and try again or reject it."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from megatron_sdc.errors import exit_with
from megatron_sdc.formats.checkpoints.records import CheckpointRecord
from megatron_sdc.mcore import te
from megatron_sdc.mcore.checkpoints.fingerprints import stored_tensors
from megatron_sdc.mcore.checkpoints.folders import CHECK, Folders
from megatron_sdc.mcore.checkpoints.reject import comes_from_reading, reject, reject_unreadable
from megatron_sdc.mcore.checkpoints.restart import resume_restart_in_full, submission_of
from megatron_sdc.mcore.checkpoints.steer import Source, Steering
from megatron_sdc.mcore.checkpoints.verify import Verification, find_non_finite, verify
from megatron_sdc.mcore.optimizers.fsdp import optimizer_of
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict


class Loads:
    """Runs the loads of one launch, and keeps what its saves and its stop need to know about them."""

    def __init__(self, folders: Folders, settings: Any, *, observe: bool) -> None:
        self._folders = folders
        self._settings = settings
        self._observe = observe
        self._storage = folders.storage
        self._steering = Steering(folders, observe=observe)
        self.record: CheckpointRecord | None = None
        """The record of the checkpoint that training goes on from."""
        self.resumed_from: Path | None = None
        """The folder of the run that this launch continues."""
        self.can_start_afresh = True
        """Whether the same flags would start the run again if its checkpoints were gone."""
        self.caveat = ""
        """The `caveat` that the records of all checkpoints of this launch inherit."""
        self.origin = ""
        """The `origin` that the records of all checkpoints of this launch inherit."""
        self.submission = submission_of(self._storage.settings)
        """The `submission` in the records of all checkpoints of this launch."""
        if warning := te.refusal_warning(settings, saves=bool(self._storage.settings.save)):
            folders.reporter.notice(0, CHECK, warning)

    def reads(self, folder: Path) -> bool:
        """Returns whether a restart with the same flags looks for its checkpoint in this folder."""
        load = self._folders.of(self._storage.settings.load)
        return load is not None and load.resolve() == folder.resolve()

    def load(
        self,
        load: Callable[[], Any],
        chunks: Sequence[Any],
        optimizer: Any,
        scheduler: Any,
        *,
        is_elsewhere: bool,
    ) -> Any:
        """Runs the trainer's `load` and returns its result, which begins with the step.

        All ranks call it together, and all exit if the checkpoint is rejected. `is_elsewhere` says that
        the trainer reads another folder than `--load`.
        """
        settings = self._storage.settings
        if not is_elsewhere and self._folders.save and self.reads(self._folders.save):
            resume_restart_in_full(self._folders, self.submission)
        source = of_this_run = self._choose(None if is_elsewhere else settings.load, is_pretrained=False)
        starts_afresh = of_this_run.choice.starts_afresh
        marked = of_this_run.choice.marked
        if not self._observe:
            self._folders.set_aside_local(0, marked.__contains__)
        has_own = is_elsewhere or self._steering.has_own_checkpoint()
        if settings.pretrained_checkpoint and (starts_afresh or not has_own):
            source = self._choose(settings.pretrained_checkpoint, is_pretrained=True)

        damaged_ranks: list[int] = []
        for is_retry in (False, True):
            with self._steering.steering(source, marked, hides_load=starts_afresh and has_own):
                result = self._try_to_load(load, source, chunks)
            source = self._loaded_source(source, of_this_run)
            step = source.choice.step
            if not step or self._steering.newer_non_persistent(source):
                # The trainer has loaded nothing, or a checkpoint that cannot be looked at.
                verification = Verification()
                break
            verification = self._verify(source, chunks, optimizer, is_quiet=is_retry)
            damage = verification.damage
            if source.record and self._is_resumed() and result[0] != source.record.step:
                source = self._reject(source, f"it holds step {result[0]}")
            elif damage and (is_retry or self._observe):
                source = self._reject(source, next(iter(damage.values())))
            elif damage:
                # The device may have been wrong, and not the file.
                damaged_ranks = list(damage)
                # Loading adds to the scheduler's count. A job that only evaluates has none.
                if scheduler:
                    scheduler.num_steps = 0
                continue
            elif damaged_ranks:
                self._report_second_try(damaged_ranks, step)
            break
        self._remember(source, result[0], is_verified=verification.is_complete)
        return result

    def _choose(self, path: str | None, *, is_pretrained: bool) -> Source:
        source = self._steering.choose(path, is_pretrained=is_pretrained)
        if source.choice.damage:
            return self._reject(source, source.choice.damage)
        return source

    def _reject(self, source: Source, damage: str) -> Source:
        return reject(self._folders, source, damage, observe=self._observe)

    def _try_to_load(self, load: Callable[[], Any], source: Source, chunks: Sequence[Any]) -> Any:
        """Returns the result of `load`. Exits if it cannot read a checkpoint of this model and layout."""
        try:
            return load()
        except (Exception, CheckpointException) as error:
            if advice := te.explain_refusal(error):
                exit_with(advice)
            # With another model or layout, the cause is more likely in the flags.
            record = source.record
            is_known = record and stored_tensors(chunks, None).keys() <= record.fingerprints.keys()
            if self._observe or not (is_known and comes_from_reading(error)):
                raise
            traceback.print_exception(error)
            if newer := self._steering.newer_non_persistent(source):
                source = source.taking(newer)
            reject_unreadable(self._folders, source, error)

    def _loaded_source(self, chosen: Source, of_this_run: Source) -> Source:
        """Returns the source that the trainer has in fact loaded, which may not be the chosen one."""
        source = chosen
        if source.is_pretrained and not self._storage.is_finetune():
            # Bridge has found something else to resume from, such as a non-persistent checkpoint.
            source = replace(of_this_run, record=None)
        if newer := self._steering.newer_non_persistent(source):
            source = self._steering.follow(source, newer)
        return source

    def _is_resumed(self) -> bool:
        """Returns whether training goes on from the loaded checkpoint's step. It is valid after the load."""
        is_renumbered = getattr(self._storage.settings, "override_ckpt_iteration", None) is not None
        return not (self._storage.is_finetune() or is_renumbered)

    def _verify(
        self, source: Source, chunks: Sequence[Any], optimizer: Any, *, is_quiet: bool
    ) -> Verification:
        """Compares what was loaded with its record, if it has one, and then looks for NaN and Inf."""
        storage = self._storage
        with_state = optimizer is not None and storage.loads_optimizer() and not storage.is_finetune()
        adapter = optimizer_of(optimizer, chunks, self._settings) if with_state else None
        verification = Verification()
        if source.record:
            verification = verify(self._folders, source, chunks, adapter, self._settings)
            if not (verification.damage or is_quiet):
                self._folders.reporter.say(
                    f"the checkpoint of step {source.record.step} {verification.summary}"
                )
        if self._is_resumed() and not verification.damage:
            verification = replace(verification, damage=find_non_finite(self._folders.world, chunks, adapter))
        return verification

    def _report_second_try(self, ranks: list[int], step: int) -> None:
        attribution = Attribution(
            verdict=Verdict.TRANSPORT,
            check=CHECK,
            reason="The checkpoint arrived damaged, and whole when it was loaded again.",
            candidates=tuple(ranks),
            proposed_action=Action.REPAIR,
        )
        self._folders.reporter.incidents([Incident.before_training(step, [attribution])])

    def _remember(self, source: Source, loaded_step: int, *, is_verified: bool) -> None:
        """Sets the public attributes from the outcome of a load."""
        settings = self._storage.settings
        choice = source.choice
        record = source.record
        is_resumed = self._is_resumed()
        has_loaded = bool(loaded_step or source.is_pretrained or (settings.load and not choice.is_empty))
        self.can_start_afresh = not has_loaded or bool(settings.pretrained_checkpoint)
        self.resumed_from = source.folder if is_resumed and choice.step and not choice.is_single else None
        self.record = record if is_resumed and loaded_step == choice.step else None

        if choice.doubt:
            self.caveat = f"it descends from a checkpoint that was {choice.doubt}"
        elif record and record.caveat:
            self.caveat = record.caveat
        else:
            self.caveat = choice.inherited_caveat

        self.origin = record.origin if record else ""
        if has_loaded and not (record and is_verified):
            self.origin = "descends from an unverified load"
            if step := loaded_step or choice.step:
                self.origin += f" of step {step}"
