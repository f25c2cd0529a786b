"""What the faults really changed: one record for each site and step."""

import copy
import json
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from megatron_sdc.formats.io import append_line
from megatron_sdc.lab.faults.formats import FIELDS
from megatron_sdc.lab.faults.patterns import Change, format_of

SCHEMA = 1
KEPT_AT_EACH_END = 10_000

type StrikeRecord = dict[str, Any]
"""One line of the log, as a JSON object."""


def describe(change: Change) -> StrikeRecord | None:
    """Returns the record of one strike, or None if no bit differs."""
    dtype = change.tensor.dtype
    old, new = change.before.cpu(), change.after.cpu()
    flipped = (old ^ new).numpy()
    if not (changed := int(np.count_nonzero(flipped))):
        return None
    target = format_of(dtype)
    mask = int(np.bitwise_or.reduce(flipped))
    is_changed = flipped != 0
    largest = None
    non_finite = 0
    if dtype.is_floating_point:
        before, after = (bits.view(dtype).double().numpy()[is_changed] for bits in (old, new))
        was_finite, is_finite = np.isfinite(before), np.isfinite(after)
        non_finite = int(np.count_nonzero(was_finite & ~is_finite))
        if (both := was_finite & is_finite).any():
            largest = float(np.abs(after[both] - before[both]).max())
    first = int(is_changed.argmax())
    example = {
        name: f"0x{int(bits[first]) % (1 << target.width):0{target.width // 4}x}"
        for name, bits in (("before", old), ("after", new))
    }
    bits = [bit for bit in range(target.width) if mask >> bit & 1]
    return {
        "format": target.name,
        "strikes": 1,
        "changed": changed,
        "fields": [field for field in FIELDS if not set(bits).isdisjoint(target.bits_of(field))],
        "bits": bits,
        "largest_change": largest,
        "non_finite": non_finite,
        "example": {"index": change.position(first), **example},
    }


def _merge(record: StrikeRecord, strike: StrikeRecord) -> None:
    for key in ("strikes", "changed", "non_finite"):
        record[key] += strike[key]
    # A replay may run the site in another format, whose positions mean something else.
    if strike["format"] == record["format"]:
        record["bits"] = sorted({*record["bits"], *strike["bits"]})
    record["fields"] = [field for field in FIELDS if field in record["fields"] + strike["fields"]]
    sizes = [part["largest_change"] for part in (record, strike) if part["largest_change"] is not None]
    record["largest_change"] = max(sizes, default=None)


class _File:
    """The log on disk. Every strike rewrites its step's lines, since it may kill the job within that step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[object, bytes] = {}
        self._start = self._end = 0

    def begin_step(self) -> None:
        self._lines.clear()

    def write(self, site: object, record: StrikeRecord) -> None:
        is_new_step = not self._lines
        self._lines[site] = json.dumps({"schema": SCHEMA, **record}).encode()
        text = b"\n".join(self._lines.values())
        if is_new_step or self.path.stat().st_size != self._end:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            append_line(self.path, text)
            self._end = self.path.stat().st_size
            self._start = self._end - len(text) - 1
            return
        with self.path.open("r+b") as file:
            file.seek(self._start)
            file.write(text + b"\n")
            self._end = file.truncate()


class StrikeLog:
    """Memory holds the first and the latest records. The file, if there is one, gets them all."""

    def __init__(self, path: Path | None = None) -> None:
        self._file = _File(path) if path else None
        self._first: list[StrikeRecord] = []
        self._latest: deque[StrikeRecord] = deque(maxlen=KEPT_AT_EACH_END)
        self._step = 0
        self._of_step: dict[object, StrikeRecord] = {}

    def add(self, site: object, strike: StrikeRecord) -> str | None:
        """Records a strike. If the file cannot be written, gives it up and returns why, or else None."""
        if strike["step"] != self._step:
            self._step = strike["step"]
            self._of_step.clear()
            if self._file:
                self._file.begin_step()
        if site in self._of_step:
            _merge(self._of_step[site], strike)
        else:
            self._of_step[site] = strike
            if len(self._first) < KEPT_AT_EACH_END:
                self._first.append(strike)
            else:
                self._latest.append(strike)
        if file := self._file:
            try:
                file.write(site, self._of_step[site])
            except OSError as error:
                self._file = None
                return f"cannot write {file.path}: {error.strerror}"
        return None

    def records(self) -> list[StrikeRecord]:
        return copy.deepcopy([*self._first, *self._latest])
