"""Says a decision, and records it as a training job would: in events.jsonl, verdict.json and the ledger."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.cluster.ledger import QUARANTINE, STRIKE, Entry, add_entry
from megatron_sdc.diagnosis.decision import Decision
from megatron_sdc.diagnosis.panel import Panel
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.records import printable
from megatron_sdc.report.events import EventFiles, incident_fields, job_fields
from megatron_sdc.report.reporter import say
from megatron_sdc.verdict.rulings import Action, Incident, Ruling, Verdict

_MOST_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class Announcer:
    """Every rank has one and tells it the same things. Rank 0 speaks."""

    check: str
    panel: Panel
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

    def incident(self, rulings: Sequence[Ruling], advice: str) -> None:
        """For rulings with one verdict."""
        if not rulings or self.panel.rank:
            return
        verdict, action, devices = rulings[0].verdict, rulings[0].remedy, self.panel.devices
        incident = Incident(step=self.step, verdict=verdict, action=action, attempts=1, rulings=(*rulings,))
        rows = {
            "candidates" if verdict is Verdict.INCONCLUSIVE else "at fault": self.listed(incident.ranks),
            "evidence": " ".join(ruling.reason for ruling in rulings[:_MOST_LISTED]),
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
        for ruling in rulings if verdict is not Verdict.INCONCLUSIVE else ():
            self._enter(ruling)

    def _enter(self, ruling: Ruling) -> None:
        device, ledger = self.panel.devices[ruling.ranks[0]], self.ledger
        entry = Entry(
            kind=QUARANTINE if ruling.verdict is Verdict.HARDWARE else STRIKE,
            device=device.place,
            node=device.node,
            training=self.training,
            step=self.step,
            last_pass=self.last_pass,
            reason=f"{self.check}: {ruling.reason}",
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


def nodes_of(panel: Panel, rulings: Sequence[Ruling]) -> str:
    return ", ".join(sorted({panel.devices[rank].node for ruling in rulings for rank in ruling.ranks}))
