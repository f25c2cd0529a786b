"""Reports a checkpoint that cannot be trained on, marks it, and ends the launch."""

import contextlib
import time
import traceback
from dataclasses import replace
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from megatron_sdc.core.reporter import Reporter
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.checkpoints.choice import local_checkpoint_clause, resume_point
from megatron_sdc.formats.checkpoints.marks import DAMAGED, Mark
from megatron_sdc.mcore.checkpoints.folders import CHECK, Folders
from megatron_sdc.mcore.checkpoints.steer import Source
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict

_SECONDS_TO_REPORT = 30
_READERS = ("torch/serialization.py", "checkpoint/filesystem.py")


class RejectedCheckpoint(SystemExit):
    """Ends a launch whose checkpoint cannot be trained on."""

    def __init__(self, *, is_curable: bool) -> None:
        super().__init__(EXIT_STOPPED)
        self.is_curable = is_curable
        """Whether a restart would load an older one."""


def reject(folders: Folders, source: Source, damage: str, *, observe: bool) -> Source:
    """Reports the damage, and exits on every rank. All ranks call it together.

    Observe mode trains on all the same, so there it returns the source with the damage as its doubt.
    """
    is_curable = folders.world.rank == 0 and _report(
        folders, source, damage, folders.reporter, is_certain=True, observe=observe
    )
    if not observe:
        raise RejectedCheckpoint(is_curable=folders.world.gather(is_curable)[0])
    return replace(source, choice=replace(source.choice, doubt=f"{DAMAGED}: {damage}"))


def reject_unreadable(folders: Folders, source: Source, error: BaseException) -> NoReturn:
    """Reports that the trainer could not read the checkpoint, and exits. It is not for observe mode.

    The error may have met only some ranks, so the first of them reports it and no collective is used.
    """
    store = dist.distributed_c10d._get_default_store()
    deadline = time.monotonic() + _SECONDS_TO_REPORT
    # The store goes when the rank that serves it does.
    with contextlib.suppress(RuntimeError):
        if store.add("megatron_sdc/unreadable", 1) == 1:
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"[:300]
            damage = f"it cannot be read ({cause})"
            _report(folders, source, damage, folders.reporter.speaking(), is_certain=False, observe=False)
            store.add("megatron_sdc/reported", 1)
        while not store.add("megatron_sdc/reported", 0) and time.monotonic() < deadline:
            time.sleep(0.05)
    raise RejectedCheckpoint(is_curable=False) from error


def comes_from_reading(error: BaseException) -> bool:
    """Returns whether a load has failed in reading a file.

    Megatron's objections to what it has read, such as a changed learning rate, do not count.
    """
    failures = [(error, traceback.extract_tb(error.__traceback__))]
    if isinstance(error, CheckpointException):
        failures = list(error.failures.values())
    return any(
        isinstance(cause, OSError) or any(frame.filename.endswith(_READERS) for frame in frames)
        for cause, frames in failures
        if not isinstance(cause, MemoryError | torch.OutOfMemoryError)
    )


def _report(
    folders: Folders, source: Source, damage: str, reporter: Reporter, *, is_certain: bool, observe: bool
) -> bool:
    """Marks the checkpoint if it may, and reports the incident and where a restart resumes, on one rank.

    Returns whether a restart would load an older one.
    """
    step = source.choice.step
    folder = source.folder
    assert step and folder
    catalog = folders.catalog(folder)
    older = catalog.newest_usable(before=step)
    is_foreign = source.is_pretrained or source.choice.is_single or not folders.may_change(folder)
    is_marked = False
    # A checkpoint that cannot be read now may be fine once the storage is, so only certain damage is marked.
    if is_certain and not (observe or is_foreign):
        with contextlib.suppress(OSError):
            catalog.mark({step: Mark(DAMAGED, damage)})
            is_marked = True
            folders.settle(catalog)
            older = resume_point(catalog)

    if source.non_persistent:
        name = f"The non-persistent checkpoint of step {step}"
    elif source.choice.is_single:
        name = folders.name_of(folder)
    else:
        name = folders.name_of_checkpoint(folder, step)
    advice = f"The newest good one is that of step {older.step}." if older else "There is no older good one."
    reason = f"{name} cannot be trained on: {damage}. {advice}"
    attribution = Attribution(
        verdict=Verdict.CHECKPOINT, check=CHECK, reason=reason, proposed_action=Action.STOP
    )
    reporter.incidents([Incident.before_training(step, [attribution])])
    if observe:
        return False

    if not older:
        how = "there is no checkpoint to resume from"
    elif is_marked:
        how = f"a restart resumes from step {older.step}{local_checkpoint_clause(catalog)}"
    elif source.non_persistent:
        how = f"to resume from step {older.step}, move the non-persistent checkpoints away"
    else:
        how = f"to resume from the older one, pass --ckpt-step {older.step}"
    reporter.resume_point(older.step if older else None, how)
    reporter.summary(step, {})
    return bool(older and is_marked)
