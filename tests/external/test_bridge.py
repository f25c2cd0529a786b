"""Real Megatron-Bridge, in CPU mode, with `SDCCallback`."""

import functools
import re
import shutil

import pytest

from helpers import jobs
from helpers.bridge import EVERYTHING, launch
from helpers.checkpoints import statuses
from megatron_sdc import cli
from megatron_sdc.formats.checkpoints.catalog import Catalog
from megatron_sdc.formats.checkpoints.marks import SUSPECT, Mark


@pytest.fixture(scope="module")
def bridge(bridge_site):
    return functools.partial(launch, bridge_site)


@pytest.fixture(scope="module")
def twin(bridge, tmp_path_factory):
    job = bridge(tmp_path_factory.mktemp("twin"))
    job.assert_exit(0)
    return job


def test_a_healthy_run_is_checked_and_unchanged(bridge, twin, tmp_path):
    job = bridge(
        tmp_path,
        sdc=EVERYTHING,
        cfg={"logger.tensorboard_dir": "board", "logger.tensorboard_log_interval": 1},
    )
    job.assert_same_as(twin, 8)
    assert job.incidents == []
    ran = ("layer_audit", "microbatch_audit", *jobs.ON_EVERY_STEP)
    assert {name: job.checks[name] for name in ran} == dict.fromkeys(ran, 8)
    assert job.checks["weights"] >= 8
    assert re.search(r"iteration +8/.*sdc", job.log)
    assert any(b"sdc/" in path.read_bytes() for path in (tmp_path / "board").glob("events.*"))


def test_a_request_saves_and_exits_with_loader_workers(bridge, twin, tmp_path):
    (tmp_path / "sdc").mkdir()
    (tmp_path / "sdc" / "save_and_exit").touch()
    cfg = {"dataset.num_workers": 1, "train.exit_signal_handler": False}
    job = bridge(tmp_path, sdc={}, cfg=cfg)
    job.assert_exit(0)
    assert (statuses(tmp_path), job.events("summary")[0]["interrupted"]) == ({1: "safe"}, True)
    bridge(tmp_path, sdc={}, cfg=cfg).assert_same_as(twin, 8)


def test_one_off_faults_are_repaired(bridge, twin, tmp_path):
    faults = [
        "rank=1,layer=1,step=2,call=3,pattern=nan",
        "rank=0,layer=1,step=4,call=2,pattern=scale:1000",
        "rank=2,layer=1,phase=weight,step=6,pattern=bits:1",
    ]
    job = bridge(tmp_path, sdc=EVERYTHING | {"inject": faults})
    assert job.first_strikes == [(0, 4), (1, 2), (2, 6)]
    assert job.outcomes == [
        (2, "transient", [1], "recompute"),
        (4, "transient", [0], "recompute"),
        (6, "transient", [2], "repair"),
    ]
    job.assert_same_as(twin, 8)
    assert "not a tested release" not in job.log


def test_a_permanent_fault_is_named_and_the_resumed_run_is_the_clean_one(bridge, twin, tmp_path, capsys):
    # The checkpoint of step 4 holds the fault's work. The audit of step 6 finds it.
    config = {"layer_audit_interval": 0, "microbatch_audit_interval": 3, "microbatches": "first"}
    fault = "rank=2,layer=1,phase=weight_grad,step=4,mode=permanent,pattern=scale:1.5"
    stopped = bridge(tmp_path, sdc=config | {"inject": [fault]}, cfg={"checkpoint.save_interval": 2})
    assert stopped.first_strikes == [(2, 4)]
    assert stopped.outcomes == [(6, "hardware", [2], "stop")]
    stopped.assert_stopped_at(6)
    assert "a restart resumes from the checkpoint of step 2" in stopped.log

    assert cli.main(["checkpoints", str(tmp_path / "saved")]) == 0
    assert re.search(r"4 +suspect", capsys.readouterr().out)
    named = bridge(
        tmp_path, sdc=config, cfg={"checkpoint.load": "saved/iter_0000004", "checkpoint.save": None}
    )
    assert any("The checkpoint of step 4 is suspect" in notice for notice in named.notices)

    # Bridge would keep the suspect checkpoint, for its higher step, and delete the new one.
    early = {"checkpoint.most_recent_k": 1, "train.exit_interval": 3}
    assert list(bridge(tmp_path, sdc=config, cfg=early).history) == [3]
    resumed = bridge(tmp_path, sdc=config)
    assert min(resumed.history) == 4
    resumed.assert_same_as(twin, 8)


