"""Megatron-LM's real `pretrain_gpt.py`, patched. It runs when MEGATRON_LM names a checkout."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

import pytest

from helpers import jobs
from megatron_sdc import cli

# CPU mode alone: `run` would call install() itself, and so hide a patch that did nothing.
ON_CPU = """
import runpy
from megatron_sdc.lab.cpu import mode as cpu_mode
cpu_mode.enable()
import megatron.core
print("Megatron is in", megatron.core.__file__)
runpy.run_path("pretrain_gpt.py", run_name="__main__")
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy, with the wheel's dataset helpers, which would take a compiler to build."""
    if not os.environ.get("MEGATRON_LM"):
        pytest.skip("MEGATRON_LM names no checkout of Megatron-LM")
    original = Path(os.environ["MEGATRON_LM"])
    assert (original / "pretrain_gpt.py").is_file(), f"MEGATRON_LM: {original} has no pretrain_gpt.py"
    shutil.copytree(original / "megatron", tmp_path / "megatron", ignore=shutil.ignore_patterns("Makefile"))
    for script in original.glob("*.py"):
        shutil.copy(script, tmp_path)
    wheel = Path(importlib.util.find_spec("megatron.core").origin).parent
    for helpers in (wheel / "datasets").glob("helpers_cpp*"):
        shutil.copy(helpers, tmp_path / "megatron" / "core" / "datasets")
    (tmp_path / "on_cpu.py").write_text(ON_CPU)
    return tmp_path


def test_the_patched_script_repairs_a_one_off_and_names_a_bad_rank(checkout):
    def losses(flags, **options):
        job = jobs.torchrun(checkout, f"{jobs.SHARDED} {flags}", program=["on_cpu.py"], **options)
        assert f"Megatron is in {checkout}" in job.log, job.tail()
        return job, re.findall(r"lm loss: (\S+) .* grad norm: (\S+)", job.log)

    clean, expected = losses("")
    clean.assert_exit(0)
    assert cli.main(["patch", "apply", str(checkout)]) == 0
    faults = ["rank=1,step=2,pattern=nan", "rank=2,layer=all,step=6,mode=permanent,pattern=scale:4"]
    job, found = losses(jobs.protect(layer=1), faults=faults)
    assert job.first_strikes == [(1, 2), (2, 6)], job.tail()
    assert job.outcomes == [(2, "transient", [1], "recompute"), (6, "hardware", [2], "stop")]
    assert len(found) == 5
    assert found == expected[:5]
