"""Finds Bridge's pre-training recipes, and asks the table of features what each of them gets."""

import collections
import enum
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from megatron.bridge.training.mixed_precision import get_mixed_precision_config
from megatron.bridge.training.utils.optimizer_utils import normalize_optimizer_config

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.recipes import hub
from megatron_sdc.mcore import features
from megatron_sdc.mcore.trainers.base import Settings
from megatron_sdc.mcore.trainers.bridge import check_run, settings_of
from megatron_sdc.workload import Capability

PACKAGES = ("recipes", "perf_recipes")
FOLDERS = ("deepseek", "glm", "gpt_oss", "kimi", "llama", "nemotronh", "qwen")
"""The folders of the large language models. The others hold vision, diffusion and a few more text models."""
# By the beginning of a recipe's name. The first that matches is taken.
_FAMILIES = {
    "deepseek_v3": "DeepSeek-V3",
    "deepseek_v4": "DeepSeek-V4",
    "glm": "GLM",
    "gpt_oss": "GPT-OSS",
    "kimi": "Kimi",
    "llama": "Llama",
    "nemotron": "Nemotron",
    "qwen3_next|qwen35|qwen38": "Qwen3-Next and later",
    r"qwen3_\d+b_a": "Qwen3-MoE",
    "qwen": "Qwen, dense",
}
_RECIPE = re.compile(r"([a-z]\w*_pretrain\w*)_config")
_TIER_CAPABILITIES = (Capability.RERUN_STEP, Capability.OPTIMIZER_STATE)


class Tier(enum.Enum):
    REFUSED = "Refused"
    READING = "Reading tier"
    NO_UNDO = "Audits and recompute"
    FULL = "Audits, recompute and undo"


class Result(NamedTuple):
    """What one recipe gets."""

    package: str
    name: str
    tier: Tier
    why: str = ""
    """What keeps it from the full tier."""
    untested: Sequence[str] = ()
    """The flags of its features that no test runs."""

    @property
    def family(self) -> str:
        return next(family for start, family in _FAMILIES.items() if re.match(start, self.name))


def recipes() -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Yields the package, name and function of each pre-training recipe in `FOLDERS`, but no alias."""
    for package in PACKAGES:
        found = {}
        root = importlib.import_module(f"megatron.bridge.{package}")
        for folder in (part.name for part in pkgutil.iter_modules(root.__path__) if part.name in FOLDERS):
            top = importlib.import_module(f"{root.__name__}.{folder}")
            for part in pkgutil.walk_packages(top.__path__, f"{top.__name__}."):
                for _, function in inspect.getmembers(importlib.import_module(part.name), inspect.isfunction):
                    if function.__module__ == part.name and (match := _RECIPE.fullmatch(function.__name__)):
                        found[match[1]] = function
        yield from ((package, name, found[name]) for name in sorted(found))


def build(recipe: Callable[[], Any]) -> Any:
    """Returns the recipe's config, with its precision, overlaps and optimizer settled as when a job starts.

    Bridge's validation is left out, since it asks for the recipe's GPUs and their libraries.
    """
    with hub.offline():
        run = recipe()
    parts = run.model, run.optimizer, run.ddp
    precision = get_mixed_precision_config(run.mixed_precision)
    precision.finalize()
    precision.setup(*parts)
    if overlaps := run.comm_overlap:
        # It decides only whether gradients and weights travel in the background, which costs no tier.
        overlaps.data_parallel_size = 2
        overlaps.finalize()
        overlaps.setup(*parts)
    is_sharded = run.ddp.use_distributed_optimizer
    normalize_optimizer_config(run.optimizer, ddp_use_distributed_optimizer=is_sharded)
    return run


def judge(package: str, name: str, run: Any) -> Result:
    """Returns what a job with this config would get under `SDCCallback`."""
    settings = Settings(run.model, settings_of(run))
    try:
        check_run(run)
        features.check_options(settings)
    except SDCError as error:
        return Result(package, name, Tier.REFUSED, str(error))
    lost = features.unsupported(settings)
    tier = Tier.NO_UNDO if Capability.OPTIMIZER_STATE in lost else Tier.FULL
    if Capability.RERUN_STEP in lost:
        tier = Tier.READING
    why = "; ".join(lost[capability] for capability in _TIER_CAPABILITIES if capability in lost)
    return Result(package, name, tier, why, features.untested(settings))


def count() -> tuple[list[Result], dict[str, str]]:
    """Returns the results, and the error of each recipe that cannot be built here, by its name."""
    results, errors = [], {}
    for package, name, recipe in recipes():
        try:
            run = build(recipe)
        except (LookupError, OSError, RuntimeError) as error:
            # Some ask for Megatron's development branch, or for a file that Bridge's wheel lacks.
            errors[name] = f"{type(error).__name__}: {error}"
        else:
            results.append(judge(package, name, run))
    return results, errors


def table(results: Sequence[Result]) -> str:
    """Returns the counts by model family in Markdown. NVFP4 decides the tier alone, so it has its own row."""
    fp4 = [result for result in results if "nvfp4" in result.name]
    others = [result for result in results if result not in fp4]
    rows = {family: [r for r in others if r.family == family] for family in sorted(_FAMILIES.values())}
    rows |= {"**All in BF16 or FP8**": others, "NVFP4, all families": fp4}
    lines: list[list[object]] = [
        ["Family", "Recipes", *(tier.value for tier in Tier), "Of the last, planned and not run"]
    ]
    for title, own in rows.items():
        tiers = collections.Counter(result.tier for result in own)
        planned = sum(result.tier is Tier.FULL and bool(result.untested) for result in own)
        lines.append([title, len(own), *(tiers[tier] for tier in Tier), planned])
    head, *body = (f"| {' | '.join(map(str, line))} |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])
