"""What earlier jobs found on this job's devices, and what this job adds to the ledger."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from megatron_sdc.comm.group import Group
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.errors import SDCError
from megatron_sdc.formats.device_ledger import QUARANTINE, STRIKE, DeviceLedger, Entry, add_entry
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.verdict_file import LEDGER_CHECK
from megatron_sdc.verdict.strikes import Strike
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict

_LATELY = timedelta(days=1)


class DeviceHistory:
    """The ledger's entries for this job's devices. Every rank has one, and only rank 0 touches the files."""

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
        self._folder = folder
        self._training = str(training)
        self.devices = devices
        self._world = world
        self._reporter = reporter
        # Ranks may share a device. Its history then counts once.
        self._ranks = {device.place: rank for rank, device in reversed(list(enumerate(devices)))}
        self._entries: list[Entry] = []
        """The entries that the ledger had at start-up, and this job's quarantines."""
        self.lately_struck: list[int] = []
        """The ranks whose devices have an entry from the last day before start-up."""
        self._is_failing = False

    def read(self) -> None:
        """Reads the ledger on rank 0 at start-up, and raises SDCError there if it cannot be read."""
        if self._world.rank == 0:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                raise SDCError(f"--sdc-ledger: cannot use {str(self._folder)!r}: {cause}") from error
            ledger = DeviceLedger(self._folder)
            own = [filed for filed in ledger.filed if filed.entry.device in self._ranks]
            # What a drill holds against a device counts only in other drills.
            own = [filed for filed in own if self._is_drill or not filed.entry.is_drill]
            self._entries = [filed.entry for filed in own]
            since = datetime.now(UTC) - _LATELY
            self.lately_struck = [self._ranks[filed.entry.device] for filed in own if filed.time > since]
            if ledger.problems:
                more = f", like {len(ledger.problems) - 1} more" if len(ledger.problems) > 1 else ""
                text = f"An entry in {self._folder} is left out{more}: {ledger.problems[0]}."
                self._reporter.notice(0, LEDGER_CHECK, text)

    def share(self) -> None:
        """Sends rank 0's entries to the others. All ranks call this together, after `read`."""
        own = [list(map(asdict, self._entries)), self.lately_struck]
        rows, self.lately_struck = self._world.broadcast_json(own)
        self._entries = [Entry(**row) for row in rows]

    def flag_quarantined(self, *, stops: bool) -> Incident | None:
        """Says which of the job's devices are in quarantine. Returns the incident, if that stops the job."""
        attributions = []
        for entry in self._quarantines().values():
            rank = self._ranks[entry.device]
            node = self.devices[rank].node
            former_name = ""
            if entry.node != node:
                former_name = f" (its node was called {entry.node} then)"
                self._add(replace(entry, node=node))
            command = shlex.join(["megatron-sdc", "ledger", "clear", str(self._folder), entry.device])
            text = (
                f"Rank {rank} on {node} uses {entry.device}, which is in quarantine{former_name}: "
                f"{entry.reason} If it has been repaired: {command}"
            )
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
        """Returns the strikes that the ledger holds against this job's devices."""
        strikes = []
        for entry in self._entries:
            if entry.kind != STRIKE:
                continue
            rank = self._ranks[entry.device]
            strike = Strike(rank, entry.step, entry.last_pass, entry.tensor, is_from_earlier_job=True)
            if entry.training != self._training or not entry.step:
                # A strike from a preflight or another training has no step here. It lapses as from the first.
                strike = replace(strike, step=first_step, last_pass=first_step, is_dated=False)
            strikes.append(strike)
        return strikes

    def note(self, strikes: Sequence[Strike], incidents: Sequence[Incident]) -> None:
        """Adds a step's strikes to the ledger, and a quarantine for each device of a `hardware` verdict."""
        if not (strikes or incidents):
            return
        # In observe mode a bad device is found again at every audit.
        known = {self._ranks[device] for device in self._quarantines()}
        for strike in strikes:
            if strike.rank not in known:
                reason = _reason(incidents, strike.rank)
                self._add_for_rank(STRIKE, strike.rank, strike.step, strike.last_pass, reason, strike.tensor)
        for incident in incidents:
            if incident.verdict is not Verdict.HARDWARE:
                continue
            start = incident.suspect_from or incident.step
            for rank in set(incident.ranks) - known:
                self._add_for_rank(QUARANTINE, rank, incident.step, start, _reason([incident], rank))

    def _quarantines(self) -> dict[str, Entry]:
        return {entry.device: entry for entry in self._entries if entry.kind == QUARANTINE}

    def _add_for_rank(
        self, kind: str, rank: int, step: int, last_pass: int, reason: str, tensor: str = ""
    ) -> None:
        device = self.devices[rank]
        entry = Entry(
            kind=kind,
            device=device.place,
            node=device.node,
            training=self._training,
            step=step,
            last_pass=last_pass,
            reason=reason,
            is_drill=self._is_drill,
            tensor=tensor,
        )
        self._add(entry)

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


def _reason(incidents: Sequence[Incident], rank: int) -> str:
    """Returns the reason of the last attribution that names the rank, or else that of the last of all."""
    attributions = [attribution for incident in incidents for attribution in incident.attributions]
    chosen = [attribution for attribution in attributions if rank in attribution.ranks] or attributions
    return f"{chosen[-1].check}: {chosen[-1].reason}" if chosen else ""
