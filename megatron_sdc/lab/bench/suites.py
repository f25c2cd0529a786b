"""What is measured: suites of trials. A trial is one Megatron run, in which its arms take turns."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

type Record = dict[str, Any]
"""A record is what a trial has measured, or a part of that, as `--json` stores it."""

# The kinds of arm.
PLAIN = "plain"
PROTECTED = "sdc"
WEIGHT_HASH = "weight_hash"
SPIKE_CHECKS = "spike_checks"
SCOUT = "scout"

GROWTH = 10
_BUDGETS = (1, 2, 5, 10)


@dataclass(frozen=True, kw_only=True)
class TrialShape:
    layers: int = 16
    hidden: int = 128
    heads: int = 4
    sequence: int = 128
    micro_batch: int = 8
    microbatches: int = 8
    vocabulary: int = 1024

    @property
    def parameters(self) -> int:
        """Counts the plain GPT's parameters: layers with biases and norms, both embeddings, the last norm."""
        return self.hidden * (self.layers * (12 * self.hidden + 13) + self.vocabulary + self.sequence + 2)


@dataclass(frozen=True)
class ArmSpec:
    name: str
    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `SDCConfig` that replace those that the user's flags give."""


@dataclass(frozen=True)
class Trial:
    suite: str
    shape: TrialShape
    arms: tuple[ArmSpec, ...] = ()
    """The arms that run beside the two plain ones. With none, the trial times the hashes."""
    is_long: bool = False
    """Whether the trial is measured again after `GROWTH` times the steps."""
    flags: tuple[str, ...] = ()


BASELINES = (ArmSpec("plain", PLAIN), ArmSpec("control", PLAIN))
_DEFAULTS = ArmSpec("defaults", PROTECTED)


def _aws(shape: TrialShape) -> list[Trial]:
    settings = {
        "checks": ("weights", "microbatch_audit"),
        "microbatch_audit_interval": 10,
        "weight_check_interval": 10,
    }
    return [Trial("aws", replace(shape, microbatches=1), (ArmSpec("aws", PROTECTED, settings),))]


def _budget(shape: TrialShape) -> list[Trial]:
    # All three have about as many parameters and tokens, so their steps take about as long.
    wide = replace(shape, layers=max(shape.layers // 4, 1), hidden=2 * shape.hidden)
    long = replace(
        shape,
        sequence=2 * shape.sequence,
        micro_batch=2 * shape.micro_batch,
        microbatches=max(shape.microbatches // 4, 1),
    )
    arms = tuple(ArmSpec(f"budget {percent}", PROTECTED, {"budget": percent}) for percent in _BUDGETS)
    return [Trial("budget", each, arms) for each in (shape, wide, long)]


def _growth(shape: TrialShape) -> list[Trial]:
    # Kernels want heads in multiples of 8.
    unit = 8 * shape.heads
    wider = (replace(shape, hidden=hidden) for hidden in itertools.count(unit, unit))
    large = next(each for each in wider if each.parameters >= GROWTH * shape.parameters)
    return [Trial("growth", shape, (_DEFAULTS,), is_long=True), Trial("growth", large, (_DEFAULTS,))]


def _beside_ours(suite: str, *kinds: str, flags: tuple[str, ...] = ()) -> Callable[[TrialShape], list[Trial]]:
    arms = (_DEFAULTS, *(ArmSpec(kind, kind) for kind in kinds))
    return lambda shape: [Trial(suite, shape, arms, flags=flags)]


SUITES: dict[str, Callable[[TrialShape], list[Trial]]] = {
    "defaults": _beside_ours("defaults"),
    "aws": _aws,
    "budget": _budget,
    "megatron": _beside_ours("megatron", WEIGHT_HASH, SPIKE_CHECKS),
    # SCOUT's replay fails on a linear that accumulates into the gradient buffer.
    "scout": _beside_ours("scout", SCOUT, flags=("--no-gradient-accumulation-fusion",)),
    "fingerprint": lambda shape: [Trial("fingerprint", shape)],
    "growth": _growth,
}


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How long each trial is measured, and in what detail."""

    seconds: float
    within: float
    """A trial may end early when every margin is at most this share of a step."""
    rounds: int | None
    """A number of rounds, which replaces `seconds` and `within`. With 0 there is only the breakdown."""
    block: int
    """The number of timed steps in a turn."""
    breakdown_steps: int
    measures_memory: bool
