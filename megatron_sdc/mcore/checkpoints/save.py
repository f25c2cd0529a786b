"""Around Megatron's saves: the check before, the record after, and the deletion of older checkpoints."""

import contextlib
import functools
import shutil
import types
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as torch_checkpoint
from megatron.core import dist_checkpointing
from megatron.core.msc_utils import MultiStorageClientFeature
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

from megatron_sdc.core.checkpoint_contents import Items, total
from megatron_sdc.core.manager import CheckpointTrust, SDCManager
from megatron_sdc.formats.checkpoints.catalog import data_files, path_of, step_of
from megatron_sdc.formats.checkpoints.records import CheckpointRecord, Contents
from megatron_sdc.formats.checkpoints.retention import Retention
from megatron_sdc.kernels.fingerprint import derive_key
from megatron_sdc.mcore.checkpoints.fingerprints import stored_fingerprint, stored_tensors
from megatron_sdc.mcore.checkpoints.folders import Folders
from megatron_sdc.mcore.checkpoints.load import Loads
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.patch import patch_permanently, patched

type Write = Callable[[Callable[[], None] | None], Any]
"""Makes the trainer save. The trainer calls the given function once the checkpoint is complete."""


class UnsafeStateError(Exception):
    """The state must not be saved."""


class Saves:
    """Runs the saves of one launch. All ranks make each call together."""

    def __init__(
        self, model: MegatronModel, manager: SDCManager, folders: Folders, devices: list[str], loads: Loads
    ) -> None:
        self._model = model
        self._manager = manager
        self._folders = folders
        self._loads = loads
        self._storage = folders.storage
        self._world = folders.world
        self._folder = folders.save
        self._is_in_object_storage = self._folder in folders.mirrors
        self.devices = devices
        self.steps: set[int] = set()
        """The steps of all checkpoints that this launch has saved."""
        self.doubted: tuple[int, str] | None = None
        """In observe mode, the first step that a fault may have reached, and the caveat."""
        folders.note_non_persistent(0, None)
        if self._folder:
            self._retention = Retention(self._folder, folders.records, folders.reporter.say)
            # Every trainer and release deletes in its own way, but all through these two names.
            with_ours = vars(shutil) | {"rmtree": self._retention.wrap_delete(shutil.rmtree)}
            patch_permanently(self._storage.module, shutil=types.SimpleNamespace(**with_ours))
            if MultiStorageClientFeature.is_enabled():
                client = MultiStorageClientFeature.import_package()
                patch_permanently(client, delete=self._retention.wrap_delete(client.delete))

    def save(
        self, step: int, write: Write, *, is_regular: bool, rescued: CheckpointTrust | None = None
    ) -> Any:
        """Checks the state, has the trainer save it with a record, and returns the trainer's result.

        A regular checkpoint is one that goes into the save folder for good. `rescued` is the trust of the
        snapshot that a rescue saves. Raises UnsafeStateError on every rank if the state is damaged.
        """
        if not self._manager.check_before_save(step):
            raise UnsafeStateError
        if step in self.steps and not rescued:
            # At a new batch size Megatron may save a step twice, and the first is about to be set aside.
            self._storage.finish_saves(terminate=False)
        self.steps.add(step)
        task = "set aside an earlier checkpoint of this step"
        with self._folders.on_rank_0(step, task, self._folder) as catalog:
            if catalog and self._manager.protects and (is_regular or step not in catalog.steps):
                catalog.make_room(step)
                if is_regular and self._storage.keeps_highest_steps() and not self._is_in_object_storage:
                    catalog.set_aside_marked(after=step)
        if not (self._folder and (is_regular or self._storage.settings.non_persistent_ckpt_type)):
            return write(None)
        # Its collectives also keep the other ranks from writing before there is room.
        fields = self._record_fields(step, rescued)
        folder = self._folder
        self._retention.window_starts = {fields["doubt_from"], *self._manager.window_of_strikes()}
        if is_regular:
            self._retention.latest_save = step
        else:
            self._folders.note_non_persistent(step, CheckpointRecord(**fields, files={}))
            folder = folder / self._storage.non_persistent_folder()
            # A non-persistent checkpoint on the nodes or in object storage has only that copy of the record.
            if folder == self._folder or (self._is_in_object_storage and folder.parent == self._folder):
                return write(None)
        with self._noting_contents(fields):
            return write(functools.partial(self._write_record, folder, fields))

    @contextlib.contextmanager
    def _noting_contents(self, fields: dict[str, Any]) -> Iterator[None]:
        """Adds to `fields` the fingerprint of what a distributed save inside hands to its writer."""
        items = Items(fields["key"])
        save, torch_save = dist_checkpointing.save, vars(torch_checkpoint)["save"]
        resolve = DefaultSavePlanner.resolve_data

        def noting(planner: Any, item: Any) -> Any:
            data = resolve(planner, item)
            # Without room for a copy the item is left out, which the count then shows.
            with contextlib.suppress(RuntimeError):
                items.add(item.index, data)
            return data

        def add_up(folder: Any, write: Callable[[], Any]) -> Any:
            if "contents" in fields or step_of(Path(str(folder))) != fields["step"]:
                return write()
            with patched(DefaultSavePlanner, resolve_data=noting):
                result = write()
            rows = self._world.gather([items.contents(), items.contents(only_objects=True)]).values()
            fields["contents"] = list(total(Contents(*contents) for contents, _ in rows))
            fields["objects"] = list(total(Contents(*objects) for _, objects in rows))
            return result

        def by_megatron(state: Any, folder: Any, *args: Any, **kwargs: Any) -> Any:
            return add_up(folder, functools.partial(save, state, folder, *args, **kwargs))

        def by_torch(*args: Any, **kwargs: Any) -> Any:
            folder = getattr(kwargs.get("storage_writer"), "path", "")
            return add_up(folder, functools.partial(torch_save, *args, **kwargs))

        # The checkpoints of Megatron-FSDP go straight to torch.
        is_fsdp = self._model.data_parallel.gathers_in_layers
        with (
            patched(torch_checkpoint, save=by_torch)
            if is_fsdp
            else patched(dist_checkpointing, save=by_megatron)
        ):
            yield

    def _record_fields(self, step: int, rescued: CheckpointTrust | None) -> dict[str, Any]:
        """Returns the fields of the checkpoint's record that are known before it is written."""
        key = self._world.broadcast_json(derive_key(uuid.uuid4().hex))
        optimizer = self._model.optimizer if self._storage.saves_optimizer() else None
        own = {
            name: stored_fingerprint(tensors, key)
            for name, tensors in stored_tensors(self._model.chunks, optimizer).items()
        }
        pairs = {pair for row in self._world.gather(own).values() for pair in row.items()}
        known = dict(sorted(pairs))
        # Of replicas that differ, it is not known whose copy is written.
        differing = {name for name, value in pairs if known[name] != value}
        return {
            "step": step,
            "key": key,
            "fingerprints": {name: value for name, value in known.items() if name not in differing},
            "devices": self.devices,
            "is_rescue": rescued is not None,
            "is_drill": self._folders.is_drill,
            "origin": self._loads.origin,
            "submission": self._loads.submission,
            **asdict(rescued or self._manager.checkpoint_trust()),
        }

    def _write_record(self, folder: Path, fields: dict[str, Any]) -> None:
        """Writes the record on rank 0. The trainer calls it once the checkpoint is complete."""
        task = "write the record, so this checkpoint stays unverified"
        with self._folders.on_rank_0(fields["step"], task, folder) as catalog:
            if catalog:
                path = path_of(catalog.folder, fields["step"])
                if mirror := self._folders.mirrors.get(folder):
                    mirror.add(fields["step"])
                if self.doubted and fields["step"] >= self.doubted[0]:
                    fields["caveat"] = fields["caveat"] or self.doubted[1]
                CheckpointRecord(**fields, files=data_files(path)).write(path)
