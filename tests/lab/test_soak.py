"""The search for false alarms, on one cell."""

import sys

import pytest

from helpers import ROOT
from helpers.processes import run_command

pytestmark = pytest.mark.slow


def test_the_soak_prints_its_table_and_counts():
    command = [sys.executable, "-m", "helpers.soak", "--steps", "5", "--only", "TP4 / jittering / FP16"]
    code, output = run_command(command, cwd=ROOT / "tests")
    assert code == 0, output
    assert "| TP4 | jittering | not run | not run | CPU | not run |" in output
    assert "healthy steps with jittering kernels: 5\nincidents in them: 0\n" in output
