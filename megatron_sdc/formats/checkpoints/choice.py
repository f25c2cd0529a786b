"""Chooses the checkpoint that a launch resumes from. Commands that predict a restart use the same rules."""

import contextlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import Catalog, Checkpoint, Status, is_rewritten
from megatron_sdc.formats.checkpoints.marks import MARK, read_mark
from megatron_sdc.formats.checkpoints.non_persistent import LATEST_RECORD, latest_record
from megatron_sdc.formats.checkpoints.records import CheckpointRecord, inherited_caveat
from megatron_sdc.formats.io import JsonObject, UnreadableError


@dataclass(kw_only=True)
class Choice:
    """What a launch is to load. It holds only plain values, since one rank chooses and sends it to all."""

    step: int | None = None
    """The step to load. With None, Megatron decides."""
    record: JsonObject | None = None
    non_persistent_record: JsonObject | None = None
    """The record of the latest non-persistent checkpoint, in case the trainer takes that one."""
    non_persistent_caveat: str = ""
    inherited_caveat: str = ""
    """The caveat of the checkpoint, if `record` does not hold it."""
    damage: str = ""
    """What is wrong with the checkpoint, if this launch is the first to find it."""
    doubt: str = ""
    """Why the checkpoint should not be loaded, if it is loaded all the same."""
    is_single: bool = False
    """Whether the folder is itself the checkpoint."""
    is_empty: bool = False
    starts_afresh: bool = False
    marked: list[int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def resume_point(catalog: Catalog) -> Checkpoint | None:
    """Returns the checkpoint that a restart loads, unless it finds a newer one on its nodes."""
    regular = _regular_resume_point(catalog)
    if catalog.has_latest and not regular:
        return None
    non_persistent = catalog.of_non_persistent()
    if non_persistent and (step := non_persistent.tracked) and step > (regular.step if regular else 0):
        newer = non_persistent.checkpoint(step)
        if step in non_persistent.steps and newer.is_usable and step not in catalog.marks:
            return newer
    return regular


def local_resume_step(catalog: Catalog) -> int | None:
    """Returns the step of the local checkpoint that a restart prefers if its nodes still have it, or None."""
    step = catalog.non_persistent.local_step
    other = resume_point(catalog)
    is_refused = catalog.has_latest and not other
    if is_refused or step in catalog.marks or step <= (other.step if other else 0):
        return None
    return step


def local_checkpoint_clause(catalog: Catalog) -> str:
    """Returns the end of a sentence on where a restart resumes. It is empty without a local checkpoint."""
    if step := local_resume_step(catalog):
        return f"; if its nodes still have the local checkpoint of step {step}, it resumes from that"
    return ""


def _regular_resume_point(catalog: Catalog) -> Checkpoint | None:
    return catalog.newest_usable() if catalog.has_latest and catalog.latest != 0 else None


def fallback_clause(catalog: Catalog) -> str:
    """Returns what a restart does if it has no resume point, as words that follow "it" in a message."""
    if catalog.latest == 0:
        return "loads the release checkpoint"
    if not catalog.has_latest or catalog.allows_fresh_start:
        return "starts afresh, or from its pretrained checkpoint"
    return "is refused"


def choose(
    folder: Path, latest: int | None, asked_for: int | None, *, observe: bool, records: Path | None = None
) -> Choice:
    """Chooses what a launch loads from a save folder, or raises SDCError if nothing in it is safe.

    One rank calls this before the load. `latest` is Megatron's own choice if that is known, and 0 for a
    release checkpoint. `asked_for` is the step of `--ckpt-step`.
    """
    try:
        catalog = Catalog(folder, records)
        with contextlib.suppress(OSError):
            if catalog.undo_unfinished_save():
                catalog = Catalog(folder, records)
    except (FileNotFoundError, NotADirectoryError):
        return Choice(is_empty=True)
    except OSError as error:
        # Megatron may still manage to load from it, and would then pass over no mark.
        if not observe:
            raise SDCError(f"cannot look at the checkpoints in {str(folder)!r}: {error.strerror}") from error
        doubt = f"in a folder that could not be read ({error.strerror})"
        return Choice(doubt=doubt, notices=[f"The checkpoint is {doubt}, so it is not verified."])
    choice = Choice(marked=list(catalog.marks), is_empty=not (catalog.has_latest or asked_for))
    if record := latest_record(catalog.folder):
        choice.non_persistent_record = asdict(record)
    choice.non_persistent_caveat = inherited_caveat(catalog.folder, LATEST_RECORD)
    if choice.is_empty and catalog.allows_fresh_start and not resume_point(catalog):
        return _with_fresh_start(choice)
    if choice.is_empty or (0 in (latest, catalog.latest) and not asked_for):
        return choice
    if fixed := asked_for or (observe and (latest or catalog.tracked)):
        # A step that has no folder is Megatron's to complain about.
        if fixed not in catalog.steps:
            return choice
        return _with_checkpoint(catalog.checkpoint(fixed), catalog, choice)
    if not catalog.steps:
        return choice
    if trouble := catalog.trouble_with_latest():
        choice.notices.append(trouble)
    usable = _regular_resume_point(catalog)
    newer = [
        step for step in catalog.steps if (usable.step if usable else 0) < step <= (catalog.latest or step)
    ]
    for checkpoint in map(catalog.checkpoint, reversed(newer)):
        if _is_newly_damaged(checkpoint, catalog):
            return _with_checkpoint(checkpoint, catalog, choice)
        choice.notices.append(f"{_describe(checkpoint)} It is passed over.")
    if usable:
        return _with_checkpoint(usable, catalog, choice)
    if not catalog.allows_fresh_start:
        raise SDCError(
            f"no checkpoint in {str(folder)!r} is safe to resume from; see `megatron-sdc checkpoints`. "
            "--ckpt-step loads one all the same"
        )
    return _with_fresh_start(choice)


def choose_single(path: Path, *, observe: bool) -> Choice:
    """Makes the choice for a folder that is itself one checkpoint, which Megatron-Bridge can load."""
    if (mark := read_mark(path)) and not observe:
        raise SDCError(f"{str(path)!r} is {mark.status}: {mark.reason}. Its {MARK} says so")
    choice = Choice(is_single=True, doubt=f"{mark.status}: {mark.reason}" if mark else "")
    choice.inherited_caveat = inherited_caveat(path)
    with contextlib.suppress(UnreadableError):
        if not is_rewritten(path):
            record = CheckpointRecord.read(path)
            choice.step = record.step
            choice.record = asdict(record)
    return choice


def _with_fresh_start(choice: Choice) -> Choice:
    choice.notices.append("The fault may be as old as the run, so training starts afresh.")
    choice.starts_afresh = choice.is_empty = True
    return choice


def _with_checkpoint(checkpoint: Checkpoint, catalog: Catalog, choice: Choice) -> Choice:
    choice.step = checkpoint.step
    choice.record = asdict(checkpoint.record) if checkpoint.record else None
    choice.inherited_caveat = inherited_caveat(checkpoint.path) or catalog.why_mark_is_unknown(
        checkpoint.step
    )
    if _is_newly_damaged(checkpoint, catalog):
        choice.damage = checkpoint.reason
    elif checkpoint.reason or not checkpoint.is_usable:
        choice.notices.append(f"{_describe(checkpoint)} It is loaded all the same.")
        choice.doubt = "" if checkpoint.is_usable else f"{checkpoint.status}: {checkpoint.reason}"
    return choice


def _is_newly_damaged(checkpoint: Checkpoint, catalog: Catalog) -> bool:
    """Returns whether damage has no mark yet. It then stops one launch, so that it does not go unnoticed."""
    return checkpoint.status is Status.DAMAGED and checkpoint.step not in catalog.marks


def _describe(checkpoint: Checkpoint) -> str:
    return f"The checkpoint of step {checkpoint.step} is {checkpoint.status}: {checkpoint.reason}."
