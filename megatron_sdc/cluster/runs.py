"""A run's folder and its events, for the commands that look at a run."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError

EVENTS_FILE = "events.jsonl"


def run_folder(given: Path) -> Path:
    """`given` is a job's `--sdc-dir`, or the `--save` folder that holds the default one."""
    for folder in (given, given / "sdc"):
        if os.path.isfile(folder / EVENTS_FILE):  # noqa: PTH113
            return folder
    raise SDCError(f"there is no {EVENTS_FILE} to read in {str(given)!r}; give the job's --sdc-dir")


def latest_events(folder: Path, kinds: Sequence[str], most: int) -> list[dict[str, Any]]:
    """Oldest first. A line that a killed job left unfinished is passed over."""
    found: deque[dict[str, Any]] = deque(maxlen=most)
    try:
        with (folder / EVENTS_FILE).open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(event := json.loads(line), dict) and event.get("kind") in kinds:
                        found.append(event)
    except OSError as error:
        raise SDCError(f"cannot read {EVENTS_FILE} in {str(folder)!r}: {error.strerror}") from error
    return list(found)
