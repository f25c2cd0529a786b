"""Checkpoints behind NVIDIA's real multi-storage client, whose provider here is a folder."""

import functools
import json
from pathlib import Path

from helpers import outside, processes
from helpers.jobs import PLAIN, protect
from megatron_sdc import cli
from megatron_sdc.cluster.restarts import saved_step

URL = "msc://bucket/run"
MEGATRON = f"{PLAIN} --enable-msc --save {URL} --load {URL} --save-interval 2"
FLAGS = f"{MEGATRON} {protect(microbatch=5)} --sdc-checks microbatch_audit --sdc-dir sdc"


def test_marks_in_the_sdc_dir_steer_every_restart(train, clean, tmp_path, capsys):
    (bucket := tmp_path / "bucket").mkdir()
    provider = {"type": "file", "options": {"base_path": str(bucket)}}
    (tmp_path / "msc.json").write_text(json.dumps({"profiles": {"bucket": {"storage_provider": provider}}}))
    site = outside.installed(with_dependencies=["multi-storage-client"])
    start = functools.partial(processes.fork, site=site)
    train = functools.partial(train, start=start, variables={"MSC_CONFIG": str(tmp_path / "msc.json")})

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
    assert "the checkpoint of step 4 matches its record\n" in resumed.log
    resumed.assert_same_as(clean(PLAIN), 6)
    assert saved_step(Path(URL), tmp_path / "sdc") == 6

    assert cli.main(["checkpoints", URL, "--sdc-dir", str(tmp_path / "sdc"), "--lift", "8"]) == 0
    assert list(train(f"{FLAGS} --sdc-ledger another", steps=9).history) == [9]
