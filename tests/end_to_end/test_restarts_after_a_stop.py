"""After a stop, no good checkpoint is lost, and a restart does what the stop and `checkpoints` say."""

import json
import shutil

import pytest

from helpers.checkpoints import FOLDERS, listing, saving, statuses
from helpers.jobs import PLAIN, launch, protect
from megatron_sdc import cli
from megatron_sdc.ops.supervisor.restarts import saved_step

pytestmark = pytest.mark.slow

# The audits of steps 1 and 5 pass, the checkpoint of step 8 holds the fault, and step 10 finds it.
AUDITED = f"{PLAIN} {protect(microbatch=5)} --sdc-checks microbatch_audit,gradient --sdc-microbatches first"
FLAGS = f"{AUDITED} {saving(2)}"
FAULT = "rank_1_is_wrong_from_step_7"
MARKED = {2: "safe", 4: "safe", 6: "suspect", 8: "suspect"}
ELSEWHERE = "--sdc-ledger another"


@pytest.fixture(scope="module")
def first_launch(tmp_path_factory):
    job = launch(tmp_path_factory.mktemp("stopped"), FLAGS, steps=12, quirks=FAULT)
    assert job.outcomes == [(10, "hardware", [1], "stop")]
    assert statuses(job.folder) == MARKED
    assert "a restart resumes from the checkpoint of step 4" in job.log
    return job


@pytest.fixture
def stopped(first_launch, tmp_path):
    shutil.copytree(first_launch.folder, tmp_path, dirs_exist_ok=True)
    return tmp_path / "saved"


def test_a_restart_on_the_same_devices_does_not_train(train, stopped, tmp_path):
    job = train(FLAGS, quirks="rank_1_is_wrong_from_step_2")
    job.assert_exit(86)
    assert (job.verdict["check"], job.verdict["nodes"], statuses(tmp_path)) == ("ledger", ["node1"], MARKED)


def test_meeting_the_fault_again_leaves_it_dated(train, stopped, tmp_path):
    job = train(f"{FLAGS} --sdc-on-quarantined warn", quirks="rank_1_is_wrong_from_step_2")
    assert job.outcomes[-1] == (5, "hardware", [1], "stop")
    assert (job.verdict["suspect_from"], job.verdict["resume_from"], statuses(tmp_path)) == (None, 4, MARKED)


def test_so_it_does_after_an_inconclusive_stop(train, tmp_path):
    train(FLAGS, ranks=2, steps=12, quirks=FAULT).assert_exit(86)
    job = train(FLAGS, ranks=2, quirks="rank_1_is_wrong_from_step_2")
    assert [outcome[:2] for outcome in job.outcomes] == [(10, "inconclusive"), (5, "inconclusive")]
    assert statuses(tmp_path) == MARKED


def test_a_lifted_checkpoint_is_verified_and_its_descendants_keep_the_doubt(train, stopped, tmp_path, capsys):
    assert cli.main(["checkpoints", str(stopped), "--lift", "8"]) == 0
    assert "stays in the run for good" in capsys.readouterr().out
    job = train(f"{FLAGS} {ELSEWHERE}", steps=10)
    assert "the checkpoint of step 8 matches its record\n" in job.log
    assert statuses(tmp_path) == MARKED | {8: "unverified", 10: "unverified"}
    assert "the mark on step 8 was lifted" in listing(stopped, capsys)["checkpoints"][-1]["note"]


def test_so_do_those_of_a_suspect_that_is_loaded_by_its_step(train, stopped, tmp_path):
    job = train(f"{FLAGS} {ELSEWHERE} --ckpt-step 8", steps=10)
    assert "the checkpoint of step 8 matches its record\n" in job.log
    assert statuses(tmp_path) == MARKED | {10: "unverified"}


