"""The `--sdc-inject` language: comma-separated KEY=VALUE pairs that describe one fault."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.lab.faults.formats import Format
from megatron_sdc.lab.faults.profiles import (
    ZERO,
    Profile,
    Shape,
    errors_about,
    read_bit,
    read_choice,
    read_count,
    read_field,
    read_fraction,
    read_integer,
    read_number,
    read_shape,
)
from megatron_sdc.lab.faults.signatures import load_signature

ATTENTION_PHASES = ("forward", "input_grad")
FP8_PHASES = ("fp8_input", "fp8_weight", "fp8_grad")
RANK_WIDE_PHASES = ("transfer", "reduction", "optimizer", "moment", "operator")
PHASES = (*ATTENTION_PHASES, "weight_grad", "weight", *RANK_WIDE_PHASES, *FP8_PHASES)
MODES = ("once", "permanent", "intermittent", "values", "burst")
PATTERN_FORMS = {
    "bits": "bits:MASK",
    "scale": "scale:FACTOR",
    "nan": "nan",
    "noise": "noise:SHARE",
    "column": "column:FACTOR",
    "stride": "stride:N:MASK",
    "swap": "swap",
    "pair": "pair:DELTA",
    "flip": "flip:FIELD:N",
    "multi": "multi:FIELD:COUNT",
    "stuck": "stuck:FIELD:N:0|1",
    "zero": "zero",
    "file": "file:PATH:NAME",
}
INTEGER_PATTERNS = ("bits", "stride", "swap", "pair")
BYTE_PATTERNS = f"{', '.join(INTEGER_PATTERNS)}, zero, or a profile of the field any"
LARGEST = -1
"""The `index` that stands for the element of the largest magnitude, in each call."""
OUTPUT_LAYER = "output_layer"
SCORES, CONTEXT = ATTENTION_KERNELS = ("attention_scores", "attention_context")


@dataclass(frozen=True)
class Pattern:
    """How a fault changes the values that it hits."""

    kind: str
    factor: float = 0.0
    bits: int = 0
    """The mask to flip, or for `pair` the amount to add to one bit pattern and take from the next."""
    stride: int = 1
    profiles: tuple[Profile, ...] = ()
    """The variants of a kind that knows number formats. The seed picks one."""

    @property
    def works_on_bits(self) -> bool:
        return self.kind in INTEGER_PATTERNS or bool(self.profiles)

    def unsupported_reason(self, target: Format) -> str | None:
        """Returns why the pattern, or any of its variants, does not fit the format, or None."""
        if self.bits >> target.width:
            return f"{self.bits:#x} does not fit in {target.width}-bit values"
        return next(filter(None, (profile.unsupported_reason(target) for profile in self.profiles)), None)


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One parsed spec. Every field but `spec`, which is its text, is a key of the language."""

    spec: str
    rank: int = -1
    node: str | None = None
    """The node whose first rank is faulty, in place of `rank`. The node need not take part in the job."""
    pattern: Pattern
    layer: int | None = 0
    """The layer, counted from 0 as in parameter names. None stands for every layer."""
    module: str = "mlp.linear_fc1"
    phase: str = "forward"
    operator: str = ""
    """One of torch's operators, as NAME for all its calls, or as NAME@PLACE."""
    step: int = 1
    mode: str = "once"
    rate: float = 1.0
    """The chance that a call or a set of operands is hit, or that another burst begins on a step."""
    length: int = 1
    """The length of a burst, in steps."""
    load: int = 0
    """The site is right in this many of its first executions of each step, as a device is until it is hot."""
    microbatch: range | None = None
    """The microbatches, counted from 1, on whose operands it is wrong, whenever it meets them."""
    shape: Shape | None = None
    density: float | None = None
    call: int = 1
    """The execution of the site, within its step, that a one-off fault hits."""
    index: int | None = None
    """The element or column. None draws it from the seed."""
    seed: int = 0


def _read_profile(kind: str, field: str, detail: str | None = None, level: str = "") -> Profile:
    field = read_field(field)
    if detail is None:
        return Profile(field=field)
    if kind == "multi":
        return Profile(field=field, count=read_count(detail, field))
    operation = "flip"
    if kind == "stuck":
        operation = "set" if read_choice(level, ("0", "1")) == "1" else "clear"
    return Profile(operation=operation, field=field, bit=read_bit(detail, field))


