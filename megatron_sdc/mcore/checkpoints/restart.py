"""Has a supervisor's restart go on from the job's own checkpoint, whatever options the job began with.

A restart repeats the user's command. With `--finetune` or `--no-load-optim`, each would reset the run.
"""

import os

from megatron_sdc.formats.checkpoints.choice import resume_point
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


def resume_restart_in_full(folders: Folders) -> None:
    """Changes the trainer's settings for good if this launch is such a restart. All ranks call it."""
    if not (step := _own_step(folders)):
        return
    settings = folders.storage.settings
    changes = {
        name: value
        for name, value, saving in _FULL_RESUME
        if getattr(settings, name, value) != value and getattr(settings, saving, value) == value
    }
    if changes:
        patch_permanently(settings, **changes)
        names = ", ".join(changes)
        folders.reporter.say(f"this job has saved step {step}, so its restart ignores the given {names}")


def _own_step(folders: Folders) -> int:
    """Returns the step that a restart resumes from, if this submission has saved it, or else 0."""
    step, submission = 0, os.environ.get(SUBMISSION_VARIABLE)
    folder = folders.save if submission else None
    with folders.on_rank_0(0, "tell whether this launch is a restart", folder) as catalog:
        newest = resume_point(catalog) if catalog else None
        if newest and newest.record and newest.record.submission == submission:
            step = newest.step
    return int(folders.world.broadcast_json(step))
