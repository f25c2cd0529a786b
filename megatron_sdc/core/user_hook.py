"""Runs a user's command for an event, with the event as JSON on its standard input."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from megatron_sdc.formats.io import JsonObject, printable

SECONDS_FOR_A_RUN = 20
_MOST_WAITING = 100


class UserHook:
    """Runs the command in a thread, for one event after the other. A failure is only passed to `say`."""

    def __init__(self, command: list[str], folder: Path, say: Callable[[str], None]) -> None:
        self._command = command
        self._folder = folder.absolute()
        self._say = say
        self._waiting: queue.Queue[JsonObject] = queue.Queue(_MOST_WAITING)
        self._unheeded: set[str] = set()
        # A daemon, so that a backlog cannot keep the process from ending.
        threading.Thread(target=self._serve, name="megatron_sdc hook", daemon=True).start()

    def send(self, event: JsonObject) -> None:
        """Queues an event. One that ends training goes ahead of the queue, and is waited for."""
        if event.get("action") == "stop" or event.get("kind") == "waiting":
            self.wait(SECONDS_FOR_A_RUN / 4)
            self._run(event)
            return
        if event.get("protect_action") == "stop":
            # Observe mode finds such a fault again at every audit.
            if (fault := repr([event.get("verdict"), event.get("ranks")])) in self._unheeded:
                return
            self._unheeded.add(fault)
        try:
            self._waiting.put_nowait(event)
        except queue.Full:
            self._say(f"the hook is {_MOST_WAITING} events behind, and misses one")

    def wait(self, seconds: float = SECONDS_FOR_A_RUN) -> None:
        """Gives the queued events this much more time."""
        deadline = time.monotonic() + seconds
        while self._waiting.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.05)

    def _serve(self) -> None:
        while True:
            self._run(self._waiting.get())
            self._waiting.task_done()

    def _run(self, event: JsonObject) -> None:
        text = json.dumps(event | {"dir": str(self._folder)}).encode() + b"\n"
        try:
            process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._say(f"cannot run the hook {self._command[0]!r}: {getattr(error, 'strerror', error)}")
            return
        with process:
            try:
                said = process.communicate(text, SECONDS_FOR_A_RUN)[1].decode(errors="replace")
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                self._say(f"the hook was ended after {SECONDS_FOR_A_RUN} seconds")
                return
        if process.returncode:
            last_line = printable(said.strip().rpartition("\n")[2][:300])
            self._say(f"the hook failed with exit code {process.returncode}: {last_line}")
