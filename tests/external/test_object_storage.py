"""Checkpoints behind NVIDIA's real multi-storage client, whose provider here is a folder."""

import functools
import json
import os
import re
import sys
from pathlib import Path

import pytest

from helpers import outside, processes
from helpers.jobs import PLAIN, protect
from helpers.layouts import TP2
from megatron_sdc import cli
from megatron_sdc.ops.supervisor.restarts import saved_step

URL = "msc://bucket/run"
MEGATRON = f"{PLAIN} --enable-msc --save {URL} --load {URL} --save-interval 2"
FLAGS = f"{MEGATRON} {protect(microbatch=5)} --sdc-checks microbatch_audit --sdc-dir sdc"


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


@pytest.fixture
def client(bucket, tmp_path):
    """The folder with the client, and the variables that set it up."""
    provider = {"type": "file", "options": {"base_path": str(bucket)}}
    (tmp_path / "msc.json").write_text(json.dumps({"profiles": {"bucket": {"storage_provider": provider}}}))
    site = outside.installed(with_dependencies=["multi-storage-client"])
    return site, {"MSC_CONFIG": str(tmp_path / "msc.json")}


@pytest.fixture
def train(train, client):
    site, variables = client
    return functools.partial(train, start=functools.partial(processes.fork, site=site), variables=variables)


def test_a_rescue_goes_to_the_storage_and_is_read_back_from_there(train, clean, client, bucket, tmp_path):
    flags = f"{MEGATRON} {protect()} --sdc-checks gradient,update --save-interval 100 --sdc-dir sdc"
    job = train(flags, ranks=1, quirks="nan_from_step_5")
    rescued = job.verdict["resume_from"]
    assert f"a restart resumes from the rescue checkpoint of step {rescued}" in job.log
    resumed = train(flags, ranks=1)
    assert min(resumed.history) == rescued + 1
    resumed.assert_same_as(clean(PLAIN, ranks=1), 6)

    in_another_layout = train(f"{flags} {TP2} --global-batch-size 4", ranks=2, steps=7)
    assert "step 6 matches its record, as its files were read back" in in_another_layout.log
    (file := bucket / "run" / "iter_0000007" / "__0_0.distcp").write_bytes(bytes(file.stat().st_size))
    site, variables = client
    command = [sys.executable, "-m", "megatron_sdc", "checkpoints", URL, "--sdc-dir", "sdc", "--verify"]
    environment = os.environ | variables | {"PYTHONPATH": processes.python_path(site)}
    code, output = processes.run_command(command, cwd=tmp_path, env=environment)
    assert (code, re.findall(r"iter_\d+  (\w+)", output)) == (1, ["whole", "whole", "damaged"]), output
    assert saved_step(Path(URL), tmp_path / "sdc") == 6
    assert (bucket / "run" / "latest_checkpointed_iteration.txt").read_text() == "6"


def test_marks_in_the_sdc_dir_steer_every_restart(train, clean, bucket, tmp_path, capsys):
    job = train(FLAGS, steps=12, quirks="rank_1_is_wrong_from_step_7")
    job.assert_exit(86)
    assert "a restart resumes from the checkpoint of step 4" in job.log
    assert saved_step(Path(URL), tmp_path / "sdc") == 4
    assert cli.main(["checkpoints", URL, "--sdc-dir", str(tmp_path / "sdc"), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [row["status"] for row in rows] == ["safe", "safe", "suspect", "suspect"]
    assert list(train(f"{PLAIN} --enable-msc --load {URL}", steps=5, with_plugin=False).history) == [5]

    # An upload that did not finish, and a tracker that someone has set forward again.
    (bucket / "run" / "iter_0000005").mkdir()
    (bucket / "run" / "iter_0000005" / "__0_0.distcp").write_text("cut short")
    (bucket / "run" / "latest_checkpointed_iteration.txt").write_text("8")
    resumed = train(f"{FLAGS} --sdc-ledger another")
    assert (
        "the checkpoint of step 4 matches its record, but its RNG and counters are not read back"
        in resumed.log
    )
    resumed.assert_same_as(clean(PLAIN), 6)
    assert saved_step(Path(URL), tmp_path / "sdc") == 6

    assert cli.main(["checkpoints", URL, "--sdc-dir", str(tmp_path / "sdc"), "--lift", "8"]) == 0
    assert list(train(f"{FLAGS} --sdc-ledger another", steps=9).history) == [9]
