"""Prints a job's messages and records its events, on one rank. No failure here may stop the training."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from megatron_sdc import __version__
from megatron_sdc.config import SDCConfig, split_command
from megatron_sdc.core.startup_block import Plan, count, startup_block
from megatron_sdc.core.user_hook import UserHook
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.events import (
    EVENTS_FILE,
    EventFiles,
    NoticeFields,
    StartFields,
    SummaryFields,
    incident_fields,
    job_fields,
)
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.io import JsonObject, to_json
from megatron_sdc.verdict.messages import incident_message
from megatron_sdc.verdict.types import Action, Incident, Moment, Verdict


def say(*lines: str) -> None:
    """Prints the lines in a single write, so that other ranks' output cannot cut into them."""
    with contextlib.suppress(OSError):
        sys.stdout.write("".join(f"[sdc] {line}\n" for line in lines))
        sys.stdout.flush()


class OptionalWrites:
    """Lets the writes in its block fail, and says so once until one has succeeded again."""

    def __init__(self, files: str, consequence: str) -> None:
        self._files = files
        self._consequence = consequence
        self._is_failing = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError) and not self._is_failing:
            say(f"cannot write {self._files} ({error.strerror}). {self._consequence}")
        self._is_failing = isinstance(error, OSError)
        return self._is_failing


class Reporter:
    """Reports a job's start, notices, incidents and end.

    Every rank has one and makes the same calls, none of which is a collective. Only the rank with `speaks`
    prints and writes.
    """

    def __init__(
        self, config: SDCConfig, devices: Sequence[Identity], files: EventFiles, *, speaks: bool
    ) -> None:
        self._config = config
        self._observe = config.mode == "observe"
        self._devices = devices
        self._all_files = files
        self._files = files if speaks else None
        self._verdicts: Counter[str] = Counter()
        self._latest_step: dict[Verdict, tuple[int, Moment]] = {}
        self._printed_stops: set[tuple[Verdict, tuple[int, ...]]] = set()
        self._writes = OptionalWrites(EVENTS_FILE, "Events are lost; the checks go on.")
        self.has_stopped = False
        self._verdict: tuple[int, JsonObject] | None = None
        self.run = files.run
        self._hook = None
        if speaks and config.hook:
            self._hook = UserHook(split_command(config.hook, "--sdc-hook"), files.folder, say)

    @property
    def verdicts(self) -> dict[str, int]:
        """Returns the number of incidents for each verdict."""
        return {verdict.value: self._verdicts[verdict] for verdict in Verdict}

    def speaking(self) -> "Reporter":
        """Returns a reporter that prints and writes, for a rank that can no longer reach the others."""
        return Reporter(self._config, self._devices, self._all_files, speaks=True)

    def start(self, step: int, plan: Plan, layout: str, *, saves_on_request: bool) -> None:
        """Prints the start-up block and records the `start` event, before the first step."""
        if not self._files:
            return
        mode = self._config.mode
        folder = self._files.folder
        say(*startup_block(plan, mode=mode, budget=self._config.budget, layout=layout, folder=folder))
        start = StartFields(
            version=__version__,
            mode=mode,
            world_size=len(self._devices),
            intervals={check.name: check.interval for check in plan.checks},
            blind_spots=list(plan.blind_spots),
            saves_on_request=saves_on_request,
        )
        self._log("start", step, to_json(start) | job_fields(self._devices))

    def notice(self, step: int, check: str, text: str) -> None:
        if self._files:
            say(f"notice at step {step}: {text}")
            self._log("notice", step, to_json(NoticeFields(check=check, text=text)))

    def demoted(self, step: int, check: str, point: str, *, is_cut_short: bool) -> None:
        """Reports that a check compares with a tolerance from this trace point on."""
        end = ", and left out from where they vary too much for one" if is_cut_short else ""
        text = (
            f"{check}: {point} does not repeat on most devices. It and the tensors after it are now compared "
            f"with a tolerance{end}. --sdc-deterministic selects kernels that repeat."
        )
        self.notice(step, check, text)

    def switched_off(self, step: int, check: str, why: str, part: str = "") -> None:
        """Reports that a check, or one part of it, no longer runs."""
        subject = f"{check}: {part}" if part else check
        self.notice(step, check, f"{subject} is switched off: {why}.")

    def say(self, text: str) -> None:
        if self._files:
            say(text)

    def resume_point(self, step: int | None, text: str) -> None:
        """Adds to verdict.json the checkpoint that a restart will load. Call it after a stop."""
        if self._files and self._verdict:
            say(text)
            stopped_at, fields = self._verdict
            self._write_verdict(self._files, stopped_at, fields | {"resume_from": step})

    def incidents(self, incidents: Sequence[Incident]) -> None:
        """Reports one step's incidents. If the last one stops the job, it also becomes verdict.json."""
        if not incidents:
            return
        self.has_stopped = not self._observe and incidents[-1].action is Action.STOP
        for incident in incidents:
            # In observe mode, Megatron's own rerun may bring the same step past the checks again.
            is_repeat = self._latest_step.get(incident.verdict) == (incident.step, incident.moment)
            if is_repeat and not self.has_stopped:
                continue
            self._latest_step[incident.verdict] = incident.step, incident.moment
            self._verdicts[incident.verdict] += 1
            if not self._files:
                continue
            self._print(incident)
            fields = incident_fields(incident, self._devices, observe=self._observe)
            # The verdict goes first: it is the one that deserves the last free block of a disk.
            if self.has_stopped and incident is incidents[-1]:
                fields |= job_fields(self._devices)
                self._write_verdict(self._files, incident.step, fields)
            self._log("incident", incident.step, fields)
            if self._hook:
                self._hook.send(self._files.record("incident", incident.step, fields))

    def summary(self, step: int, runs: Mapping[str, int], *, is_interrupted: bool = False) -> None:
        """Reports the end of training. `runs` holds how often each check ran."""
        if self._files:
            checks = ", ".join(f"{name} {times}" for name, times in runs.items())
            incidents = count(self._verdicts.total(), "incident")
            outcome = (
                "stopped at" if self.has_stopped else "interrupted after" if is_interrupted else "finished"
            )
            say(f"{outcome} step {step} with {incidents}. Checks run: {checks or 'none'}.")
            summary = SummaryFields(
                checks=dict(runs),
                incidents=dict(self._verdicts),
                stopped=self.has_stopped,
                interrupted=is_interrupted,
            )
            self._log("summary", step, to_json(summary))
        if self._hook:
            self._hook.wait()

    def _print(self, incident: Incident) -> None:
        lines = incident_message(incident, self._devices, observe=self._observe, stops=self.has_stopped)
        if self._observe and incident.action is Action.STOP:
            # A fault that would have stopped the job is found again at every audit.
            identity = (incident.verdict, tuple(incident.ranks))
            if identity in self._printed_stops:
                return
            self._printed_stops.add(identity)
            lines.append("  Repeats of this incident go to events.jsonl only.")
        say(*lines)

    def _write_verdict(self, files: EventFiles, step: int, fields: JsonObject) -> None:
        self._verdict = step, fields
        record = files.record("verdict", step, {**fields, "exit_code": EXIT_STOPPED})
        try:
            files.write_verdict(record)
        except OSError as error:
            say(f"cannot write verdict.json ({error.strerror}). It would hold: {json.dumps(record)}")

    def _log(self, kind: str, step: int, fields: JsonObject) -> None:
        assert self._files
        with self._writes:
            self._files.append(self._files.record(kind, step, fields))
