"""Finds the `hardware` verdicts in jobs' folders. A job wrote these files, so they are read strictly."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from megatron_sdc.formats.events import (
    EVENTS_FILE,
    PREVIOUS_VERDICT_FILE,
    SCHEMA,
    VERDICT_FILE,
    EventLine,
    JobFields,
    read_event_lines,
)
from megatron_sdc.formats.io import JsonObject, UnreadableError, parse, read_json, to_json
from megatron_sdc.formats.verdict_file import LEDGER_CHECK, VerdictFile

# The next launch renames the verdict within seconds. The events keep it, unless the disk was full.
_FILES = (VERDICT_FILE, PREVIOUS_VERDICT_FILE, EVENTS_FILE)
_JOB_KEYS = tuple(to_json(JobFields()))


@dataclass(frozen=True)
class HardwareVerdict:
    stop: VerdictFile
    time: datetime
    folder: Path


class VerdictScan:
    """The `hardware` verdicts that the folders hold when this is created. One may be found several times."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.found: list[HardwareVerdict] = []
        self.problems: list[str] = []
        for pattern in patterns:
            matches = [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern))  # noqa: PTH112, PTH207
            are_job_folders = [self._read_folder(Path(match).absolute()) for match in matches]
            if not any(are_job_folders):
                self.problems.append(f"{pattern!r} is no job's --sdc-dir: there is no {EVENTS_FILE} in it")

    def _read_folder(self, folder: Path) -> bool:
        """Collects the folder's verdicts and problems, and returns whether it is a job's folder."""
        is_job_folder = False
        for path in (folder / name for name in _FILES):
            try:
                if not path.exists():
                    continue
                is_job_folder = True
                # Opening a pipe would wait for ever.
                if not path.is_file():
                    raise UnreadableError(f"{path.name} is not a plain file")
                if path.name == EVENTS_FILE:
                    self._read_events(path)
                else:
                    self._add_if_hardware(read_json(path, SCHEMA), folder, path.name)
            except UnreadableError as error:
                # A launch may have renamed the file just now.
                if os.path.lexists(path):
                    self.problems.append(f"in {str(folder)!r}: {error}")
            except OSError as error:
                self.problems.append(f"cannot read {str(path)!r}: {error.strerror}")
                return True
        return is_job_folder

    def _read_events(self, path: Path) -> None:
        jobs: dict[str, JsonObject] = {}
        damage: list[str] = []
        for number, line in enumerate(read_event_lines(path), 1):
            where = f"line {number} of {path.name}"
            try:
                event = _fields_of(line, where)
                run = str(event.get("run"))
                if event.get("kind") == "start":
                    jobs[run] = {key: event.get(key) for key in _JOB_KEYS}
                # In observe mode the action is `none`: its user asked that nothing be done.
                elif event.get("kind") == "incident" and event.get("action") == "stop":
                    self._add_if_hardware(event | jobs.get(run, {}), path.parent, where)
            except UnreadableError as error:
                damage.append(str(error))
        if damage:
            more = f", and {len(damage) - 1} more like it" if len(damage) > 1 else ""
            raise UnreadableError(damage[0] + more)

    def _add_if_hardware(self, fields: JsonObject, folder: Path, where: str) -> None:
        stop = parse(VerdictFile, fields, where)
        # The ledger only repeats an earlier verdict, which a person may have rejected since.
        if stop.verdict != "hardware" or stop.check == LEDGER_CHECK:
            return
        try:
            time = parse(datetime, stop.time, where).astimezone(UTC)
        except (UnreadableError, OverflowError):
            raise UnreadableError(f"{where} has no valid 'time', with its time zone") from None
        self.found.append(HardwareVerdict(stop, time, folder))


def _fields_of(line: EventLine, where: str) -> JsonObject:
    """Returns a line's fields, or none if it is damaged in a way that does not matter."""
    if line.fields is None:
        # A job that is killed leaves a line cut short. That matters only if the line held a verdict.
        if not line.text.strip() or (line.text.startswith(b'{"') and b'"hardware"' not in line.text):
            return {}
        raise UnreadableError(f"{where} is cut short or is not JSON in UTF-8")
    if line.fields.get("schema") != SCHEMA:
        raise UnreadableError(f"{where} does not have schema {SCHEMA}, which this release reads")
    return line.fields
