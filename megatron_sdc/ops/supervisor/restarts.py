"""Which stops a restart can cure, and the count that keeps restarts from going on for ever."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import Catalog
from megatron_sdc.formats.checkpoints.choice import resume_point
from megatron_sdc.formats.checkpoints.marks import SUSPECT, Mark
from megatron_sdc.formats.io import UnreadableError, read_record, to_json, write_record
from megatron_sdc.formats.verdict_file import LEDGER_CHECK, WHY_INCURABLE, VerdictFile

SCHEMA = 1
STATE_FILE = "supervisor.json"


@dataclass(kw_only=True)
class Restarts:
    """supervisor.json: the supervisor's state, which outlasts a requeue."""

    job: str = ""
    node_count: int = 0
    """How many nodes this job trains on."""
    bad_nodes: list[str] = field(default_factory=list)
    """The nodes that this job's verdicts have named."""
    best_step: int = 0
    """Only a usable checkpoint beyond this step is progress, so falling back and catching up is none."""
    stops: int = 0
    """The number of stops since the last progress, in this job and the ones before it."""

    @classmethod
    def read(cls, folder: Path) -> "Restarts":
        path = folder / STATE_FILE
        if not path.exists():
            return cls()
        try:
            return read_record(path, SCHEMA, cls, require_all=True)
        except UnreadableError as error:
            raise SDCError(f"{error}. To go on, remove {str(path)!r} and submit the job again") from None

    def write(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_record(folder / STATE_FILE, SCHEMA, to_json(self))
        except OSError as error:
            raise SDCError(f"cannot write {STATE_FILE} in {str(folder)!r}: {error.strerror}") from error

    def begin(self, job: str, node_count: int, step: int) -> None:
        """Notes that the supervisor starts in this Slurm job, and that training resumes from `step`."""
        self.note_progress(step)
        if job != self.job:
            # Someone may have set the checkpoints back, or put new machines under the old names.
            self.job = job
            self.node_count = node_count
            self.bad_nodes = []
            self.best_step = step

    def add_bad_nodes(self, nodes: Sequence[str]) -> list[str]:
        """Adds nodes to the bad ones, and returns those that are new."""
        new_nodes = [node for node in nodes if node not in self.bad_nodes]
        self.bad_nodes += new_nodes
        return new_nodes

    def count(self, stop: VerdictFile, step: int) -> None:
        """Counts a stop, after which training would resume from `step`."""
        self.note_progress(step)
        new_nodes = self.add_bad_nodes(stop.bad_nodes)
        # Meeting a device that was known to be bad is no failure of training, and each is met only once.
        if not (stop.check == LEDGER_CHECK and new_nodes):
            self.stops += 1

    def count_interruption(self, first_step: int, step: int) -> None:
        """Counts an end at the time limit as a stop, unless the launch has saved beyond its `first_step`."""
        self.stops += step <= first_step
        self.note_progress(step)

    def note_progress(self, step: int) -> None:
        if step > self.best_step:
            self.best_step = step
            self.stops = 0


def saved_step(checkpoints: Path, records: Path | None = None) -> int:
    """Returns the step that a restart resumes from, or 0."""
    try:
        newest = resume_point(Catalog(checkpoints, records))
    except OSError:
        return 0
    return newest.step if newest else 0


def distrust_checkpoints(stop: VerdictFile, checkpoints: Path, records: Path | None = None) -> str:
    """Marks the checkpoints that a device which failed a preflight has trained since its last audit.

    Returns what was done, for the log, or an empty string.
    """
    places = {*stop.devices, *(f"{node}/{device}" for node in stop.nodes for device in stop.devices)}
    try:
        catalog = Catalog(checkpoints, records)
        newest = catalog.newest_usable()
        if not (newest and newest.record and places & set(newest.record.devices)):
            return ""
        start = newest.record.doubt_from
        if newest.was_spared_for(places) or start > newest.step:
            return ""
        reason = f"a device that failed a preflight trained the steps from {start} on, which are in doubt"
        in_doubt = [step for step in catalog.steps if start <= step <= newest.step]
        if not (older := catalog.newest_usable(before=start)):
            for step in in_doubt:
                catalog.add_caveat(step, reason)
            return f"{reason}; with no older checkpoint, they are kept"
        steps = {*in_doubt, saved_step(checkpoints, records)}
        if catalog.non_persistent.local_step >= start:
            steps.add(catalog.non_persistent.local_step)
        catalog.mark(dict.fromkeys(steps, Mark(SUSPECT, reason)))
        catalog.settle()
        catalog.note_spared(older.step, places)
    except FileNotFoundError:
        return ""
    except OSError as error:
        return f"checkpoints from before the failed preflight cannot be marked: {error.strerror}"
    return f"{reason}; training goes back to step {older.step}"


def why_incurable(stop: VerdictFile, checkpoints: Path, records: Path | None = None) -> str:
    """Returns why a restart cannot cure this stop, or an empty string if it may."""
    if stop.verdict == "hardware":
        return "" if stop.bad_nodes else "it names no node"
    if stop.verdict == "checkpoint":
        if not _is_marked(checkpoints, records, stop.step):
            return "a restart would load the same checkpoint. Have the storage checked"
        return "" if stop.resume_from else "there is no older checkpoint"
    if stop.verdict in ("transient", "transport"):
        return ""
    return WHY_INCURABLE.get(stop.verdict, "this release does not know that verdict")


def _is_marked(checkpoints: Path, records: Path | None, step: int) -> bool:
    try:
        return step in Catalog(checkpoints, records).marks
    except OSError:
        return False
