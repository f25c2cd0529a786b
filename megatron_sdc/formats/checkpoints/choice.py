"""Which checkpoint a launch resumes from. Whatever foretells a restart asks `resume_point` too."""

import contextlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import Catalog, Checkpoint, Status, is_rewritten
from megatron_sdc.formats.checkpoints.marks import MARK, read_mark
from megatron_sdc.formats.checkpoints.non_persistent import LATEST_RECORD, latest_record
from megatron_sdc.formats.checkpoints.records import CheckpointRecord, inherited_caveat
from megatron_sdc.formats.io import UnreadableError


@dataclass(kw_only=True)
class Choice:
    """In plain values, since one rank makes it for all. With no step, Megatron decides."""

    step: int | None = None
    record: dict[str, Any] | None = None
    non_persistent_record: dict[str, Any] | None = None
    """For the case that the trainer takes a newer non-persistent checkpoint."""
    non_persistent_caveat: str = ""
    is_non_persistent: bool = False
    """The trainer has taken a newer non-persistent checkpoint."""
    inherited_caveat: str = ""
    """The caveat of the checkpoint, if `record` does not hold it."""
    damage: str = ""
    """What is wrong with it, if nobody has known so far."""
    doubt: str = ""
    """Why it should not be loaded, if it is loaded all the same."""
    is_single: bool = False
    """The folder is itself the checkpoint."""
    is_empty: bool = False
    starts_afresh: bool = False
    marked: list[int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def resume_point(catalog: Catalog) -> Checkpoint | None:
    """The checkpoint from which a restart trains on, unless it finds a newer one on its nodes."""
    regular = _regular_resume_point(catalog)
    if catalog.has_latest and not regular:
        return None
    temporaries = catalog.of_non_persistent()
    if temporaries and (step := temporaries.tracked) and step > (regular.step if regular else 0):
        temporary = temporaries.checkpoint(step)
        if step in temporaries.steps and temporary.is_usable and step not in catalog.marks:
            return temporary
    return regular


def local_resume_step(catalog: Catalog) -> int | None:
    """That of the local checkpoint which a restart takes instead, if its nodes still have it."""
    step, other = catalog.non_persistent.local_step, resume_point(catalog)
    is_refused = catalog.has_latest and not other
    return None if is_refused or step in catalog.marks or step <= (other.step if other else 0) else step


def or_from_the_nodes(catalog: Catalog) -> str:
    """The end of a sentence on where a restart resumes."""
    step = local_resume_step(catalog)
    return f"; if its nodes still have the local checkpoint of step {step}, it resumes from that" * bool(step)


def _regular_resume_point(catalog: Catalog) -> Checkpoint | None:
    return catalog.newest_usable() if catalog.has_latest and catalog.latest != 0 else None


def without_a_checkpoint(catalog: Catalog) -> str:
    """What a restart does if it has no resume point."""
    if catalog.latest == 0:
        return "loads the release checkpoint"
    if not catalog.has_latest or catalog.allows_fresh_start:
        return "starts afresh, or from its pretrained checkpoint"
    return "is refused"


def choose(
    folder: Path, latest: int | None, asked_for: int | None, *, observe: bool, records: Path | None = None
) -> Choice:
    """`latest` is Megatron's own choice if that is known, and 0 for a release checkpoint."""
    try:
        catalog = Catalog(folder, records)
        with contextlib.suppress(OSError):
            if catalog.undo_unfinished_save():
                catalog = Catalog(folder, records)
    except OSError:
        return Choice(is_empty=True)
    choice = Choice(marked=list(catalog.marks), is_empty=not (catalog.has_latest or asked_for))
    if record := latest_record(catalog.folder):
        choice.non_persistent_record = asdict(record)
    choice.non_persistent_caveat = inherited_caveat(catalog.folder, LATEST_RECORD)
    if choice.is_empty and catalog.allows_fresh_start and not resume_point(catalog):
        return _starting_afresh(choice)
    if choice.is_empty or (0 in (latest, catalog.latest) and not asked_for):
        return choice
    if fixed := asked_for or (observe and (latest or catalog.tracked)):
        # A step that has no folder is Megatron's to complain about.
        return _taking(catalog.checkpoint(fixed), catalog, choice) if fixed in catalog.steps else choice
    if not catalog.steps:
        return choice
    choice.notices += filter(None, [catalog.trouble_with_latest()])
    usable = _regular_resume_point(catalog)
    newer = [
        step for step in catalog.steps if (usable.step if usable else 0) < step <= (catalog.latest or step)
    ]
    for checkpoint in map(catalog.checkpoint, reversed(newer)):
        if _is_news(checkpoint, catalog):
            return _taking(checkpoint, catalog, choice)
        choice.notices.append(f"{_said(checkpoint)} It is passed over.")
    if usable:
        return _taking(usable, catalog, choice)
    if not catalog.allows_fresh_start:
        raise SDCError(
            f"no checkpoint in {str(folder)!r} is safe to resume from; see `megatron-sdc checkpoints`. "
            "--ckpt-step loads one all the same"
        )
    return _starting_afresh(choice)


def choose_single(path: Path, *, observe: bool) -> Choice:
    """For the folder of one checkpoint under any name, which Megatron-Bridge loads too."""
    if (mark := read_mark(path)) and not observe:
        raise SDCError(f"{str(path)!r} is {mark.status}: {mark.reason}. Its {MARK} says so")
    choice = Choice(is_single=True, doubt=f"{mark.status}: {mark.reason}" if mark else "")
    choice.inherited_caveat = inherited_caveat(path)
    with contextlib.suppress(UnreadableError):
        if not is_rewritten(path):
            record = CheckpointRecord.read(path)
            choice.step, choice.record = record.step, asdict(record)
    return choice


def _starting_afresh(choice: Choice) -> Choice:
    choice.notices.append("The fault may be as old as the run, so training starts afresh.")
    choice.starts_afresh = choice.is_empty = True
    return choice


def _taking(checkpoint: Checkpoint, catalog: Catalog, choice: Choice) -> Choice:
    choice.step, choice.record = checkpoint.step, asdict(checkpoint.record) if checkpoint.record else None
    choice.inherited_caveat = inherited_caveat(checkpoint.path)
    if _is_news(checkpoint, catalog):
        choice.damage = checkpoint.reason
    elif checkpoint.reason:
        choice.notices.append(f"{_said(checkpoint)} It is loaded all the same.")
        choice.doubt = "" if checkpoint.is_usable else f"{checkpoint.status}: {checkpoint.reason}"
    return choice


def _is_news(checkpoint: Checkpoint, catalog: Catalog) -> bool:
    """Damage stops one launch, so that it is not passed over in silence."""
    return checkpoint.status is Status.DAMAGED and checkpoint.step not in catalog.marks


def _said(checkpoint: Checkpoint) -> str:
    return f"The checkpoint of step {checkpoint.step} is {checkpoint.status}: {checkpoint.reason}."
