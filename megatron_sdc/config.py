"""The settings of a run. Each field is also a flag: `budget` is `--sdc-budget`, `enabled` is `--sdc`."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from megatron_sdc.errors import SDCError, suggest

CHECK_NAMES = (
    "settings",
    "pipeline",
    "weights",
    "shard_audit",
    "layer_audit",
    "microbatch_audit",
    "attention_audit",
    "recompute_audit",
    "gradient",
    "collective",
    "clip",
    "cast",
    "optimizer",
    "update",
)
INTERVAL_FIELDS = {
    "layer_audit": "layer_audit_interval",
    "microbatch_audit": "microbatch_audit_interval",
    "shard_audit": "shard_audit_interval",
    "weights": "weight_check_interval",
}


@dataclass(frozen=True, kw_only=True)
class Flag:
    """The one description of a field, from which the parser, `--help` and the docs' table are built."""

    default: object
    help: str
    metavar: str = ""
    """The name of the flag's value. A switch has neither this nor `choices`."""
    choices: tuple[str, ...] = ()
    parse: Callable[[str], object] = str

    @property
    def usage(self) -> str:
        """Returns what follows the flag in a usage line, or an empty string for a switch."""
        return "|".join(self.choices) or self.metavar


def _flag(default: object, help: str, **details: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(default=default, help=help, **details)})


def _interval(help: str) -> Any:
    return _flag(None, help, metavar="N", parse=int)


def flag_of(name: str) -> str:
    """Returns the command-line flag of one of `SDCConfig`'s fields."""
    return "--sdc" if name == "enabled" else "--sdc-" + name.replace("_", "-")