def test_a_rescue_keeps_the_work_since_the_last_save(bridge, twin, tmp_path):
    fault = "rank=1,layer=all,step=7,mode=permanent,pattern=scale:1.5"
    # With the optimizer's slices, the rescue would reach back further than this short run.
    config = {"checks": ["microbatch_audit", "update"], "microbatch_audit_interval": 1, "inject": [fault]}
    stopped = bridge(tmp_path, sdc=config, cfg={"checkpoint.save_interval": 8})
    assert stopped.outcomes == [(7, "hardware", [1], "stop")]
    rescued = stopped.verdict["resume_from"]
    assert f"resumes from the rescue checkpoint of step {rescued}" in stopped.log
    resumed = bridge(tmp_path, sdc={})
    assert min(resumed.history) == rescued + 1
    assert f"the checkpoint of step {rescued} matches its record\n" in resumed.log
    resumed.assert_same_as(twin, 8)


def test_most_recent_k_spares_a_good_checkpoint_and_a_fine_tune_verifies_it(bridge, tmp_path):
    fault = "rank=2,layer=1,phase=weight_grad,step=4,mode=permanent,pattern=scale:1.5"
    config = {"checks": ["microbatch_audit"], "microbatch_audit_interval": 3, "microbatches": "first"}
    cfg = {"checkpoint.save_interval": 2, "checkpoint.most_recent_k": 1}
    stopped = bridge(tmp_path, sdc=config | {"inject": [fault]}, cfg=cfg)
    assert (statuses(tmp_path), stopped.verdict["resume_from"]) == ({2: "safe", 4: "suspect"}, 2)

    cfg = {"checkpoint.load": "tuned", "checkpoint.save": "tuned", "train.exit_interval": 1}
    shutil.copytree(tmp_path / "saved" / "iter_0000002", tmp_path / "best")
    for base in ("saved", "saved/iter_0000002", "best"):
        shutil.rmtree(tmp_path / "tuned", ignore_errors=True)
        tuned = bridge(tmp_path, sdc=config, cfg=cfg | {"checkpoint.pretrained_checkpoint": base})
        assert "the checkpoint of step 2 matches its record\n" in tuned.log
        assert list(tuned.history) == [1]


def test_a_non_persistent_checkpoint_beside_another_save_folder_is_resumed_from(bridge, tmp_path):
    bridge(tmp_path, ranks=1, sdc={}, cfg={"train.exit_interval": 2}).assert_exit(0)
    settings = {"save": "elsewhere", "non_persistent_ckpt_type": "global", "non_persistent_save_interval": 3}
    cfg = {f"checkpoint.{name}": value for name, value in settings.items()}
    bridge(tmp_path, ranks=1, sdc={}, cfg=cfg | {"train.exit_interval": 3}).assert_exit(0)
    resumed = bridge(tmp_path, ranks=1, sdc={}, cfg=cfg | {"train.exit_interval": 4})
    assert (list(resumed.history), resumed.incidents) == ([4], [])
    assert "the checkpoint of step 3 matches its record\n" in resumed.log


def test_a_fine_tune_inherits_the_caveat_of_its_non_persistent_checkpoint(bridge, tmp_path):
    bridge(tmp_path, ranks=1, sdc={}, cfg={"train.exit_interval": 2}).assert_exit(0)
    (tmp_path / "saved").rename(tmp_path / "base")
    settings = {"non_persistent_ckpt_type": "global", "non_persistent_save_interval": 3}
    cfg = {
        f"checkpoint.{name}": value for name, value in (settings | {"pretrained_checkpoint": "base"}).items()
    }
    bridge(tmp_path, ranks=1, sdc={}, cfg=cfg | {"train.exit_interval": 3}).assert_exit(0)
    Catalog(tmp_path / "saved").add_caveat(3, "a fault may have reached it")
    resumed = bridge(tmp_path, ranks=1, sdc={}, cfg=cfg | {"train.exit_interval": 4})
    assert (list(resumed.history), statuses(tmp_path)) == ([4], {4: "unverified"})
    assert "the checkpoint of step 3 matches its record\n" in resumed.log


