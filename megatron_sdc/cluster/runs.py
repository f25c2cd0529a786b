"""A run's folder and its events, for the commands that look at a run."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError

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
