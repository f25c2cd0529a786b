"""How a run's checks stand: what the job publishes, and `megatron-sdc status` reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.formats.io import UnreadableError, read_record

SCHEMA = 1
STATUS_FILE, METRICS_FILE, PAUSE_FILE = "status.json", "metrics.prom", "pause"
RUNNING, PAUSED, STOPPED, FINISHED = STATES = ("running", "paused", "stopped", "finished")
_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("step", "steps_since_clean_audit", "recomputes"), (int,)),
    **dict.fromkeys(("checks", "incidents", "strikes"), (dict, int)),
    "state": (str,),
    "overhead": (float,),
}


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The counts are this launch's."""

    state: str
    step: int
    checks: dict[str, int]
    incidents: dict[str, int]
    strikes: dict[str, int]
    """The recent ones of each device that has any, with those from the ledger."""
    steps_since_clean_audit: int
    recomputes: int
    overhead: float

    def totals(self) -> dict[str, float]:
        return {
            "checks": sum(self.checks.values()),
            "steps since clean audit": self.steps_since_clean_audit,
            "incidents": sum(self.incidents.values()),
            "strikes": sum(self.strikes.values()),
            "recomputes": self.recomputes,
        }


def read_figures(folder: Path) -> tuple[Metrics, str]:
    """With the time when they were written. Raises UnreadableError."""
    found = read_record(folder / STATUS_FILE, SCHEMA, _FIELDS | {"time": (str,)})
    if found["state"] not in STATES:
        raise UnreadableError(f"{STATUS_FILE} has no valid 'state'")
    return Metrics(**{name: found[name] for name in _FIELDS}), found["time"]


def as_prometheus_text(figures: Metrics, folder: Path, seconds: float) -> str:
    states = {state: int(state == figures.state) for state in STATES}
    families: list[tuple[str, str, str, Mapping[str, float]]] = [
        ("checks_total", "How often each check ran.", "check", figures.checks),
        ("incidents_total", "Incidents, by verdict.", "verdict", figures.incidents),
        ("recomputes_total", "Steps that were computed again.", "", {"": figures.recomputes}),
        ("strikes", "Recent strikes on all devices.", "", {"": sum(figures.strikes.values())}),
        ("device_strikes", "Recent strikes of each device that has any.", "device", figures.strikes),
        ("steps_since_clean_audit", "Since any audit passed.", "", {"": figures.steps_since_clean_audit}),
        ("overhead_ratio", "Time in checks for each unit of time in training.", "", {"": figures.overhead}),
        ("step", "The latest step.", "", {"": figures.step}),
        ("state", "1 for the state that the job is in.", "state", states),
        ("last_update_timestamp_seconds", "When this was written.", "", {"": seconds}),
    ]
    lines = []
    for name, purpose, label, values in families:
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP megatron_sdc_{name} {purpose}", f"# TYPE megatron_sdc_{name} {kind}"]
        for key, value in values.items():
            labels = f"dir={_quoted(str(folder))}" + f",{label}={_quoted(key)}" * bool(label)
            lines.append(f"megatron_sdc_{name}{{{labels}}} {value}")
    return "".join(f"{line}\n" for line in lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'
