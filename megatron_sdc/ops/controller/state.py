"""The controller's own folder: requests, approvals and the action log. docs/controller.md describes it."""

import contextlib
import fcntl
import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import UnreadableError, append_line, now, printable, read_record, write_record

SCHEMA = 1
_TEXTS = ("run", "node", "folder", "cluster", "instance", "stage", "note")
_TIMES = ("verdict_time", "isolation_time", "replacement_time")
_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_TEXTS, "verdict_time"), (str,)),
    "step": (int,),
    "devices": (list, str),
}


class Stage(StrEnum):
    NEW = "new"
    ISOLATED = "isolated"
    REPLACING = "replacing"
    CLOSED = "closed"


@dataclass(kw_only=True)
class Request:
    """What is to be done about one node of one run's verdict."""

    run: str
    node: str
    folder: str
    step: int
    devices: list[str]
    verdict_time: datetime
    cluster: str
    """The HyperPod cluster's ARN, or else the scheduler's name."""
    instance: str = ""
    """On HyperPod, the machine that bore the node's name at the verdict. No other is ever replaced."""
    stage: Stage = Stage.NEW
    note: str = ""
    # Each is saved before its action is tried, so the cap also counts one that a crash cut short.
    isolation_time: datetime | None = None
    replacement_time: datetime | None = None

    @property
    def id(self) -> str:
        return hashlib.sha256(json.dumps([self.run, self.node]).encode()).hexdigest()[:12]


class StateFolder:
    """Use it only while it is `locked`."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for any other user. The lock ends with its process, so a crash leaves none behind."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.path.stat().st_mode & stat.S_IWOTH:
                raise SDCError(
                    f"--state: anyone may write to {str(self.path)!r}, and so approve a replacement"
                )
            with (self.path / "lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                for name in ("requests", "approvals"):
                    (self.path / name).mkdir(exist_ok=True)
                yield
        except OSError as error:
            raise SDCError(f"--state: cannot use {str(self.path)!r}: {error.strerror}") from error

    def requests(self) -> dict[str, Request]:
        """All or none: without one, the cap's count would be short and its verdict would look new."""
        folder = self.path / "requests"
        names = [name for name in os.listdir(folder) if name.endswith(".json") and name[0] != "."]  # noqa: PTH208
        return {request.id: request for request in (_read_request(folder / name) for name in sorted(names))}

    def save(self, request: Request) -> None:
        fields = asdict(request)
        times = {name: fields[name] and fields[name].isoformat() for name in _TIMES}
        write_record(self.path / "requests" / f"{request.id}.json", SCHEMA, fields | times)

    def approve(self, request: Request, person: str) -> None:
        write_record(self._approval(request), SCHEMA, {**_subject(request), "by": person})

    def approver(self, request: Request) -> str | None:
        path = self._approval(request)
        if not path.exists():
            return None
        found = _read(path, {"by": (str,)})
        return found["by"] if _subject(request).items() <= found.items() else None

    def log(self, request: Request, event: str, text: str, *, dry_run: bool = False) -> None:
        head = {"schema": SCHEMA, "time": now(), "event": event, "dry_run": dry_run}
        line = json.dumps({**head, **_subject(request), "run": request.run, "text": text})
        append_line(self.path / "actions.jsonl", line.encode())

    def _approval(self, request: Request) -> Path:
        return self.path / "approvals" / f"{request.id}.json"


def _subject(request: Request) -> dict[str, str]:
    return {"request": request.id, "node": request.node, "instance": request.instance}


def _read(path: Path, fields: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    try:
        return read_record(path, SCHEMA, fields)
    except UnreadableError as error:
        raise SDCError(f"in {str(path.parent)!r}: {error}") from None


def _read_request(path: Path) -> Request:
    found = _read(path, _FIELDS)
    fields = {name: found[name] for name in _FIELDS}
    for name in ("stage", *_TIMES):
        try:
            if name == "stage":
                fields[name] = Stage(found[name])
            elif found[name] is not None:
                fields[name] = datetime.fromisoformat(found[name])
                if fields[name].tzinfo is None:
                    raise ValueError
        except (KeyError, TypeError, ValueError):
            raise SDCError(f"in {str(path.parent)!r}: {path.name} has no valid {name!r}") from None
    request = Request(**fields)
    if request.id != path.stem:
        raise SDCError(
            f"in {str(path.parent)!r}: {path.name} was renamed, or its 'run' or 'node' was changed"
        )
    return request


_NEED_A_PERSON = ("failed", "refused", "expired")
# These recur on every pass, and are logged only when their cause changes.
_STANDING = ("waiting", "failed")


class Journal:
    """A dry run saves no request, so that it takes nothing away from a later real one."""

    def __init__(self, state: StateFolder, *, dry_run: bool) -> None:
        self.state = state
        self.dry_run = dry_run
        self.has_problems = False
        self._said: set[str] = set()
        self._said_last_pass: set[str] = set()

    def begin_pass(self) -> None:
        self._said, self._said_last_pass, self.has_problems = set(), self._said, False

    @property
    def is_silent(self) -> bool:
        return not self._said

    def problem(self, text: str) -> None:
        """One that belongs to no request."""
        self.has_problems = True
        self._say(f"problem: {text}", is_problem=True)

    def record(self, request: Request, event: str, text: str, stage: Stage | None = None) -> None:
        is_problem = event in _NEED_A_PERSON
        self.has_problems |= is_problem
        line = f"{'dry run: ' * self.dry_run}{request.node}: {event}: {text} (request {request.id})"
        is_news = self._say(line, is_problem=is_problem)
        if event in _STANDING and text == request.note:
            return
        request.note, request.stage = text, stage or request.stage
        # The log goes first: after a crash in between, an entry is there twice, not missing.
        if is_news or not self.dry_run:
            self.state.log(request, event, text, dry_run=self.dry_run)
        if not self.dry_run:
            self.state.save(request)

    def _say(self, line: str, *, is_problem: bool) -> bool:
        is_news = line not in self._said and line not in self._said_last_pass
        self._said.add(line)
        if is_news:
            print(printable(line), file=sys.stderr if is_problem else sys.stdout, flush=True)
        return is_news
