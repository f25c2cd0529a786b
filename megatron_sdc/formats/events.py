"""events.jsonl and verdict.json. docs/files.md describes both."""

import contextlib
import json
import os
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.io import append_line, now, write_atomically
from megatron_sdc.formats.verdict_file import LAUNCH_VARIABLE, PREVIOUS_VERDICT_FILE, SCHEMA, VERDICT_FILE
from megatron_sdc.verdict.types import Action, Incident

EVENTS_FILE = "events.jsonl"
LONGEST_LINE = 16 << 20


def run_folder(given: Path) -> Path:
    """`given` is a job's `--sdc-dir`, or the `--save` folder that holds the default one."""
    for folder in (given, given / "sdc"):
        if os.path.isfile(folder / EVENTS_FILE):  # noqa: PTH113
            return folder
    raise SDCError(f"there is no {EVENTS_FILE} to read in {str(given)!r}; give the job's --sdc-dir")


def latest_events(folder: Path, kinds: Sequence[str], most: int) -> list[dict[str, Any]]:
    """Oldest first. A line that a killed job left unfinished is passed over, like one that is too long."""
    found: deque[dict[str, Any]] = deque(maxlen=most)
    try:
        for line in event_lines(folder / EVENTS_FILE):
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(event := json.loads(line), dict) and event.get("kind") in kinds:
                    found.append(event)
    except OSError as error:
        raise SDCError(f"cannot read {EVENTS_FILE} in {str(folder)!r}: {error.strerror}") from error
    return list(found)


def event_lines(path: Path) -> Iterator[bytes]:
    """Each is cut off at LONGEST_LINE."""
    with path.open("rb") as file:
        while line := file.readline(LONGEST_LINE):
            yield line
            while line and not line.endswith(b"\n"):
                line = file.readline(LONGEST_LINE)


type Event = dict[str, Any]


def incident_fields(incident: Incident, devices: Sequence[Identity], *, observe: bool) -> Event:
    is_withheld = observe and incident.action is not Action.RESEND
    return {
        "verdict": incident.verdict,
        "check": incident.attributions[0].check,
        "ranks": incident.ranks,
        "candidates": incident.candidates,
        "nodes": list(dict.fromkeys(devices[rank].node for rank in incident.ranks)),
        "devices": [devices[rank].device for rank in incident.ranks],
        "action": Action.NONE if is_withheld else incident.action,
        "protect_action": incident.action,
        "tensor": incident.tensor,
        "links": [
            {"from": sender, "to": receiver, "nodes": [devices[sender].node, devices[receiver].node]}
            for sender, receiver in incident.links
        ],
        "samples": incident.samples,
        "moment": incident.moment,
        "attempts": incident.attempts,
        "suspect_from": incident.suspect_from,
        "may_predate_launch": incident.may_predate_launch,
        "evidence": [
            {
                "check": attribution.check,
                "ranks": attribution.ranks,
                "tensor": attribution.tensor,
                "reason": attribution.reason,
            }
            for attribution in incident.attributions
        ],
    }


def job_fields(devices: Sequence[Identity]) -> Event:
    return {
        "launch": os.environ.get(LAUNCH_VARIABLE),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "job_nodes": list(dict.fromkeys(device.node for device in devices)),
    }


class EventFiles:
    """The run's folder. One rank writes it. Once it is open, failures to write raise OSError."""

    def __init__(self, folder: Path, *, is_drill: bool = False) -> None:
        self.folder = folder
        self._drill = {"is_drill": True} if is_drill else {}
        self._run = uuid.uuid4().hex
        self._events = folder / EVENTS_FILE
        self._verdict = folder / VERDICT_FILE

    def open(self) -> None:
        probe = self.folder / f".probe-{self._run}"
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

    def record(self, kind: str, step: int, fields: Event) -> Event:
        head = {"schema": SCHEMA, "time": now(), "kind": kind, "step": step, "run": self._run}
        return head | self._drill | fields

    def append(self, record: Event) -> None:
        append_line(self._events, json.dumps(record).encode())

    def write_verdict(self, record: Event) -> None:
        write_atomically(self._verdict, json.dumps(record, indent=2).encode() + b"\n")