def test_a_suspect_is_refused_as_a_pretrained_checkpoint(train, stopped, tmp_path):
    shutil.copytree(stopped / "iter_0000008", tmp_path / "base" / "iter_0000008")
    (tmp_path / "base" / "latest_checkpointed_iteration.txt").write_text("8")
    train(f"{AUDITED} --pretrained-checkpoint base --sdc-dir other").assert_refused("is suspect: hardware")


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        (
            lambda saved: shutil.rmtree(saved / "iter_0000004"),
            "step 4 as the latest, and that checkpoint is gone",
        ),
        (
            lambda saved: (saved / "latest_checkpointed_iteration.txt").write_text("2\n"),
            "The older one counts",
        ),
    ],
    ids=["deleted", "set-back"],
)
def test_after_a_change_by_hand_all_agree_on_the_restart(train, stopped, capsys, change, notice):
    change(stopped)
    assert listing(stopped, capsys)["resume_from"] == saved_step(stopped) == 2
    job = train(f"{FLAGS} {ELSEWHERE}", steps=3)
    assert list(job.history) == [3]
    assert notice in job.notices[0]


@pytest.mark.parametrize("trouble", ["save_folder_full_from_step_10", "save_folder_read_only_from_step_10"])
def test_marks_that_the_save_folder_does_not_take_still_steer_the_restart(train, tmp_path, trouble):
    job = train(FLAGS, steps=12, quirks=f"{FAULT} {trouble}")
    assert not (tmp_path / "saved" / "sdc_ledger.json").exists()
    assert "a restart resumes from the checkpoint of step 4" in job.log
    assert job.verdict["resume_from"] == saved_step(tmp_path / "saved", tmp_path / "sdc") == 4
    assert list(train(f"{FLAGS} {ELSEWHERE}", steps=5).history) == [5]
    assert statuses(tmp_path) == MARKED | {5: "safe"}


def test_retention_spares_the_newest_checkpoint_beyond_doubt_and_no_more(train, clean, tmp_path):
    flags = f"{FLAGS} --save-retain-interval 100 --sdc-snapshot off"
    train(flags, steps=12, quirks=FAULT).assert_exit(86)
    assert statuses(tmp_path) == {4: "safe", 6: "suspect", 8: "suspect"}
    resumed = train(f"{flags} {ELSEWHERE}", steps=12)
    assert min(resumed.history) == 5
    resumed.assert_same_as(clean(PLAIN, steps=12), 12)
    assert statuses(tmp_path) == {8: "safe", 10: "safe", 12: "safe"}


def test_retention_spares_one_from_before_a_strike(train, tmp_path):
    flags = f"{PLAIN} {protect()} --sdc-checks gradient {saving(1)} --save-retain-interval 100"
    job = train(flags, ranks=1, steps=8, faults=["rank=0,step=4,pattern=nan"])
    assert job.outcomes == [(4, "transient", [0], "recompute")]
    assert list(statuses(tmp_path)) == [2, 3, 7, 8]


def test_observe_mode_vouches_for_nothing_in_a_faults_window_and_spares_the_last_before(train, tmp_path):
    job = train(f"{FLAGS} --sdc-mode observe --save-retain-interval 6", steps=14, quirks=FAULT)
    assert job.outcomes == [(10, "hardware", [1], "none")]
    found = statuses(tmp_path)
    assert (found.pop(4), found[6], set(found.values())) == ("safe", "unverified", {"unverified"})
    assert (tmp_path / "saved" / "latest_checkpointed_iteration.txt").read_text() == "14"


def test_an_early_fault_in_a_fine_tune_starts_it_again_from_the_pretrained_checkpoint(train, stopped):
    flags = f"{AUDITED} --pretrained-checkpoint saved --save tuned --load tuned --save-interval 2"
    job = train(flags, quirks="rank_1_is_wrong_from_step_2")
    job.assert_exit(86)
    assert "the checkpoint of step 4 matches its record\n" in job.log
    assert "a restart starts afresh, or from its pretrained checkpoint" in job.log
    plain = train(f"{PLAIN} --pretrained-checkpoint saved --load tuned", steps=1, with_plugin=False)
    expected = plain.history
    resumed = train(f"{flags} {ELSEWHERE}", steps=1)
    assert resumed.history == expected


