"""`patch.TARGETS` lists all that `mcore` patches, and a patch of something missing fails loudly."""

import ast
import importlib
import inspect
import pkgutil
import re
import types

import pytest

from helpers import ROOT
from megatron_sdc.mcore.compat import probe
from megatron_sdc.mcore.patch import TARGETS, Scope, Use, attached, patch_permanently, patched

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "megatron_sdc" / "mcore").rglob("*.py")}
INSTALLED = {Scope.TORCH, Scope.CORE, Scope.LAB, *probe.trainer_scopes()}
OTHER_PACKAGES = ("megatron", "torch", "transformer_engine")


def names_in_tables(path, function):
    """Returns the names in the module's tables that a function reads: each row's first string."""
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    constants = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and node.id.isupper()}
    for constant in constants:
        for row in vars(module)[constant]:
            yield row if isinstance(row, str) else next(cell for cell in row if isinstance(cell, str))


def patched_names(path):
    """Yields the name of each attribute that a file patches in another object than `self`."""
    for function in ast.walk(SOURCES[path]):
        if not isinstance(function, ast.FunctionDef):
            continue
        for call in ast.walk(function):
            if not isinstance(call, ast.Call) or ast.unparse(call.func) not in (
                "patched",
                "patch_permanently",
            ):
                continue
            if ast.unparse(call.args[0]) == "self":
                continue
            for keyword in call.keywords:
                names = [keyword.arg] if keyword.arg else list(names_in_tables(path, function))
                assert names, f"{path.name}:{call.lineno} must name what it patches, or read it from a table"
                yield from names


def imported_from_other_packages(tree):
    """Yields the names to which a file binds modules and classes of Megatron, torch or Transformer Engine."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).partition(".")[0] in OTHER_PACKAGES:
                    yield alias.asname or alias.name.partition(".")[0]


def test_the_list_has_all_that_is_patched_and_nothing_else():
    listed = {target.name for target in TARGETS if target.use is not Use.CALLED}
    assert {name for path in SOURCES for name in patched_names(path)} == listed


def test_no_patch_is_a_plain_assignment():
    found = []
    for path, tree in SOURCES.items():
        theirs = set(imported_from_other_packages(tree))
        for node in ast.walk(tree):
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and ast.unparse(node).partition(".")[0] in theirs:
                found.append(f"{path.name}: {ast.unparse(node)}")
    assert found == []


def test_the_installed_megatron_has_every_target():
    missing = []
    for target in TARGETS:
        if target.scope not in INSTALLED:
            continue
        if target.use is Use.PATCHED_ON_INSTANCE:
            module = inspect.getmodule(pkgutil.resolve_name(target.owner))
            if not re.search(rf"\.{target.name}\b", inspect.getsource(module)):
                missing.append(f"{module.__name__} never mentions {target.name}")
        elif reason := probe.missing_reason(target):
            missing.append(reason)
    assert missing == []
    assert probe.megatron_unsupported_reason(with_trainer=True) == ""


def test_the_probe_names_a_missing_target(monkeypatch):
    monkeypatch.delattr("megatron.training.checkpointing.shutil")
    assert probe.megatron_unsupported_reason(with_trainer=False) == ""
    reason = probe.megatron_unsupported_reason(with_trainer=True)
    assert reason == "it has no megatron.training.checkpointing.shutil"


def test_a_patch_of_a_missing_attribute_fails_and_changes_nothing():
    module = types.ModuleType("upstream")
    module.kept = 1
    message = "cannot patch 'renamed': upstream has no such attribute"
    with pytest.raises(AttributeError, match=message), patched(module, kept=2, renamed=2):
        pass
    with pytest.raises(AttributeError, match=message):
        patch_permanently(module, kept=2, renamed=2)
    assert module.kept == 1
    assert not hasattr(module, "renamed")


def test_a_patch_leaves_an_instance_as_it_was():
    class Owner:
        def method(self):
            return "of the class"

    owner = Owner()
    with patched(owner, method=lambda: "patched"), attached(owner, ours=1):
        assert (owner.method(), owner.ours) == ("patched", 1)
    assert vars(owner) == {}