def split_command(text: str, flag: str) -> list[str]:
    """Returns the words of a command that is quoted as for a shell, or raises SDCError."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SDCError(f"{flag} cannot be split into words: {error}") from None
    if not words:
        raise SDCError(f"{flag} names no command")
    return words


@dataclass(frozen=True, kw_only=True)
class SDCConfig:
    """The settings of a run. They are validated on creation, and a bad value raises `SDCError`."""

    enabled: bool = _flag(
        True,
        "Run the checks. Without it, only injected faults, and the folder for their log, have any effect.",
    )
    dir: str | None = _flag(
        None,
        "Where rank 0 writes the records. Give each running job its own. "
        "By default `sdc` in Megatron's `--save`, or else in the working folder.",
        metavar="DIR",
    )
    mode: str = _flag(
        "protect",
        "`protect` recomputes, repairs and stops. `observe` only reports: bad steps are applied, "
        "and Megatron handles NaN as it does without the plugin.",
        choices=("protect", "observe"),
    )
    budget: float = _flag(
        2.0,
        "The estimated share of step time, from 0.001 to 100 percent, that sets the intervals that are not "
        "given. See docs/results.md.",
        metavar="PERCENT",
        parse=float,
    )
    layer_audit_interval: int | None = _interval(
        "Steps between layer audits. As for every interval, 0 is off, and by default it follows the budget."
    )
    microbatch_audit_interval: int | None = _interval("Steps between microbatch audits.")
    shard_audit_interval: int | None = _interval(
        "Steps between shard audits, which need tensor, context or expert parallelism. By default they go "
        "with the layer audit if there are under three replicas, and are off otherwise."
    )
    weight_check_interval: int | None = _interval(
        "Steps between comparisons of the weights. They are compared before a save even with 0."
    )
    microbatches: str = _flag(
        "any",
        "The microbatches that audits take. With `any`, every other round of audits takes the first, and the "
        "rest one of the later ones, chosen afresh.",
        choices=("any", "first"),
    )
    follow_up: float = _flag(
        100.0,
        "The most time, in steps, for following up and watching devices that have been wrong once. What is "
        "spent comes back over 10,000 steps. 0 is off. See docs/how-it-works.md.",
        metavar="STEPS",
        parse=float,
    )
    checks: tuple[str, ...] | None = _flag(
        None,
        "The checks to run, by default all. See docs/how-it-works.md for their names.",
        metavar="NAME,...",
    )
    deterministic: bool = _flag(
        False,
        "Turn on Megatron's `--deterministic-mode`, so that audits compare every tensor exactly. It changes "
        "speed and numerics, and excludes `--tp-comm-overlap` and `--cross-entropy-loss-fusion`. A callback "
        "comes too late for this: set Megatron's `deterministic_mode` instead.",
    )
    inject: tuple[str, ...] = _flag(
        (), "Corrupt training on purpose; see docs/experiments.md. The flag may be repeated.", metavar="SPEC"
    )
    snapshot: str = _flag(
        "auto",
        "Where the copy lives from which an update is undone. `auto` is `host`, but not on every step if a "
        "GPU's steps are too short to hide the copy. See docs/how-it-works.md.",
        choices=("auto", "host", "device", "off"),
    )
    snapshot_interval: int | None = _interval(
        "Steps between snapshots on the host, from 1. By default 1 with `--sdc-snapshot host` and on CPU, "
        "and otherwise it follows the budget."
    )
    on_reproducible: str = _flag(
        "apply",
        "For a step that stands out on every device. NaN or Inf is never applied: `apply` then means `stop`, "
        "unless FP16's loss scaler skips the step.",
        choices=("apply", "skip", "stop"),
    )
    update_rule: str = _flag(
        "scale-free",
        "How the `update` check finds a spike. `published` needs a snapshot, except in `observe` mode.",
        choices=("scale-free", "published"),
    )
    ledger: str | None = _flag(
        None,
        "The folder of devices' strikes and quarantines, which jobs may share; see docs/cluster.md. "
        "By default `ledger` among the records.",
        metavar="DIR",
    )
    on_quarantined: str = _flag(
        "stop", "For a job that starts on a quarantined device.", choices=("warn", "stop")
    )
    evidence: bool = _flag(
        False, "Save disputed work, with its weights and activations. See docs/on-call.md."
    )
    hook: str | None = _flag(
        None,
        "A command that rank 0 runs for each incident, with the event as JSON on its standard input. "
        "See docs/cluster.md.",
        metavar="COMMAND",
    )

    def __post_init__(self) -> None:
        for name in ("enabled", "deterministic", "evidence"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("dir", "ledger"):
            if isinstance(path := getattr(self, name), os.PathLike):
                path = os.fspath(path)
                object.__setattr__(self, name, path)
            is_path = isinstance(path, str) and path.strip() != "" and "://" not in path
            self._require(name, path is None or is_path, "the path of a folder")
        for name, flag in FLAGS.items():
            if flag.choices:
                expected = f"{', '.join(flag.choices[:-1])} or {flag.choices[-1]}"
                self._require(name, getattr(self, name) in flag.choices, expected)
        if self.update_rule == "published" and self.snapshot == "off" and self.mode == "protect":
            raise SDCError("--sdc-update-rule published judges a finished update, so it needs --sdc-snapshot")
        self._check_snapshot_interval()
        if self.hook is not None:
            self._require("hook", isinstance(self.hook, str), "a command, as one string")
            split_command(self.hook, flag_of("hook"))
        is_percentage = type(self.budget) in (int, float) and 0.001 <= self.budget <= 100
        self._require("budget", is_percentage, "a percentage from 0.001 to 100")
        is_time = type(self.follow_up) in (int, float) and 0 <= self.follow_up <= 10_000
        self._require("follow_up", is_time, "a number of steps from 0 to 10,000")
        for name in INTERVAL_FIELDS.values():
            steps = getattr(self, name)
            is_valid = steps is None or (type(steps) is int and steps >= 0)
            self._require(name, is_valid, "a whole number of steps, or 0 for off")
        if self.checks is not None:
            self._require("checks", bool(self._freeze("checks")), "at least one check")
            for name in self.checks:
                if name not in CHECK_NAMES:
                    raise SDCError(f"--sdc-checks: no check is called {name!r}; {suggest(name, CHECK_NAMES)}")
        if self._freeze("inject"):
            from megatron_sdc.lab.faults.spec import parse_fault

            for spec in self.inject:
                parse_fault(spec)

    def _check_snapshot_interval(self) -> None:
        if (steps := self.snapshot_interval) is None:
            return
        self._require(
            "snapshot_interval", type(steps) is int and steps >= 1, "a whole number of steps from 1"
        )
        if self.snapshot == "off":
            raise SDCError("--sdc-snapshot-interval has no effect with --sdc-snapshot off")
        if self.update_rule == "published" and self.mode == "protect" and self.snapshot != "device":
            self._require("snapshot_interval", steps == 1, "1 for --sdc-update-rule published")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise SDCError(f"{flag_of(name)} must be {expected}, not {getattr(self, name)!r}")

    def _freeze(self, name: str) -> tuple[str, ...]:
        """Turns a field's list of strings into a tuple, and returns that."""
        items = getattr(self, name)
        is_texts = isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)
        self._require(name, is_texts, "a list of strings")
        object.__setattr__(self, name, tuple(items))
        return tuple(items)


FLAGS: dict[str, Flag] = {one.name: one.metadata["flag"] for one in fields(SDCConfig)}
"""The flag of each field, by the field's name."""
