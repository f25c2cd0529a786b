"""After its first wrong result a device redoes that work many times, and is then watched."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from helpers.jobs import EVERYTHING, SHARDED, protect
from helpers.layouts import PP2, TP2
from megatron_sdc import cli

# The tiny model's steps are short, so it takes many of them to pay for a few hundred runs.
PATIENT = "--sdc-follow-up 3000"
# The vote and the search for rare noise run the disputed work fewer times than this.
AFTER_THE_VOTE = 70
EIGHT = "--global-batch-size 48"
SIGN = "rank=1,layer=0,step=3,pattern=scale:3"


def runs_in(job):
    """Returns the suspect's wrong runs and all its runs, and the same of its peers."""
    counts = re.findall(r"wrong in (\d+) of (\d+) runs, and its peers in (\d+) of (\d+)", job.log)
    return [int(count) for count in counts[-1]]


def status(job):
    return json.loads((job.folder / "sdc" / "status.json").read_text())


@pytest.mark.also_on_gpu
def test_a_rare_fault_is_named_at_its_first_sign(train):
    rare = f"rank=1,layer=all,step=3,mode=intermittent,rate=0.03,load={AFTER_THE_VOTE},pattern=bits:1"
    job = train(f"{SHARDED} {protect(layer=1)} {PATIENT}", faults=[SIGN, rare])
    assert job.outcomes == [(3, "hardware", [1], "stop")]
    wrong, runs, of_peers, runs_of_peers = runs_in(job)
    assert (wrong > 8, runs > 100, of_peers, runs_of_peers) == (True, True, 0, 2 * runs)
    # It may have been wrong many times before an audit saw it.
    assert job.verdict["suspect_from"] == 1
    job.assert_stopped_at(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "call"), [(3, 4), (3, 30), (1, 30)], ids=["vote", "search", "search-alone"]
)
def test_a_second_wrong_result_in_the_vote_or_the_search_for_noise_changes_no_verdict(train, ranks, call):
    sign = SIGN.replace("rank=1", "rank=0")
    second = f"rank=0,layer=0,step=3,call={call},pattern=scale:1000,index=largest"
    job = train(f"{SHARDED} {protect(layer=1)}", ranks=ranks, steps=3, faults=[sign, second])
    assert job.log.count("STRUCK rank 0 at step 3") == 2
    assert (job.outcomes, job.notices) == ([(3, "transient", [0], "recompute")], [])


@pytest.mark.slow
def test_a_tied_heads_weight_gradient_is_followed_up_in_the_head(train):
    place = "rank=1,module=output_layer,phase=weight_grad,step=2,pattern=scale:1000,index=largest"
    faults = [place, f"{place},mode=intermittent,rate=0.03,load={AFTER_THE_VOTE}"]
    job = train(f"{SHARDED} {protect(microbatch=1)} {PATIENT}", faults=faults)
    assert job.outcomes == [(2, "hardware", [1], "stop")]
    assert runs_in(job)[2] == 0


@pytest.mark.parametrize(
    ("megatron", "ranks", "rank", "module", "audits"),
    [
        (f"{TP2} --global-batch-size 4", 2, 1, "mlp.linear_fc1", protect(layer=1)),
        (f"{PP2} --global-batch-size 8", 4, 3, "attention_context", protect(microbatch=1)),
        ("", 3, 2, "output_layer", protect(microbatch=1)),
    ],
    ids=["one-replica", "attention-in-a-pipeline", "head"],
)
@pytest.mark.slow
def test_in_other_layouts_and_kernels(train, megatron, ranks, rank, module, audits):
    place = f"rank={rank},module={module},step=2,pattern=scale:1000,index=largest"
    place += ",layer=1" * (module != "output_layer")
    faults = [place, f"{place},mode=intermittent,rate=0.1,load={AFTER_THE_VOTE}"]
    job = train(f"{SHARDED} {megatron} {audits} {PATIENT}", ranks=ranks, faults=faults)
    assert job.outcomes == [(2, "hardware", [rank], "stop")]
    assert runs_in(job)[2] == 0


@pytest.mark.slow
def test_a_fault_that_needs_certain_values_is_named_at_its_first_sign(train):
    fault = "rank=2,layer=all,step=2,mode=values,rate=0.1,pattern=scale:3"
    job = train(f"{SHARDED} {EVERYTHING} --sdc-microbatches any", steps=20, faults=[fault])
    assert [outcome[1:] for outcome in job.outcomes] == [("hardware", [2], "stop")]


