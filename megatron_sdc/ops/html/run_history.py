"""A training run's history, read from its files for the report. A damaged field costs only itself."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.checkpoints.catalog import Catalog, Checkpoint
from megatron_sdc.formats.checkpoints.choice import resume_point
from megatron_sdc.formats.curve import CURVE_FILE, Stretch, read_stretches
from megatron_sdc.formats.events import (
    EVENTS_FILE,
    SCHEMA,
    VERDICT_FILE,
    Header,
    IncidentFields,
    JobFields,
    NoticeFields,
    StartFields,
    SummaryFields,
    latest_events,
)
from megatron_sdc.formats.io import JsonObject, OneOf, UnreadableError, is_valid, parse_leniently, read_json
from megatron_sdc.formats.status import FINISHED, INTERRUPTED, STOPPED
from megatron_sdc.ops.status import RESTARTING, UNKNOWN, RunStatus, read_status

MOST_EVENTS = 100_000
_KINDS = ("start", "notice", "incident", "summary")
# The plots compute with steps as floats.
_Step = Annotated[int, OneOf(range(2**53))]


@dataclass(kw_only=True)
class Launch:
    number: int
    run: str
    time: str
    first_step: int
    last_step: int
    """The last step that the launch is known to have reached."""
    mode: str = ""
    world_size: int | None = None
    nodes: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    end: str = ""
    """`stopped`, `interrupted` or `finished`. It is empty if the launch has recorded no end."""
    curve: list[Stretch] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LoggedIncident(IncidentFields, Header):
    launch: int
    """The number of the launch, from 1."""
    suspect_from: _Step | None = None

    @property
    def link_nodes(self) -> list[str]:
        return list(dict.fromkeys(node for link in self.links for node in link.nodes))

    @property
    def reasons(self) -> str:
        return " ".join(dict.fromkeys(item.reason for item in self.evidence))


@dataclass(frozen=True)
class Notice:
    launch: int
    step: int
    text: str


@dataclass(kw_only=True)
class History:
    status: RunStatus
    problems: list[str]
    launches: list[Launch] = field(default_factory=list)
    incidents: list[LoggedIncident] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    checkpoint_folder: Path | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)
    resume_from: Checkpoint | None = None


def read_history(folder: Path, checkpoints: Path | None) -> History:
    status = read_status(folder)
    history = History(status=status, problems=list(status.problems))
    _add_events(history, _read_events(folder, history.problems))
    _add_curves(history, folder)
    _add_checkpoints(history, folder, checkpoints)
    if history.launches:
        latest = history.launches[-1]
        if not latest.end and status.state != RESTARTING:
            if status.figures and is_valid(_Step, status.figures.step):
                latest.last_step = max(latest.last_step, status.figures.step)
        elif status.state == UNKNOWN:
            # Without status.json, the events still tell how a launch has ended.
            status.state = latest.end
    return history


def _read_events(folder: Path, problems: list[str]) -> list[JsonObject]:
    events = latest_events(folder, _KINDS, MOST_EVENTS + 1)
    if len(events) > MOST_EVENTS:
        problems.append(f"Only the newest {MOST_EVENTS:,} events of {EVENTS_FILE} are shown and counted.")
        events = latest_events(folder, ("start",), MOST_EVENTS) + events[1:]
    # On a full disk the verdict may have been written, and its event not.
    with contextlib.suppress(UnreadableError):
        stop = read_json(folder / VERDICT_FILE, SCHEMA)
        if not any(all(e.get(key) == stop.get(key) for key in ("run", "step", "action")) for e in events):
            events.append(stop | {"kind": "incident"})
    valid = [
        event for event in events if event.get("schema") == SCHEMA and is_valid(_Step, event.get("step"))
    ]
    if skipped := len(events) - len(valid):
        problems.append(f"{skipped:,} event(s) have another schema or no valid step, and are left out.")
    return valid


def _add_events(history: History, events: list[JsonObject]) -> None:
    launches: dict[str, Launch] = {}
    for event in events:
        header = parse_leniently(Header, event)
        step = header.step
        if header.run not in launches:
            number = len(launches) + 1
            launches[header.run] = Launch(
                number=number, run=header.run, time=header.time, first_step=step, last_step=step
            )
        launch = launches[header.run]
        launch.last_step = max(launch.last_step, step)
        launch.nodes = parse_leniently(JobFields, event).job_nodes or launch.nodes
        if header.kind == "start":
            start = parse_leniently(StartFields, event)
            launch.first_step = step
            launch.mode = start.mode
            launch.world_size = start.world_size
            launch.blind_spots = start.blind_spots
        elif header.kind == "notice":
            history.notices.append(Notice(launch.number, step, parse_leniently(NoticeFields, event).text))
        elif header.kind == "incident":
            incident = parse_leniently(LoggedIncident, event | {"launch": launch.number})
            history.incidents.append(incident)
            if incident.action == "stop":
                launch.end = STOPPED
        else:
            summary = parse_leniently(SummaryFields, event)
            launch.end = STOPPED if summary.stopped else INTERRUPTED if summary.interrupted else FINISHED
    history.launches = list(launches.values())


def _add_curves(history: History, folder: Path) -> None:
    launches = {launch.run: launch for launch in history.launches}
    try:
        for stretch in read_stretches(folder):
            steps = [*stretch.steps, *stretch.saves]
            if (launch := launches.get(stretch.run)) and all(0 <= step < 2**53 for step in steps):
                launch.curve.append(stretch)
                launch.last_step = max([launch.last_step, *steps])
    except OSError as error:
        history.problems.append(f"Cannot read {CURVE_FILE}: {error.strerror}.")


def _add_checkpoints(history: History, folder: Path, given: Path | None) -> None:
    folder = folder.absolute()
    places = [given or folder]
    if not given and folder.name == "sdc":
        places.append(folder.parent)
    for place in places:
        try:
            catalog = Catalog(place, folder)
            if catalog.steps or given:
                history.checkpoints = [catalog.checkpoint(step) for step in catalog.steps]
                history.checkpoint_folder = place
                history.resume_from = resume_point(catalog)
                return
        except OSError as error:
            if given:
                raise SDCError(f"--checkpoints: cannot read {str(given)!r}: {error.strerror}") from error
            history.problems.append(f"Cannot look for checkpoints in {place}: {error.strerror}.")
