"""events.jsonl and verdict.json. docs/files.md describes both."""

import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.cluster.runs import EVENTS_FILE
from megatron_sdc.cluster.stops import LAUNCH_VARIABLE, PREVIOUS_VERDICT_FILE, SCHEMA, VERDICT_FILE
from megatron_sdc.errors import SDCError
from megatron_sdc.files import append_line, write_atomically
from megatron_sdc.peers.identity import Identity
from megatron_sdc.records import now
from megatron_sdc.verdict.rulings import Action, Incident

type Record = dict[str, Any]


def incident_fields(incident: Incident, devices: Sequence[Identity], *, observe: bool) -> Record:
    is_withheld = observe and incident.action is not Action.RESEND
    return {
        "verdict": incident.verdict,
        "check": incident.rulings[0].check,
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
            {"check": ruling.check, "ranks": ruling.ranks, "tensor": ruling.tensor, "reason": ruling.reason}
            for ruling in incident.rulings
        ],
    }


def job_fields(devices: Sequence[Identity]) -> Record:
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

    def record(self, kind: str, step: int, fields: Record) -> Record:
        head = {"schema": SCHEMA, "time": now(), "kind": kind, "step": step, "run": self._run}
        return head | self._drill | fields

    def append(self, record: Record) -> None:
        append_line(self._events, json.dumps(record).encode())

    def write_verdict(self, record: Record) -> None:
        write_atomically(self._verdict, json.dumps(record, indent=2).encode() + b"\n")
