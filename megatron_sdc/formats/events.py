"""events.jsonl: the schema of each kind of event, the writer of a run's folder, and the reader.

An event is one JSON object: a `Header`, and the fields of its kind. A field with a default may be missing
when it is read.
"""

import json
import os
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.io import JsonObject, Lenient, append_line, now, to_json, write_atomically
from megatron_sdc.verdict.types import Action, Incident

SCHEMA = 1
EVENTS_FILE = "events.jsonl"
VERDICT_FILE = "verdict.json"
PREVIOUS_VERDICT_FILE = "verdict.previous.json"
# A launcher sets this to a fresh value, and so can tell its own job's records from all others.
LAUNCH_VARIABLE = "MEGATRON_SDC_LAUNCH"
# A supervisor gives this the same value in all restarts of one command.
SUBMISSION_VARIABLE = "MEGATRON_SDC_SUBMISSION"
LONGEST_LINE = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Header:
    """The fields of every event, and of verdict.json."""

    time: str
    kind: str = ""
    step: int
    run: str
    """A random id that all records of one launch share."""
    is_drill: bool = False
    """Whether the job injects faults. It is written only if it is true."""


@dataclass(frozen=True, kw_only=True)
class JobFields:
    """Where the job runs. The `start` event has these fields, and so has the incident that stops the job."""

    launch: str | None = None
    """The value of `LAUNCH_VARIABLE`."""
    slurm_job: str | None = None
    job_nodes: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class StartFields:
    version: str
    mode: str
    world_size: int
    intervals: dict[str, int]
    """The steps between two runs of each check. A check that is off has 0."""
    blind_spots: list[str]
    saves_on_request: bool = False
    """Whether the job answers the file `save_and_exit`. Otherwise only a signal can ask it to save."""


@dataclass(frozen=True, kw_only=True)
class NoticeFields:
    check: str
    text: str


@dataclass(frozen=True, kw_only=True)
class SummaryFields:
    checks: dict[str, int]
    """How often each check ran."""
    incidents: dict[str, int]
    """How many incidents had each verdict."""
    stopped: bool
    interrupted: bool = False
    """Whether the job has saved and ended for lack of time, and is to go on."""


@dataclass(frozen=True, kw_only=True)
class Link:
    """The two ends of a damaged transfer."""

    from_: int | None = None
    to: int | None = None
    nodes: list[str]


@dataclass(frozen=True, kw_only=True)
class EvidenceLine:
    """One attribution of an incident."""

    check: str = ""
    ranks: list[int] = field(default_factory=list)
    tensor: str | None = None
    reason: str


@dataclass(frozen=True, kw_only=True)
class IncidentFields:
    """An incident as it is stored. Verdicts and actions are text, since a later release may add some.

    The fields that are only shown are lenient, so that damage to one does not keep a bad node in service.
    """

    verdict: str
    check: str
    ranks: list[int]
    """The ranks that are held responsible. For `inconclusive` they are the candidates."""
    candidates: Annotated[list[int], Lenient()] = field(default_factory=list)
    """The ranks that the fault may have started on, if `ranks` is empty."""
    nodes: list[str]
    """The nodes of `ranks`, each once."""
    devices: list[str]
    """The device of each of `ranks`."""
    action: str = ""
    protect_action: str = ""
    """What `protect` mode does, or would have done."""
    tensor: Annotated[str | None, Lenient()] = None
    links: Annotated[list[Link], Lenient()] = field(default_factory=list)
    samples: Annotated[list[int], Lenient()] = field(default_factory=list)
    moment: str = ""
    attempts: Annotated[int, Lenient()] = 0
    suspect_from: int | None = None
    """The first earlier step whose update is in doubt, if there is one."""
    may_predate_launch: bool = False
    evidence: Annotated[list[EvidenceLine], Lenient()] = field(default_factory=list)


def incident_fields(incident: Incident, devices: Sequence[Identity], *, observe: bool) -> JsonObject:
    is_withheld = observe and incident.action is not Action.RESEND
    fields = IncidentFields(
        verdict=incident.verdict,
        check=incident.attributions[0].check,
        ranks=incident.ranks,
        candidates=incident.candidates,
        nodes=list(dict.fromkeys(devices[rank].node for rank in incident.ranks)),
        devices=[devices[rank].device for rank in incident.ranks],
        action=Action.NONE if is_withheld else incident.action,
        protect_action=incident.action,
        tensor=incident.tensor,
        links=[
            Link(from_=sender, to=receiver, nodes=[devices[sender].node, devices[receiver].node])
            for sender, receiver in incident.links
        ],
        samples=incident.samples,
        moment=incident.moment,
        attempts=incident.attempts,
        suspect_from=incident.suspect_from,
        may_predate_launch=incident.may_predate_launch,
        evidence=[
            EvidenceLine(check=one.check, ranks=list(one.ranks), tensor=one.tensor, reason=one.reason)
            for one in incident.attributions
        ],
    )
    return to_json(fields)


