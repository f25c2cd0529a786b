"""A fault marks the checkpoints that it may have reached, and a rescue keeps the work before it."""

import pytest

from helpers.checkpoints import saving, statuses
from helpers.jobs import EVERYTHING, PLAIN, SHARDED, protect
from helpers.layouts import DELAYED, EXPERT_BIAS, EXPERTS, TP2

pytestmark = pytest.mark.slow


@pytest.mark.also_on_gpu
def test_a_fault_right_after_a_save_leaves_that_checkpoint_alone(train, clean, tmp_path):
    flags = f"{SHARDED} {protect(1, 1, 1)} {saving(4)}"
    train(flags, steps=4).assert_exit(0)
    files = {path: path.read_bytes() for path in tmp_path.glob("saved/iter_*/*") if path.is_file()}
    job = train(flags, faults=["rank=1,layer=all,step=6,mode=permanent,pattern=scale:2"])
    assert job.outcomes == [(6, "hardware", [1], "stop")]
    assert (statuses(tmp_path), job.verdict["resume_from"]) == ({4: "safe"}, 4)
    assert files == {path: path.read_bytes() for path in files}
    for flags, with_plugin in ((EVERYTHING, True), ("", False)):
        resumed = train(f"{SHARDED} --load saved {flags}", with_plugin=with_plugin)
        assert min(resumed.history) == 5
        resumed.assert_same_as(clean(SHARDED), 6)


# Every second step audits a layer: layer 0 at steps 2, 6, 10 and 14. The slice of the update passes at 10.
@pytest.mark.parametrize(
    ("megatron", "ranks", "flags"),
    [
        pytest.param(SHARDED, 3, "", marks=pytest.mark.quick),
        (
            f"--fp16 --initial-loss-scale 64 --loss-scale-window 3 {TP2} --global-batch-size 8",
            4,
            "--sdc-snapshot device",
        ),
        (f"{SHARDED} {DELAYED} {EXPERTS} {EXPERT_BIAS} --global-batch-size 16", 4, ""),
    ],
    ids=["sharded", "fp16-shards", "fp8-experts"],
)
@pytest.mark.thorough("fp8-experts")
def test_a_fault_between_audits_costs_one_window_and_no_corrupted_step_survives(
    train, clean, tmp_path, megatron, ranks, flags
):
    flags = f"{megatron} {protect(layer=2)} {saving(12)} {flags}"
    fault = "rank=1,layer=0,module=self_attention.linear_proj,step=11,mode=permanent,pattern=scale:2"
    # The engine loads delayed scales only with this.
    switch = {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
    job = train(flags, ranks=ranks, steps=16, faults=[fault], variables=switch)
    assert job.outcomes == [(14, "hardware", [1], "stop")]
    rescue = job.verdict["resume_from"]
    assert 0 < rescue < job.verdict["suspect_from"] == 10
    assert statuses(tmp_path) == {rescue: "safe", 12: "suspect"}
    assert f"resumes from the rescue checkpoint of step {rescue}" in job.log
    assert job.notices == []

    resumed = train(flags, ranks=ranks, steps=16, variables=switch)
    assert min(resumed.history) == rescue + 1
    weights = {
        step: [rank["weights"] + rank["optimizer"] for rank in run.history[16]]
        for step, run in enumerate([resumed, clean(megatron, ranks=ranks, steps=16)])
    }
    assert weights[0] == weights[1]
    assert set(statuses(tmp_path).values()) == {"safe"}


@pytest.mark.quick
def test_a_window_reaches_back_into_the_launch_before(train, clean, tmp_path):
    flags = f"{PLAIN} {protect(layer=2)} {saving(1)} --sdc-checks layer_audit"
    faults = ["rank=1,layer=0,step=7,mode=permanent,pattern=scale:2"]
    train(flags, steps=8, faults=faults).assert_exit(0)
    job = train(flags, steps=12, faults=faults)
    assert job.outcomes == [(9, "hardware", [1], "stop")]
    assert (job.verdict["suspect_from"], job.verdict["may_predate_launch"]) == (6, False)
    assert [step for step, status in statuses(tmp_path).items() if status == "suspect"] == [6, 7, 8]
    plain = train(f"{PLAIN} --load saved", steps=8, with_plugin=False)
    assert min(plain.history) == 6
    plain.assert_same_as(clean(PLAIN), 8)


def test_a_window_reaches_into_the_folder_that_was_loaded(train, tmp_path):
    flags = f"{PLAIN} {protect(layer=2)} --sdc-checks layer_audit --sdc-microbatches first {saving(2)}"
    train(flags, steps=8, quirks="rank_1_is_wrong_from_step_7").assert_exit(0)
    job = train(f"{flags} --save elsewhere", steps=12, quirks="rank_1_is_wrong_from_step_7")
    assert statuses(tmp_path) == {2: "safe", 4: "safe", 6: "suspect", 8: "suspect"}
    assert "a restart with --load saved resumes from the checkpoint of step 4" in job.log


def test_a_fault_as_old_as_the_run_starts_it_afresh(train, clean, tmp_path):
    flags = f"{PLAIN} {protect(microbatch=4)} {saving(2)}"
    job = train(flags, faults=["rank=1,step=2,mode=permanent,pattern=scale:2"])
    assert (job.verdict["resume_from"], statuses(tmp_path)) == (None, {2: "suspect"})
    resumed = train(flags)
    assert min(resumed.history) == 1
    resumed.assert_same_as(clean(PLAIN), 6)


def test_for_an_intermittent_fault_the_doubt_reaches_further_back(train, tmp_path):
    faults = [f"rank=1,step={step},pattern=nan" for step in range(10, 18)]
    job = train(f"{PLAIN} {protect()} {saving(4)}", steps=18, faults=faults)
    assert "MAY BE TOUCHED by steps 6 to 16" in job.log
    assert job.verdict["resume_from"] == 4


def test_a_save_that_finishes_late_is_recorded_as_it_began(train, tmp_path):
    flags = f"{PLAIN} {protect(layer=2)} {saving(2)} --sdc-checks layer_audit"
    fault = "rank=1,layer=0,step=7,mode=permanent,pattern=scale:2"
    job = train(flags, steps=12, faults=[fault], quirks="saves_finish_two_steps_late")
    assert job.outcomes == [(10, "hardware", [1], "stop")]
    assert statuses(tmp_path) == {2: "safe", 4: "safe", 6: "suspect", 8: "suspect"}
    assert "step 4 matches its record\n" in train(flags, steps=5).log


def test_a_fault_on_the_first_step_after_a_resume_without_a_record_gives_no_all_clear(train, tmp_path):
    flags = f"{PLAIN} {protect(layer=9)} --save saved --load saved --save-interval 2 --sdc-dir sdc"
    faults = ["rank=1,step=2,mode=permanent,pattern=scale:1000"]
    train(flags, steps=2, faults=faults).assert_exit(0)
    (tmp_path / "saved" / "iter_0000002" / "sdc_record.json").unlink()
    job = train(flags, faults=faults)
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    assert job.verdict["may_predate_launch"]
    assert "MAY BE TOUCHED by earlier launches" in job.log
    assert "untouched" not in job.log