def test_lora_is_repaired_and_rescued_on_a_verified_base(bridge, tmp_path):
    bridge(tmp_path, ranks=1, sdc={}, cfg={"train.exit_interval": 1}).assert_exit(0)
    cfg = {"checkpoint.pretrained_checkpoint": str(tmp_path / "saved"), "checkpoint.save_interval": 8}
    lora = functools.partial(bridge, cfg=cfg, lora=True)
    clean = lora(tmp_path / "clean")
    faults = [
        "rank=1,layer=1,module=mlp.linear_fc1.adapter.linear_in,phase=weight_grad,step=2,call=1,pattern=nan",
        "rank=0,layer=1,module=mlp.linear_fc1.to_wrap,phase=weight,step=3,pattern=bits:1",
        "rank=2,layer=all,module=mlp.linear_fc2.to_wrap,step=7,mode=permanent,pattern=bits:1",
    ]
    stopped = lora(tmp_path / "tuned", sdc=EVERYTHING | {"inject": faults})
    assert "the checkpoint of step 1 matches its record" in stopped.log
    assert stopped.first_strikes == [(0, 3), (1, 2), (2, 7)]
    assert stopped.outcomes == [
        (2, "transient", [1], "recompute"),
        (3, "transient", [0], "repair"),
        (7, "hardware", [2], "stop"),
    ]
    stopped.assert_stopped_at(7)
    assert [stopped.history[step] for step in range(1, 7)] == [clean.history[step] for step in range(1, 7)]

    rescued = stopped.verdict["resume_from"]
    assert f"resumes from the rescue checkpoint of step {rescued}" in stopped.log
    resumed = lora(tmp_path / "tuned", sdc=EVERYTHING)
    assert min(resumed.history) == rescued + 1
    assert f"the checkpoint of step {rescued} matches its record\n" in resumed.log
    resumed.assert_same_as(clean, 8)

    # With no safe adapters left, the run starts again from the base.
    doubt = Mark(SUSPECT, "a drill", allows_fresh_start=True)
    Catalog(tmp_path / "tuned" / "saved").mark(dict.fromkeys(statuses(tmp_path / "tuned"), doubt))
    again = lora(tmp_path / "tuned", sdc={}, cfg=cfg | {"train.exit_interval": 1})
    again.assert_same_as(clean, 1)


def test_tensor_and_pipeline_parallelism(bridge, tmp_path):
    cfg = {"model.tensor_model_parallel_size": 2, "model.pipeline_model_parallel_size": 2}
    fault = "rank=3,layer=1,step=3,mode=permanent,pattern=scale:4"
    job = bridge(tmp_path, ranks=4, cfg=cfg, sdc=EVERYTHING | {"inject": [fault]})
    assert job.first_strikes == [(3, 3)]
    assert job.outcomes == [(3, "hardware", [3], "stop")]
    job.assert_stopped_at(3)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"quirk": "made before the import"}, "SDCCallback was not called during the set-up"),
        ({"quirk": "another loop"}, "the step ran unchecked"),
        ({"quirk": "two callbacks"}, "two SDCCallbacks"),
        ({"quirk": "tensor inspection"}, "cfg.tensor_inspect"),
    ],
    ids=["too early", "hook not called", "twice", "option"],
)
def test_a_run_that_cannot_be_protected_fails_loudly(bridge, tmp_path, asked, cause):
    job = bridge(tmp_path, ranks=1, sdc={}, **asked)
    job.assert_exit(2)
    (line,) = re.findall(r"megatron_sdc: error: .*", job.log)
    assert cause in line
    assert "lm loss" not in job.log