@pytest.mark.slow
def test_one_wrong_value_that_needs_certain_operands_is_not_taken_for_rounding(train):
    # Among so many values the sketch does not show it, and the known answers have other operands.
    fault = "rank=1,layer=1,step=2,mode=permanent,microbatch=1-2,index=largest,pattern=scale:1.1"
    job = train(f"{SHARDED} --ffn-hidden-size 8192 {protect(layer=1)}", steps=2, faults=[fault])
    assert job.outcomes == [(2, "hardware", [1], "stop")]
    assert "a value of decoder.layers.1.mlp.linear_fc1.output is off by" in job.log


@pytest.mark.slow
def test_one_upset_costs_a_bounded_time_and_the_device_comes_off_the_watch(train, clean, capsys):
    job = train(f"{SHARDED} {protect(layer=1)}", steps=4, faults=[SIGN])
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert status(job)["watched"] == {"node1/cpu:1": 303}
    assert 80 <= status(job)["follow_up_left"] < 85
    cli.main(["status", str(job.folder / "sdc")])
    assert "node1/cpu:1 until step 303; that may cost 8" in capsys.readouterr().out

    job = train(
        f"{SHARDED} {protect(layer=1)} --sdc-ledger other", steps=8, faults=[SIGN], quirks="short_watch"
    )
    assert status(job)["watched"] == {}
    job.assert_same_as(clean(SHARDED), 8)


@pytest.mark.slow
def test_a_follow_up_and_a_watch_that_cannot_run_say_so_and_convict_nobody(train, clean):
    job = train(
        f"{SHARDED} {protect(layer=1)} {EIGHT}", steps=8, faults=[SIGN], quirks="no_memory_for_a_lone_linear"
    )
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert job.notices[0] == "The follow-up of rank 1 ends early: rank 1 cannot redo the work."
    assert "watch misses this step (rank 1" in job.notices[1]
    job.assert_same_as(clean(f"{SHARDED} {EIGHT}"), 8)


@pytest.mark.slow
def test_a_fault_that_comes_back_later_is_named_by_the_watch_also_in_the_next_job(train):
    job = train(f"{SHARDED} {protect(layer=1)}", steps=3, faults=[SIGN])
    assert job.outcomes == [(3, "transient", [1], "recompute")]

    # Training runs the linear eight times in a step, and no audit is on. Only the watch runs it more often.
    under_load = "rank=1,layer=0,step=2,mode=permanent,load=9,pattern=noise:0.1"
    job = train(f"{SHARDED} {protect()} {EIGHT}", steps=8, faults=[under_load])
    assert job.outcomes[-1][1:] == ("hardware", [1], "stop")
    assert job.verdict["check"] == "watch"


@pytest.mark.slow
def test_a_strike_in_another_training_is_watched_only_while_it_is_new(train, tmp_path):
    flags = f"{SHARDED} {protect(layer=1)} --sdc-ledger {tmp_path}/shared"
    train(f"{flags} --sdc-dir other", steps=3, faults=[SIGN])
    # A drill's strike counts only in drills.
    drill = {"steps": 1, "faults": ["rank=0,step=99,pattern=nan"]}
    assert status(train(flags, **drill))["watched"] == {"node1/cpu:1": 301}
    (entry,) = (tmp_path / "shared").glob("*.json")
    earlier = datetime.now(UTC) - timedelta(days=2)
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"time": earlier.isoformat()}))
    assert status(train(flags, **drill))["watched"] == {}


@pytest.mark.slow
def test_audits_come_more_often_on_a_watch_unless_it_is_off(train):
    nan = ["rank=1,step=2,pattern=nan"]
    watched = train(f"{SHARDED} {EIGHT} --sdc", steps=12, faults=nan)
    runs = watched.checks["layer_audit"]
    unwatched = train(f"{SHARDED} {EIGHT} --sdc --sdc-follow-up 0 --sdc-ledger other", steps=12, faults=nan)
    assert runs > unwatched.checks["layer_audit"]
    assert status(unwatched)["watched"] == {}


@pytest.mark.slow
def test_a_bug_that_strikes_all_ranks_convicts_nobody(train):
    bug = [
        f"rank={rank},layer=0,step=3,mode=intermittent,rate=0.05,load={AFTER_THE_VOTE},seed={rank},pattern=nan"
        for rank in range(3)
    ]
    job = train(f"{SHARDED} {protect(layer=1)} {PATIENT}", steps=3, faults=[SIGN, *bug])
    assert job.first_strikes == [(0, 3), (1, 3), (2, 3)]
    assert "hardware" not in [outcome[1] for outcome in job.outcomes]
