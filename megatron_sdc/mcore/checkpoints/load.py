"""Around Megatron's load: which checkpoint to resume from, and whether it arrives as it was saved."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from torch.distributed.checkpoint.api import CheckpointException

from megatron_sdc.checks.finite import first_non_finite
from megatron_sdc.core.checkpoint_contents import BrokenFileError, read_contents, total
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.errors import EXIT_STOPPED, SDCError
from megatron_sdc.formats.checkpoints.catalog import LATEST_STATE, Catalog, path_of, step_of
from megatron_sdc.formats.checkpoints.choice import (
    Choice,
    choose,
    choose_single,
    or_from_the_nodes,
    resume_point,
)
from megatron_sdc.formats.checkpoints.marks import DAMAGED, Mark
from megatron_sdc.formats.checkpoints.records import CheckpointRecord, Contents, inherited_caveat
from megatron_sdc.formats.io import UnreadableError
from megatron_sdc.mcore import te
from megatron_sdc.mcore.checkpoints.fingerprints import stored_fingerprint, stored_tensors
from megatron_sdc.mcore.checkpoints.folders import CHECK, Folders
from megatron_sdc.mcore.models import names
from megatron_sdc.mcore.optimizers.base import MegatronOptimizer, hindrance_of
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.startup import on_all_ranks_or_none
from megatron_sdc.mcore.trainers.base import local_folder
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict

_SECONDS_TO_REPORT = 30
_PARTS = {"weights": "weights", "optimizer state": "masters or moments"}
_READERS = ("torch/serialization.py", "checkpoint/filesystem.py")


class Loads:
    """All ranks make each call together."""

    def __init__(self, folders: Folders, settings: Any, *, observe: bool) -> None:
        self._folders, self._settings, self._observe = folders, settings, observe
        self._storage, self._world, self._reporter = folders.storage, folders.world, folders.reporter
        self._choice, self._is_pretrained, self._is_verified = Choice(), False, False
        self._folder: Path | None = None
        self._named_step: int | None = None
        self._temporary_step = -1
        """That of the non-persistent checkpoint which the trainer has found."""
        self._temporary_folder: Path | None = None
        self.record: CheckpointRecord | None = None
        """Of the checkpoint that training goes on from."""
        self.resumed_from: Path | None = None
        """The folder of the run that this launch continues."""
        self.can_start_afresh = True
        """Whether the same flags would start the run again if its checkpoints were gone."""
        self.caveat = self.origin = ""
        """What all checkpoints of this launch inherit, as in their records."""

    def reads(self, folder: Path) -> bool:
        """Whether a restart with the same flags looks for its checkpoint there."""
        load = self._folders.of(self._storage.settings.load)
        return load is not None and load.resolve() == folder.resolve()

    def load(
        self,
        load: Callable[[], Any],
        chunks: Sequence[Any],
        optimizer: Any,
        scheduler: Any,
        *,
        is_elsewhere: bool,
    ) -> Any:
        """`load` is the trainer's, and returns the step first. It may read elsewhere than from `--load`."""
        storage, settings = self._storage, self._storage.settings
        self._choose(None if is_elsewhere else settings.load, is_pretrained=False)
        starts_afresh, marked = self._choice.starts_afresh, self._choice.marked
        if not self._observe:
            self._folders.set_aside_local(0, marked.__contains__)
        has_own = is_elsewhere or self._has_own_checkpoint()
        of_this_run = self._choice, self._folder, self._named_step
        if settings.pretrained_checkpoint and (starts_afresh or not has_own):
            self._choose(settings.pretrained_checkpoint, is_pretrained=True)
        choice, wrong = self._choice, list[int]()
        record = CheckpointRecord(**choice.record) if choice.record else None
        for attempt in range(2):
            with self._steering(marked, hides_load=starts_afresh and has_own):
                result = self._try_to_load(load, record, chunks)
            is_renumbered = getattr(settings, "override_ckpt_iteration", None) is not None
            if self._is_pretrained and not storage.is_finetune():
                # Bridge has found something else to resume from, such as a non-persistent checkpoint.
                self._choice, self._folder, self._named_step = of_this_run
                choice, record, self._is_pretrained = self._choice, None, False
            is_resumed = not (storage.is_finetune() or is_renumbered)
            if self._temporary_step > (choice.step or 0) and self._take_non_persistent(choice):
                record = CheckpointRecord(**choice.record) if choice.record else None
            if not choice.step or self._temporary_step > choice.step:
                self._is_verified = False
                break
            with_state = optimizer is not None and storage.loads_optimizer() and not storage.is_finetune()
            own = MegatronOptimizer(optimizer, chunks, self._settings) if with_state else None
            damage = self._verify(record, chunks, own, is_quiet=attempt > 0) if record else {}
            damage = damage or (self._non_finite(chunks, own) if is_resumed else {})
            if record and is_resumed and result[0] != record.step:
                self._reject(f"it holds step {result[0]}")
            elif damage and (attempt or self._observe):
                self._reject(next(iter(damage.values())))
            elif damage:
                # The device may have been wrong, and not the file. Loading adds to the scheduler's count.
                wrong, scheduler.num_steps = list(damage), 0
                continue
            elif wrong:
                self._report_second_try(wrong, choice.step)
            break
        has_loaded = bool(result[0] or self._is_pretrained or (settings.load and not choice.is_empty))
        self.can_start_afresh = not has_loaded or bool(settings.pretrained_checkpoint)
        self.resumed_from = self._folder if is_resumed and choice.step and not choice.is_single else None
        self.record = record if is_resumed and result[0] == choice.step else None
        self.caveat, self.origin = (record.caveat, record.origin) if record else ("", "")
        self.caveat = self.caveat or choice.inherited_caveat
        if choice.doubt:
            self.caveat = f"it descends from a checkpoint that was {choice.doubt}"
        if has_loaded and not (record and self._is_verified):
            step = result[0] or choice.step
            self.origin = "descends from an unverified load" + f" of step {step}" * bool(step)
        return result

    def _take_non_persistent(self, choice: Choice) -> bool:
        """The trainer has loaded a newer non-persistent checkpoint, which becomes the choice if it can."""
        step, folder, noted = self._temporary_step, self._temporary_folder, choice.non_persistent_record
        record = noted if noted and noted["step"] == step and self._storage.local_checkpoints() else None
        can_be_marked = self._world.rank == 0 and self._folder is not None and self._folder.is_dir()
        caveat = choice.non_persistent_caveat
        if can_be_marked and folder:
            caveat = caveat or inherited_caveat(path_of(folder, step))
            with contextlib.suppress(OSError):
                found = Catalog(folder).checkpoint(step).record
                record = asdict(found) if found else None
        can_be_marked, record, caveat = self._world.share([can_be_marked, record, caveat])
        if can_be_marked:
            # Without a record of its own, it descends from the regular one.
            choice.inherited_caveat = caveat or ("" if record else choice.inherited_caveat)
            choice.step, choice.record, choice.is_non_persistent = step, record, True
        return bool(can_be_marked)

    def _has_own_checkpoint(self) -> bool:
        """Otherwise the trainer takes the pretrained one."""
        exists, load = self._storage.module.checkpoint_exists, self._storage.settings.load
        return bool(self._world.share(self._world.rank == 0 and bool(load and exists(load))))

    def _choose(self, path: str | None, *, is_pretrained: bool) -> None:
        storage, choice = self._storage, Choice()
        parent, _, name = (path or "").rstrip("/").rpartition("/")
        self._named_step = step_of(Path(name)) if storage.loads_one_checkpoints_folder else None
        self._folder = folder = self._folders.of((parent or ".") if self._named_step else path)
        self._is_pretrained = is_pretrained
        self._folders.synchronize(folder)
        with on_all_ranks_or_none(self._world):
            if self._world.rank == 0 and folder:
                choice = self._choice_in(folder)
            choice.is_empty |= not path
        self._choice = choice = Choice(**self._world.share(asdict(choice)))
        for notice in choice.notices if choice.doubt or choice.record or not is_pretrained else ():
            self._reporter.notice(choice.step or 0, CHECK, notice)
        if choice.damage:
            self._reject(choice.damage)

    def _choice_in(self, folder: Path) -> Choice:
        """On rank 0."""
        storage, folders = self._storage, self._folders
        if storage.loads_one_checkpoints_folder and (folder / ".metadata").exists():
            return choose_single(folder, observe=self._observe)
        latest = _latest_step(folder) if storage.reads_latest_state else None
        asked_for = self._named_step or storage.settings.ckpt_step
        # Another pretrained checkpoint would be another experiment, so none takes this one's place.
        is_fixed = self._observe or self._is_pretrained
        choice = choose(folder, latest, asked_for, observe=is_fixed, records=folders.records)
        if self._observe:
            return choice
        if self._is_pretrained and choice.doubt and not storage.settings.ckpt_step:
            raise SDCError(
                f"the pretrained checkpoint {self._name_of(folder, choice.step or 0)!r} is {choice.doubt}. "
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

    @contextlib.contextmanager
    def _steering(self, marked: Sequence[int], *, hides_load: bool) -> Iterator[None]:
        storage, choice = self._storage, self._choice
        find_temporary = storage.module._get_non_persistent_iteration

        def temporary(folder: str | None, *args: Any, **kwargs: Any) -> int:
            """Bridge asks for several folders, and takes the highest step."""
            step: int = -1 if hides_load else find_temporary(folder, *args, **kwargs)
            has_twin = step == choice.step and not choice.is_non_persistent
            if (step in marked or has_twin) and not self._observe:
                _forget_local_checkpoint(*args, *kwargs.values())
                return -1
            if step > self._temporary_step:
                is_global = not storage.local_checkpoints()
                self._temporary_step, self._temporary_folder = (
                    step,
                    local_folder(folder) if is_global else None,
                )
            return step

        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(storage.module, _get_non_persistent_iteration=temporary))
            if choice.step and not (
                self._observe or self._named_step or self._is_pretrained or choice.is_single
            ):
                stack.enter_context(storage.loading_step(choice.step))
            if choice.record and choice.record["is_rescue"]:
                # Megatron asks a checkpoint only for what this job would save.
                stack.enter_context(storage.saving_everything())
            if hides_load:
                stack.enter_context(patched(storage.settings, load=None))
            yield

    def _try_to_load(
        self, load: Callable[[], Any], record: CheckpointRecord | None, chunks: Sequence[Any]
    ) -> Any:
        try:
            return load()
        except (Exception, CheckpointException) as error:
            # With another model or layout, the cause is more likely in the flags.
            is_known = record and stored_tensors(chunks, None).keys() <= record.fingerprints.keys()
            if self._observe or not (is_known and _comes_from_reading(error)):
                raise
            traceback.print_exception(error)
            if self._temporary_step > (self._choice.step or 0):
                self._choice.step, self._choice.is_non_persistent = self._temporary_step, True
            self._unreadable(error)

    def _verify(
        self, record: CheckpointRecord, chunks: Sequence[Any], optimizer: Any, *, is_quiet: bool
    ) -> dict[int, str]:
        """For each rank that finds something else than was saved: what, as a clause."""
        parts, known = stored_tensors(chunks, optimizer), record.fingerprints
        own = {
            name.rpartition(" ")[0]: stored_fingerprint(tensors, record.key) == known[name]
            if name in known
            else None
            for name, tensors in parts.items()
        }
        if hindrance_of(self._settings):
            # The record has no fingerprint of such an optimizer's state, nor of quantized weights.
            own["optimizer state"] = None
        said = self._world.gather(own)
        damage = {
            rank: f"the {_PARTS[part]} of rank {rank} do not match its record"
            for rank, row in said.items()
            for part, is_same in row.items()
            if is_same is False
        }
        unknown = sorted({part for row in said.values() for part, is_same in row.items() if is_same is None})
        self._is_verified, rest = not unknown, ""
        if unknown and not damage:
            damage, self._is_verified = self._read_back(record)
            rest = f", but for its {' and '.join(unknown)}, which could not be read back"
            rest = ", as its files were read back" if self._is_verified else rest
        elif not damage and record.objects and self._folder in self._folders.mirrors:
            # They are small, but object storage would send whole files.
            rest = ", but its RNG and counters are not read back from object storage"
        elif not damage and record.objects:
            damage, self._is_verified = self._read_back(record, only_objects=True)
            rest = "" if self._is_verified else ", but for its RNG and counters, which could not be read back"
        if not (damage or is_quiet):
            is_compared = self._is_verified or any(True in row.values() for row in said.values())
            result = (
                f"matches its record{rest}"
                if is_compared
                else "is in another layout, and could not be read back"
            )
            self._reporter.say(f"the checkpoint of step {record.step} {result}")
        return damage

    def _read_back(
        self, record: CheckpointRecord, *, only_objects: bool = False
    ) -> tuple[dict[int, str], bool]:
        """The ranks share the files out. Returns the damage, and whether all values have proved right."""
        if not (saved := record.saved_contents(only_objects=only_objects)):
            return {}, False
        assert self._folder and self._choice.step
        path = self._folder if self._choice.is_single else path_of(self._folder, self._choice.step)
        if self._choice.is_non_persistent and self._temporary_folder:
            path = path_of(self._temporary_folder, self._choice.step)
        elif mirror := self._folders.mirrors.get(self._folder):
            path = mirror.path_of(self._choice.step)
        world = self._world
        own: Contents | str | None
        try:
            own = read_contents(
                path, record.key, part=world.position, parts=len(world), only_objects=only_objects
            )
        except BrokenFileError as error:
            own = str(error)
        except UnreadableError:
            own = None
        said = world.gather(own)
        if broken := {rank: text for rank, text in said.items() if isinstance(text, str)}:
            return broken, False
        found = total(Contents(*part) for part in said.values() if part)
        if found.items != saved.items:
            return {}, False
        return {} if found == saved else {
            0: "the values in its files do not match its record"
        }, found == saved

    def _non_finite(self, chunks: Sequence[Any], optimizer: MegatronOptimizer | None) -> dict[int, str]:
        parameters = names.parameters_of(unwrap_model(list(chunks)))
        tensors = {name: te.stored_values(p) for name, p in parameters.items() if p.requires_grad}
        said = self._world.gather(
            first_non_finite({**tensors, **(optimizer.readable_state() if optimizer else {})})
        )
        return {rank: f"{name} holds NaN or Inf" for rank, name in said.items() if name}

    def _name_of(self, folder: Path, step: int) -> str:
        if self._choice.is_non_persistent:
            return f"The non-persistent checkpoint of step {step}"
        return self._folders.name_of(folder) + f"/{path_of(Path(), step)}" * (not self._choice.is_single)

    def _report_second_try(self, ranks: list[int], step: int) -> None:
        reason = "The checkpoint arrived damaged, and whole when it was loaded again."
        attribution = Attribution(
            verdict=Verdict.TRANSPORT,
            check=CHECK,
            reason=reason,
            candidates=tuple(ranks),
            proposed_action=Action.REPAIR,
        )
        self._reporter.incidents([Incident.before_training(step, [attribution])])

    def _reject(self, damage: str) -> None:
        # In observe mode it is loaded all the same.
        self._choice.doubt = f"{DAMAGED}: {damage}"
        if self._world.rank == 0:
            self._report(damage, self._reporter, is_certain=True)
        if not self._observe:
            self._world.gather(None)
            raise SystemExit(EXIT_STOPPED)

    def _unreadable(self, error: BaseException) -> NoReturn:
        """Perhaps on only some ranks, so the first of them reports it and no collective is used."""
        store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + _SECONDS_TO_REPORT
        # The store goes when the rank that serves it does.
        with contextlib.suppress(RuntimeError):
            if store.add("megatron_sdc/unreadable", 1) == 1:
                cause = f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"[:300]
                self._report(f"it cannot be read ({cause})", self._reporter.speaking(), is_certain=False)
                store.add("megatron_sdc/reported", 1)
            while not store.add("megatron_sdc/reported", 0) and time.monotonic() < deadline:
                time.sleep(0.05)
        raise SystemExit(EXIT_STOPPED) from error

    def _report(self, damage: str, reporter: Reporter, *, is_certain: bool) -> None:
        step, folder = self._choice.step, self._folder
        assert step and folder
        catalog, is_marked = self._folders.catalog(folder), False
        older = catalog.newest_usable(before=step)
        # A checkpoint that cannot be read now may be fine once the storage is.
        is_foreign = self._is_pretrained or self._choice.is_single or not self._folders.may_change(folder)
        if is_certain and not (self._observe or is_foreign):
            with contextlib.suppress(OSError):
                catalog.mark({step: Mark(DAMAGED, damage)})
                is_marked = True
                self._folders.settle(catalog)
                older = resume_point(catalog)
        advice = (
            f"The newest good one is that of step {older.step}." if older else "There is no older good one."
        )
        reason = f"{self._name_of(folder, step)} cannot be trained on: {damage}. {advice}"
        attribution = Attribution(
            verdict=Verdict.CHECKPOINT, check=CHECK, reason=reason, proposed_action=Action.STOP
        )
        reporter.incidents([Incident.before_training(step, [attribution])])
        if not self._observe:
            if is_marked:
                how = "a restart resumes from step {}" + or_from_the_nodes(catalog)
            elif self._choice.is_non_persistent:
                how = "to resume from step {}, move the non-persistent checkpoints away"
            else:
                how = "to resume from the older one, pass --ckpt-step {}"
            reporter.resume_point(
                older.step if older else None,
                how.format(older.step) if older else "there is no checkpoint to resume from",
            )
            reporter.summary(step, {})


def _comes_from_reading(error: BaseException) -> bool:
    """As opposed to Megatron's objections to what it has read, such as a changed learning rate."""
    failures = [(error, traceback.extract_tb(error.__traceback__))]
    if isinstance(error, CheckpointException):
        failures = list(error.failures.values())
    return any(
        isinstance(cause, OSError) or any(frame.filename.endswith(_READERS) for frame in frames)
        for cause, frames in failures
        if not isinstance(cause, MemoryError | torch.OutOfMemoryError)
    )


def _forget_local_checkpoint(*arguments: Any) -> None:
    """The manager may have seen it before it was set aside, and would refuse to save an earlier step."""
    for context in arguments:
        if isinstance(context, dict) and "local_checkpoint_manager" in context:
            context["local_checkpoint_manager"].latest_iteration = -1


def _latest_step(folder: Path) -> int | None:
    # A file that was cut short fails in many ways.
    with contextlib.suppress(Exception):
        state = torch.load(folder / LATEST_STATE, map_location="cpu", weights_only=True)
        return 0 if state.get("release") else int(state["step"])
    return None
