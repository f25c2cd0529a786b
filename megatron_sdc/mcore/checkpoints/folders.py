"""A job's access to its folders of checkpoints. Only rank 0 reads and changes them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron.core.msc_utils import MultiStorageClientFeature

from megatron_sdc.comm.group import Group
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import Catalog, mirror_of, path_of
from megatron_sdc.formats.checkpoints.non_persistent import LATEST_RECORD, NonPersistent, set_aside_local
from megatron_sdc.formats.checkpoints.object_storage import Mirror
from megatron_sdc.formats.checkpoints.records import CheckpointRecord
from megatron_sdc.mcore.startup import on_all_ranks_or_none
from megatron_sdc.mcore.trainers.base import TrainerCheckpoints

CHECK = "checkpoint"


@dataclass(frozen=True)
class Folders:
    """Finds the folders that the trainer's settings name, and gives rank 0 their catalogs."""

    storage: TrainerCheckpoints
    world: Group
    reporter: Reporter
    records: Path
    """The job's `--sdc-dir`."""
    is_drill: bool
    mirrors: dict[Path, Mirror] = field(default_factory=dict)
    """The mirror of each local folder that stands in for one in object storage."""
    _synchronized: set[Path] = field(default_factory=set)

    @property
    def save(self) -> Path | None:
        return self.of(self.storage.settings.save)

    def of(self, path: str | None) -> Path | None:
        """Returns the local folder for the checkpoints that a setting names, or None if there is none."""
        has_client = MultiStorageClientFeature.is_enabled()
        if path and "://" in path and has_client and not self.storage.has_own_layout():
            folder = mirror_of(path, self.records)
            self.mirrors[folder] = Mirror(path, folder)
            return folder
        return self.storage.folder(path)

    def synchronize(self, folder: Path | None) -> None:
        """Brings a mirror up to date, once in a launch. All ranks call it at start-up; a failure exits."""
        if not folder or folder not in self.mirrors or folder in self._synchronized:
            return
        self._synchronized.add(folder)
        mirror = self.mirrors[folder]
        with on_all_ranks_or_none(self.world):
            try:
                if self.world.rank == 0:
                    mirror.synchronize()
            except OSError as error:
                raise SDCError(f"cannot look at the checkpoints in {mirror.url}: {error.strerror}") from error

    def try_to_synchronize(self, step: int, folder: Path) -> None:
        """Brings a mirror up to date on rank 0, with no collective. A failure is only a notice."""
        if mirror := self.mirrors.get(folder):
            with self.on_rank_0(step, f"bring the trackers in {mirror.url} up to date", folder) as catalog:
                if catalog:
                    mirror.synchronize()

    def name_of(self, folder: Path) -> str:
        """Returns the folder's path or URL as the user gave it."""
        return self.mirrors[folder].url if folder in self.mirrors else str(folder)

    def name_of_checkpoint(self, folder: Path, step: int) -> str:
        """Returns the path or URL of one checkpoint in the folder."""
        return f"{self.name_of(folder)}/{path_of(Path(), step)}"

    def catalog(self, folder: Path) -> Catalog:
        """Returns the folder's catalog, with the non-persistent checkpoints that this job's flags find."""
        catalog = Catalog(folder, self.records)
        local_step = catalog.non_persistent.local_step if self.storage.local_checkpoints() else 0
        catalog.non_persistent = NonPersistent(self.storage.non_persistent_folder(), local_step)
        return catalog

    def note_non_persistent(self, step: int, saved: CheckpointRecord | None) -> None:
        """Notes in the save folder where non-persistent checkpoints are, at start-up and as one is saved."""
        if saved and self.save and self.world.rank == 0:
            # Their marks go there too.
            with contextlib.suppress(OSError):
                self.save.mkdir(parents=True, exist_ok=True)
        with self.on_rank_0(step, "note the non-persistent checkpoints", self.save) as catalog:
            if catalog:
                own = catalog.non_persistent
                noted = NonPersistent.read(catalog.folder)
                if saved:
                    saved.write(catalog.folder, LATEST_RECORD)
                    own = replace(own, local_step=step if self.storage.local_checkpoints() else 0)
                has_some = own.folder or own.local_step
                had_some = noted.local_step or (noted.folder and (catalog.folder / noted.folder).exists())
                if own != noted and (has_some or had_some or noted.problem):
                    own.write(catalog.folder)

    def set_aside_local(self, step: int, is_suspect: Callable[[int], bool]) -> None:
        """Renames this rank's local checkpoints of the suspect steps. All ranks call it together."""
        if not (folder := self.storage.local_checkpoints()):
            return
        cause = None
        try:
            set_aside_local(folder / str(self.world.rank), is_suspect)
        except OSError as error:
            cause = error.strerror
        for rank, why in self.world.gather(cause).items():
            if why:
                self.reporter.notice(
                    step, CHECK, f"Cannot rename rank {rank}'s suspect local checkpoint: {why}."
                )
                return

    def settle(self, catalog: Catalog) -> None:
        """Calls `Catalog.settle` on rank 0, and passes the new tracker on to object storage."""
        catalog.settle()
        self.try_to_synchronize(catalog.tracked or 0, catalog.folder)

    def is_save_folder(self, folder: Path) -> bool:
        return self.save is not None and folder.resolve() == self.save.resolve()

    def may_change(self, folder: Path) -> bool:
        """Returns whether the job may mark checkpoints there. A drill changes only its own save folder."""
        return not self.is_drill or self.is_save_folder(folder)

    @contextlib.contextmanager
    def on_rank_0(self, step: int, task: str, folder: Path | None) -> Iterator[Catalog | None]:
        """Yields the folder's catalog on rank 0 if the folder exists, and otherwise None.

        Trouble with the files must not end training, so an OSError becomes a notice that `task` has failed.
        """
        catalog = None
        try:
            if self.world.rank == 0 and folder and folder.exists():
                catalog = self.catalog(folder)
        except OSError as error:
            self._give_up(step, task, error)
        try:
            yield catalog
        except OSError as error:
            self._give_up(step, task, error)

    def _give_up(self, step: int, task: str, error: OSError) -> None:
        self.reporter.notice(step, CHECK, f"Cannot {task}: {error.strerror}.")
