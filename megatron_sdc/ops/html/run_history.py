"""What a training run's files say, in the types that the page needs."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.formats import verdict_file
from megatron_sdc.formats.checkpoints.catalog import Catalog, Checkpoint
from megatron_sdc.formats.checkpoints.choice import resume_point
from megatron_sdc.formats.events import EVENTS_FILE, latest_events
from megatron_sdc.formats.io import UnreadableError, is_a, read_record
from megatron_sdc.ops.status import read_status

MOST_EVENTS = 100_000
_MOST_STEPS = 2**53
_KINDS = ("start", "notice", "incident", "summary")


@dataclass(kw_only=True)
class Launch:
    number: int
    time: str
    first_step: int
    last_step: int
    """The last that is known."""
    mode: str = ""
    world_size: int | None = None
    nodes: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    end: str = ""
    """`stopped`, `finished`, or empty if it has not said."""


@dataclass(frozen=True, kw_only=True)
class LoggedIncident:
    """The fields are those of docs/files.md, and the columns of the CSV."""

    launch: int
    time: str
    step: int
    verdict: str
    check: str
    action: str
    protect_action: str
    moment: str
    ranks: list[int]
    candidates: list[int]
    nodes: list[str]
    devices: list[str]
    link_nodes: list[str]
    tensor: str
    suspect_from: int | None
    may_predate_launch: bool
    evidence: str


@dataclass(frozen=True)
class Notice:
    launch: int
    step: int
    text: str


@dataclass(kw_only=True)
class History:
    status: dict[str, Any]
    """As `megatron-sdc status --json` prints it."""
    problems: list[str]
    launches: list[Launch] = field(default_factory=list)
    incidents: list[LoggedIncident] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    checkpoint_folder: Path | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)
    resume_from: Checkpoint | None = None


def _field(event: dict[str, Any], name: str, *kind: type) -> Any:
    """A field that is missing or has another type counts as empty."""
    return event[name] if is_a(event.get(name), *kind) else kind[0]()


def _step(value: Any) -> int | None:
    return value if is_a(value, int) and 0 <= value < _MOST_STEPS else None


def _incident(event: dict[str, Any], launch: int) -> LoggedIncident:
    texts = ("time", "verdict", "check", "action", "protect_action", "moment", "tensor")
    ends = (node for link in _field(event, "links", list, dict) for node in _field(link, "nodes", list, str))
    reasons = (_field(item, "reason", str) for item in _field(event, "evidence", list, dict))
    return LoggedIncident(
        launch=launch,
        step=event["step"],
        **{name: _field(event, name, str) for name in texts},
        **{name: _field(event, name, list, int) for name in ("ranks", "candidates")},
        **{name: _field(event, name, list, str) for name in ("nodes", "devices")},
        link_nodes=list(dict.fromkeys(ends)),
        suspect_from=_step(event.get("suspect_from")),
        may_predate_launch=_field(event, "may_predate_launch", bool),
        evidence=" ".join(dict.fromkeys(reasons)),
    )


def _events(folder: Path, problems: list[str]) -> list[dict[str, Any]]:
    events = latest_events(folder, _KINDS, MOST_EVENTS + 1)
    if len(events) > MOST_EVENTS:
        problems.append(f"Only the newest {MOST_EVENTS:,} events of {EVENTS_FILE} are shown and counted.")
        events = latest_events(folder, ("start",), MOST_EVENTS) + events[1:]
    # On a full disk the verdict may have been written, and its event not.
    with contextlib.suppress(UnreadableError):
        stop = read_record(folder / verdict_file.VERDICT_FILE, verdict_file.SCHEMA)
        if not any(all(e.get(name) == stop.get(name) for name in ("run", "step", "action")) for e in events):
            events.append(stop | {"kind": "incident"})
    valid = [e for e in events if e.get("schema") == verdict_file.SCHEMA and _step(e.get("step")) is not None]
    if passed_over := len(events) - len(valid):
        problems.append(f"{passed_over:,} event(s) have another schema or no valid step, and are left out.")
    return valid


def _add_events(history: History, events: list[dict[str, Any]]) -> None:
    launches: dict[str, Launch] = {}
    for event in events:
        step, run = event["step"], _field(event, "run", str)
        if run not in launches:
            time = _field(event, "time", str)
            launches[run] = Launch(number=len(launches) + 1, time=time, first_step=step, last_step=step)
        launch = launches[run]
        launch.last_step = max(launch.last_step, step)
        launch.nodes = _field(event, "job_nodes", list, str) or launch.nodes
        if event["kind"] == "start":
            launch.first_step, launch.mode = step, _field(event, "mode", str)
            launch.world_size = _field(event, "world_size", int)
            launch.blind_spots = _field(event, "blind_spots", list, str)
        elif event["kind"] == "notice":
            history.notices.append(Notice(launch.number, step, _field(event, "text", str)))
        elif event["kind"] == "incident":
            history.incidents.append(_incident(event, launch.number))
            launch.end = "stopped" if event.get("action") == "stop" else launch.end
        else:
            launch.end = "stopped" if event.get("stopped") else "finished"
    history.launches = list(launches.values())


def _add_checkpoints(history: History, folder: Path, given: Path | None) -> None:
    folder = folder.absolute()
    for place in [given] if given else [folder, *[folder.parent] * (folder.name == "sdc")]:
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


def read_history(folder: Path, checkpoints: Path | None) -> History:
    status = read_status(folder)
    history = History(status=status, problems=list(status["problems"]))
    _add_events(history, _events(folder, history.problems))
    _add_checkpoints(history, folder, checkpoints)
    if history.launches and not (latest := history.launches[-1]).end and status["state"] != "restarting":
        latest.last_step = max(latest.last_step, _step((status["figures"] or {}).get("step")) or 0)
    elif history.launches and status["state"] == "unknown":
        # Without status.json, the events still tell how a launch has ended.
        status["state"] = history.launches[-1].end
    return history
