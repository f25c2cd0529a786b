"""Chooses the checkpoint to resume from, and steers the trainer's load to it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import LATEST_STATE, Catalog, path_of, step_of
from megatron_sdc.formats.checkpoints.choice import Choice, choose, choose_single
from megatron_sdc.formats.checkpoints.records import CheckpointRecord, inherited_caveat
from megatron_sdc.mcore.checkpoints.folders import CHECK, Folders
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.startup import on_all_ranks_or_none
from megatron_sdc.mcore.trainers.base import local_folder


@dataclass(frozen=True)
class NonPersistentCheckpoint:
    """Names a non-persistent checkpoint that the trainer has found by itself."""

    step: int
    folder: Path | None
    """The folder that holds the checkpoint's `iter_N` folder, or None on the nodes and in object storage."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """Says which checkpoint a load takes, and what is known about it."""

    folder: Path | None
    """The folder that the setting names, or None if its checkpoints cannot be looked at."""
    choice: Choice
    record: CheckpointRecord | None
    """The record against which the load is verified."""
    is_pretrained: bool
    is_named: bool
    """Whether the setting names an `iter_N` folder, inside `folder`."""
    non_persistent: NonPersistentCheckpoint | None = None
    """The non-persistent checkpoint that the trainer has taken in place of the folder's older checkpoint."""

    def taking(self, checkpoint: NonPersistentCheckpoint) -> "Source":
        """Returns this source with the non-persistent checkpoint as its choice."""
        return replace(self, choice=replace(self.choice, step=checkpoint.step), non_persistent=checkpoint)


