"""`megatron-sdc supervise-pod`, with a stand-in for training."""

import json
import os
import subprocess
import sys

import pytest

from helpers import SCRIPTS
from helpers.processes import TIME_LIMIT
from helpers.scripts import stand_in
from helpers.slurm_cluster import wait_until


def start(folder, **plan):
    code = "import json, sys, stand_in; sys.exit(stand_in.act(**json.loads(sys.argv[1])))"
    command = [sys.executable, "-m", "megatron_sdc", "supervise-pod", "--dir=sdc", "--checkpoints=.", "--"]
    variables = os.environ | {"CHECKPOINT_DIR": ".", "PYTHONPATH": str(SCRIPTS)}
    return subprocess.Popen(
        [*command, sys.executable, "-c", code, json.dumps(plan)], cwd=folder, env=variables
    )


@pytest.mark.parametrize(
    ("plan", "code"),
    [
        ({}, 0),
        ({"code": 86}, 1),
        ({"verdict": {"verdict": "hardware", "nodes": ["n1"]}, "code": 0}, 1),
        ({"verdict": {"verdict": "reproducible"}}, 86),
    ],
)
def test_the_exit_code_tells_whether_a_restart_can_help(tmp_path, plan, code):
    stand_in.write_verdict(tmp_path / "sdc", verdict="software")
    assert start(tmp_path, **plan).wait(TIME_LIMIT) == code


@pytest.mark.parametrize(
    "plan", [{"asked": "exit"}, {"awaits_signal": True}, {"awaits_signal": True, "own_loop": True}], ids=str
)
def test_sigterm_becomes_a_request_only_for_a_job_that_answers_one(tmp_path, plan, capfd):
    (tmp_path / "sdc").mkdir()
    pod = start(tmp_path, **plan)
    wait_until(lambda: (tmp_path / "ready-0").exists() or pod.poll() is not None, str)
    pod.terminate()
    assert pod.wait(TIME_LIMIT) == 75
    assert (tmp_path / "signalled-0").exists() != ("asked" in plan)
    assert ("asking training to save" in capfd.readouterr().out) == ("asked" in plan)
