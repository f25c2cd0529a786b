"""`megatron-sdc status DIR`."""

import argparse
import contextlib
import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.formats import status as figures
from megatron_sdc.formats.events import latest_events, run_folder
from megatron_sdc.formats.io import UnreadableError, printable
from megatron_sdc.formats.verdict_file import read_verdict_file

_MOST_EVENTS = 5
# A job writes every ten seconds, but not during a step, a save or an evaluation.
_SECONDS_OF_SILENCE = 1800
_SILENT = "silent"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the job's --sdc-dir")
    parser.add_argument("--json", action="store_true", help="for scripts")


def main(options: argparse.Namespace) -> int:
    """Exits 1 if the job was stopped by a verdict."""
    status = read_status(run_folder(options.dir))
    print(json.dumps(status, indent=2) if options.json else "\n".join(map(printable, _lines(status))))
    return int(status["state"] == figures.STOPPED)


def read_status(folder: Path) -> dict[str, Any]:
    status: dict[str, Any] = {"schema": figures.SCHEMA, "state": "unknown", "problems": []}
    status |= {"seconds_since_update": None, "figures": None, "verdict": None}
    try:
        found, written = figures.read_figures(folder)
        status |= {"figures": asdict(found), "state": found.state}
        with contextlib.suppress(ValueError, OverflowError):
            age = (datetime.now(UTC) - datetime.fromisoformat(written).astimezone(UTC)).total_seconds()
            status["seconds_since_update"] = max(0, round(age))
            if age > _SECONDS_OF_SILENCE and found.state in (figures.RUNNING, figures.PAUSED):
                status["state"] = _SILENT
    except UnreadableError as error:
        status["problems"].append(f"no figures: {error}")
    try:
        if stop := read_verdict_file(folder):
            status |= {"state": figures.STOPPED, "verdict": asdict(stop)}
        elif status["state"] == figures.STOPPED:
            # A new launch has put the verdict aside, and has not begun to train.
            status["state"] = "restarting"
    except SDCError as error:
        status["state"] = figures.STOPPED
        status["problems"].append(str(error))
    status["pause_requested"] = (folder / figures.PAUSE_FILE).exists()
    status["latest_events"] = latest_events(folder, ("incident", "notice"), _MOST_EVENTS)
    return status


def _lines(status: dict[str, Any]) -> list[str]:
    rows = [("state", status["state"] + ": the job may have crashed or hung" * (status["state"] == _SILENT))]
    if stop := status["verdict"]:
        nodes = f", on {', '.join(stop['nodes'])}" * bool(stop["nodes"])
        rows.append(("verdict", f"{stop['verdict']} at step {stop['step']}{nodes}"))
        rows += [("resumes from", f"step {stop['resume_from']}")] * bool(stop["resume_from"])
    if found := status["figures"]:
        age = status["seconds_since_update"]
        rows += [
            ("step", f"{found['step']}{f', {age} s ago' * (age is not None)}"),
            ("checks run", _counts(found["checks"])),
            ("clean audit", f"{found['steps_since_clean_audit']} step(s) ago"),
            ("incidents", _counts(found["incidents"])),
            ("strikes", _counts(found["strikes"])),
            ("recomputes", str(found["recomputes"])),
            ("overhead", f"{found['overhead']:.1%}"),
        ]
    rows += [("pause", "switched on; `megatron-sdc pause DIR --end` ends it")] * status["pause_requested"]
    rows += [("problem", problem) for problem in status["problems"]]
    for event in status["latest_events"]:
        said = event.get("text") or "{verdict}, ranks {ranks}, {action}".format_map(
            {name: event.get(name) for name in ("verdict", "ranks", "action")}
        )
        rows.append((event["kind"], f"step {event.get('step')}: {said}"))
    return [f"{f'{label}:':<14}{text}" for label, text in rows]


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count) or "none"
