"""Prints a decision, and records it as a training job would: in events.jsonl, verdict.json and the ledger."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_sdc.core.reporter import say
from megatron_sdc.errors import EXIT_STOPPED, SDCError
from megatron_sdc.formats.device_ledger import QUARANTINE, STRIKE, Entry, add_entry
from megatron_sdc.formats.events import EventFiles, NoticeFields, incident_fields, job_fields
from megatron_sdc.formats.io import printable, to_json
from megatron_sdc.ops.diagnosis.decision import Decision
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict

if TYPE_CHECKING:
    from megatron_sdc.ops.diagnosis.devices import DeviceSet

_MOST_LISTED = 8


def require_ledger(folder: Path | None) -> None:
    """Creates the ledger's folder before the work starts, so that a mistyped path costs no quarantine."""
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SDCError(f"--ledger: cannot write to {str(folder)!r}: {error.strerror}") from error


@dataclass(frozen=True, kw_only=True)
class DecisionReporter:
    """Every rank has one and makes the same calls, with no collective. Only rank 0 prints and writes."""

    check: str
    devices: "DeviceSet"
    files: EventFiles
    ledger: Path | None
    training: str
    step: int = 0
    last_pass: int = 0

    def notice(self, text: str) -> None:
        if self.devices.rank == 0:
            say(f"{self.check}: {printable(text)}")
            record = self.files.record(
                "notice", self.step, to_json(NoticeFields(check=self.check, text=text))
            )
            _try_to_write("events.jsonl", lambda: self.files.append(record))

    def names(self, ranks: Sequence[int]) -> str:
        """Returns the first few of these ranks' devices, as a list for a message."""
        names = [self.devices.name(rank) for rank in ranks[:_MOST_LISTED]]
        if len(ranks) > _MOST_LISTED:
            names.append(f"and {len(ranks) - _MOST_LISTED} more")
        return "; ".join(names)

    def nodes(self, attributions: Sequence[Attribution]) -> str:
        """Returns the nodes of the ranks that the attributions name, as a list for a message."""
        ranks = (rank for attribution in attributions for rank in attribution.ranks)
        return ", ".join(sorted({self.devices.identities[rank].node for rank in ranks}))

    def warn(self, decision: Decision) -> None:
        """Reports the parts of a decision that stop nothing: rounding, ignored tests and transient faults."""
        if decision.rounding:
            tensor = next(iter(decision.rounding.values()))
            names = self.names(list(decision.rounding))
            self.notice(
                f"warning: no fault, but results differ by rounding, from {tensor}, on: {names}. "
                "Compare their drivers and libraries with the others'."
            )
        for test in decision.ignored_tests:
            self.notice(f"warning: most devices of a kind fail {test}, so it counts against none.")
        self.incident(decision.with_verdict(Verdict.TRANSIENT), "nothing, unless it happens again")

    def incident(self, attributions: Sequence[Attribution], advice: str) -> None:
        """Reports attributions that all have the same verdict as one incident, if there are any."""
        if not attributions or self.devices.rank != 0:
            return
        verdict = attributions[0].verdict
        action = attributions[0].proposed_action
        incident = Incident(
            step=self.step, verdict=verdict, action=action, attempts=1, attributions=(*attributions,)
        )
        rows = {
            "candidates" if verdict is Verdict.INCONCLUSIVE else "at fault": self.names(incident.ranks),
            "evidence": " ".join(attribution.reason for attribution in attributions[:_MOST_LISTED]),
            "first differs": printable(incident.tensor or "no single tensor"),
            "next": advice,
        }
        lines = [f"  {label + ':':<15}{text}" for label, text in rows.items()]
        say(f"INCIDENT in {self.check}: {verdict}", *lines)

        fields = incident_fields(incident, self.devices.identities, observe=False)
        if action is Action.STOP:
            fields |= job_fields(self.devices.identities)
            record = self.files.record("verdict", self.step, fields | {"exit_code": EXIT_STOPPED})
            if not _try_to_write("verdict.json", lambda: self.files.write_verdict(record)):
                say(f"It would hold: {json.dumps(record)}")
        event = self.files.record("incident", self.step, fields)
        _try_to_write("events.jsonl", lambda: self.files.append(event))
        if self.ledger and verdict is not Verdict.INCONCLUSIVE:
            for attribution in attributions:
                self._add_to_ledger(self.ledger, attribution)

    def _add_to_ledger(self, ledger: Path, attribution: Attribution) -> None:
        identity = self.devices.identities[attribution.ranks[0]]
        entry = Entry(
            kind=QUARANTINE if attribution.verdict is Verdict.HARDWARE else STRIKE,
            device=identity.place,
            node=identity.node,
            training=self.training,
            step=self.step,
            last_pass=self.last_pass,
            reason=f"{self.check}: {attribution.reason}",
        )
        _try_to_write("to the ledger", lambda: add_entry(ledger, entry))


def _try_to_write(what: str, write: Callable[[], None]) -> bool:
    """Returns whether `write` succeeded. A failure is printed, and does not end the command."""
    try:
        write()
    except OSError as error:
        say(f"cannot write {what} ({error.strerror}).")
        return False
    return True
