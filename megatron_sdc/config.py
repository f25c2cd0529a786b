"""The settings of a run. Each field is also a flag: `budget` is `--sdc-budget`, `enabled` is `--sdc`."""

import os
from dataclasses import dataclass

from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.lab.faults.spec import parse_fault

MODES = ("protect", "observe")
CHECK_NAMES = (
    "weights",
    "shard_audit",
    "layer_audit",
    "microbatch_audit",
    "recompute_audit",
    "gradient",
    "collective",
    "optimizer",
    "update",
)
CHOICES = {
    "mode": MODES,
    "snapshot": ("host", "device", "off"),
    "on_reproducible": ("apply", "skip", "stop"),
    "update_rule": ("scale-free", "published"),
    "on_quarantined": ("warn", "stop"),
}
INTERVAL_FIELDS = {
    "layer_audit": "layer_audit_interval",
    "microbatch_audit": "microbatch_audit_interval",
    "shard_audit": "shard_audit_interval",
    "weights": "weight_check_interval",
}
METAVARS = {
    **dict.fromkeys(INTERVAL_FIELDS.values(), "N"),
    **dict.fromkeys(("dir", "ledger"), "DIR"),
    "budget": "PERCENT",
    "checks": "NAME,...",
    "inject": "SPEC",
}


def flag_of(field: str) -> str:
    return "--sdc" if field == "enabled" else "--sdc-" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class SDCConfig:
    """Validated on creation: a bad value raises `SDCError`."""

    enabled: bool = True
    """Run the checks. Without it, only injected faults, and the folder for their log, have any effect."""

    dir: str | None = None
    """Where rank 0 writes the records; see docs/files.md. Give each running job its own. By default `sdc` in
    Megatron's `--save`, or else in the working folder.
    """

    mode: str = "protect"
    """`protect` recomputes, repairs and stops. `observe` only reports: bad steps are applied, and Megatron
    handles NaN as it does without the plugin.
    """

    budget: float = 2.0
    """The estimated share of step time, from 0.001 to 100 percent, that sets the intervals that are not
    given. See docs/cost.md.
    """

    layer_audit_interval: int | None = None
    """Steps between layer audits. As for every interval, 0 is off, and by default it follows the budget."""

    microbatch_audit_interval: int | None = None
    """Steps between microbatch audits."""

    shard_audit_interval: int | None = None
    """Steps between shard audits, which need tensor, context or expert parallelism. By default they go with
    the layer audit if there are under three replicas, and are off otherwise.
    """

    weight_check_interval: int | None = None
    """Steps between comparisons of the weights. They are compared before a save even with 0."""

    checks: tuple[str, ...] | None = None
    """The checks to run, by default all. See docs/how-it-works.md for their names."""

    deterministic: bool = False
    """Turn on Megatron's `--deterministic-mode`, so that audits compare every tensor exactly. It changes
    speed and numerics, and excludes `--tp-comm-overlap` and `--cross-entropy-loss-fusion`. A callback comes
    too late for this: set Megatron's `deterministic_mode` instead.
    """

    inject: tuple[str, ...] = ()
    """Corrupt training on purpose; see docs/injection.md. The flag may be repeated."""

    snapshot: str = "host"
    """Where the copy lives from which an update is undone. See docs/updates.md."""

    on_reproducible: str = "apply"
    """For a step that stands out on every device. NaN or Inf is never applied: `apply` then means `stop`."""

    update_rule: str = "scale-free"
    """The update guard's rule. `published` needs a snapshot, except in `observe` mode."""

    ledger: str | None = None
    """The folder of devices' strikes and quarantines, which jobs may share; see docs/ledger.md. By default
    `ledger` among the records.
    """

    on_quarantined: str = "stop"
    """For a job that starts on a quarantined device."""

    evidence: bool = False
    """Save disputed work, with its weights and activations. See docs/diagnosis.md."""

    def __post_init__(self) -> None:
        for field in ("enabled", "deterministic", "evidence"):
            self._require(field, isinstance(getattr(self, field), bool), "True or False")
        for field in ("dir", "ledger"):
            if isinstance(path := getattr(self, field), os.PathLike):
                object.__setattr__(self, field, path := os.fspath(path))
            is_path = isinstance(path, str) and path.strip() != "" and "://" not in path
            self._require(field, path is None or is_path, "the path of a folder")
        for field, choices in CHOICES.items():
            self._require(
                field, getattr(self, field) in choices, f"{', '.join(choices[:-1])} or {choices[-1]}"
            )
        if (self.update_rule, self.snapshot, self.mode) == ("published", "off", "protect"):
            raise SDCError("--sdc-update-rule published judges a finished update, so it needs --sdc-snapshot")
        is_percentage = type(self.budget) in (int, float) and 0.001 <= self.budget <= 100
        self._require("budget", is_percentage, "a percentage from 0.001 to 100")
        for field in INTERVAL_FIELDS.values():
            steps = getattr(self, field)
            is_valid = steps is None or (type(steps) is int and steps >= 0)
            self._require(field, is_valid, "a whole number of steps, or 0 for off")
        if self.checks is not None:
            self._require("checks", bool(self._freeze("checks")), "at least one check")
            for name in self.checks:
                if name not in CHECK_NAMES:
                    raise SDCError(f"--sdc-checks: no check is called {name!r}; {suggest(name, CHECK_NAMES)}")
        for spec in self._freeze("inject"):
            parse_fault(spec)

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise SDCError(f"{flag_of(field)} must be {expected}, not {getattr(self, field)!r}")

    def _freeze(self, field: str) -> tuple[str, ...]:
        items = getattr(self, field)
        is_texts = isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)
        self._require(field, is_texts, "a list of strings")
        object.__setattr__(self, field, tuple(items))
        return tuple(items)


def require_config(config: object) -> SDCConfig:
    if not isinstance(config, SDCConfig):
        raise SDCError(f"config must be an SDCConfig, not {type(config).__name__}")
    return config
