"""16,384 simulated ranks. The transport and the replayed arithmetic are simulated; the rest is real."""

import functools
import gc
import itertools
import json
import random
import sys
import tracemalloc
from collections import defaultdict
from types import SimpleNamespace

import pytest

from helpers.votes import one_off, outcomes, results_in_ring
from megatron_sdc.checks.gather import gather_by_group
from megatron_sdc.errors import SDCError
from megatron_sdc.lab.bench import scale
from megatron_sdc.lab.bench.scale_audit import Gathering
from megatron_sdc.lab.bench.scale_cluster import SCENARIOS, Cluster, FaultKind, Scenario
from megatron_sdc.lab.bench.scale_step import HealthySteps
from megatron_sdc.verdict import state_rules, vote_rules
from megatron_sdc.verdict.messages import incident_message
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.strikes import RECENT_STEPS, Strike, Strikes
from megatron_sdc.verdict.types import Action, Verdict

RANKS = 16_384
cluster = functools.cache(Cluster)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
@pytest.mark.parametrize("sizes", scale.LAYOUTS, ids=str)
def test_the_faulty_are_named_and_no_others(sizes, scenario):
    large = cluster(RANKS, *sizes)
    naming, faults = scale.name_the_faulty(large, scenario), scenario.faults(large, 0.01, 0)
    assert len(naming.struck) >= 160
    assert naming.blamed == naming.struck <= faults.keys()
    assert naming.named.keys() <= {Verdict.HARDWARE, Verdict.TRANSIENT}
    for kind, verdict in ((FaultKind.PERMANENT, Verdict.HARDWARE), (FaultKind.ONE_OFF, Verdict.TRANSIENT)):
        assert {rank for rank in faults if faults[rank] is kind} <= set(naming.named.get(verdict, ()))
    assert naming.gathered_bytes < 1024 * RANKS


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize("sizes", [(8, 4), (2, 8)], ids=str)
def test_witnesses_that_are_sometimes_wrong_alike_outvote_no_healthy_rank(sizes, seed):
    naming = scale.name_the_faulty(cluster(4096, *sizes), SCENARIOS[-1], seed)
    assert naming.blamed <= naming.struck
    assert len(naming.blamed) >= 35


def test_a_whole_team_that_is_wrong_once_is_recomputed_and_no_rank_is_named():
    scenario = Scenario("", lambda *_: range(8, 16), (FaultKind.ONE_OFF,))
    naming = scale.name_the_faulty(cluster(64, 8), scenario)
    assert (naming.struck, naming.named) == (set(range(8, 16)), {Verdict.TRANSIENT: []})


@pytest.mark.parametrize("alike", [True, False])
def test_rows_of_bad_nodes_that_cut_the_ring_are_named_by_the_vote_alone(alike):
    bad = {start + group_rank for start in (0, 600, 1304) for group_rank in range(40)}
    trials = results_in_ring(
        2048, lambda origin, device, run: (device in bad) * (1 if alike else 1 + device), 8
    )
    assert outcomes(vote_rules.attribute_replays("audit", trials)) == [
        ("hardware", (rank,)) for rank in sorted(bad)
    ]


