"""Has a supervisor's restart go on from the job's own checkpoint, whatever options the job began with.

A restart repeats the user's command. With `--finetune` or `--no-load-optim`, each would reset the run.
"""

import os
from typing import Any

from megatron_sdc.formats.checkpoints.choice import resume_point
from megatron_sdc.formats.checkpoints.records import CheckpointRecord
from megatron_sdc.formats.events import SUBMISSION_VARIABLE
from megatron_sdc.mcore.checkpoints.folders import Folders
from megatron_sdc.mcore.patch import patch_permanently

# Each row has a setting, its value in a full resume, and the setting that must have that value for a save
# to hold what is to be loaded. Megatron-LM before 0.21 has the last two in place of the two before them.
_FULL_RESUME = (
    ("finetune", False, ""),
    ("ckpt_step", None, ""),
    ("override_ckpt_iteration", None, ""),
    ("load_optim", True, "save_optim"),
    ("load_rng", True, "save_rng"),
    ("no_load_optim", None, "no_save_optim"),
    ("no_load_rng", None, "no_save_rng"),
)


def submission_of(settings: Any) -> str:
    """Returns what a job shares with its restarts, or an empty string if it has no supervisor."""
    if not (command := os.environ.get(SUBMISSION_VARIABLE)):
        return ""
    # A script may hold these itself, and an edit of one is meant.
    return " ".join([command, *(str(getattr(settings, name, value)) for name, value, _ in _FULL_RESUME)])


def resume_restart_in_full(folders: Folders, submission: str) -> None:
    """Changes the trainer's settings for good if this launch is such a restart. All ranks call it."""
    own = _own_record(folders, submission)
    step, is_rescue = folders.world.broadcast_json([own.step, own.is_rescue] if own else [0, False])
    settings = folders.storage.settings
    changes = {
        name: value
        for name, value, saving in _FULL_RESUME
        if getattr(settings, name, value) != value
        and (is_rescue or getattr(settings, saving, value) == value)
    }
    if step and changes:
        patch_permanently(settings, **changes)
        names = ", ".join(changes)
        folders.reporter.say(f"this job has saved step {step}, so its restart ignores the given {names}")


def _own_record(folders: Folders, submission: str) -> CheckpointRecord | None:
    """Returns on rank 0 the record of the checkpoint to resume from, if this submission has saved it."""
    folder = folders.save if submission else None
    with folders.on_rank_0(0, "tell whether this launch is a restart", folder) as catalog:
        newest = resume_point(catalog) if catalog else None
        if newest and newest.record and newest.record.submission == submission:
            return newest.record
    return None