def test_with_no_good_checkpoint_left_a_launch_without_the_plugin_fails(train, stopped):
    for step in (2, 4):
        shutil.rmtree(stopped / f"iter_{step:07d}")
    flags = f"{FLAGS} {ELSEWHERE} --ckpt-step 6"
    job = train(flags, steps=12, quirks=FAULT)
    assert "there is no checkpoint to resume from, so a restart is refused" in job.log
    plain = train(f"{PLAIN} {FOLDERS} --save-interval 2", with_plugin=False)
    plain.assert_exit(1)
    assert "lm loss" not in plain.log


@pytest.mark.parametrize("place", ["", "--non-persistent-global-ckpt-dir fast"], ids=["default", "elsewhere"])
def test_a_non_persistent_suspect_is_loaded_by_no_launch(train, tmp_path, capsys, place):
    temporary = f"--non-persistent-ckpt-type global --non-persistent-save-interval 3 {place}"
    job = train(f"{AUDITED} {saving(4)} {temporary}", steps=12, quirks=FAULT)
    assert job.verdict["resume_from"] == listing(tmp_path / "saved", capsys)["resume_from"] == 4
    assert list(train(f"{PLAIN} --load saved {temporary}", steps=5, with_plugin=False).history) == [5]


def test_all_know_of_a_non_persistent_checkpoint_in_a_folder_of_its_own(train, tmp_path, capsys):
    temporary = "--non-persistent-ckpt-type global --non-persistent-save-interval 3"
    flags = f"{PLAIN} {protect()} {saving(100)} {temporary} --non-persistent-global-ckpt-dir fast"
    flags += " --sdc-snapshot off"
    job = train(flags, ranks=1, quirks="nan_from_step_5")
    assert "a restart resumes from the non-persistent checkpoint of step 3" in job.log
    assert listing(tmp_path / "saved", capsys)["resume_from"] == saved_step(tmp_path / "saved") == 3
    assert list(train(flags, ranks=1, steps=4).history) == [4]


def test_a_fresh_start_works_beside_non_persistent_checkpoints(train):
    flags = f"{AUDITED} {saving(4)} --non-persistent-ckpt-type global --non-persistent-save-interval 3"
    train(flags, quirks="rank_1_is_wrong_from_step_2").assert_exit(86)
    restart = train(f"{flags} {ELSEWHERE}", steps=1)
    assert list(restart.history) == [1]
    assert "training starts afresh" in restart.notices[0]


def test_a_rescue_holds_the_optimizer_that_other_saves_leave_out(train, clean):
    flags = f"{PLAIN} {protect(1, 1, 1)} {saving(100)} --no-save-optim --sdc-checks microbatch_audit,update"
    job = train(flags, steps=12, quirks=FAULT)
    rescued = job.verdict["resume_from"]
    assert f"a restart resumes from the rescue checkpoint of step {rescued}" in job.log
    resumed = train(f"{flags} {ELSEWHERE}", steps=8)
    assert min(resumed.history) == rescued + 1
    resumed.assert_same_as(clean(PLAIN), 8)


def test_a_drill_leaves_no_trace_in_the_folder_that_it_loads_or_for_real_jobs(
    train, stopped, tmp_path, capsys
):
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    flags = f"{AUDITED} --load saved --save drill --save-interval 1 --sdc-dir drilled {ELSEWHERE}"
    train(flags, faults=["rank=2,step=5,mode=permanent,pattern=nan"]).assert_exit(86)
    assert before == {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    verdict = json.loads((tmp_path / "drilled" / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["is_drill"]) == ("hardware", True)
    assert cli.main(["ledger", "list", str(tmp_path / "another")]) == 0
    assert "in drills" in capsys.readouterr().out
    real = train(f"{FLAGS} {ELSEWHERE}", steps=5)
    real.assert_exit(0)
    assert "quarantine" not in real.log.replace("on_quarantined", "")
