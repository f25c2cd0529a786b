"""Campaigns whose runs crash, hang, are interrupted or go on past the last step."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from helpers import SCRIPTS
from helpers.campaigns import SMALLEST, campaign, write
from helpers.outside import require
from helpers.processes import TIME_LIMIT
from megatron_sdc.lab.campaign.results import read_campaign

pytestmark = pytest.mark.slow

require("tqdm")


def test_megatron_sees_a_large_gradient_only_once_it_is_warm(tmp_path):
    """This also covers a LLaMA-style model, on a Megatron dataset."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "data.bin"), np.uint16)
    builder.add_document(np.arange(4000) % 300, [4000])
    builder.finalize(str(tmp_path / "data.idx"))
    study = write(
        tmp_path,
        f"model = 'llama-60m'\ndata = 'data'\nranks = 1\nsteps = 102\nfollow = 3\n"
        f"protections = 'megatron'\n{SMALLEST}"
        "hidden = 32\nheads = 2\nfeed_forward = 32\nvocabulary = 300\nsequence = 8\nmicro_batch = 2\n"
        "[[faults]]\nphase = 'weight_grad'\npattern = 'noise:1e4'\nonset = [101, 102]\n",
    )
    study.write_text(study.read_text() + "[[faults]]\nmode = 'permanent'\npattern = 'zero'\nonset = 102\n")
    cold, warm, followed = (run for run in campaign(study, tmp_path / "out").runs if run.fault)
    assert (cold.last_step, followed.last_step) == (102, 105)
    assert (followed.strikes, len(followed.curves.loss)) == (4, 1)
    assert (cold.struck, cold.detected, cold.corrupted_steps_kept) == (True, False, 2)
    assert (warm.detected_by, warm.ranks_named, warm.corrupted_steps_kept) == ("rerun_state_machine", [0], 0)


def test_a_crash_and_a_hang_are_outcomes_and_an_interruption_loses_nothing(tmp_path):
    study = write(
        tmp_path,
        f"ranks = 2\nsteps = 40\nhang_seconds = 10\nprotections = 'none'\n{SMALLEST}"
        "[[faults]]\ncount = 5\npattern = 'scale:2'\nmode = 'permanent'\nonset = 2\n",
    )
    out = tmp_path / "out"
    log = out / "logs" / "part1-rank1.txt"

    def rank_in_run(number, process):
        deadline = time.monotonic() + TIME_LIMIT
        while not log.exists() or log.read_text().count("STRUCK") < number:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.005)
        return int(re.findall(r"is process (\d+)", log.read_text())[-1])

    def has_ended(pid):
        return not Path(f"/proc/{pid}").exists() or "zombie" in Path(f"/proc/{pid}/status").read_text()

    # A shell makes its background jobs ignore Ctrl-C, and children inherit that.
    held = [sys.executable, SCRIPTS / "held_campaign.py", "campaign"]
    with subprocess.Popen(["env", "--default-signal=INT", *held, study, "--dir", out]) as process:
        try:
            os.kill(rank_in_run(1, process), signal.SIGKILL)
            os.kill(rank_in_run(2, process), signal.SIGSTOP)
            last = rank_in_run(4, process)
            process.send_signal(signal.SIGINT)
            assert process.wait(TIME_LIMIT) == 130 and has_ended(last)
        finally:
            process.kill()
    kept = [run for run in read_campaign(out).runs if run.fault]
    runs = [run for run in campaign(study, out).runs if run.fault]
    assert kept == runs[:3]
    assert [run.ending for run in runs] == ["crash", "hang", "finished", "finished", "finished"]
    assert [(run.outcome, run.first_strike) for run in runs[:2]] == [("crash", 2)] * 2


def test_a_campaign_hits_an_operator(tmp_path):
    study = write(
        tmp_path,
        f"steps = 10\nprotections = ['none', 'aws']\n{SMALLEST}[[faults]]\nkernel = 'operator'\n"
        "operator = 'baddbmm'\nmode = 'permanent'\npattern = 'scale:-8'\nindex = 'largest'\nonset = 9\n",
    )
    runs = {run.protection: run for run in campaign(study, tmp_path / "out").runs if run.fault}
    assert (runs["none"].detected, runs["none"].corrupted_steps_kept) == (False, 2)
    assert (runs["aws"].detected_by, runs["aws"].ranks_named) == ("microbatch_audit", [2])


def test_a_campaign_on_the_engine_with_sharded_layers_and_a_sharded_optimizer(tmp_path):
    study = write(
        tmp_path,
        "steps = 6\nranks = 4\ntensor_parallel = 2\noptimizer = 'distributed'\nlayers = 'engine'\n"
        f"protections = ['none', 'often']\n{SMALLEST}[flags]\noften = '--sdc --sdc-layer-audit-interval 1'\n"
        "[[faults]]\nmode = 'permanent'\npattern = 'column:9'\nonset = [4, 5]\n",
    )
    runs = campaign(study, tmp_path / "out").runs
    assert [run.corrupted_steps_kept for run in runs if run.role == "clean"] == [0, 0]
    assert [(run.protection, run.corrupted_steps_kept, run.ranks_named) for run in runs if run.fault] == [
        ("none", 3, []),
        ("often", 0, [3]),
        ("none", 2, []),
        ("often", 0, [3]),
    ]