def _read_pattern(text: str) -> Pattern:
    kind, *values = (part.strip() for part in text.split(":"))
    form = PATTERN_FORMS[read_choice(kind, PATTERN_FORMS)]
    if kind == "file":
        path, _, name = (part.strip() for part in text.partition(":")[2].rpartition(":"))
        if not path or not name:
            raise SDCError(f"write it as {form}")
        return Pattern(kind, profiles=load_signature(Path(path), name))
    if kind == "flip":
        if len(values) not in (1, 2):
            raise SDCError(f"write it as flip:FIELD or {form}")
    elif len(values) != form.count(":"):
        raise SDCError(f"write it as {form}")
    if kind in ("flip", "multi", "stuck", "zero"):
        return Pattern(kind, profiles=(_read_profile(kind, *values) if values else ZERO,))
    if not values:
        return Pattern(kind)
    if kind in INTEGER_PATTERNS:
        bits = read_integer(values[-1], 1)
        return Pattern(kind, bits=bits, stride=read_integer(values[0], 1) if kind == "stride" else 1)
    if read_number(values[0]) == (0 if kind == "noise" else 1):
        raise SDCError(f"{text} would change nothing")
    return Pattern(kind, factor=float(values[0]))


def _read_microbatches(text: str) -> range:
    first, has_last, last = (part.strip() for part in text.partition("-"))
    start = read_integer(first, 1)
    return range(start, (read_integer(last, start) if has_last else start) + 1)


_READERS: dict[str, Callable[[str], object]] = {
    "rank": lambda text: read_integer(text, 0),
    "node": str,
    "layer": lambda text: None if text == "all" else read_integer(text, 0),
    "module": str,
    "phase": lambda text: read_choice(text, PHASES),
    "operator": str,
    "step": lambda text: read_integer(text, 1),
    "mode": lambda text: read_choice(text, MODES),
    "rate": read_fraction,
    "length": lambda text: read_integer(text, 1),
    "call": lambda text: read_integer(text, 1),
    "load": lambda text: read_integer(text, 1),
    "microbatch": _read_microbatches,
    "pattern": _read_pattern,
    "shape": read_shape,
    "density": read_fraction,
    "index": lambda text: LARGEST if text == "largest" else read_integer(text, 0),
    "seed": lambda text: read_integer(text, 0),
}
KEYS = tuple(_READERS)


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
        with errors_about(key):
            values[key] = _READERS[key](text)
    return values


def _check_combination(values: dict[str, Any]) -> None:
    if "rank" in values and "node" in values:
        raise SDCError("give a rank or a node, not both")
    if "rank" not in values and "node" not in values:
        raise SDCError("rank is missing")
    if "pattern" not in values:
        raise SDCError("pattern is missing")
    _check_timing(values)
    _check_place(values)
    _check_pattern(values)


def _check_timing(values: dict[str, Any]) -> None:
    mode = values.get("mode", "once")
    if mode != "burst" and (mode in ("intermittent", "values")) != ("rate" in values):
        raise SDCError(
            "rate and mode=intermittent go together, as do rate and mode=values; mode=burst may have one"
        )
    if (mode == "burst") != ("length" in values):
        raise SDCError("length and mode=burst go together")
    if "call" in values and mode != "once":
        raise SDCError("call goes only with mode=once")
    if "call" in values and "microbatch" in values:
        raise SDCError("give a call or a microbatch, not both")
    if "load" in values and mode == "once":
        raise SDCError("load does not go with mode=once")
    if "microbatch" in values and values.get("phase") in ("weight", *RANK_WIDE_PHASES[:-1]):
        raise SDCError(f"phase={values['phase']} is in no microbatch")


def _check_place(values: dict[str, Any]) -> None:
    module = values.get("module")
    phase = values.get("phase", "forward")
    if "layer" in values and module == OUTPUT_LAYER:
        raise SDCError(f"module={OUTPUT_LAYER} is in no layer")
    if phase in RANK_WIDE_PHASES and ("layer" in values or "module" in values):
        raise SDCError(f"phase={phase} has no layer or module")
    if (phase == "operator") != ("operator" in values):
        raise SDCError("operator and phase=operator go together")
    if module in ATTENTION_KERNELS and phase not in ATTENTION_PHASES:
        raise SDCError(f"module={module} has only the phases {' and '.join(ATTENTION_PHASES)}")


def _check_pattern(values: dict[str, Any]) -> None:
    pattern = values["pattern"]
    if values.get("phase") == "transfer" and not pattern.works_on_bits:
        raise SDCError(f"phase=transfer damages bytes, so it takes {BYTE_PATTERNS}")
    if "shape" in values and pattern.kind in ("stride", "column", "swap", "pair"):
        raise SDCError(f"the pattern {pattern.kind} has a shape of its own")
    if "density" in values and pattern.kind in ("swap", "pair"):
        raise SDCError(f"the pattern {pattern.kind} hits two elements, so it has no density")


def parse_fault(spec: str) -> Fault:
    """Returns the fault that a spec describes. Raises SDCError for a mistake that shows without a model."""
    try:
        values = _read_pairs(spec)
        _check_combination(values)
    except SDCError as error:
        raise bad_spec(spec, str(error)) from None
    if values.get("mode") == "burst":
        values.setdefault("rate", 0.0)
    return Fault(spec=spec, **values)


def bad_spec(spec: str, reason: str) -> SDCError:
    return SDCError(f"--sdc-inject {spec!r}: {reason}")
