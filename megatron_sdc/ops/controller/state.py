"""The controller's own folder, with its requests, approvals and action log, and the journal that fills it."""

import contextlib
import fcntl
import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import (
    Lenient,
    UnreadableError,
    append_line,
    now,
    printable,
    read_record,
    to_json,
    write_record,
)

SCHEMA = 1
_EVENTS_THAT_NEED_A_PERSON = ("failed", "refused", "expired")
# These recur on every pass, and are logged only when their cause changes.
_RECURRING_EVENTS = ("waiting", "failed")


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
    """On HyperPod, the machine that had the node's name at the verdict. No other is ever replaced."""
    group: Annotated[str, Lenient()] = ""
    """That machine's instance group."""
    stage: Stage = Stage.NEW
    note: str = ""
    job: Annotated[str, Lenient()] = ""
    """The verdict's Slurm job, which may wait in the queue with the node excluded."""
    # Each is saved before its action is tried, so the cap also counts one that a crash cut short.
    isolation_time: datetime | None = None
    replacement_time: datetime | None = None

    @property
    def id(self) -> str:
        return hashlib.sha256(json.dumps([self.run, self.node]).encode()).hexdigest()[:12]


@dataclass(frozen=True, kw_only=True)
class _Approval:
    """A person's consent to destroy one instance. It holds only for the request that it names."""

    request: str
    node: str
    instance: str
    by: str


@dataclass(frozen=True, kw_only=True)
class _LogEntry:
    """One line of actions.jsonl."""

    time: str
    event: str
    dry_run: bool
    request: str
    node: str
    instance: str
    run: str
    text: str


class StateFolder:
    """The folder of `--state`. Call its other methods only inside `locked`."""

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
        """Returns all requests by id.

        A damaged one raises SDCError. Without it, its verdict would look new and the cap would count too few.
        """
        folder = self.path / "requests"
        names = [name for name in os.listdir(folder) if name.endswith(".json") and name[0] != "."]  # noqa: PTH208
        return {request.id: request for request in (_read_request(folder / name) for name in sorted(names))}

    def save(self, request: Request) -> None:
        write_record(self.path / "requests" / f"{request.id}.json", SCHEMA, to_json(request))

    def approve(self, request: Request, person: str) -> None:
        write_record(self._approval_path(request), SCHEMA, to_json(_approval_of(request, person)))

    def approver(self, request: Request) -> str | None:
        """Returns who has approved this very request, or None."""
        path = self._approval_path(request)
        if not path.exists():
            return None
        approval = _read(path, _Approval)
        return approval.by if approval == _approval_of(request, approval.by) else None

    def log(self, request: Request, event: str, text: str, *, dry_run: bool = False) -> None:
        entry = _LogEntry(
            time=now(),
            event=event,
            dry_run=dry_run,
            request=request.id,
            node=request.node,
            instance=request.instance,
            run=request.run,
            text=text,
        )
        append_line(self.path / "actions.jsonl", json.dumps({"schema": SCHEMA, **to_json(entry)}).encode())

    def _approval_path(self, request: Request) -> Path:
        return self.path / "approvals" / f"{request.id}.json"


def _approval_of(request: Request, person: str) -> _Approval:
    return _Approval(request=request.id, node=request.node, instance=request.instance, by=person)


def _read[T](path: Path, cls: type[T]) -> T:
    try:
        return read_record(path, SCHEMA, cls, require_all=True)
    except UnreadableError as error:
        raise SDCError(f"in {str(path.parent)!r}: {error}") from None


def _read_request(path: Path) -> Request:
    request = _read(path, Request)
    if request.id != path.stem:
        raise SDCError(
            f"in {str(path.parent)!r}: {path.name} was renamed, or its 'run' or 'node' was changed"
        )
    return request


class Journal:
    """Prints and logs what the controller does, and saves each request that changes.

    A dry run saves no request, so that it takes nothing away from a later real one.
    """

    def __init__(self, state: StateFolder, *, dry_run: bool) -> None:
        self.state = state
        self.dry_run = dry_run
        self.has_problems = False
        self._said: set[str] = set()
        self._said_last_pass: set[str] = set()

    def begin_pass(self) -> None:
        self._said_last_pass = self._said
        self._said = set()
        self.has_problems = False

    @property
    def is_silent(self) -> bool:
        return not self._said

    def problem(self, text: str) -> None:
        """Reports a problem that belongs to no request."""
        self.has_problems = True
        self._say(f"problem: {text}", is_problem=True)

    def record(self, request: Request, event: str, text: str, stage: Stage | None = None) -> None:
        """Reports an event of a request, and moves the request to `stage` if one is given."""
        is_problem = event in _EVENTS_THAT_NEED_A_PERSON
        self.has_problems |= is_problem
        prefix = "dry run: " if self.dry_run else ""
        line = f"{prefix}{request.node}: {event}: {text} (request {request.id})"
        is_news = self._say(line, is_problem=is_problem)
        if event in _RECURRING_EVENTS and text == request.note:
            return
        request.note = text
        request.stage = stage or request.stage
        # The log goes first: after a crash in between, an entry is there twice, not missing.
        if is_news or not self.dry_run:
            self.state.log(request, event, text, dry_run=self.dry_run)
        if not self.dry_run:
            self.state.save(request)

    def _say(self, line: str, *, is_problem: bool) -> bool:
        """Prints a line unless this pass or the last has printed it, and returns whether it did."""
        is_news = line not in self._said and line not in self._said_last_pass
        self._said.add(line)
        if is_news:
            print(printable(line), file=sys.stderr if is_problem else sys.stdout, flush=True)
        return is_news
