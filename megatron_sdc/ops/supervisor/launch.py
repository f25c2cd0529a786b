"""One launch of training: its process, what it records, and how it is asked to end."""

import contextlib
import hashlib
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import (
    EVENTS_FILE,
    SUBMISSION_VARIABLE,
    VERDICT_FILE,
    IncidentFields,
    SummaryFields,
    read_event_lines,
)
from megatron_sdc.formats.io import JsonObject, parse_leniently, printable
from megatron_sdc.formats.status import EXIT_FILE
from megatron_sdc.formats.verdict_file import VerdictFile, read_verdict_file
from megatron_sdc.ops.supervisor.signals import Signals

# A job looks for the request every second, but shared storage may show it a minute late.
_SECONDS_TO_TAKE_THE_REQUEST = 90


def say(text: str) -> None:
    # A full disk must not cost the restart.
    with contextlib.suppress(OSError):
        print(f"[sdc] supervisor: {printable(text)}", flush=True)


def submission(*words: str) -> dict[str, str]:
    """Returns the variable by which a job knows its own checkpoints, from what its restarts share."""
    return {SUBMISSION_VARIABLE: hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]}


class Launch:
    """Counts what is written into `folder` from now on as this launch's. `on_incident` gets each event."""

    def __init__(
        self, folder: Path, signals: Signals, on_incident: Callable[[JsonObject], None] = lambda event: None
    ) -> None:
        self._folder = folder
        self._signals = signals
        self._on_incident = on_incident
        self._earlier_verdict = self._stamp(VERDICT_FILE)
        self._offset = (self._stamp(EVENTS_FILE) or (0,))[0]
        self._takes_requests = False
        self._is_cut_short = False
        self._summary: SummaryFields | None = None
        self.code = 0
        """The exit code, as a shell would give it."""
        self.last_step: int | None = None
        """The step at which training has come to its end, if it has."""
        self.bad_nodes: list[str] = []
        """The nodes of all `hardware` stops. A launcher that restarts by itself can meet several."""

    @property
    def is_interrupted(self) -> bool:
        """Whether it has ended for lack of time, before training has."""
        return self._is_cut_short or bool(self._summary and self._summary.interrupted)

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        terminate: Callable[[subprocess.Popen[bytes]], None],
    ) -> None:
        """Runs the command. After a signal it asks training to save and exit, or else calls `terminate`."""
        request, signals = self._folder / EXIT_FILE, self._signals
        if signals.received:
            self.code, self._is_cut_short = 128 + signals.received, True
            return
        with contextlib.suppress(OSError):
            request.unlink(missing_ok=True)
        try:
            # In its own session it gets no signal from the terminal, on which srun would kill its tasks.
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
            )
        except OSError as error:
            raise SDCError(f"cannot run {command[0]}: {error.strerror}") from error
        self._follow(process, lambda: bool(signals.received))
        self._read_events()
        if process.poll() is None and not (self._takes_requests and self._ask_to_exit(process, request)):
            self._is_cut_short = True
            terminate(process)
        # Past the limit, little time is left for the requeue.
        self._follow(process, lambda: signals.is_past_limit)
        if process.poll() is None:
            self._is_cut_short = True
        self._read_events()
        code = -(signals.received or 0) if process.returncode is None else process.returncode
        self.code = code if code >= 0 else 128 - code

    def verdict(self) -> VerdictFile | None:
        """Returns the verdict that has been written since this launch began, if any."""
        return None if self._stamp(VERDICT_FILE) == self._earlier_verdict else read_verdict_file(self._folder)

    def _ask_to_exit(self, process: subprocess.Popen[bytes], request: Path) -> bool:
        """Returns whether training will end by itself. A signal would also kill its helper processes."""
        say("asking training to save and exit")
        try:
            request.touch()
        except OSError:
            return False

        def is_taken() -> bool:
            # After the last step, only the last save and evaluation are left.
            return self.last_step is not None or not self._stamp(EXIT_FILE)

        deadline = time.monotonic() + _SECONDS_TO_TAKE_THE_REQUEST
        self._follow(
            process, lambda: is_taken() or time.monotonic() > deadline or self._signals.is_past_limit
        )
        is_ending = is_taken() or process.poll() is not None
        with contextlib.suppress(OSError):
            request.unlink(missing_ok=True)
        return is_ending

    def _follow(self, process: subprocess.Popen[bytes], until: Callable[[], bool]) -> None:
        while process.poll() is None and not until():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self._read_events()

    def _read_events(self) -> None:
        with contextlib.suppress(OSError):
            for line in read_event_lines(self._folder / EVENTS_FILE, self._offset):
                if line.end:
                    self._offset = line.end
                    self._note(line.fields or {})

    def _note(self, event: JsonObject) -> None:
        if event.get("kind") == "start":
            self._takes_requests = event.get("saves_on_request") is True
            self._summary = self.last_step = None
            if self._signals.received:
                # ft_launcher has restarted training, which knows nothing of the earlier request.
                with contextlib.suppress(OSError):
                    (self._folder / EXIT_FILE).touch()
        elif event.get("kind") == "summary":
            self._summary = summary = parse_leniently(SummaryFields, event)
            self.last_step = None if summary.stopped or summary.interrupted else event.get("step")
        elif event.get("kind") == "incident":
            incident = parse_leniently(IncidentFields, event)
            if (incident.verdict, incident.action) == ("hardware", "stop"):
                self.bad_nodes += incident.nodes
            self._on_incident(event)

    def _stamp(self, name: str) -> tuple[int, ...] | None:
        """Returns a file's size, and what else tells it from an older one even if it cannot be read."""
        try:
            # Listing the folder makes NFS look again for a file that was not there before.
            os.listdir(self._folder)  # noqa: PTH208
            status = (self._folder / name).stat()
        except OSError:
            return None
        return status.st_size, status.st_ino, status.st_mtime_ns
