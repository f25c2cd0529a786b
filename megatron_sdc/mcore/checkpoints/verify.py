"""Verifies that a load has delivered what was saved. All ranks call each function together."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_sdc.comm.group import Group
from megatron_sdc.core.checkpoint_contents import BrokenFileError, list_files, read_files, total
from megatron_sdc.formats.checkpoints.catalog import path_of
from megatron_sdc.formats.checkpoints.records import CheckpointRecord, Contents
from megatron_sdc.formats.io import UnreadableError
from megatron_sdc.mcore.checkpoints.fingerprints import own_values, stored_fingerprint, stored_tensors
from megatron_sdc.mcore.checkpoints.folders import Folders
from megatron_sdc.mcore.checkpoints.steer import Source
from megatron_sdc.mcore.data_parallel.base import unwrapped
from megatron_sdc.mcore.models import names
from megatron_sdc.mcore.optimizers.base import MegatronOptimizer, why_state_is_unsupported
from megatron_sdc.state.finite import first_non_finite

_PARTS = {"weights": "weights", "optimizer state": "masters or moments"}


@dataclass(frozen=True, kw_only=True)
class Verification:
    """Holds the result of a comparison with a checkpoint's record. It is the same on all ranks."""

    damage: dict[int, str] = field(default_factory=dict)
    """For each rank that has found something else than was saved, a clause that says what."""
    is_complete: bool = False
    """Whether no part of the checkpoint is left unverified for want of a fingerprint or a readable file."""
    summary: str = ""
    """If there is no damage, the words that complete the sentence "the checkpoint of step N ..."."""


def verify(
    folders: Folders,
    source: Source,
    chunks: Sequence[Any],
    optimizer: MegatronOptimizer | None,
    settings: Any,
) -> Verification:
    """Compares the loaded tensors with the source's record, and reads back what they cannot show."""
    record = source.record
    assert record
    # Each part maps to whether it matches, or to None if the record has no fingerprint for this layout.
    matches: dict[str, bool | None] = {}
    for name, tensors in stored_tensors(chunks, optimizer).items():
        part = name.rpartition(" ")[0]
        if name in record.fingerprints:
            matches[part] = stored_fingerprint(tensors, record.key) == record.fingerprints[name]
        else:
            matches[part] = None
    # The record has no fingerprint of such an optimizer's state, nor of quantized weights and their state.
    is_partial = why_state_is_unsupported(settings) or getattr(settings, "fp8_param_gather", False)
    if is_partial and matches.get("optimizer state") is not False:
        matches["optimizer state"] = None
    rows = folders.world.gather(matches)
    damage = {
        rank: f"the {_PARTS[part]} of rank {rank} do not match its record"
        for rank, row in rows.items()
        for part, is_same in row.items()
        if is_same is False
    }
    unknown = sorted({part for row in rows.values() for part, is_same in row.items() if is_same is None})
    if damage:
        return Verification(damage=damage, is_complete=not unknown)

    is_complete = True
    rest = ""
    if unknown:
        damage, is_complete = _read_back(folders, source, record, only_objects=False)
        if is_complete:
            rest = ", as its files were read back"
        else:
            rest = f", but for its {' and '.join(unknown)}, which could not be read back"
    elif record.objects and source.folder in folders.mirrors:
        # They are small, but object storage would send whole files.
        rest = ", but its RNG and counters are not read back from object storage"
    elif record.objects:
        damage, is_complete = _read_back(folders, source, record, only_objects=True)
        if not is_complete:
            rest = ", but for its RNG and counters, which could not be read back"
    is_compared = is_complete or any(True in row.values() for row in rows.values())
    summary = (
        f"matches its record{rest}" if is_compared else "is in another layout, and could not be read back"
    )
    return Verification(damage=damage, is_complete=is_complete, summary=summary)


def find_non_finite(
    world: Group, chunks: Sequence[Any], optimizer: MegatronOptimizer | None
) -> dict[int, str]:
    """Returns a clause for each rank whose weights or optimizer state hold NaN or Inf."""
    parameters = names.parameters_of([*map(unwrapped, chunks)])
    tensors = own_values(chunks, {name: p for name, p in parameters.items() if p.requires_grad})
    if optimizer:
        tensors.update(optimizer.readable_state())
    found = world.gather(first_non_finite(tensors))
    return {rank: f"{name} holds NaN or Inf" for rank, name in found.items() if name}


def _read_back(
    folders: Folders, source: Source, record: CheckpointRecord, *, only_objects: bool
) -> tuple[dict[int, str], bool]:
    """Reads the checkpoint's files. Returns the damage, and whether all their values have proved right."""
    if not (saved := record.saved_contents(only_objects=only_objects)):
        return {}, False
    own = _read_own_files(folders.world, _location(folders, source), record.key, only_objects=only_objects)
    results = folders.world.gather(own)
    if broken := {rank: text for rank, text in results.items() if isinstance(text, str)}:
        return broken, False
    found = total(Contents(*part) for part in results.values() if part)
    if found.items != saved.items:
        return {}, False
    if found != saved:
        return {0: "the values in its files do not match its record"}, False
    return {}, True


def _location(folders: Folders, source: Source) -> Path:
    """Returns the folder that holds the files of the source's checkpoint."""
    folder = source.folder
    step = source.choice.step
    assert folder and step
    if source.non_persistent and source.non_persistent.folder:
        return path_of(source.non_persistent.folder, step)
    if mirror := folders.mirrors.get(folder):
        in_storage: Path = mirror.path_of(step)
        return in_storage
    return folder if source.choice.is_single else path_of(folder, step)


def _read_own_files(world: Group, checkpoint: Path, key: int, *, only_objects: bool) -> Contents | str | None:
    """Reads this rank's part of the files, which the ranks take in turn.

    Returns their contents, or a clause if one is broken, or None if they cannot be read from here.
    """
    # `.metadata` grows with the job, so rank 0 first tells the others whether they have a file to read.
    # If it cannot list the files, every rank tries.
    files = None
    if world.position == 0:
        with contextlib.suppress(BrokenFileError, UnreadableError):
            files = list_files(checkpoint, only_objects=only_objects)
    readers = world.broadcast_json(len(world) if files is None else len(files))
    if world.position >= readers:
        return Contents(0, 0)
    try:
        if files is None:
            files = list_files(checkpoint, only_objects=only_objects)
        return read_files(checkpoint, files[world.position :: len(world)], key)
    except BrokenFileError as error:
        return str(error)
    except UnreadableError:
        return None
