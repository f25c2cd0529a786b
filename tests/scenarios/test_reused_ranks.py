"""The ranks that the scenarios share give what fresh ones give, whatever ran on them before."""

import os

import pytest

from helpers.jobs import ENGINE, EVERYTHING, PLAIN, SHARDED, launch, protect
from helpers.layouts import DELAYED, EXPERT_BIAS, EXPERTS, TP2


def without_times(events):
    return [{key: value for key, value in event.items() if key not in ("time", "run")} for event in events]


def test_after_patches_fp8_and_a_stop_they_give_the_bits_and_events_of_fresh_ranks(pools, tmp_path):
    quirks = "random_loader other_matmul_order collective_in_loss counted"
    experts = f"{SHARDED} {DELAYED} {EXPERTS} {EXPERT_BIAS} {protect()}"
    pools.train(tmp_path / "patched", experts, ranks=2, steps=2, quirks=quirks).assert_exit(0)
    processes = pools.processes(ranks=2)
    fault = "rank=1,step=2,mode=permanent,pattern=nan"
    stopped = pools.train(
        tmp_path / "stopped", f"{PLAIN} {ENGINE} {TP2} {protect()}", ranks=2, faults=[fault]
    )
    stopped.assert_exit(86)

    options = {"ranks": 2, "steps": 3, "faults": ["rank=1,step=2,call=2,pattern=scale:1000"]}
    reused = pools.train(tmp_path / "reused", f"{SHARDED} {DELAYED} {EVERYTHING}", **options)
    fresh = launch(tmp_path / "fresh", f"{SHARDED} {DELAYED} {EVERYTHING}", **options)
    assert pools.processes(ranks=2) == processes != []
    assert reused.outcomes == [(2, "transient", [1], "recompute")]
    reused.assert_same_as(fresh, 3)
    assert without_times(reused.events()) == without_times(fresh.events())
    assert "summed in another order" not in reused.log
    assert not list(reused.folder.glob("counts-*"))


def test_ranks_that_crash_end_as_fresh_ones_do_and_are_replaced(pools, train, clean):
    train(PLAIN, ranks=2, steps=1).assert_exit(0)
    before = set(pools.processes(ranks=2))
    assert train(f"{PLAIN} {protect()}", ranks=2, quirks="rank_dies").exit_codes == [1, 9]
    assert len(before - set(pools.processes(ranks=2))) == 2
    train(f"{PLAIN} {protect()}", ranks=2).assert_same_as(clean(PLAIN, ranks=2), 6)


def test_a_job_that_outlasts_its_time_limit_fails_and_its_ranks_are_ended(pools, train):
    train(PLAIN, ranks=1, steps=1).assert_exit(0)
    *_, process = pools.processes(ranks=1)
    with pytest.raises(AssertionError, match="a rank hung"):
        train(PLAIN, ranks=1, quirks="rank_hangs", time_limit=2)
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)