class Steering:
    """Chooses a launch's checkpoint, and makes the trainer load it. All ranks make each call together."""

    def __init__(self, folders: Folders, *, observe: bool) -> None:
        self._folders = folders
        self._observe = observe
        self._storage = folders.storage
        self._world = folders.world
        self._non_persistent: NonPersistentCheckpoint | None = None
        """The newest non-persistent checkpoint that the trainer has found inside `steering`."""

    def choose(self, path: str | None, *, is_pretrained: bool) -> Source:
        """Returns rank 0's choice among the checkpoints that a setting names, and prints its notices.

        Every rank exits if none of them may be loaded.
        """
        parent, _, name = (path or "").rstrip("/").rpartition("/")
        named_step = step_of(Path(name)) if self._storage.loads_one_checkpoints_folder else None
        folder = self._folders.of((parent or ".") if named_step else path)
        self._folders.synchronize(folder)
        choice = Choice(is_empty=not path)
        with on_all_ranks_or_none(self._world):
            if self._world.rank == 0 and folder:
                choice = self._choose_on_rank_0(folder, named_step, is_pretrained=is_pretrained)
        choice = Choice(**self._world.broadcast_json(asdict(choice)))
        if choice.doubt or choice.record or not is_pretrained:
            for notice in choice.notices:
                self._folders.reporter.notice(choice.step or 0, CHECK, notice)
        return Source(
            folder=folder,
            choice=choice,
            record=CheckpointRecord(**choice.record) if choice.record else None,
            is_pretrained=is_pretrained,
            is_named=bool(named_step),
        )

    def has_own_checkpoint(self) -> bool:
        """Returns whether the trainer finds a checkpoint in `load`. If not, it takes the pretrained one."""
        exists = self._storage.module.checkpoint_exists
        load = self._storage.settings.load
        return bool(self._world.broadcast_json(self._world.rank == 0 and bool(load and exists(load))))

    @contextlib.contextmanager
    def steering(self, source: Source, marked: Sequence[int], *, hides_load: bool) -> Iterator[None]:
        """Makes a load inside take the source's checkpoint, or a newer non-persistent one.

        Non-persistent checkpoints of the `marked` steps are hidden. With `hides_load`, so is all of `load`.
        """
        storage = self._storage
        choice = source.choice
        find = storage.module._get_non_persistent_iteration

        def find_non_persistent(folder: str | None, *args: Any, **kwargs: Any) -> int:
            step: int = -1 if hides_load else find(folder, *args, **kwargs)
            has_regular_copy = step == choice.step and not source.non_persistent
            if (step in marked or has_regular_copy) and not self._observe:
                _forget_local_checkpoint(*args, *kwargs.values())
                return -1
            # Bridge asks for several folders, and takes the highest step.
            if step > (self._non_persistent.step if self._non_persistent else -1):
                is_global = not storage.local_checkpoints()
                self._non_persistent = NonPersistentCheckpoint(
                    step, local_folder(folder) if is_global else None
                )
            return step

        is_left_to_trainer = self._observe or source.is_named or source.is_pretrained or choice.is_single
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(storage.module, _get_non_persistent_iteration=find_non_persistent))
            if choice.step and not is_left_to_trainer:
                stack.enter_context(storage.loading_step(choice.step))
            if choice.record and choice.record["is_rescue"]:
                # Megatron asks a checkpoint only for what this job would save.
                stack.enter_context(storage.saving_everything())
            if hides_load:
                stack.enter_context(patched(storage.settings, load=None))
            yield

    def newer_non_persistent(self, source: Source) -> NonPersistentCheckpoint | None:
        """Returns the non-persistent checkpoint that the trainer has preferred to the source's, if any.

        It uses no collective.
        """
        found = self._non_persistent
        return found if found and found.step > (source.choice.step or 0) else None

    def follow(self, source: Source, checkpoint: NonPersistentCheckpoint) -> Source:
        """Returns the source for a non-persistent checkpoint that the trainer has loaded, with its record.

        Returns `source` itself if there is no folder in which that checkpoint could be marked.
        """
        choice = source.choice
        noted = choice.non_persistent_record
        record = (
            noted
            if noted and noted["step"] == checkpoint.step and self._storage.local_checkpoints()
            else None
        )
        caveat = choice.non_persistent_caveat
        can_be_marked = self._world.rank == 0 and source.folder is not None and source.folder.is_dir()
        if can_be_marked and checkpoint.folder:
            caveat = caveat or inherited_caveat(path_of(checkpoint.folder, checkpoint.step))
            with contextlib.suppress(OSError):
                found = Catalog(checkpoint.folder).checkpoint(checkpoint.step).record
                record = asdict(found) if found else None
        can_be_marked, record, caveat = self._world.broadcast_json([can_be_marked, record, caveat])
        if not can_be_marked:
            return source
        if not (caveat or record):
            # Without a record of its own, it descends from the regular one.
            caveat = choice.inherited_caveat
        return replace(
            source,
            choice=replace(choice, record=record, inherited_caveat=caveat),
            record=CheckpointRecord(**record) if record else None,
        ).taking(checkpoint)

    def _choose_on_rank_0(self, folder: Path, named_step: int | None, *, is_pretrained: bool) -> Choice:
        """Returns the choice, and brings the save folder's marks up to date. Raises SDCError to refuse."""
        storage = self._storage
        folders = self._folders
        if storage.loads_one_checkpoints_folder and (folder / ".metadata").exists():
            return choose_single(folder, observe=self._observe)
        latest = _latest_step(folder) if storage.reads_latest_state else None
        asked_for = named_step or storage.settings.ckpt_step
        # Another pretrained checkpoint would be another experiment, so none takes this one's place.
        is_fixed = self._observe or is_pretrained
        choice = choose(folder, latest, asked_for, observe=is_fixed, records=folders.records)
        if self._observe:
            return choice
        if is_pretrained and choice.doubt and not storage.settings.ckpt_step:
            name = folders.name_of_checkpoint(folder, choice.step or 0)
            raise SDCError(
                f"the pretrained checkpoint {name!r} is {choice.doubt}. "
                "See `megatron-sdc checkpoints`, which can also lift a mark"
            )
        if choice.starts_afresh and not folders.is_save_folder(folder):
            name = folders.name_of(folder)
            raise SDCError(f"no checkpoint in {name!r} is safe to load; see `megatron-sdc checkpoints`")
        if folders.is_save_folder(folder) and not asked_for:
            with folders.on_rank_0(choice.step or 0, "bring the marks up to date", folder) as catalog:
                if catalog:
                    folders.settle(catalog)
        return choice


def _forget_local_checkpoint(*arguments: Any) -> None:
    """Makes the local checkpoint manager among these arguments forget the latest step that it has seen.

    It may have seen a checkpoint before that was set aside, and would refuse to save an earlier step.
    """
    for context in arguments:
        if isinstance(context, dict) and "local_checkpoint_manager" in context:
            context["local_checkpoint_manager"].latest_iteration = -1


def _latest_step(folder: Path) -> int | None:
    """Returns the step in the trainer's tracker: 0 for a release checkpoint, and None if it is unreadable."""
    # A file that was cut short fails in many ways.
    with contextlib.suppress(Exception):
        state = torch.load(folder / LATEST_STATE, map_location="cpu", weights_only=True)
        return 0 if state.get("release") else int(state["step"])
    return None
