"""The `--sdc-inject` language: comma-separated KEY=VALUE pairs that describe one fault."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_sdc.errors import SDCError, suggest

PHASES = ("forward", "input_grad", "weight_grad", "weight", "transfer", "reduction", "optimizer", "moment")
RANK_WIDE_PHASES = PHASES[4:]
MODES = ("once", "permanent", "intermittent")
PATTERN_FORMS = {
    "bits": "bits:MASK",
    "scale": "scale:FACTOR",
    "nan": "nan",
    "noise": "noise:SHARE",
    "column": "column:FACTOR",
    "stride": "stride:N:MASK",
    "swap": "swap",
    "pair": "pair:DELTA",
}
INTEGER_PATTERNS = ("bits", "stride", "swap", "pair")
OUTPUT_LAYER = "output_layer"


@dataclass(frozen=True)
class Pattern:
    """How values are changed."""

    kind: str
    factor: float = 0.0
    bits: int = 0
    """A mask to flip, or for `pair` the amount to add to one bit pattern and take from the next."""
    stride: int = 1


@dataclass(frozen=True, kw_only=True)
class Fault:
    spec: str
    rank: int = -1
    node: str | None = None
    """In place of a rank: the first rank of this node, if the node takes part."""
    pattern: Pattern
    layer: int | None = 0
    """From 0, as in parameter names. None is every layer."""
    module: str = "mlp.linear_fc1"
    phase: str = "forward"
    step: int = 1
    mode: str = "once"
    rate: float = 1.0
    call: int = 1
    """For a one-off fault: which execution of the site within its step is hit."""
    index: int | None = None
    """The element or column. None draws it from the seed."""
    seed: int = 0


def _whole(text: str, least: int) -> int:
    try:
        value = int(text, 0 if text[:2].lower() in ("0x", "0b") else 10)
    except ValueError:
        value = least - 1
    if not least <= value < 2**64:
        raise SDCError(f"{text!r} is not a whole number from {least} to 2^64-1")
    return value


def _number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise SDCError(f"{text!r} is not a number")
    return value


def _one_of(text: str, choices: tuple[str, ...]) -> str:
    if text not in choices:
        raise SDCError(f"{text!r} is unknown; {suggest(text, choices)}")
    return text


def _rate(text: str) -> float:
    if not 0 < _number(text) <= 1:
        raise SDCError(f"{text} is not above 0 and at most 1")
    return float(text)


def _pattern(text: str) -> Pattern:
    kind, *values = (part.strip() for part in text.split(":"))
    form = PATTERN_FORMS[_one_of(kind, tuple(PATTERN_FORMS))]
    if len(values) != form.count(":"):
        raise SDCError(f"write it as {form}")
    if not values:
        return Pattern(kind)
    if kind in INTEGER_PATTERNS:
        return Pattern(kind, bits=_whole(values[-1], 1), stride=_whole(values[0], 1) if values[1:] else 1)
    if _number(values[0]) == (0 if kind == "noise" else 1):
        raise SDCError(f"{text} would change nothing")
    return Pattern(kind, factor=float(values[0]))


_READERS: dict[str, Callable[[str], object]] = {
    "rank": lambda text: _whole(text, 0),
    "node": str,
    "layer": lambda text: None if text == "all" else _whole(text, 0),
    "module": str,
    "phase": lambda text: _one_of(text, PHASES),
    "step": lambda text: _whole(text, 1),
    "mode": lambda text: _one_of(text, MODES),
    "rate": _rate,
    "call": lambda text: _whole(text, 1),
    "pattern": _pattern,
    "index": lambda text: _whole(text, 0),
    "seed": lambda text: _whole(text, 0),
}


def _read_pairs(spec: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for pair in filter(str.strip, spec.split(",")):
        key, _, text = (part.strip() for part in pair.partition("="))
        if not text:
            raise SDCError(f"{pair.strip()!r} is not KEY=VALUE")
        if key not in _READERS:
            raise SDCError(f"unknown key {key!r}; {suggest(key, _READERS)}")
        if key in values:
            raise SDCError(f"{key} is given twice; repeat the flag for a second fault")
        try:
            values[key] = _READERS[key](text)
        except SDCError as error:
            raise SDCError(f"{key}: {error}") from None
    return values


def _check_combination(values: dict[str, Any]) -> None:
    if "rank" in values and "node" in values:
        raise SDCError("give a rank or a node, not both")
    for key in ("node" if "node" in values else "rank", "pattern"):
        if key not in values:
            raise SDCError(f"{key} is missing")
    mode = values.get("mode", "once")
    if (mode == "intermittent") != ("rate" in values):
        raise SDCError("rate and mode=intermittent go together")
    if "call" in values and mode != "once":
        raise SDCError("call goes only with mode=once")
    if "layer" in values and values.get("module") == OUTPUT_LAYER:
        raise SDCError(f"module={OUTPUT_LAYER} is in no layer")
    if values.get("phase") in RANK_WIDE_PHASES and ("layer" in values or "module" in values):
        raise SDCError(f"phase={values['phase']} has no layer or module")
    if values.get("phase") == "transfer" and values["pattern"].kind not in INTEGER_PATTERNS:
        raise SDCError(f"phase=transfer damages bytes, so it takes {', '.join(INTEGER_PATTERNS)}")


def parse_fault(spec: str) -> Fault:
    try:
        values = _read_pairs(spec)
        _check_combination(values)
    except SDCError as error:
        raise bad_spec(spec, str(error)) from None
    return Fault(spec=spec, **values)


def bad_spec(spec: str, reason: str) -> SDCError:
    return SDCError(f"--sdc-inject {spec!r}: {reason}")
