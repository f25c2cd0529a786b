"""Says each thing once, on one rank. Nothing that goes wrong here may cost the training."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from megatron_sdc import __version__
from megatron_sdc.config import SDCConfig
from megatron_sdc.core.startup_block import Plan, count, startup_block
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.events import Event, EventFiles, incident_fields, job_fields
from megatron_sdc.formats.identity import Identity
from megatron_sdc.verdict.messages import incident_message
from megatron_sdc.verdict.types import Action, Incident, Moment, Verdict


def say(*lines: str) -> None:
    # One write, so that other ranks' output cannot cut into a block.
    with contextlib.suppress(OSError):
        sys.stdout.write("".join(f"[sdc] {line}\n" for line in lines))
        sys.stdout.flush()


class Reporter:
    """Every rank has one and tells it the same things. Only one speaks."""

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
        self._log_is_failing = False
        self.has_stopped = False
        self._verdict: tuple[int, Event] | None = None

    @property
    def verdicts(self) -> dict[str, int]:
        """How many incidents had each."""
        return {verdict.value: self._verdicts[verdict] for verdict in Verdict}

    def speaking(self) -> "Reporter":
        """For a rank that cannot reach the others any more."""
        return Reporter(self._config, self._devices, self._all_files, speaks=True)

    def start(self, step: int, plan: Plan, layout: str) -> None:
        if self._files:
            mode, budget = self._config.mode, self._config.budget
            say(*startup_block(plan, mode=mode, budget=budget, layout=layout, folder=self._files.folder))
            intervals = {check.name: check.interval for check in plan.checks}
            fields = {"version": __version__, "mode": mode, "world_size": len(self._devices)}
            fields |= job_fields(self._devices)
            self._log("start", step, {**fields, "intervals": intervals, "blind_spots": plan.blind_spots})

    def demoted(self, step: int, check: str, point: str, *, is_cut_short: bool) -> None:
        end = ", and left out from where they vary too much for one" * is_cut_short
        text = (
            f"{check}: {point} does not repeat on most devices. It and the tensors after it are now compared "
            f"with a tolerance{end}. --sdc-deterministic selects kernels that repeat."
        )
        self.notice(step, check, text)

    def switched_off(self, step: int, check: str, why: str, part: str = "") -> None:
        self.notice(step, check, f"{f'{check}: {part}' if part else check} is switched off: {why}.")

    def say(self, text: str) -> None:
        if self._files:
            say(text)

    def resume_point(self, step: int | None, text: str) -> None:
        """After a stop, once it is known: the checkpoint that a restart will load."""
        if self._files and self._verdict:
            say(text)
            self._write_verdict(self._files, self._verdict[0], self._verdict[1] | {"resume_from": step})

    def incidents(self, incidents: Sequence[Incident]) -> None:
        if not incidents:
            return
        self.has_stopped = not self._observe and incidents[-1].action is Action.STOP
        for incident in incidents:
            # When it only observes, Megatron's own rerun may bring the same step past the checks again.
            if (
                self._latest_step.get(incident.verdict) == (incident.step, incident.moment)
                and not self.has_stopped
            ):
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

    def summary(self, step: int, runs: Mapping[str, int]) -> None:
        if self._files:
            checks = ", ".join(f"{name} {times}" for name, times in runs.items())
            incidents = count(self._verdicts.total(), "incident")
            outcome = "stopped at" if self.has_stopped else "finished"
            say(f"{outcome} step {step} with {incidents}. Checks run: {checks or 'none'}.")
            fields = {"checks": dict(runs), "incidents": dict(self._verdicts), "stopped": self.has_stopped}
            self._log("summary", step, fields)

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

    def notice(self, step: int, check: str, text: str) -> None:
        if self._files:
            say(f"notice at step {step}: {text}")
            self._log("notice", step, {"check": check, "text": text})

    def _write_verdict(self, files: EventFiles, step: int, fields: Event) -> None:
        self._verdict = step, fields
        record = files.record("verdict", step, {**fields, "exit_code": EXIT_STOPPED})
        try:
            files.write_verdict(record)
        except OSError as error:
            say(f"cannot write verdict.json ({error.strerror}). It would hold: {json.dumps(record)}")

    def _log(self, kind: str, step: int, fields: Event) -> None:
        assert self._files
        try:
            self._files.append(self._files.record(kind, step, fields))
        except OSError as error:
            if not self._log_is_failing:
                say(f"cannot write events.jsonl ({error.strerror}). Events are lost; the checks go on.")
            self._log_is_failing = True
        else:
            self._log_is_failing = False
