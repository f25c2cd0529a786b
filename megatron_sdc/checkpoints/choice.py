"""Which checkpoint a launch resumes from."""

import contextlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megatron_sdc.checkpoints.catalog import Catalog, Status
from megatron_sdc.errors import SDCError


@dataclass(kw_only=True)
class Choice:
    """In plain values, since one rank makes it for all. With no step, Megatron decides."""

    step: int | None = None
    record: dict[str, Any] | None = None
    damage: str = ""
    """What is wrong with it, if nobody has known so far."""
    is_empty: bool = False
    starts_afresh: bool = False
    marked: list[int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def choose(folder: Path, latest: int | None, asked_for: int | None, *, observe: bool) -> Choice:
    """`latest` is Megatron's own choice if that is known, and 0 for a release checkpoint."""
    try:
        catalog = Catalog(folder, latest)
        with contextlib.suppress(OSError):
            if catalog.undo_unfinished_save():
                catalog = Catalog(folder, latest)
    except OSError:
        return Choice(is_empty=True)
    choice = Choice(marked=list(catalog.marks), is_empty=not (catalog.has_latest or asked_for))
    if choice.is_empty or (catalog.latest == 0 and not asked_for):
        return choice
    fixed = asked_for or (catalog.latest if observe else None)
    # A step that Megatron names and that has no folder is Megatron's to complain about.
    if (wanted := fixed or catalog.latest) and wanted not in catalog.steps:
        return choice
    steps = (
        [fixed] if fixed else [step for step in reversed(catalog.steps) if step <= (catalog.latest or step)]
    )
    for checkpoint in map(catalog.checkpoint, steps):
        is_news = checkpoint.status is Status.DAMAGED and checkpoint.step not in catalog.marks
        said = f"The checkpoint of step {checkpoint.step} is {checkpoint.status}: {checkpoint.reason}."
        if not (fixed or is_news or checkpoint.is_usable):
            choice.notices.append(f"{said} It is passed over.")
            continue
        choice.step, choice.record = checkpoint.step, asdict(checkpoint.record) if checkpoint.record else None
        choice.damage = checkpoint.reason * is_news
        choice.notices += [f"{said} It is loaded all the same."] * (bool(checkpoint.reason) and not is_news)
        return choice
    if not any(mark.allows_fresh_start for mark in catalog.marks.values()):
        raise SDCError(
            f"no checkpoint in {str(folder)!r} is safe to resume from; see `megatron-sdc checkpoints`. "
            "--ckpt-step loads one all the same"
        )
    choice.notices.append("The fault may be as old as the run, so training starts afresh.")
    choice.starts_afresh = choice.is_empty = True
    return choice
