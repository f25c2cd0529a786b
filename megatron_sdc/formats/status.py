"""status.json and metrics.prom: a job's metrics, for `megatron-sdc status` and for Prometheus."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from megatron_sdc.formats.io import (
    OneOf,
    Timestamp,
    parse,
    read_json,
    to_json,
    write_atomically,
    write_record,
)

SCHEMA = 1
STATUS_FILE = "status.json"
METRICS_FILE = "metrics.prom"
PAUSE_FILE = "pause"
EXIT_FILE = "save_and_exit"
STATES = ("running", "paused", "stopped", "interrupted", "finished")
RUNNING, PAUSED, STOPPED, INTERRUPTED, FINISHED = STATES


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """How a job's checks stand. The counts go on from launch to launch."""

    state: Annotated[str, OneOf(STATES)]
    step: int
    checks: dict[str, int]
    incidents: dict[str, int]
    strikes: dict[str, int]
    """The recent strikes of each device that has any, including those from the ledger."""
    steps_since_clean_audit: int
    recomputes: int
    overhead: float
    watched: dict[str, int] = field(default_factory=dict)
    """The last step of each watched device's watch."""
    follow_up_left: float | None = None
    """The time, in steps, that following up and watching may still take."""
    crashes: list[int] = field(default_factory=list)
    """The steps, yet to come, in which earlier launches have ended with no verdict."""

    def totals(self) -> dict[str, float]:
        return {
            "checks": sum(self.checks.values()),
            "steps since clean audit": self.steps_since_clean_audit,
            "incidents": sum(self.incidents.values()),
            "strikes": sum(self.strikes.values()),
            "recomputes": self.recomputes,
        }


def write_status(folder: Path, metrics: Metrics) -> None:
    # To indent, `json` makes a reference cycle, which a job with --manual-gc would keep for each step.
    write_record(folder / STATUS_FILE, SCHEMA, to_json(metrics), indent=None)


def write_metrics(folder: Path, metrics: Metrics, seconds: float) -> None:
    """Writes both files, or raises OSError. `seconds` is the present Unix time."""
    write_status(folder, metrics)
    text = as_prometheus_text(metrics, folder, seconds)
    write_atomically(folder / METRICS_FILE, text.encode(errors="replace"))


def read_metrics(folder: Path) -> tuple[Metrics, str]:
    """Returns the metrics in status.json and the time when they were written, or raises UnreadableError."""
    fields = read_json(folder / STATUS_FILE, SCHEMA)
    return parse(Metrics, fields, STATUS_FILE), parse(Timestamp, fields, STATUS_FILE).time


def as_prometheus_text(metrics: Metrics, folder: Path, seconds: float) -> str:
    states = {state: int(state == metrics.state) for state in STATES}
    families: list[tuple[str, str, str, Mapping[str, float]]] = [
        ("checks_total", "How often each check ran.", "check", metrics.checks),
        ("incidents_total", "Incidents, by verdict.", "verdict", metrics.incidents),
        ("recomputes_total", "Steps that were computed again.", "", {"": metrics.recomputes}),
        ("strikes", "Recent strikes on all devices.", "", {"": sum(metrics.strikes.values())}),
        ("device_strikes", "Recent strikes of each device that has any.", "device", metrics.strikes),
        ("watched_devices", "Devices that are watched after a strike.", "", {"": len(metrics.watched)}),
        ("steps_since_clean_audit", "Since any audit passed.", "", {"": metrics.steps_since_clean_audit}),
        ("overhead_ratio", "Time in checks for each unit of time in training.", "", {"": metrics.overhead}),
        ("step", "The latest step.", "", {"": metrics.step}),
        ("state", "1 for the state that the job is in.", "state", states),
        ("last_update_timestamp_seconds", "When this was written.", "", {"": seconds}),
    ]
    lines = []
    for name, purpose, label, values in families:
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP megatron_sdc_{name} {purpose}", f"# TYPE megatron_sdc_{name} {kind}"]
        for key, value in values.items():
            labels = f"dir={_quoted(str(folder))}"
            if label:
                labels += f",{label}={_quoted(key)}"
            lines.append(f"megatron_sdc_{name}{{{labels}}} {value}")
    return "".join(f"{line}\n" for line in lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'
