"""Says a decision, and records it as a training job would: in events.jsonl, verdict.json and the ledger."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.core.reporter import say
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.device_ledger import QUARANTINE, STRIKE, Entry, add_entry
from megatron_sdc.formats.events import EventFiles, incident_fields, job_fields
from megatron_sdc.formats.io import printable
from megatron_sdc.ops.diagnosis.decision import Decision
from megatron_sdc.ops.diagnosis.devices import DeviceSet
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict

_MOST_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class Announcer:
    """Every rank has one and tells it the same things. Rank 0 speaks."""

    check: str
    panel: DeviceSet
    files: EventFiles
    ledger: Path | None
    training: str
    step: int = 0
    last_pass: int = 0

    def notice(self, text: str) -> None:
        if self.panel.rank == 0:
            say(f"{self.check}: {printable(text)}")
            record = self.files.record("notice", self.step, {"check": self.check, "text": text})
            self._write("events.jsonl", lambda: self.files.append(record))

    def listed(self, ranks: Sequence[int]) -> str:
        more = len(ranks) - _MOST_LISTED
        return "; ".join([*map(self.panel.name, ranks[:_MOST_LISTED]), *[f"and {more} more"] * (more > 0)])

    def warn(self, decision: Decision) -> None:
        """All that stops nothing."""
        if decision.rounding:
            tensor, ranks = next(iter(decision.rounding.values())), self.listed(list(decision.rounding))
            self.notice(
                f"warning: no fault, but results differ by rounding, from {tensor}, on: {ranks}. "
                "Compare their drivers and libraries with the others'."
            )
        for test in decision.unheeded:
            self.notice(f"warning: most devices of a kind fail {test}, so it counts against none.")
        self.incident(decision.under(Verdict.TRANSIENT), "nothing, unless it happens again")

    def incident(self, attributions: Sequence[Attribution], advice: str) -> None:
        """For rulings with one verdict."""
        if not attributions or self.panel.rank:
            return
        verdict, action, devices = (
            attributions[0].verdict,
            attributions[0].proposed_action,
            self.panel.devices,
        )
        incident = Incident(
            step=self.step, verdict=verdict, action=action, attempts=1, attributions=(*attributions,)
        )
        rows = {
            "candidates" if verdict is Verdict.INCONCLUSIVE else "at fault": self.listed(incident.ranks),
            "evidence": " ".join(attribution.reason for attribution in attributions[:_MOST_LISTED]),
            "first differs": printable(incident.tensor or "no single tensor"),
            "next": advice,
        }
        say(f"INCIDENT in {self.check}: {verdict}", *(f"  {f'{k}:':<15}{text}" for k, text in rows.items()))
        fields = incident_fields(incident, devices, observe=False)
        if action is Action.STOP:
            fields |= job_fields(devices)
            record = self.files.record("verdict", self.step, fields | {"exit_code": EXIT_STOPPED})
            if not self._write("verdict.json", lambda: self.files.write_verdict(record)):
                say(f"It would hold: {json.dumps(record)}")
        self._write(
            "events.jsonl", lambda: self.files.append(self.files.record("incident", self.step, fields))
        )
        for attribution in attributions if verdict is not Verdict.INCONCLUSIVE else ():
            self._enter(attribution)

    def _enter(self, attribution: Attribution) -> None:
        device, ledger = self.panel.devices[attribution.ranks[0]], self.ledger
        entry = Entry(
            kind=QUARANTINE if attribution.verdict is Verdict.HARDWARE else STRIKE,
            device=device.place,
            node=device.node,
            training=self.training,
            step=self.step,
            last_pass=self.last_pass,
            reason=f"{self.check}: {attribution.reason}",
        )
        if ledger:
            self._write("to the ledger", lambda: add_entry(ledger, entry))

    @staticmethod
    def _write(what: str, write: Callable[[], None]) -> bool:
        try:
            write()
        except OSError as error:
            say(f"cannot write {what} ({error.strerror}).")
            return False
        return True


def nodes_of(panel: DeviceSet, attributions: Sequence[Attribution]) -> str:
    return ", ".join(
        sorted({panel.devices[rank].node for attribution in attributions for rank in attribution.ranks})
    )
