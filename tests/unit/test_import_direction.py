"""Imports point one way: from the lab down to the formats."""

import ast

import pytest

from helpers import ROOT

PACKAGE = ROOT / "megatron_sdc"
# Each layer may import those before it, and what is in its own row.
LAYERS = [
    {"errors", "python310"},
    {"config", "interfaces", "workload", "verdict", "formats", "kernels"},
    {"comm"},
    {"state"},
    {"checks"},
    {"core"},
    {"mcore"},
    {"api", "ops"},
    {"lab"},
    {"cli", "__init__", "__main__"},
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in sorted(names)}
# Inside a function, for a flag or a command that asks for it.
ON_REQUEST = {"config": {"lab"}, "mcore": {"ops", "lab"}, "api": {"lab"}, "ops": {"lab"}}


def imports_in(node, is_lazy=False):
    """Each imported name, and whether a function holds the import."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_lazy) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((f"{node.module}.{alias.name}", is_lazy) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, is_lazy or isinstance(node, ast.FunctionDef))


def imports_of(layer):
    paths = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert paths
    return [(path.name, *found) for path in paths for found in imports_in(ast.parse(path.read_text()))]


def test_every_part_of_the_package_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts == set(HEIGHTS)


@pytest.mark.parametrize("layer", HEIGHTS)
def test_no_layer_imports_a_higher_one(layer):
    upwards = []
    for file, name, is_lazy in imports_of(layer):
        package, target, *_ = [*name.split("."), ""]
        is_higher = package == "megatron_sdc" and HEIGHTS.get(target, 0) > HEIGHTS[layer]
        if is_higher and not (is_lazy and target in ON_REQUEST.get(layer, ())):
            upwards.append((file, name))
    assert upwards == []


@pytest.mark.parametrize("layer", [name for name in HEIGHTS if HEIGHTS[name] < HEIGHTS["mcore"]])
def test_the_core_and_all_below_it_know_no_megatron(layer):
    assert [row for row in imports_of(layer) if row[1].startswith(("megatron.", "transformer_engine"))] == []


@pytest.mark.parametrize("layer", ["errors", "config", "verdict", "formats"])
def test_verdicts_and_formats_need_no_torch(layer):
    with_torch = ("torch", "megatron_sdc.interfaces", "megatron_sdc.kernels")
    assert [row for row in imports_of(layer) if row[1].startswith(with_torch)] == []


@pytest.mark.parametrize("layer", [name for name in HEIGHTS if HEIGHTS[name] <= HEIGHTS["mcore"]])
def test_no_job_imports_the_report(layer):
    of_the_report = ("matplotlib", "jinja2", "megatron_sdc.ops.html")
    assert [row for row in imports_of(layer) if row[1].startswith(of_the_report)] == []
