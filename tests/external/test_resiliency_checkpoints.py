"""Local and asynchronous checkpoints, for which Megatron uses NVIDIA's real Resiliency Extension."""

import functools

import pytest

from helpers import outside, processes
from helpers.checkpoints import saving, statuses
from helpers.jobs import PLAIN, protect
from megatron_sdc import cli

LOCAL = "--non-persistent-ckpt-type local --non-persistent-local-ckpt-dir local"
AUDITED = f"{protect(microbatch=5)} --sdc-checks microbatch_audit,gradient"


@pytest.fixture
def train(train):
    site = outside.installed(*outside.RESILIENCY)
    return functools.partial(train, start=functools.partial(processes.fork, site=site))


def test_a_local_suspect_is_loaded_by_no_launch(train):
    megatron = f"{PLAIN} {LOCAL} --non-persistent-save-interval 3 --save saved --load saved --save-interval 4"
    job = train(f"{megatron} {AUDITED} --sdc-dir sdc", steps=12, quirks="rank_1_is_wrong_from_step_7")
    assert "a restart resumes from the checkpoint of step 4\n" in job.log
    assert list(train(megatron, steps=7, with_plugin=False).history) == [5, 6, 7]


def test_a_resume_from_a_good_local_checkpoint_is_foretold(train, tmp_path, capsys):
    flags = f"{PLAIN} {LOCAL} --non-persistent-save-interval 3 {saving(2)} {protect()} --sdc-snapshot off"
    job = train(flags, ranks=1, faults=["step=4,mode=permanent,pattern=nan,rank=0"])
    assert cli.main(["checkpoints", str(tmp_path / "saved")]) == 0
    for said in (job.log, capsys.readouterr().out):
        assert "if its nodes still have the local checkpoint of step 3, it resumes from that" in said
    assert list(train(flags, ranks=1, steps=4).history) == [4]


def test_an_asynchronous_save_gets_its_record_and_verifies(train, tmp_path):
    outside.require("tqdm")
    flags = f"{PLAIN} {protect()} {saving(2)} --async-save --use-persistent-ckpt-worker"
    # At the new batch size, Megatron saves step 4 a second time and exits.
    job = train([*flags.split(), "--step-batch-size-schedule", "0:4 512:8"], ranks=1, time_limit=90)
    job.assert_exit(0)
    assert job.log.count("successfully saved checkpoint from iteration       4") == 2
    assert statuses(tmp_path) == {2: "safe", 4: "safe"}
    assert cli.main(["checkpoints", str(tmp_path / "saved"), "--verify"]) == 0