def test_long_stretches_that_disagree_are_no_majority():
    trials = results_in_ring(768, lambda origin, device, run: device // 256, per_node=8)
    assert [attribution.verdict for attribution in vote_rules.attribute_replays("audit", trials)] == [
        Verdict.INCONCLUSIVE
    ]


def strike_until_a_stop(ranks):
    strikes, verdicts = Strikes(RANKS, cluster(RANKS, 1, 1).nodes), []
    for step, rank in enumerate(ranks, 1):
        retry_policy = RetryPolicy(step, strikes)
        action = retry_policy.decide([one_off(rank)])
        verdicts += [incident.verdict for incident in retry_policy.incidents()]
        if action is Action.STOP:
            break
    return verdicts


@pytest.mark.parametrize("seed", range(3))
def test_strikes_that_keep_to_one_percent_of_the_devices_convict(seed):
    chance = random.Random(seed)
    verdicts = strike_until_a_stop(chance.choices(chance.sample(range(RANKS), 163), k=400))
    assert (set(verdicts[:-1]), verdicts[-1]) == ({Verdict.TRANSIENT}, Verdict.HARDWARE)


@pytest.mark.parametrize("stages", [1, 4])
def test_strikes_all_over_the_job_or_one_stage_are_software(stages):
    verdicts = strike_until_a_stop(random.Random(0).choices(range(RANKS // stages), k=600))
    assert (len(verdicts), set(verdicts[400:])) == (600, {Verdict.SOFTWARE})


def test_the_tally_follows_strikes_as_they_come_and_lapse():
    strikes = Strikes(4, earlier=[Strike(1, 9, 9, is_from_earlier_job=True)])
    before = strikes.count_by_device(str)
    strikes.add(Strike(1, 5, 5))
    strikes.add(Strike(2, 6, 6))
    assert (before, strikes.count_by_device(str)) == ({"1": 1}, {"1": 2, "2": 1})
    strikes.forget_old(6 + RECENT_STEPS)
    assert (strikes.count_by_device(str), strikes.spread()) == ({"1": 1}, "1 devices on 1 node(s)")
    assert [strike.step for strike in strikes.of(1)] == [9]


def test_groups_are_gathered_without_their_lists_of_ranks():
    def answer(rank):
        world = Gathering()
        world.rank = rank
        gather_by_group(world, [(groups[rank % 2], "bad" if rank in (3, 5) else None)])
        return world.own

    groups = [list(range(0, 1024, 2)), list(range(1023, 0, -2))]
    world = Gathering([answer(rank) for rank in range(1024)])
    assert gather_by_group(world, []) == [(tuple(groups[1]), [(3, "bad"), (5, "bad")])]
    assert world.most_bytes < 40 * 1024


def test_an_incident_of_all_ranks_is_a_short_message():
    retry_policy, devices = RetryPolicy(1, Strikes(RANKS)), cluster(RANKS, 1, 1).devices
    retry_policy.decide(vote_rules.attribute_differing_weights("weights", {}, range(RANKS), agreed=False))
    retry_policy.decide(
        state_rules.attribute_gathered_weights({rank: [(0, RANKS)] for rank in range(1, RANKS)}, {})
    )
    messages = [incident_message(i, devices, observe=False, stops=True) for i in retry_policy.incidents()]
    assert [len(json.dumps(lines)) < 3000 for lines in messages] == [True, True]
    assert sum(len(incident.links) for incident in retry_policy.incidents()) == 200


def cost_of_three_steps(steps):
    """Lines of Python run, and the peak of memory, which shows lists that are built without any."""
    lines = defaultdict(int)

    def count(frame, event, _):
        lines[event] += 1
        return count if "megatron_sdc" in frame.f_code.co_filename else None

    steps.run(3)
    wire, tracer = steps.wire, sys.gettrace()
    wire.calls = wire.bytes = 0
    sys.settrace(count)
    try:
        steps.run(3)
    finally:
        sys.settrace(tracer)
    counts = {"lines": lines["line"], "calls": wire.calls, "bytes": wire.bytes}
    tracemalloc.start()
    steps.run(3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(counts.values())
    return SimpleNamespace(counts=counts, peak=peak)


def assert_same_cost(one, other):
    one, other = cost_of_three_steps(one), cost_of_three_steps(other)
    assert one.counts == other.counts
    # A list of all ranks takes 8 bytes for each.
    assert other.peak < one.peak + 2 * RANKS


@pytest.mark.parametrize("sizes", scale.LAYOUTS, ids=str)
def test_a_healthy_step_does_not_grow_with_the_ranks(sizes):
    large = HealthySteps(cluster(RANKS, *sizes))
    assert_same_cost(HealthySteps(cluster(64, *sizes)), large)
    assert len(large.wire.peers) == 6


def test_a_healthy_step_does_not_grow_with_the_strikes():
    large, strikes = cluster(RANKS, 1, 1), [Strike(rank, 1, 1) for rank in range(RANKS)]
    assert_same_cost(HealthySteps(large, strikes[:1]), HealthySteps(large, strikes))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_healthy_step_does_not_grow_with_the_run():
    young, old = HealthySteps(cluster(64, 1, 1)), HealthySteps(cluster(64, 1, 1))

    def bytes_kept_after(steps):
        old.run(steps)
        gc.collect()
        # Python's own cache of attributes holds on to names that torch makes up. Its size is bounded.
        sys._clear_type_cache()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/megatron_sdc/*")])
        return sum(trace.size for trace in ours.traces)

    tracemalloc.start()
    sizes = [bytes_kept_after(200) for _ in range(5)]
    tracemalloc.stop()
    # Libraries' bounded caches fill now and then, but a leak grows in every stretch, by 8 bytes a step.
    assert min(late - early for early, late in itertools.pairwise(sizes)) < 200 * 2, sizes
    assert_same_cost(young, old)


@pytest.mark.thorough
def test_the_benchmark_prints_its_tables(monkeypatch, capsys):
    monkeypatch.setattr(scale, "SCENARIOS", SCENARIOS[:1])
    monkeypatch.setattr(scale, "RANKS", 4096)
    assert scale.main() == 0
    printed = capsys.readouterr().out
    assert "simulated" in printed
    (row,) = (line.split() for line in printed.splitlines() if line.startswith("DP4096") and "MiB" in line)
    assert row[3:7] == ["40", "40", "0", "hardware"]


@pytest.mark.parametrize("ranks", [0, -4096, 100, 1 << 30])
def test_a_size_that_cannot_be_simulated_is_refused(ranks):
    with pytest.raises(SDCError, match="multiple of 4096"):
        scale.measure(ranks)
