"""What a campaign stores: `study.json`, and one file in `runs/` for each finished run. It needs no torch."""

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import UnreadableError, read_record, write_record

SCHEMA = 1
STUDY_FILE = "study.json"
RUNS_FOLDER = "runs"
UNPROTECTED = "none"
OUTCOMES = (
    "unaffected",
    "spike-and-recover",
    "spike-and-degrade",
    "silent degradation",
    "gradual drift",
    "crash",
)
HARMFUL_OUTCOMES = OUTCOMES[2:]
ENDINGS = ("finished", "stopped", "crash", "hang")
ROLES = ("twin", "clean", "faulty")
# JSON has no such numbers, so they are stored as text.
_NON_FINITE = ("nan", "inf", "-inf")


@dataclass(frozen=True, kw_only=True)
class FaultSite:
    """One fault. It is injected once under each protection."""

    id: str
    """Runs with the same id have the same fault, precision and seed, and differ only in the protection."""
    spec: str
    """As `--sdc-inject` takes it."""
    kernel: str
    """A linear such as `mlp.linear_fc1`, one of attention's two matmuls, or a rank-wide phase."""
    phase: str
    mode: str
    pattern: str
    """The spec's whole pattern, such as `flip:exponent:3`."""
    field: str | None = None
    """`sign`, `exponent`, `mantissa` or `any`, if the pattern names one."""
    bit: int | None = None
    """The bit within that field, if the pattern names one."""
    shape: str = "element"
    layer: int | None = None
    """None for a kernel that is in no layer, and for all layers."""
    rank: int
    onset: int
    """The first step at which it may strike."""


@dataclass(frozen=True, kw_only=True)
class Curves:
    """One value for each step from `first_step`. It may be NaN, Inf, or None if it was not measured."""

    first_step: int = 1
    """A faulty run's steps before this one are its twin's."""
    loss: list[float | None] = field(default_factory=list)
    gradient_norm: list[float | None] = field(default_factory=list)
    """Before clipping. None for a step that was skipped."""
    largest_logit: list[float | None] = field(default_factory=list)
    """The largest attention logit on any rank."""
    weight_distance: list[float | None] = field(default_factory=list)
    """|weights - twin's| / |twin's| after the step, on the rank that is furthest off."""


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str
    role: str
    """`twin`: no fault and no protection. `clean`: a protection and no fault. Or `faulty`."""
    precision: str
    seed: int
    protection: str
    twin: str
    """The id of the twin: the run of the same precision and seed. A twin names itself."""
    fault: FaultSite | None = None
    strikes: int = 0
    """How often the fault changed a bit, replays included. With 0 there was nothing to detect."""
    first_strike: int | None = None
    """The step of the first strike."""
    strike_log: list[dict[str, Any]] = field(default_factory=list)
    """The start of the injector's own record."""
    curves: Curves = field(default_factory=Curves)
    """Up to the study's last step. After a stop they go on with the restart: see `resumed_from`."""
    perplexity: float | None = None
    """On held-out text, after the study's last step. None after a crash or hang."""
    loss_gap: float | None = None
    """The final loss gap: held-out loss less the twin's, in nats. None after a crash or hang."""
    outcome: str = "unaffected"
    """One of `OUTCOMES`. For a stopped run it is that of the restart."""
    ending: str = "finished"
    """One of `ENDINGS`. `stopped` is the protection's own decision."""
    last_step: int = 0
    """The last step that was begun before that ending. Following a live fault can take it past the curves."""
    resumed_from: int | None = None
    """After a stop: the last step that the protection vouched for. Training went on from it, healthy."""
    detected: bool = False
    """The protection raised an alarm at or after the first strike."""
    steps_to_detection: int | None = None
    """From the first strike to that alarm: 0 is the same step."""
    detected_by: str | None = None
    """The check that raised it."""
    false_alarms: int = 0
    """Steps with an alarm before any strike."""
    corrupted_steps_kept: int = 0
    """Steps of the kept history, up to the study's last, after which some rank's state was not the twin's."""
    ranks_named: list[int] = field(default_factory=list)
    right_rank_named: bool = False
    healthy_ranks_blamed: int = 0
    note: str = ""
    """Why it crashed or stopped."""
    seconds: float = 0.0

    @property
    def struck(self) -> bool:
        return self.strikes > 0

    @property
    def is_lost(self) -> bool:
        """Its ranks died or hung, and took their measurements with them."""
        return self.ending in ("crash", "hang") and not self.curves.loss

    @property
    def is_harmed(self) -> bool:
        return self.outcome in HARMFUL_OUTCOMES


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    name: str
    digest: str
    """Of everything that decides the results. A folder takes only the study that it began with."""
    model: str
    data: str
    device: str
    ranks: int
    steps: int
    precisions: list[str]
    seeds: list[int]
    protections: dict[str, list[str]]
    """Each one's flags, in the study's order. `UNPROTECTED` tells which faults do harm."""
    planned_runs: int
    """With twins and clean runs. An unfinished campaign has fewer."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The study file's content."""


@dataclass(frozen=True)
class Campaign:
    study: StudyRecord
    runs: list[Run]
    """In the order of their ids."""


def run_path(folder: Path, run_id: str) -> Path:
    return folder / RUNS_FOLDER / f"{run_id}.json"


def write_study(folder: Path, study: StudyRecord) -> None:
    (folder / RUNS_FOLDER).mkdir(parents=True, exist_ok=True)
    write_record(folder / STUDY_FILE, SCHEMA, _plain(dataclasses.asdict(study)))


def write_run(folder: Path, run: Run) -> None:
    write_record(run_path(folder, run.id), SCHEMA, _plain(dataclasses.asdict(run)))


def is_campaign(folder: Path) -> bool:
    return (folder / STUDY_FILE).is_file()


def read_study(folder: Path) -> StudyRecord:
    return _read(folder / STUDY_FILE, StudyRecord)


def read_run(path: Path) -> Run:
    run = _read(path, Run)
    for name, choices in (("role", ROLES), ("outcome", OUTCOMES), ("ending", ENDINGS)):
        if getattr(run, name) not in choices:
            raise SDCError(f"{str(path.parent)!r}: {path.name} has no valid {name!r}")
    return run


def read_campaign(folder: Path) -> Campaign:
    """Whatever has finished so far. A file that cannot be read raises `SDCError`."""
    paths = sorted((folder / RUNS_FOLDER).glob("[!.]*.json"))
    return Campaign(read_study(folder), [read_run(path) for path in paths])


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _read[T](path: Path, kind: type[T]) -> T:
    try:
        return typing.cast(T, _typed(read_record(path, SCHEMA), kind, path.name))
    except UnreadableError as error:
        raise SDCError(f"{str(path.parent)!r}: {error}") from None


def _typed(value: Any, kind: Any, name: str) -> Any:
    """A JSON value as the annotation `kind` describes it."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _typed(value, parts[0], name)
    if kind is float and (type(value) in (int, float) or value in _NON_FINITE):
        return float(value)
    if kind is Any or type(value) is kind:
        return value
    if origin is list and isinstance(value, list):
        return [_typed(item, parts[0], name) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _typed(item, parts[1], name) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        kinds = {own.name: own.type for own in dataclasses.fields(kind)}
        if missing := kinds.keys() - value.keys():
            raise UnreadableError(f"{name} has no {min(missing)!r}")
        return kind(**{key: _typed(value[key], own, f"{name}: {key}") for key, own in kinds.items()})
    raise UnreadableError(f"{name} cannot be {json.dumps(value)[:40]}")
