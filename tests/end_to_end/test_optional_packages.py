"""A missing optional package skips its tests, and breaks no others. With CI set, it fails."""

import os
import re
import sys

import pytest

from helpers import ROOT
from helpers.processes import run_command

pytestmark = pytest.mark.slow

OPTIONAL = (
    "boto3 botocore build kubernetes matplotlib numba playwright prometheus_client safetensors time_machine "
    "xdist"
)
WITHOUT_THEM = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL.split()}))
import pytest
sys.exit(pytest.main())
"""


def run_tests(*words, **variables):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("CI", "PYTEST_"))}
    own |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, "-c", WITHOUT_THEM, "-q", "-p", "no:cacheprovider", *words]
    return run_command(command, cwd=ROOT, env=own)


def test_without_them_every_file_is_collected_or_skipped():
    code, output = run_tests("-m", "gpu")
    assert code == 0, output[-4000:]
    assert {"boto3", "kubernetes", "playwright"} <= set(re.findall(r"needs the package (\w+)", output))
    assert "needs a GPU" in output


def test_with_ci_set_a_missing_one_fails():
    code, output = run_tests("tests/unit/test_controller_hyperpod.py", CI="1")
    assert code == pytest.ExitCode.INTERRUPTED
    assert "Failed: needs the package boto3" in output
