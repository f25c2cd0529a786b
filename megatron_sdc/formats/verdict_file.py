"""verdict.json: the incident that stopped a job, for those who act on it."""

from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.errors import EXIT_STOPPED, SDCError
from megatron_sdc.formats.events import SCHEMA, VERDICT_FILE, Header, IncidentFields, JobFields
from megatron_sdc.formats.io import UnreadableError, read_record

# These checks stop a job before it trains. The supervisor and the controller treat them specially.
LEDGER_CHECK = "ledger"
PREFLIGHT_CHECK = "preflight"
WHY_INCURABLE = {
    "inconclusive": "it is not known which device is wrong, so training would go on with it",
    "reproducible": "the same batches would fail again",
    "software": "the same software would fail again",
}
"""The verdicts that no restart cures."""


@dataclass(frozen=True, kw_only=True)
class VerdictFile(JobFields, IncidentFields, Header):
    exit_code: int = EXIT_STOPPED
    resume_from: int | None = None
    """The step of the checkpoint that a restart loads. The job adds it once it is known."""

    @property
    def bad_nodes(self) -> list[str]:
        """Returns the nodes of a `hardware` verdict. The nodes of any other verdict are only candidates."""
        return self.nodes if self.verdict == "hardware" else []

    def require_within(self, job_nodes: list[str]) -> None:
        """Raises SDCError if the verdict names a node that is not one of these."""
        if outside := [node for node in self.nodes if node not in job_nodes]:
            raise SDCError(f"{VERDICT_FILE} names the node {outside[0]!r}, which is not part of the job")


def read_verdict_file(folder: Path) -> VerdictFile | None:
    """Returns the verdict in a job's `--sdc-dir`, or None if there is none. A damaged one raises SDCError."""
    path = folder / VERDICT_FILE
    if not path.exists():
        return None
    try:
        stop = read_record(path, SCHEMA, VerdictFile)
    except UnreadableError as error:
        raise SDCError(f"in {str(folder)!r}: {error}") from None
    if stop.job_nodes is not None:
        stop.require_within(stop.job_nodes)
    return stop
