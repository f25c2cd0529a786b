"""From a study's `[[faults]]` tables to single faults: the whole grid, or a random sample of it."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.campaign.results import FaultSite
from megatron_sdc.lab.faults.formats import ANY_FIELD, FIELDS, FORMATS, Format
from megatron_sdc.lab.faults.spec import (
    ATTENTION_KERNELS,
    FP8_PHASES,
    KEYS,
    MODES,
    OUTPUT_LAYER,
    PHASES,
    RANK_WIDE_PHASES,
    parse_fault,
)
from megatron_sdc.lab.toml_file import Table, shown

MOST_FAULTS = 20_000
LINEARS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
_KERNELS = (*LINEARS, OUTPUT_LAYER, *ATTENTION_KERNELS, *RANK_WIDE_PHASES)
_PHASES = tuple(phase for phase in PHASES if phase not in RANK_WIDE_PHASES)
_OWN_KEYS = ("count", "precision", "kernel", "phase", "mode", "pattern", "layer", "rank", "onset")
# They go to the injector as they are.
_PASSED_KEYS = tuple(key for key in KEYS if key not in (*_OWN_KEYS, "node", "module", "step", "seed"))
_ONLY_WITH_MODE = {
    "rate": ("intermittent", "values", "burst"),
    "length": ("burst",),
    "call": ("once",),
    "load": MODES[1:],
}
_ANY_BIT = "*"

type Axes = dict[str, list[Any]]
"""Each key of a `[[faults]]` table maps to all the values that it may take."""
type Point = dict[str, Any]
"""Each key of a `[[faults]]` table maps to the value that one fault has."""


@dataclass(frozen=True)
class Case:
    """A fault in the training of one precision and seed."""

    precision: str
    seed: int
    fault: FaultSite


@dataclass(frozen=True, kw_only=True)
class Space:
    """What the rest of the study allows."""

    precisions: Sequence[str]
    seeds: Sequence[int]
    ranks: int
    layers: int
    microbatches: int
    steps: int
    folder: Path


def read_cases(tables: object, space: Space, sample_seed: int) -> list[Case]:
    """Returns every fault of the `[[faults]]` tables. The same seed draws the same sample."""
    if not isinstance(tables, list) or not tables:
        raise SDCError("faults: a study needs at least one [[faults]] table, with two brackets")
    cases: list[Case] = []
    for number, values in enumerate(tables, 1):
        table = Table(values, (*_OWN_KEYS, *_PASSED_KEYS), f"[[faults]] {number}")
        draws = random.Random(f"{sample_seed} {number}")
        for precision, seed, chosen in _points(table, space, draws, len(cases)):
            try:
                fault = _site(f"f{len(cases):05}", chosen, precision, draws, space.folder)
            except SDCError as error:
                raise SDCError(f"{table.place}: {error}") from None
            cases.append(Case(precision, seed, fault))
    return cases


def _axes(table: Table, space: Space) -> Axes:
    if "pattern" not in table.values:
        raise table.error("pattern", "it is missing")
    is_all = table.values.get("layer") == "all"
    axes: Axes = {
        "kernel": table.texts("kernel", "mlp.linear_fc1", _KERNELS),
        "phase": table.texts("phase", "forward", _PHASES),
        "mode": table.texts("mode", "once", MODES),
        "pattern": table.texts("pattern", None),
        "layer": ["all"] if is_all else table.wholes("layer", 0, 0, space.layers - 1),
        "rank": table.wholes("rank", space.ranks - 1, 0, space.ranks - 1),
        # On its first step, --sdc runs every check.
        "onset": table.wholes("onset", max(space.steps // 2, 2), 2, space.steps),
    }
    axes |= {key: table.choices(key, None) for key in _PASSED_KEYS if key in table.values}
    if "call" in axes:
        axes["call"] = table.wholes("call", 1, 1, space.microbatches)
    if "transfer" in axes["kernel"] and space.ranks == 1:
        raise table.error("kernel", "transfer needs at least two ranks")
    for key, values in axes.items():
        for value in values:
            if type(value) not in (str, int, float) or "," in str(value):
                raise table.error(key, f"{shown(value)} is not one value; write several as [A, B]")
    if ("operator" in axes["kernel"]) != ("operator" in axes):
        raise table.error("operator", 'it goes with kernel = "operator"')
    for key, modes in _ONLY_WITH_MODE.items():
        if key in axes and not set(modes) & set(axes["mode"]):
            raise table.error(key, f"it goes with the mode {modes[0]}")
    return axes


def _points(
    table: Table, space: Space, draws: random.Random, so_far: int
) -> Iterator[tuple[str, int, Point]]:
    """Yields the precision, seed and point of each fault of one table. Earlier tables have made `so_far`."""
    precisions = table.distinct(
        "precision", table.texts("precision", list(space.precisions), space.precisions)
    )
    axes = _axes(table, space)
    trainings = list(itertools.product(space.seeds, precisions))
    for phase in set(axes["phase"]) & set(FP8_PHASES):
        if precisions != ("fp8",) or not set(axes["kernel"]) <= set(LINEARS):
            raise table.error(
                "phase", f'{phase} needs a table with precision = "fp8" and only the layers\' linears'
            )
    if "count" in table.values:
        for precision in precisions:
            _try_every_value(table, axes, precision, space)
        for number in range(so_far, so_far + table.whole("count", 1, 1, MOST_FAULTS - so_far)):
            seed, precision = trainings[number % len(trainings)]
            yield precision, seed, _applicable(_drawn(axes, space, draws))
        return
    size = len(trainings) * math.prod(map(len, axes.values()))
    if so_far + size > MOST_FAULTS:
        raise table.error(
            max(axes, key=lambda key: len(axes[key])),
            f"with the other lists it makes a grid of {size:,} faults, and a study takes {MOST_FAULTS:,}; "
            "shorten the lists, or give count for a random sample",
        )
    grid = (_applicable(dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values()))
    for point in dict.fromkeys(tuple(point.items()) for point in grid):
        yield from ((precision, seed, dict(point)) for seed, precision in trainings)


def _drawn(axes: Axes, space: Space, draws: random.Random) -> Point:
    chosen = {key: draws.choice(values) for key, values in axes.items()}
    if chosen["kernel"] in ATTENTION_KERNELS:
        chosen["phase"] = draws.choice(
            [p for p in axes["phase"] if p in ("forward", "input_grad")] or axes["phase"]
        )
    # Audits favour the first microbatch, so a fault that always hit that one would flatter them.
    if chosen["kernel"] not in RANK_WIDE_PHASES and "microbatch" not in chosen:
        chosen.setdefault("call", draws.randint(1, space.microbatches))
    return chosen


def _try_every_value(table: Table, axes: Axes, precision: str, space: Space) -> None:
    """Builds a fault from each value once, so that a typo is found even if it is never drawn."""
    first = {key: values[0] for key, values in axes.items()}
    for key, values in axes.items():
        if key not in ("pattern", "mode", *_PASSED_KEYS):
            continue
        mode = next(mode for mode in axes["mode"] if mode in _ONLY_WITH_MODE.get(key, MODES))
        for value in dict.fromkeys(values):
            point = _applicable(first | {"mode": mode, key: value})
            try:
                _site("", point, precision, random.Random(0), space.folder)
            except SDCError as error:
                raise SDCError(f"{table.place}: {error}") from None


def _applicable(chosen: Point) -> Point:
    """Returns the point without the keys that mean nothing for its kernel and mode."""
    kernel = chosen["kernel"]
    kept = {
        k: v for k, v in chosen.items() if k not in _ONLY_WITH_MODE or chosen["mode"] in _ONLY_WITH_MODE[k]
    }
    if kernel in (OUTPUT_LAYER, *RANK_WIDE_PHASES):
        del kept["layer"]
    if kernel in RANK_WIDE_PHASES:
        kept["phase"] = kernel
    if kernel != "operator":
        kept.pop("operator", None)
    if kernel in ATTENTION_KERNELS and kept["phase"] != "forward":
        kept["phase"] = "input_grad"
    return kept


def _site(name: str, chosen: Point, precision: str, draws: random.Random, folder: Path) -> FaultSite:
    """Builds one fault, and checks that the injector takes it and that its pattern fits the precision."""
    kernel = chosen["kernel"]
    parts = [part.strip() for part in chosen["pattern"].split(":")]
    field = parts[1] if parts[0] in ("flip", "multi", "stuck") and parts[1:] else None
    names_bit = parts[0] in ("flip", "stuck") and len(parts) > 2
    target = _format_of(chosen["phase"], precision)
    width = len(target.bits_of(field)) if field in (*FIELDS, ANY_FIELD) else 1
    if names_bit and parts[2] == _ANY_BIT:
        parts[2] = str(draws.randrange(width))
    if parts[0] == "file" and len(parts) > 2:
        parts[1] = str(folder / parts[1])
    pairs = {key: value for key, value in chosen.items() if key not in ("kernel", "onset")}
    pairs |= {"pattern": ":".join(parts), "step": chosen["onset"], "seed": draws.getrandbits(24)}
    if kernel not in RANK_WIDE_PHASES:
        pairs["module"] = kernel
    spec = ",".join(f"{key}={value}" for key, value in pairs.items())
    try:
        fault = parse_fault(spec)
    except SDCError as error:
        raise SDCError(str(error).removeprefix(f"--sdc-inject {spec!r}: ")) from None
    bit = fault.pattern.profiles[0].bit if names_bit else None
    if bit is not None and not -width <= bit < width:
        raise SDCError(
            f"pattern: in {precision}, the {field} of what {fault.phase} writes has bits 0 to {width - 1}"
        )
    if unsupported_reason := fault.pattern.unsupported_reason(target):
        raise SDCError(f"pattern: in {precision}, {unsupported_reason}")
    return FaultSite(
        id=name,
        spec=spec,
        kernel=kernel,
        phase=fault.phase,
        mode=fault.mode,
        pattern=pairs["pattern"],
        field=field,
        bit=None if bit is None else bit % width,
        shape=str(chosen.get("shape", "element")),
        layer=fault.layer if "layer" in chosen else None,
        rank=fault.rank,
        onset=fault.step,
    )


def _format_of(phase: str, precision: str) -> Format:
    """Returns the format of the values that this phase hits. FP8's matmuls write BF16."""
    if phase in ("optimizer", "moment") or (phase == "reduction" and precision != "fp16"):
        return FORMATS["fp32"]
    if phase in (*FP8_PHASES, "transfer"):
        return FORMATS["e5m2" if phase == "fp8_grad" else "e4m3"]
    return FORMATS[precision.replace("fp8", "bf16")]
