"""A job's verdict.json, as those who act on it read it."""

from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import UnreadableError, is_a, read_record

SCHEMA = 1
VERDICT_FILE, PREVIOUS_VERDICT_FILE = "verdict.json", "verdict.previous.json"
# The checks that stop a job before it trains, which the supervisor and the controller treat apart.
LEDGER_CHECK, PREFLIGHT_CHECK = "ledger", "preflight"
# A launcher sets this to a fresh value, and so can tell its own job's records from all others.
LAUNCH_VARIABLE = "MEGATRON_SDC_LAUNCH"
_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("run", "time", "verdict", "check"), (str,)),
    **dict.fromkeys(("nodes", "devices"), (list, str)),
    "step": (int,),
    "ranks": (list, int),
}
# Earlier releases do not write these.
_LATER_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("launch", "slurm_job"), (str,)),
    "job_nodes": (list, str),
    "resume_from": (int,),
}


@dataclass(frozen=True, kw_only=True)
class VerdictFile:
    run: str
    time: str
    verdict: str
    check: str
    step: int
    ranks: list[int]
    nodes: list[str]
    devices: list[str]
    launch: str | None
    slurm_job: str | None
    job_nodes: list[str] | None
    resume_from: int | None

    @property
    def bad_nodes(self) -> list[str]:
        """Only a `hardware` verdict holds a node responsible. Other verdicts list candidates."""
        return self.nodes if self.verdict == "hardware" else []

    def require_within(self, job_nodes: list[str]) -> None:
        if outside := [node for node in self.nodes if node not in job_nodes]:
            raise SDCError(f"{VERDICT_FILE} names the node {outside[0]!r}, which is not part of the job")


def read_verdict_file(folder: Path) -> VerdictFile | None:
    """The verdict in a job's `--sdc-dir`, or None if there is none."""
    path = folder / VERDICT_FILE
    if not path.exists():
        return None
    try:
        found = read_record(path, SCHEMA, _FIELDS)
        for name, kind in _LATER_FIELDS.items():
            if found.get(name) is not None and not is_a(found[name], *kind):
                raise UnreadableError(f"{VERDICT_FILE} has no valid {name!r}")
    except UnreadableError as error:
        raise SDCError(f"in {str(folder)!r}: {error}") from None
    stop = VerdictFile(**{name: found.get(name) for name in (*_FIELDS, *_LATER_FIELDS)})  # type: ignore[arg-type]
    if stop.job_nodes is not None:
        stop.require_within(stop.job_nodes)
    return stop
