"""A state that is not finite, or that a gather has damaged, is never kept."""

import pytest

from helpers.jobs import PLAIN, SHARDED, UNSEALED, protect
from helpers.layouts import INTERLEAVED, PP2, TP2

GATHERED_AT_ONCE = "--bf16 --use-distributed-optimizer"
STRUCK = "the fault struck"


@pytest.mark.parametrize(
    ("megatron", "ranks", "quirk"),
    [
        (SHARDED, 3, "nan_after_the_reduction_once"),
        (PLAIN, 3, "nan_after_the_reduction_once"),
        (SHARDED, 3, "second_moment_overflows_once"),
        pytest.param(
            f"{SHARDED} {TP2} {PP2} --global-batch-size 4",
            4,
            "nan_after_the_reduction_once",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["sharded", "plain", "moment", "model-parallel"],
)
def test_an_update_that_is_not_finite_once_is_recomputed(train, clean, megatron, ranks, quirk):
    job = train(f"{megatron} {protect()}", ranks=ranks, quirks=quirk)
    assert STRUCK in job.logs[1]
    assert job.outcomes == [(4, "transient", [1], "recompute")]
    job.assert_same_as(clean(megatron, ranks=ranks), 6)


@pytest.mark.parametrize(
    ("flags", "quirk", "outcome"),
    [
        ("", "nan_after_the_reduction_for_good", ("hardware", [1])),
        # The engine's clip spreads the NaN to all ranks.
        ("--sdc-checks gradient", "nan_after_the_reduction_for_good", ("inconclusive", [0, 1, 2])),
        ("", "norm_is_infinite_on_all_ranks", ("inconclusive", [0, 1, 2])),
    ],
    ids=["gradient", "without-the-update-guard", "norm"],
)
def test_an_update_that_stays_so_stops_the_job(train, flags, quirk, outcome):
    job = train(f"{SHARDED} {protect()} {flags}", quirks=quirk)
    assert job.outcomes == [(4, *outcome, "stop")]
    assert job.verdict["suspect_from"] in (3, None)
    job.assert_stopped_at(4, is_unchanged=not flags)


def test_without_a_snapshot_it_stops_at_once_and_says_why(train):
    job = train(f"{SHARDED} {protect()} --sdc-snapshot off", quirks="second_moment_overflows_once")
    assert job.outcomes == [(4, "inconclusive", [1], "stop")]
    assert "cannot be undone without a snapshot" in job.log


def test_so_it_does_with_an_optimizer_whose_state_cannot_be_put_back(train):
    job = train(f"{SHARDED} {protect()} {UNSEALED}", quirks="second_moment_overflows_once")
    assert "--embedding-min-norm keeps state that cannot be put back" in job.log
    assert job.outcomes == [(4, "inconclusive", [1], "stop")]
    assert job.verdict["tensor"].endswith("exp_avg_sq")


def test_a_nan_that_the_optimizers_settings_make_blames_no_device(train):
    job = train(f"{SHARDED} {protect()} --adam-eps 0 --untie-embeddings-and-output-weights")
    job.assert_exit(86)
    assert job.outcomes == [(1, "software", [], "stop")]
    assert "--adam-eps" in job.log


def test_observe_mode_reports_it_once_and_blames_no_data(train):
    flags = f"{PLAIN} {protect()} --sdc-mode observe --no-check-for-nan-in-loss-and-grad"
    job = train(flags, ranks=2, quirks="nan_after_the_reduction_once")
    job.assert_exit(0)
    assert job.outcomes[0] == (4, "transient", [1], "none")
    assert "reproducible" not in {verdict for _, verdict, *_ in job.outcomes}
    assert job.log.count("was wrong once, in the unscale") == 1


def test_a_nan_in_all_replicas_weights_is_repaired_and_not_blamed_on_the_data(train, clean):
    job = train(f"{PLAIN} {protect()}", quirks="cast_gives_nan_on_all_ranks_once")
    assert job.log.count(STRUCK) == 3
    assert job.outcomes == [(5, "transient", [], "repair")]
    job.assert_same_as(clean(PLAIN), 6, since=5)


def test_a_norm_that_one_rank_gets_wrong_from_the_start_is_not_tolerated(train):
    job = train(f"{PLAIN} {protect()}", quirks="norm_wrong_from_the_start")
    assert job.outcomes == [(1, "hardware", [1], "stop")]


@pytest.mark.parametrize(
    ("megatron", "script", "step"),
    [(GATHERED_AT_ONCE, "", 4), (SHARDED, "", 3), (GATHERED_AT_ONCE, "script_decays_moments", 4)],
    ids=["at-once", "overlapped", "beside-a-script"],
)
def test_damage_to_all_ranks_in_the_gather_is_not_taken_for_the_scripts(train, megatron, script, step):
    job = train(f"{megatron} {protect()}", quirks=f"gather_out_of_order {script}")
    assert STRUCK in job.log
    job.assert_exit(86)
    assert job.outcomes == [(step, "transport", [], "stop")]


@pytest.mark.slow
def test_nor_is_it_in_a_gather_that_the_update_does_not_wait_for(train):
    flags = (
        f"{SHARDED} {INTERLEAVED} --overlap-param-gather-with-optimizer-step --ckpt-format torch {protect()}"
    )
    job = train(f"{flags} --global-batch-size 8", ranks=4, quirks="gather_out_of_order")
    assert STRUCK in job.log
    assert job.outcomes == [(3, "transport", [], "stop")]


@pytest.mark.parametrize(
    ("megatron", "ranks"),
    [(PLAIN, 1), (GATHERED_AT_ONCE, 3), (SHARDED, 3)],
    ids=["alone", "at-once", "overlapped"],
)
def test_a_scripts_change_to_the_weights_is_kept(train, clean, megatron, ranks):
    job = train(f"{megatron} {protect()}", ranks=ranks, quirks="script_shrinks_weights")
    assert job.incidents == []
    assert "the script must have done it" in job.notices[0]
    job.assert_same_as(clean(megatron, ranks=ranks, quirks="script_shrinks_weights"), 6)


def test_masters_that_follow_another_formula_leave_the_others_watched(train):
    fault = "rank=0,phase=optimizer,step=4,pattern=scale:2"
    job = train(f"{SHARDED} {protect()}", faults=[fault], quirks="script_clamps_one_ranks_masters")
    job.assert_exit(0)
    assert "in the tensors that differ" in job.notices[-1]
    assert job.outcomes == [(4, "transient", [0], "recompute")]


def test_a_lone_ranks_script_that_changes_one_tensor_gets_no_device_blamed(train, tmp_path):
    job = train(f"{PLAIN} {protect()}", ranks=1, steps=8, quirks="script_decays_moments")
    job.assert_exit(0)
    assert job.outcomes == [(3, "transient", [0], "repair")]
    assert "the script must have done it" in job.notices[0]
    assert list((tmp_path / "sdc" / "ledger").iterdir()) == []


def test_in_fp16_a_batch_with_an_infinite_loss_is_reported_and_skipped_as_megatron_does(train, clean):
    megatron, quirk = "--fp16 --initial-loss-scale 1024 --hysteresis 1", "sample_with_an_infinite_loss"
    job = train(f"{megatron} {protect(1, 2, 1)}", quirks=quirk)
    assert job.outcomes == [(4, "reproducible", [], "skip")]
    assert job.log.count("number of skipped iterations:   1") == 1
    job.assert_same_as(clean(megatron, quirks=quirk), 6)
