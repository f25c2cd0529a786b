"""What a campaign stores: `study.json`, and one file in `runs/` for each finished run. It needs no torch."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.io import FieldError, UnreadableError, read_record, to_json, write_record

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
RARE_MODES = ("intermittent", "values")
ENDINGS = ("finished", "stopped", "crash", "hang")
ROLES = ("twin", "clean", "faulty")


@dataclass(frozen=True, kw_only=True)
class FaultSite:
    """One fault. It is injected once under each protection."""

    id: str
    """Runs with the same id have the same fault, precision and seed, and differ only in the protection."""
    spec: str
    """The fault as `--sdc-inject` takes it."""
    kernel: str
    """Where it acts: a linear such as `mlp.linear_fc1`, a matmul of attention, or a rank-wide phase."""
    phase: str
    mode: str
    pattern: str
    """The spec's whole pattern, such as `flip:exponent:3`."""
    field: str | None = None
    """The number's field, if the pattern names one: `sign`, `exponent`, `mantissa` or `any`."""
    bit: int | None = None
    """The bit within `field`, if the pattern names one."""
    shape: str = "element"
    layer: int | None = None
    """The layer. It is None for a kernel that is in no layer, and for a fault in all layers."""
    rank: int
    onset: int
    """The first step at which the fault may corrupt a value."""


@dataclass(frozen=True, kw_only=True)
class Curves:
    """One value for each step from `first_step`. It may be NaN, Inf, or None if it was not measured."""

    first_step: int = 1
    """A faulty run's steps before this one are its twin's."""
    loss: list[float | None] = field(default_factory=list)
    gradient_norm: list[float | None] = field(default_factory=list)
    """The gradient norm before clipping. It is None for a step that was skipped."""
    largest_logit: list[float | None] = field(default_factory=list)
    """The largest attention logit on any rank."""
    weight_distance: list[float | None] = field(default_factory=list)
    """|weights - twin's| / |twin's| after the step, on the rank that is furthest off."""


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str
    role: str
    """One of `ROLES`. A `twin` has no fault and no protection. A `clean` run has only a protection."""
    precision: str
    seed: int
    protection: str
    twin: str
    """The id of the twin: the run of the same precision and seed. A twin names itself."""
    fault: FaultSite | None = None
    strikes: int = 0
    """How often the fault changed a bit, replays included. With 0 there was nothing to detect."""
    first_strike: int | None = None
    """The step at which the fault first changed a bit."""
    strike_log: list[dict[str, Any]] = field(default_factory=list)
    """The first lines of the injector's own log."""
    curves: Curves = field(default_factory=Curves)
    """The curves go up to the study's last step. After a stop they go on from `resumed_from`."""
    perplexity: float | None = None
    """The perplexity on held-out text after the study's last step. It is None after a crash or hang."""
    loss_gap: float | None = None
    """The final loss gap: held-out loss less the twin's, in nats. It is None after a crash or hang."""
    outcome: str = "unaffected"
    """One of `OUTCOMES`. For a stopped run it is that of the restart."""
    ending: str = "finished"
    """One of `ENDINGS`. `stopped` is the protection's own decision."""
    last_step: int = 0
    """The last step that was begun before `ending`. Following a live fault can take it past the curves."""
    resumed_from: int | None = None
    """The last step that the protection verified before a stop. Training went on from it, with no fault."""
    detected: bool = False
    """Whether the protection raised an alarm at or after `first_strike`."""
    steps_to_detection: int | None = None
    """The steps from `first_strike` to the first alarm. An alarm in the same step gives 0."""
    detected_by: str | None = None
    """The check that raised the first alarm."""
    false_alarms: int = 0
    """The number of steps with an alarm before the fault changed any bit."""
    corrupted_steps_kept: int = 0
    """The number of kept steps, up to the study's last, after which a rank's state was not the twin's."""
    ranks_named: list[int] = field(default_factory=list)
    right_rank_named: bool = False
    healthy_ranks_blamed: int = 0
    note: str = ""
    """Why the run crashed or stopped."""
    seconds: float = 0.0

    @property
    def struck(self) -> bool:
        return self.strikes > 0

    @property
    def is_lost(self) -> bool:
        """Returns whether the run's ranks died or hung, and took their measurements with them."""
        return self.ending in ("crash", "hang") and not self.curves.loss

    @property
    def is_harmed(self) -> bool:
        return self.outcome in HARMFUL_OUTCOMES


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    name: str
    digest: str
    """A digest of all that decides the results. A folder takes only the study that it began with."""
    model: str
    data: str
    device: str
    ranks: int
    steps: int
    precisions: list[str]
    seeds: list[int]
    protections: dict[str, list[str]]
    """Each protection's flags, in the study's order. `UNPROTECTED` tells which faults do harm."""
    planned_runs: int
    """The number of runs, with twins and clean runs. An unfinished campaign has fewer."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The study file's content."""


@dataclass(frozen=True)
class Campaign:
    study: StudyRecord
    runs: list[Run]
    """The finished runs, in the order of their ids."""


def run_path(folder: Path, run_id: str) -> Path:
    return folder / RUNS_FOLDER / f"{run_id}.json"


def write_study(folder: Path, study: StudyRecord) -> None:
    (folder / RUNS_FOLDER).mkdir(parents=True, exist_ok=True)
    write_record(folder / STUDY_FILE, SCHEMA, _non_finite_as_text(to_json(study)))


def write_run(folder: Path, run: Run) -> None:
    write_record(run_path(folder, run.id), SCHEMA, _non_finite_as_text(to_json(run)))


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
    """Returns the study and the runs that have finished so far. A damaged file raises SDCError."""
    paths = sorted((folder / RUNS_FOLDER).glob("[!.]*.json"))
    return Campaign(read_study(folder), [read_run(path) for path in paths])


def _non_finite_as_text(value: Any) -> Any:
    """Replaces NaN and Inf by their names, since standard JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: _non_finite_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_non_finite_as_text(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _read[T](path: Path, cls: type[T]) -> T:
    try:
        return read_record(path, SCHEMA, cls, require_all=True)
    except FieldError as error:
        names = [path.name, *error.path]
        if error.value is dataclasses.MISSING:
            problem = f"{': '.join(names[:-1])} has no {names[-1]!r}"
        else:
            problem = f"{': '.join(names)} cannot be {json.dumps(error.value)[:40]}"
    except UnreadableError as error:
        problem = str(error)
    raise SDCError(f"{str(path.parent)!r}: {problem}")
