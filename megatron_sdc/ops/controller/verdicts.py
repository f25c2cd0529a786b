"""The `hardware` verdicts in jobs' folders. A job wrote these files, so none is taken on trust."""

import dataclasses
import glob
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatron_sdc.formats.events import EVENTS_FILE, event_lines
from megatron_sdc.formats.io import UnreadableError, is_a, read_record
from megatron_sdc.formats.verdict_file import (
    LEDGER_CHECK,
    PREVIOUS_VERDICT_FILE,
    SCHEMA,
    VERDICT_FILE,
    VerdictFile,
)

# The next launch renames the verdict within seconds. The events keep it, unless the disk was full.
_VERDICT_FILES = (VERDICT_FILE, PREVIOUS_VERDICT_FILE)
_REQUIRED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("run", "time"), (str,)),
    **dict.fromkeys(("nodes", "devices"), (list, str)),
    "step": (int,),
}
_FROM_START: dict[str, tuple[type, ...]] = {"job_nodes": (list, str), "slurm_job": (str,), "launch": (str,)}


@dataclass(frozen=True)
class HardwareVerdict:
    stop: VerdictFile
    time: datetime
    folder: Path


class Accusations:
    """As the folders are when this is created. One verdict may be found in several files."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.found: list[HardwareVerdict] = []
        self.problems: list[str] = []
        for pattern in patterns:
            matches = [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern))  # noqa: PTH112, PTH207
            if not sum(self._read_folder(Path(match).absolute()) for match in matches):
                self.problems.append(f"{pattern!r} is no job's --sdc-dir: there is no {EVENTS_FILE} in it")

    def _read_folder(self, folder: Path) -> bool:
        """Whether it is a job's folder."""
        is_jobs = False
        for path in (folder / name for name in (*_VERDICT_FILES, EVENTS_FILE)):
            try:
                if not path.exists():
                    continue
                is_jobs = True
                # Opening a pipe would wait for ever.
                if not path.is_file():
                    raise UnreadableError(f"{path.name} is not a plain file")
                if path.name == EVENTS_FILE:
                    self._read_events(path)
                else:
                    self._consider(read_record(path, SCHEMA, {"verdict": (str,)}), folder, path.name)
            except UnreadableError as error:
                # A launch may have renamed it just now.
                self.problems += [f"in {str(folder)!r}: {error}"] * os.path.lexists(path)
            except OSError as error:
                self.problems.append(f"cannot read {str(path)!r}: {error.strerror}")
                return True
        return is_jobs

    def _read_events(self, path: Path) -> None:
        starts: dict[str, dict[str, Any]] = {}
        damage: list[str] = []
        for number, line in enumerate(event_lines(path), 1):
            where = f"line {number} of {path.name}"
            try:
                event = _event(line, where)
                if event.get("kind") == "start":
                    starts[str(event.get("run"))] = {name: event.get(name) for name in _FROM_START}
                # In observe mode the action is `none`: its user asked that nothing be done.
                elif event.get("kind") == "incident" and event.get("action") == "stop":
                    self._consider(event | starts.get(str(event.get("run")), {}), path.parent, where)
            except UnreadableError as error:
                damage.append(str(error))
        if damage:
            raise UnreadableError(damage[0] + f", and {len(damage) - 1} more like it" * (len(damage) > 1))

    def _consider(self, record: dict[str, Any], folder: Path, where: str) -> None:
        fields: dict[str, Any] = {f.name: record.get(f.name) for f in dataclasses.fields(VerdictFile)}
        stop = VerdictFile(**fields)
        # The ledger only repeats an earlier verdict, which a person may have rejected since.
        if stop.verdict != "hardware" or stop.check == LEDGER_CHECK:
            return
        given = {name: kind for name, kind in _FROM_START.items() if record.get(name) is not None}
        for name, kind in (_REQUIRED | given).items():
            if not is_a(record.get(name), *kind):
                raise UnreadableError(f"{where} has no valid {name!r}")
        try:
            time = datetime.fromisoformat(stop.time)
            if time.tzinfo is None:
                raise ValueError
            self.found.append(HardwareVerdict(stop, time.astimezone(UTC), folder))
        except (ValueError, OverflowError):
            raise UnreadableError(f"{where} has no valid 'time', with its time zone") from None


def _event(line: bytes, where: str) -> dict[str, Any]:
    """Empty for a line that does not matter."""
    try:
        event = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        # A job that is killed leaves a line cut short. That matters only if the line held a verdict.
        if not line.strip() or (line.startswith(b'{"') and b'"hardware"' not in line):
            return {}
        raise UnreadableError(f"{where} is cut short or is not JSON in UTF-8") from None
    if not isinstance(event, dict) or event.get("schema") != SCHEMA:
        raise UnreadableError(f"{where} does not have schema {SCHEMA}, which this release reads")
    return event
