"""Runs `megatron-sdc campaign`, and picks among its runs."""

import sys

from helpers import ROOT
from helpers.processes import run_command
from megatron_sdc.lab.campaign.results import read_campaign

STUDIES = ROOT / "studies"
SHORT = STUDIES / "short.toml"
COMMAND = [sys.executable, "-m", "megatron_sdc", "campaign"]
SMALLEST = "[training]\nlayers = 1\nmicrobatches = 1\nwarm_up = 2\n"
PRECISIONS = ("fp16", "bf16", "fp8")


def campaign(study, folder):
    code, said = run_command([*COMMAND, study, "--dir", folder], time_limit=900)
    assert code == 0, said
    return read_campaign(folder)


def write(folder, text):
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


def of(short, pattern, protection, precisions=PRECISIONS):
    """Returns one run for each precision with this pattern and protection. Each has struck at its onset."""
    runs = [run for run in short.runs if run.fault and run.fault.pattern == pattern]
    runs = [run for run in runs if run.protection == protection and run.precision in precisions]
    assert len(runs) == len(precisions)
    assert all(run.struck and run.first_strike == run.fault.onset for run in runs)
    return runs
