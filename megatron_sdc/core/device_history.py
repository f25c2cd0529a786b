"""What earlier jobs found on this job's devices, and what this job adds to the ledger."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from megatron_sdc.comm.group import Group
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.errors import SDCError
from megatron_sdc.formats.device_ledger import QUARANTINE, STRIKE, DeviceLedger, Entry, add_entry
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.verdict_file import LEDGER_CHECK
from megatron_sdc.verdict.strikes import Strike
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict


class DeviceHistory:
    """Every rank has one. Only rank 0 touches the files."""

    def __init__(
        self,
        folder: Path,
        training: Path,
        devices: Sequence[Identity],
        world: Group,
        reporter: Reporter,
        *,
        is_drill: bool = False,
    ) -> None:
        self._is_drill = is_drill
        self._folder, self._training = folder, str(training)
        self.devices, self._world, self._reporter = devices, world, reporter
        # Ranks may share a device. Its history then counts once.
        self._ranks = {device.place: rank for rank, device in reversed(list(enumerate(devices)))}
        self._entries: list[Entry] = []
        """The ledger's at start-up, and this job's quarantines."""
        self._is_failing = False

    def read(self) -> None:
        """Raises SDCError on rank 0 if the ledger cannot be read."""
        if self._world.rank == 0:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                raise SDCError(f"--sdc-ledger: cannot use {str(self._folder)!r}: {cause}") from error
            ledger = DeviceLedger(self._folder)
            own = [filed.entry for filed in ledger.filed if filed.entry.device in self._ranks]
            # What a drill holds against a device counts only in other drills.
            self._entries = [entry for entry in own if self._is_drill or not entry.is_drill]
            if ledger.problems:
                more = f", like {len(ledger.problems) - 1} more" * (len(ledger.problems) > 1)
                text = f"An entry in {self._folder} is left out{more}: {ledger.problems[0]}."
                self._reporter.notice(0, LEDGER_CHECK, text)

    def share(self) -> None:
        self._entries = [Entry(**row) for row in self._world.share(list(map(asdict, self._entries)))]

    def flag_quarantined(self, *, stops: bool) -> Incident | None:
        """Says which of the job's devices are in quarantine. Returns the incident, if that stops the job."""
        attributions = []
        for entry in self._quarantines().values():
            rank = self._ranks[entry.device]
            node = self.devices[rank].node
            text = (
                f"Rank {rank} on {node} uses {entry.device}, which is in quarantine"
                f"{f' (its node was called {entry.node} then)' * (entry.node != node)}: {entry.reason} "
                "If it has been repaired: "
                + shlex.join(["megatron-sdc", "ledger", "clear", str(self._folder), entry.device])
            )
            if entry.node != node:
                self._add(replace(entry, node=node))
            if not stops:
                self._reporter.notice(0, LEDGER_CHECK, text)
            attributions.append(
                Attribution(
                    verdict=Verdict.HARDWARE,
                    check=LEDGER_CHECK,
                    reason=text,
                    ranks=(rank,),
                    proposed_action=Action.STOP,
                )
            )
        return Incident.before_training(0, attributions) if stops and attributions else None

    def earlier_strikes(self, first_step: int) -> list[Strike]:
        """Those of a preflight or another training have no step here: they lapse as from the first."""
        return [
            Strike(self._ranks[entry.device], entry.step, entry.last_pass, is_earlier=True)
            if entry.training == self._training and entry.step
            else Strike(self._ranks[entry.device], first_step, first_step, is_earlier=True, is_dated=False)
            for entry in self._entries
            if entry.kind == STRIKE
        ]

    def note(self, strikes: Sequence[Strike], incidents: Sequence[Incident]) -> None:
        if not (strikes or incidents):
            return
        # In observe mode a bad device is found again at every audit.
        known = {self._ranks[device] for device in self._quarantines()}
        reason = _reasons(incidents)
        for strike in strikes:
            if strike.rank not in known:
                self._file(STRIKE, strike.rank, strike.step, strike.last_pass, reason[strike.rank])
        for incident in incidents:
            start, reason = incident.suspect_from or incident.step, _reasons([incident])
            for rank in set(incident.ranks) - known if incident.verdict is Verdict.HARDWARE else ():
                self._file(QUARANTINE, rank, incident.step, start, reason[rank])

    def _quarantines(self) -> dict[str, Entry]:
        return {entry.device: entry for entry in self._entries if entry.kind == QUARANTINE}

    def _file(self, kind: str, rank: int, step: int, last_pass: int, reason: str) -> None:
        device = self.devices[rank]
        place = {"device": device.place, "node": device.node, "training": self._training}
        self._add(
            Entry(kind=kind, step=step, last_pass=last_pass, reason=reason, is_drill=self._is_drill, **place)
        )

    def _add(self, entry: Entry) -> None:
        if entry.kind == QUARANTINE:
            self._entries.append(entry)
        if self._world.rank != 0:
            return
        try:
            add_entry(self._folder, entry)
        except OSError as error:
            if not self._is_failing:
                text = (
                    f"Cannot write to {self._folder} ({error.strerror}), so later jobs will not know of this."
                )
                self._reporter.notice(entry.step, LEDGER_CHECK, text)
            self._is_failing = True


def _reasons(incidents: Sequence[Incident]) -> dict[int, str]:
    """For any rank: the last ruling that names it, or else the last of all."""
    said = [(r.ranks, f"{r.check}: {r.reason}") for incident in incidents for r in incident.attributions]
    return defaultdict(
        lambda: said[-1][1] if said else "", {rank: text for ranks, text in said for rank in ranks}
    )