def job_fields(devices: Sequence[Identity]) -> JsonObject:
    fields = JobFields(
        launch=os.environ.get(LAUNCH_VARIABLE),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        job_nodes=list(dict.fromkeys(device.node for device in devices)),
    )
    return to_json(fields)


class EventFiles:
    """Writes one launch's events and verdict. Only one rank writes, and a failed write raises OSError."""

    def __init__(self, folder: Path, *, is_drill: bool = False) -> None:
        self.folder = folder
        self._is_drill = is_drill
        self.run = uuid.uuid4().hex
        self._events = folder / EVENTS_FILE
        self._verdict = folder / VERDICT_FILE

    def open(self) -> None:
        """Prepares the folder for a launch, or raises SDCError if it cannot be written."""
        probe = self.folder / f".probe-{self.run}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(probe, b"probe")
            probe.unlink()
            self._events.open("a+b").close()
            # A script that finds a verdict after this run must be able to trust that it is this run's.
            if self._verdict.exists():
                self._verdict.replace(self.folder / PREVIOUS_VERDICT_FILE)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SDCError(f"--sdc-dir: cannot write to {str(self.folder)!r}: {cause}") from error

    def record(self, kind: str, step: int, fields: JsonObject) -> JsonObject:
        """Returns the fields behind this launch's header, ready for `append` or `write_verdict`."""
        header = to_json(Header(time=now(), kind=kind, step=step, run=self.run, is_drill=self._is_drill))
        if not self._is_drill:
            del header["is_drill"]
        return {"schema": SCHEMA, **header, **fields}

    def append(self, record: JsonObject) -> None:
        append_line(self._events, json.dumps(record).encode())

    def write_verdict(self, record: JsonObject) -> None:
        write_atomically(self._verdict, json.dumps(record, indent=2).encode() + b"\n")


def run_folder(given: Path) -> Path:
    """Returns a job's `--sdc-dir`, given that folder or the `--save` folder that holds the default one."""
    for folder in (given, given / "sdc"):
        if os.path.isfile(folder / EVENTS_FILE):  # noqa: PTH113
            return folder
    raise SDCError(f"there is no {EVENTS_FILE} to read in {str(given)!r}; give the job's --sdc-dir")


class EventLine(NamedTuple):
    text: bytes
    """The line, cut off at `LONGEST_LINE`."""
    fields: JsonObject | None
    """The line's unchecked fields. They are None if it is not JSON, and empty if it is no JSON object."""
    end: int | None
    """The offset of the next line, or None if this one is unfinished."""


def read_event_lines(path: Path, offset: int = 0) -> Iterator[EventLine]:
    """Yields every line of an events file, damaged or not. Raises OSError if the file cannot be read."""
    with path.open("rb") as file:
        file.seek(offset)
        while line := file.readline(LONGEST_LINE):
            tail = line
            while len(tail) == LONGEST_LINE and not tail.endswith(b"\n"):
                tail = file.readline(LONGEST_LINE)
            end = file.tell() if tail.endswith(b"\n") else None
            try:
                found = json.loads(line)
            except (ValueError, RecursionError):
                yield EventLine(line, None, end)
            else:
                yield EventLine(line, found if isinstance(found, dict) else {}, end)
            # What is appended to it meanwhile is no line of its own.
            if end is None:
                return


def latest_events(folder: Path, kinds: Sequence[str], most: int | None = None) -> list[JsonObject]:
    """Returns the newest events of these kinds as they are stored, oldest first.

    A line that is too long, or that a killed job left unfinished, is skipped.
    """
    found: deque[JsonObject] = deque(maxlen=most)
    try:
        for line in read_event_lines(folder / EVENTS_FILE):
            if line.fields and line.fields.get("kind") in kinds:
                found.append(line.fields)
    except OSError as error:
        raise SDCError(f"cannot read {EVENTS_FILE} in {str(folder)!r}: {error.strerror}") from error
    return list(found)
