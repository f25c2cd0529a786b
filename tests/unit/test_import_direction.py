"""The direction of imports."""

import ast
import re

import pytest

from helpers import ROOT

OUTER = ("megatron.", "megatron_sdc.adapters", "megatron_sdc.faults")


def imports_of(package):
    for path in (ROOT / "megatron_sdc" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def inside(*packages):
    return tuple(f"megatron_sdc.{package}" for package in packages)


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("step", OUTER),
        ("bench", ("megatron.",)),
        ("campaign", ("megatron.", *inside("step", "checks", "fingerprint"))),
        ("checkpoints", ("torch", *OUTER, *inside("step", "checks", "peers", "fingerprint"))),
        ("cluster", ("torch", *OUTER, *inside("step", "checks", "peers", "fingerprint", "report"))),
        ("report", (*OUTER, *inside("step", "checks"))),
        ("checks", (*OUTER, *inside("step", "report"))),
        ("peers", (*OUTER, *inside("step", "report", "checks"))),
        ("fingerprint", (*OUTER, *inside("step", "report", "checks", "peers"))),
        ("verdict", ("torch", *OUTER, *inside("step", "report", "checks", "peers", "fingerprint"))),
        (
            "faults",
            ("megatron.", *inside("adapters", "step", "report", "checks", "peers", "fingerprint", "verdict")),
        ),
    ],
)
def test_imports_point_one_way(package, forbidden):
    imports = list(imports_of(package))
    assert imports
    assert [name for name in imports if name.startswith(forbidden)] == []


def test_no_job_imports_the_page():
    packages = [path.parent.name for path in (ROOT / "megatron_sdc").glob("*/__init__.py")]
    imports = {
        name for package in packages if package not in ("campaign", "report") for name in imports_of(package)
    }
    assert [
        name for name in imports if name.startswith(("matplotlib", "jinja2", *inside("report.page")))
    ] == []


def test_only_the_adapters_know_megatron():
    root = ROOT / "megatron_sdc"
    importing = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if re.search(r"^ *(from|import) (megatron|transformer_engine)\b", path.read_text(), re.M)
    }
    assert {path for path in importing if not path.startswith("adapters/")} == {"demo/train_gpt.py"}
