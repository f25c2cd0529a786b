"""Finds out whether an untested release has all of `patch.TARGETS` that a job needs."""

import ast
import functools
import inspect
import pkgutil

from megatron_sdc.mcore.patch import TARGETS, Scope, Target, Use

_RESULT_LENGTHS = range(8, 11)
_BRIDGE_RESULT_LENGTH = 8
_OTHER_RESULT = "its train_step returns other values than the known releases' do"


def megatron_unsupported_reason(*, with_trainer: bool) -> str:
    """Returns why the installed Megatron cannot be protected, or an empty string."""
    if reason := _first_missing({Scope.CORE}):
        return reason
    if not with_trainer:
        return ""
    if reason := _first_missing(trainer_scopes()):
        return reason
    return "" if result_length() in _RESULT_LENGTHS else _OTHER_RESULT


def bridge_unsupported_reason() -> str:
    """Returns why the installed Megatron-Bridge cannot be protected, or an empty string."""
    if reason := _first_missing({Scope.BRIDGE}):
        return reason
    return "" if result_length("megatron.bridge.training.train") == _BRIDGE_RESULT_LENGTH else _OTHER_RESULT


def trainer_scopes() -> set[Scope]:
    """Returns the scopes that apply to the installed release of Megatron-LM's trainer."""
    if hasattr(pkgutil.resolve_name("megatron.training"), "get_run_config"):
        return {Scope.MEGATRON_LM, Scope.SINCE_0_20, Scope.SINCE_0_21}
    if hasattr(pkgutil.resolve_name("megatron.training.training"), "normalize_callbacks"):
        return {Scope.MEGATRON_LM, Scope.SINCE_0_20, Scope.BEFORE_0_21}
    return {Scope.MEGATRON_LM, Scope.BEFORE_0_20, Scope.BEFORE_0_21}


def missing_reason(target: Target) -> str:
    """Returns a clause that says what the installed package lacks of this target, or an empty string."""
    separator = "." if ":" in target.owner else ":"
    path = f"{target.owner}{separator}{target.name}"
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return f"it has no {path.replace(':', '.')}"
    for parameter in target.parameters:
        if parameter not in inspect.signature(found).parameters:
            return f"its {path.replace(':', '.')} takes no {parameter}"
    return ""


@functools.cache
def result_length(trainer: str = "megatron.training.training") -> int:
    """Returns how many values the module's `train_step` returns, or 0 if that is not known.

    Megatron 0.19 returns 8, and each release since one more. A stop must return as many, perhaps before any
    step has finished, and nothing but the source says how many that is.
    """
    try:
        module = ast.parse(inspect.getsource(pkgutil.resolve_name(trainer)))
    except (OSError, ImportError, AttributeError):
        return 0
    steps = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "train_step"]
    results = [node.value for step in steps for node in ast.walk(step) if isinstance(node, ast.Return)]
    return max((len(result.elts) for result in results if isinstance(result, ast.Tuple)), default=0)


def _first_missing(scopes: set[Scope]) -> str:
    for target in TARGETS:
        is_visible = target.scope in scopes and target.use is not Use.PATCHED_ON_INSTANCE
        if is_visible and (reason := missing_reason(target)):
            return reason
    return ""
