"""The protections that a study compares. Each is a list of flags."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from megatron_sdc.config import INTERVAL_FIELDS, SDCConfig, flag_of
from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.lab.campaign.results import UNPROTECTED

_NO_MEGATRON = "--rerun-mode disabled --no-check-for-nan-in-loss-and-grad"
ONLY_AUDITS = " --sdc-microbatches first --sdc-follow-up 0"
BUILT_IN = {
    UNPROTECTED: _NO_MEGATRON,
    "megatron": "--rerun-mode validate_results --check-for-spiky-loss --check-for-large-grads "
    "--check-weight-hash-across-dp-replicas-interval 10",
    "update_rule": f"{_NO_MEGATRON} --published-rule-with-one-recompute",
    "aws": f"{_NO_MEGATRON} --sdc --sdc-checks microbatch_audit,weights "
    "--sdc-microbatch-audit-interval 10 --sdc-weight-check-interval 10" + ONLY_AUDITS,
    "defaults": "--sdc",
}
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")
# The campaign sets these itself, for each run.
_NOT_FOR_USERS = ("dir", "ledger", "inject", "deterministic", "snapshot_interval", "hook")
_NUMBERS: dict[str, type] = {
    "budget": float,
    "follow_up": float,
    **dict.fromkeys(INTERVAL_FIELDS.values(), int),
}
_SWITCH = {"action": "store_true"}
_OTHERS: dict[str, dict[str, Any]] = {
    "--rerun-mode": {"dest": "reruns", "choices": ("disabled", "validate_results")},
    "--no-check-for-nan-in-loss-and-grad": {"dest": "checks_nan", "action": "store_false"},
    "--check-for-spiky-loss": {"dest": "checks_loss", **_SWITCH},
    "--check-for-large-grads": {"dest": "checks_gradients", **_SWITCH},
    "--check-weight-hash-across-dp-replicas-interval": {"dest": "hash_interval", "type": int, "default": 0},
    "--published-rule-with-one-recompute": {"dest": "recomputes_once", **_SWITCH},
    "--third-strike-convicts": {"dest": "third_strike_convicts", **_SWITCH},
}


@dataclass(frozen=True, kw_only=True)
class Protection:
    """One protection's flags, and what they turn on."""

    name: str
    flags: tuple[str, ...]
    sdc: SDCConfig | None
    reruns: bool
    """Whether Megatron's rerun state machine is on. The next four are Megatron's checks."""
    checks_nan: bool
    checks_loss: bool
    checks_gradients: bool
    hash_interval: int
    recomputes_once: bool
    """Whether the published rule for harmful updates runs by itself, and has a step recomputed once."""
    third_strike_convicts: bool
    """Whether three strikes convict a device however few the ranks are, as they did in release 0.1.0."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SDCError(message)


def parse_protection(name: str, flags: Sequence[str]) -> Protection:
    """Returns what the flags ask for. Raises `SDCError` for one that a campaign cannot honour."""
    options = dict(_OTHERS)
    for field in dataclasses.fields(SDCConfig):
        if field.name not in _NOT_FOR_USERS:
            kind = _SWITCH if field.type is bool else {"type": _NUMBERS.get(field.name, str)}
            options[flag_of(field.name)] = {"dest": field.name, "default": argparse.SUPPRESS, **kind}
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag, option in options.items():
        parser.add_argument(flag, **option)
    parsed, unknown = parser.parse_known_args(flags)
    if unknown:
        raise SDCError(f"a protection cannot have {unknown[0]!r}; {suggest(unknown[0], options)}")
    ours = vars(parsed)
    others = {option["dest"]: ours.pop(option["dest"]) for option in _OTHERS.values()}
    others["reruns"] = others["reruns"] != "disabled"
    if "checks" in ours:
        ours["checks"] = None if ours["checks"] == "all" else ours["checks"].split(",")
    if ours and "enabled" not in ours:
        raise SDCError(f"{flag_of(next(iter(ours)))} has no effect without --sdc")
    if others["recomputes_once"] and (ours or others["reruns"]):
        raise SDCError("--published-rule-with-one-recompute needs --rerun-mode disabled, and no --sdc")
    if others["third_strike_convicts"] and not ours:
        raise SDCError("--third-strike-convicts has no effect without --sdc")
    if others["hash_interval"] < 0:
        raise SDCError("--check-weight-hash-across-dp-replicas-interval cannot be negative")
    return Protection(name=name, flags=tuple(flags), sdc=SDCConfig(**ours) if ours else None, **others)


NO_PROTECTION = parse_protection(UNPROTECTED, BUILT_IN[UNPROTECTED].split())
