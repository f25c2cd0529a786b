"""Checkpoints are checked before they are saved, and verified when they are loaded."""

import json
import os
import shutil

import pytest

from helpers.checkpoints import FOLDERS, saving, statuses
from helpers.jobs import EVERYTHING, PLAIN, SHARDED, launch, protect
from helpers.layouts import PP2, TP2

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-checkpoints")
    launch(folder, f"{SHARDED} {protect(1, 1, 1)} {saving(2)}", steps=4).assert_exit(0)
    return folder / "saved"


@pytest.fixture
def saved(two_checkpoints, tmp_path):
    """Of steps 2 and 4."""
    return shutil.copytree(two_checkpoints, tmp_path / "saved")


@pytest.mark.parametrize(
    ("megatron", "quirk", "rank"),
    [(PLAIN, "weight_flipped_before_save", 0), (SHARDED, "moment_flipped_before_save", 1)],
    ids=["weight", "moment"],
)
@pytest.mark.also_on_gpu
def test_no_checkpoint_holds_the_damage(train, clean, tmp_path, megatron, quirk, rank):
    job = train(f"{megatron} {protect(weights=100)} {saving(4)}", steps=4, quirks=quirk)
    assert job.outcomes == [(4, "transient", [rank], "repair")]
    assert job.incidents[0]["moment"] == "save"
    plain = train(f"{megatron} {FOLDERS} --save-interval 4", with_plugin=False)
    assert min(plain.history) == 5
    plain.assert_same_as(clean(megatron), 6)


@pytest.mark.quick
def test_state_that_cannot_be_repaired_is_not_saved(train, tmp_path):
    job = train(f"{SHARDED} {protect()} {saving(2)}", quirks="moment_and_snapshot_flipped")
    job.assert_exit(86)
    assert job.outcomes == [(4, "transient", [1], "stop")]
    assert (statuses(tmp_path), job.verdict["resume_from"]) == ({2: "safe"}, 2)


def test_a_scripts_change_just_before_a_save_is_kept(train, clean, tmp_path):
    quirk = "script_shrinks_weights_before_a_save"
    job = train(f"{SHARDED} {protect()} {saving(4)}", quirks=quirk)
    assert (job.incidents, statuses(tmp_path)[4]) == ([], "safe")
    job.assert_same_as(clean(SHARDED, quirks=quirk), 6, since=5)


@pytest.mark.parametrize("ranks", [3, 1])
@pytest.mark.also_on_gpu
def test_a_weight_flipped_just_after_loading_is_found_before_the_update(train, clean, ranks):
    flags = f"{PLAIN} --sdc {saving(2)}"
    train(flags, ranks=ranks, steps=2).assert_exit(0)
    job = train(flags, ranks=ranks, faults=["rank=0,phase=weight,step=3,pattern=bits:1"])
    assert "the checkpoint of step 2 matches its record\n" in job.log
    assert job.outcomes == [(3, "transient", [0], "repair")]
    job.assert_same_as(clean(PLAIN, ranks=ranks), 6)


def older_weights(saved):
    for name in (*(path.name for path in (saved / "iter_0000002").glob("*.distcp")), ".metadata"):
        shutil.copy(saved / "iter_0000002" / name, saved / "iter_0000004")


def older_checkpoint(saved):
    shutil.copytree(saved / "iter_0000002", saved / "iter_0000004", dirs_exist_ok=True)


def change_bytes(saved, change):
    path = max((saved / "iter_0000004").glob("*.distcp"), key=lambda path: path.stat().st_size)
    path.write_bytes(change(bytearray(path.read_bytes())))


def flipped_bit(saved):
    change_bytes(
        saved,
        lambda data: data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :],
    )


def cut_short(saved):
    change_bytes(saved, lambda data: data[:-100])


@pytest.mark.parametrize("damage", [older_weights, older_checkpoint, flipped_bit, cut_short])
def test_a_checkpoint_that_is_not_as_it_was_saved_is_refused(train, clean, saved, damage):
    damage(saved)
    job = train(f"{SHARDED} {protect()} {saving(2)}")
    job.assert_exit(86)
    assert job.outcomes == [(4, "checkpoint", [], "stop")]
    assert job.verdict["resume_from"] == 2
    assert "The newest good one is that of step 2." in job.log
    assert statuses(saved.parent) == {2: "safe", 4: "damaged"}
    if damage is flipped_bit:
        resumed = train(f"{SHARDED} {protect()} {saving(2)}")
        assert min(resumed.history) == 3
        resumed.assert_same_as(clean(SHARDED), 6)
        assert statuses(saved.parent) == dict.fromkeys((2, 4, 6), "safe")
        assert len(list(saved.glob("sdc_set_aside/iter_0000004-*/.metadata"))) == 1


def test_a_job_that_only_evaluates_refuses_a_damaged_checkpoint_too(train, saved):
    older_weights(saved)
    job = train(f"{SHARDED} {protect()} {saving(2)} --skip-train")
    job.assert_exit(86)
    assert job.outcomes == [(4, "checkpoint", [], "stop")]


def test_a_checkpoint_that_cannot_be_read_names_an_older_one(train, saved):
    change_bytes(saved, lambda data: bytes(len(data)))
    job = train(f"{SHARDED} {protect()} {saving(2)}")
    assert 86 in job.exit_codes
    assert (job.verdict["verdict"], job.verdict["resume_from"]) == ("checkpoint", 2)
    assert "pass --ckpt-step 2" in job.log


def test_megatrons_own_objection_to_a_resume_is_no_verdict(train, saved):
    job = train(f"{SHARDED} {protect()} {saving(2)} --lr 5e-4")
    job.assert_exit(1)
    assert "ValueError: Could not find parameter group" in job.log
    assert job.incidents == []


