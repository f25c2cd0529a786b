"""`megatron-sdc status DIR`: shows how a run's checks stand."""

import argparse
import contextlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import Header, IncidentFields, NoticeFields, latest_events, run_folder
from megatron_sdc.formats.io import JsonObject, UnreadableError, parse_leniently, printable, to_json
from megatron_sdc.formats.status import PAUSE_FILE, PAUSED, RUNNING, SCHEMA, STOPPED, Metrics, read_metrics
from megatron_sdc.formats.verdict_file import VerdictFile, read_verdict_file

# These states are inferred here. A job never writes them.
UNKNOWN, SILENT, RESTARTING = "unknown", "silent", "restarting"
_MOST_EVENTS = 5
# A job writes after every step, but not during a step, a save or an evaluation.
_SECONDS_OF_SILENCE = 1800
# `--json` shows only this part of verdict.json. The whole incident is among its latest events.
_VERDICT_KEYS = (
    "run",
    "time",
    "verdict",
    "check",
    "step",
    "ranks",
    "nodes",
    "devices",
    "launch",
    "slurm_job",
    "job_nodes",
    "resume_from",
)


@dataclass(kw_only=True)
class RunStatus:
    """What a run's folder says now. The fields are the keys of `--json`."""

    state: str = UNKNOWN
    problems: list[str] = field(default_factory=list)
    seconds_since_update: int | None = None
    figures: Metrics | None = None
    verdict: VerdictFile | None = None
    pause_requested: bool = False
    latest_events: list[JsonObject] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the job's --sdc-dir")
    parser.add_argument("--json", action="store_true", help="for scripts")


def main(options: argparse.Namespace) -> int:
    """Returns the exit code, which is 1 if the job was stopped by a verdict."""
    status = read_status(run_folder(options.dir))
    if options.json:
        fields = to_json(status)
        if status.verdict:
            fields["verdict"] = {key: fields["verdict"][key] for key in _VERDICT_KEYS}
        print(json.dumps({"schema": SCHEMA, **fields}, indent=2))
    else:
        print("\n".join(printable(f"{label + ':':<14}{text}") for label, text in _rows(status)))
    return int(status.state == STOPPED)


def read_status(folder: Path) -> RunStatus:
    status = RunStatus()
    try:
        status.figures, written = read_metrics(folder)
        status.state = status.figures.state
        with contextlib.suppress(ValueError, OverflowError):
            age = (datetime.now(UTC) - datetime.fromisoformat(written).astimezone(UTC)).total_seconds()
            status.seconds_since_update = max(0, round(age))
            if age > _SECONDS_OF_SILENCE and status.state in (RUNNING, PAUSED):
                status.state = SILENT
    except UnreadableError as error:
        status.problems.append(f"no figures: {error}")
    try:
        status.verdict = read_verdict_file(folder)
        if status.verdict:
            status.state = STOPPED
        elif status.state == STOPPED:
            # A new launch has put the verdict aside, and has not begun to train.
            status.state = RESTARTING
    except SDCError as error:
        status.state = STOPPED
        status.problems.append(str(error))
    status.pause_requested = (folder / PAUSE_FILE).exists()
    status.latest_events = latest_events(folder, ("incident", "notice"), _MOST_EVENTS)
    return status


def _rows(status: RunStatus) -> list[tuple[str, str]]:
    hint = ": the job may have crashed or hung" if status.state == SILENT else ""
    rows = [("state", status.state + hint)]
    if stop := status.verdict:
        nodes = f", on {', '.join(stop.nodes)}" if stop.nodes else ""
        rows.append(("verdict", f"{stop.verdict} at step {stop.step}{nodes}"))
        if stop.resume_from:
            rows.append(("resumes from", f"step {stop.resume_from}"))
    if metrics := status.figures:
        age = "" if status.seconds_since_update is None else f", {status.seconds_since_update} s ago"
        rows += [
            ("step", f"{metrics.step}{age}"),
            ("checks run", _counts(metrics.checks)),
            ("clean audit", f"{metrics.steps_since_clean_audit} step(s) ago"),
            ("incidents", _counts(metrics.incidents)),
            ("strikes", _counts(metrics.strikes)),
            ("recomputes", str(metrics.recomputes)),
            ("overhead", f"{metrics.overhead:.1%}"),
        ]
        if metrics.watched:
            devices = ", ".join(f"{device} until step {step}" for device, step in metrics.watched.items())
            rows.append(("watched", f"{devices}; that may cost {metrics.follow_up_left} more steps' time"))
        if metrics.crashes:
            rows.append(("crashed in", f"step {', '.join(map(str, metrics.crashes))}, in earlier launches"))
    if status.pause_requested:
        rows.append(("pause", "switched on; `megatron-sdc pause DIR --end` ends it"))
    rows += [("problem", problem) for problem in status.problems]
    rows += [_event_row(event) for event in status.latest_events]
    return rows


def _event_row(event: JsonObject) -> tuple[str, str]:
    header = parse_leniently(Header, event)
    if header.kind == "notice":
        text = parse_leniently(NoticeFields, event).text
    else:
        incident = parse_leniently(IncidentFields, event)
        text = f"{incident.verdict}, ranks {incident.ranks}, {incident.action}"
    return header.kind, f"step {header.step}: {text}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count) or "none"