@pytest.mark.parametrize(("length", "cause"), [(None, "it has no sdc_record.json"), (50, "is cut short")])
def test_without_a_whole_record_a_checkpoint_is_unverified(train, clean, saved, length, cause):
    record = saved / "iter_0000004" / "sdc_record.json"
    record.unlink() if length is None else os.truncate(record, length)
    job = train(f"{SHARDED} {protect()} {saving(9)}")
    (notice,) = job.notices
    assert "step 4 is unverified" in notice
    assert cause in notice
    assert min(job.history) == 5
    job.assert_same_as(clean(SHARDED), 6)


def test_a_checkpoint_saved_over_without_the_plugin_is_no_alarm(train, saved):
    flags = f"{SHARDED} {FOLDERS} --save-interval 2 --ckpt-step 2 --seed 7 --no-load-rng"
    train(flags, steps=4, with_plugin=False).assert_exit(0)
    job = train(f"{SHARDED} {protect()} {saving(9)}")
    job.assert_exit(0)
    assert "saved again by a job without --sdc" in job.notices[0]


@pytest.mark.parametrize(
    ("flags", "ranks", "said"),
    [
        ("--global-batch-size 12", 2, ", as its files were read back"),
        (f"{TP2} --no-load-optim --global-batch-size 12", 2, ", as its files were read back"),
        ("--finetune --lr 1e-4", 3, "\n"),
    ],
    ids=["fewer-replicas", "shards", "finetune"],
)
def test_a_load_into_another_layout_is_no_alarm(train, saved, flags, ranks, said):
    job = train(f"{SHARDED} {flags} {EVERYTHING} --load saved", ranks=ranks, steps=5)
    job.assert_exit(0)
    assert f"step 4 matches its record{said}" in job.log
    assert job.incidents == job.notices == []


def test_with_no_safe_checkpoint_a_launch_is_refused_unless_one_is_chosen(train, saved):
    marks = {step: {"status": "suspect", "reason": "a test"} for step in (2, 4)}
    (saved / "sdc_ledger.json").write_text(json.dumps({"schema": 1, "marks": marks}))
    refused = train(f"{SHARDED} {protect()} {saving(9)}")
    refused.assert_exit(2)
    assert "is safe to resume from" in refused.logs[2]
    chosen = train(f"{SHARDED} {protect()} {saving(9)} --ckpt-step 4")
    assert min(chosen.history) == 5
    assert chosen.notices == ["The checkpoint of step 4 is suspect: a test. It is loaded all the same."]


def test_the_guards_history_survives_a_resume(train):
    flags = f"{PLAIN} {PP2} --global-batch-size 4 {protect()} {saving(12)}"
    train(flags, ranks=2, steps=12).assert_exit(0)
    job = train(flags, ranks=2, steps=13, faults=["rank=0,phase=weight_grad,step=13,pattern=column:1e5"])
    assert job.outcomes == [(13, "transient", [0], "recompute")]


def test_a_newer_non_persistent_checkpoint_is_resumed_from(train, clean):
    temporary = "--non-persistent-ckpt-type global --non-persistent-save-interval 3"
    flags = f"{PLAIN} --sdc --save saved --load saved --save-interval 4 {temporary}"
    stopped = train(flags, steps=8, faults=["rank=0,step=7,mode=permanent,pattern=nan"], ranks=1)
    stopped.assert_exit(86)
    resumed = train(flags, steps=8, ranks=1)
    assert min(resumed.history) == 7
    resumed.assert_same_as(clean(PLAIN, ranks=1), 8)


def test_a_record_that_cannot_be_written_does_not_end_training(train, tmp_path):
    job = train(f"{PLAIN} {protect()} {saving(2)}", ranks=1, steps=2, quirks="full_disk_for_records")
    job.assert_exit(0)
    assert "No space left on device" in job.notices[0]
    assert statuses(tmp_path) == {2: "unverified"}


@pytest.mark.parametrize("megatron", [PLAIN, SHARDED], ids=["plain", "sharded"])
def test_stop_then_resume_ends_clean(train, clean, tmp_path, megatron):
    flags = f"{megatron} --save saved --load saved --save-interval 2"
    fault = "rank=2,layer=all,step=6,mode=permanent,pattern=scale:2"
    stopped = train(f"{flags} {EVERYTHING} --sdc-dir sdc", faults=[fault])
    stopped.assert_stopped_at(6)
    assert sorted(path.name for path in (tmp_path / "saved").glob("iter_*")) == [
        "iter_0000002",
        "iter_0000004",
    ]
    saved = [path.read_bytes() for path in (tmp_path / "saved").rglob("*") if path.is_file()]
    assert not any(b"megatron_sdc." in content for content in saved)

    resumed = train(f"{flags} {EVERYTHING} --sdc-dir sdc")
    assert min(resumed.history) == 5
    resumed.assert_same_as(clean(megatron), 6)
    assert [event["step"] for event in resumed.events("start")] == [1, 5]
    assert not (tmp_path / "sdc" / "verdict.json").exists()
    assert json.loads((tmp_path / "sdc" / "verdict.previous.json").read_text())["step"] == 6

    without_plugin = launch(tmp_path, flags, steps=8, with_plugin=False)
    assert min(without_plugin.history) == 7
    without_plugin.assert_same_as(clean(megatron), 8)


def test_records_go_beside_the_checkpoints_by_default(train, tmp_path):
    train(f"{PLAIN} {protect()} --save saved --save-interval 9", steps=1, ranks=1).assert_exit(0)
    assert (tmp_path / "saved" / "sdc" / "events.jsonl").exists()
