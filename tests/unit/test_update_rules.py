"""The update guard's rules, its limit on recomputes and its rulings, with no processes."""

import json
import math
import random

import pytest

from megatron_sdc.state.snapshots import free_host_bytes
from megatron_sdc.verdict import state_rules
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.spikes import PassNorms, SpikeAttributor, SpikeTracker, StepRun
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.types import Action, Attribution, Verdict
from megatron_sdc.verdict.update_rules import (
    GRADIENT,
    LOSS,
    PUBLISHED_UPDATE,
    UPDATE,
    PublishedRule,
    ScaleFreeRule,
)


def training(steps, scale=1.0):
    """Noisy signals that fall as training goes on, while the learning rate decays a hundredfold."""
    noise = random.Random(0)
    for step in range(steps):
        size, rate = 0.3 * noise.lognormvariate(0, 0.03), 0.01 ** (step / steps)
        gradient = scale * noise.lognormvariate(0, 0.15) / (1 + step) ** 0.3
        yield {GRADIENT: gradient, LOSS: 2 + 8 / (1 + step / 50), UPDATE: size, "R": size * rate}


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_the_scale_free_rule_is_quiet_and_stays_as_sensitive(scale):
    rule = ScaleFreeRule()
    for step, signals in enumerate(training(2000, scale), 1):
        assert rule.excess(signals) == {}
        if step > 10:
            assert GRADIENT in rule.excess(signals | {GRADIENT: 30 * signals[GRADIENT]})
            assert UPDATE in rule.excess(signals | {UPDATE: 3 * signals[UPDATE]})
        if step > 200:
            assert LOSS in rule.excess(signals | {LOSS: 2 * signals[LOSS]})
        rule.learn(signals)


@pytest.mark.parametrize("drift", [0.96, 1.04, 1.1])
def test_a_drift_neither_stands_out_nor_hides_a_spike(drift):
    rule, noise = ScaleFreeRule(), random.Random(0)
    for step in range(200):
        norm = drift**step * noise.lognormvariate(0, 0.1)
        assert not rule.excess({GRADIENT: norm})
        assert step < 10 or rule.excess({GRADIENT: 40 * norm})
        rule.learn({GRADIENT: norm})


def test_the_end_of_a_dip_is_no_spike():
    rule, noise = ScaleFreeRule(), random.Random(0)
    for step in range(150):
        signals = {LOSS: (2 if 100 < step < 120 else 3) * noise.lognormvariate(0, 0.01)}
        assert not rule.excess(signals)
        rule.learn(signals)


def test_outliers_teach_it_nothing():
    rule, signals = ScaleFreeRule(), {GRADIENT: 1.0, LOSS: 3.0}
    for _ in range(20):
        rule.learn(signals)
    before = rule.state()
    for _ in range(90):
        rule.learn({GRADIENT: 50.0, LOSS: 3.1})
    assert rule.state() == before
    assert rule.excess({GRADIENT: 50.0}) == {GRADIENT: pytest.approx(50)}


def test_the_published_rule_is_its_formula():
    rule = PublishedRule(warm_up_steps=0)
    for step in range(1, 10):
        assert rule.excess({"R": 1e6, GRADIENT: 1e6}) == {}
        rule.learn({"R": 0.5 * (step % 2), GRADIENT: 1.0})
    # The mean dR is 0.5, and 0.05 * dR * sqrt(dG) must exceed it.
    assert rule.excess({"R": 0.5 + 5, GRADIENT: 1 + 3.9}) == {}
    assert rule.excess({"R": 0.5 + 5, GRADIENT: 1 + 16}) == {"published score": pytest.approx(2)}
    assert rule.excess({"R": 99, GRADIENT: 0.5}) == {}
    assert rule.excess({"R": 0.5, GRADIENT: math.nan})
    # After the warm-up the mean stays.
    rule.learn({"R": 100.5, GRADIENT: 1.0})
    assert rule.excess({"R": 100.5 + 5, GRADIENT: 1 + 16}) == {"published score": pytest.approx(2)}


@pytest.mark.parametrize("make", [ScaleFreeRule, lambda: PublishedRule(5)], ids=["scale-free", "published"])
def test_a_rule_goes_on_from_its_saved_state_and_ignores_any_other(make):
    rule, resumed = make(), make()
    for signals in training(30):
        rule.learn(signals)
    resumed.load(json.loads(json.dumps(rule.state())))
    for other in ({}, {"recent": 3}, {"recent": {LOSS: ["x"]}}, {"published": {"R": None}}):
        resumed.load(other)
    spike = {GRADIENT: 1e4, "R": 9.0}
    assert resumed.excess(spike) == rule.excess(spike) != {}


@pytest.mark.parametrize("rule", [ScaleFreeRule(), PublishedRule(0)], ids=["scale-free", "published"])
def test_after_starting_over_the_old_level_is_no_measure(rule):
    for step in range(20):
        rule.learn({GRADIENT: 1, PUBLISHED_UPDATE: 1 + step % 2 / 100})
    later = {GRADIENT: 50, PUBLISHED_UPDATE: 9}
    assert rule.excess(later)
    rule.start_over()
    assert not rule.excess(later)


def recomputes(excess_at, steps):
    watch, count = SpikeTracker(), 0
    for step in range(steps):
        excess = {GRADIENT: excess_at(step)} if excess_at(step) else {}
        if watch.is_worth_a_recompute(excess):
            count += 1
            watch.record_real_spike(excess)
        watch.end_step(stood_out=bool(excess))
    return count


def test_recomputes_that_find_nothing_are_limited():
    assert recomputes(lambda step: 10 * (step < 30), 100) == 1
    assert recomputes(lambda step: 5.0**step, 50) == 3 + 47 // 3
    assert recomputes(lambda step: 10 * (step % 20 == 0), 3000) <= 3 + 3000 / 300


def test_a_blow_up_far_above_the_real_spikes_is_always_examined():
    spikes = {0: 10, 20: 10, 40: 10, 60: 900}
    assert recomputes(spikes.get, 100) == 3
    assert recomputes((spikes | {80: 1100}).get, 100) == 4


def test_in_a_noisy_run_one_high_spike_does_not_raise_the_bar_for_good():
    spikes = dict.fromkeys(range(0, 3000, 100), 4) | {50: 50}
    assert recomputes((spikes | {2950: 1000}).get, 2951) == recomputes(spikes.get, 2951) + 1


def test_what_stands_out_for_long_is_the_new_normal():
    watch = SpikeTracker()
    assert [step for step in range(1, 150) if watch.end_step(stood_out=True)] == [100]


USUAL, STEEP = PassNorms(1, 5, 1, 1), PassNorms(90, 5, 1, 1)


@pytest.mark.parametrize(
    ("replica", "changed", "infects", "named"),
    [
        ([(0, 1)], {1: STEEP}, True, ((1,), ())),
        ([(0, 1)], {1: STEEP}, False, ((), (0, 1))),
        ([(0, 1)], {0: STEEP, 1: STEEP}, True, ((), (0, 1))),
        ([(0,), (1,)], {0: PassNorms(90, 5, 1, 90)}, True, ((1,), ())),
        ([(0,), (1,)], {1: PassNorms(90, 9, 90, 1)}, True, ((0,), ())),
    ],
    ids=["one-shard", "sequence-parallel", "whole-team", "from-the-next-stage", "from-the-stage-before"],
)
def test_a_blow_up_is_traced_to_where_it_began(replica, changed, infects, named):
    redone = dict.fromkeys((0, 1), USUAL)
    (attribution,) = SpikeAttributor("update", [replica], infects).attribute_recompute(
        StepRun(0, redone | changed), StepRun(0, redone)
    )
    assert (attribution.ranks, attribution.candidates) == named


def test_a_spike_that_no_replica_repeats_blames_none():
    judge = SpikeAttributor("update", [[(rank,)] for rank in range(3)], True)
    runs = (StepRun(0, dict.fromkeys(range(3), sizes)) for sizes in (STEEP, USUAL))
    assert judge.attribute_recompute(*runs) == []


@pytest.mark.parametrize(
    ("holders", "size", "has_changed", "verdict", "struck"),
    [
        ([0], 1, None, "transient", True),
        ([1], 2, True, "transient", True),
        ([1], 2, None, "transient", False),
        ([1], 2, False, "transport", False),
        ([1, 2], 3, None, "transport", False),
        ([0, 1], 2, None, "transport", False),
    ],
)
def test_gathered_weights_are_judged_by_their_owners_seal(holders, size, has_changed, verdict, struck):
    wrong = {rank: [(0, size)] for rank in holders}
    (attribution,) = state_rules.attribute_gathered_weights(wrong, dict.fromkeys(holders, has_changed))
    assert (attribution.verdict, attribution.counts_against_a_rank) == (verdict, struck)


def test_among_faults_that_wander_over_a_large_job_chance_convicts_no_device_but_a_bad_one_is_named():
    strikes, chance = Strikes(4096, [f"n{rank // 8}" for rank in range(4096)]), random.Random(0)

    def strike(step, rank):
        attribution = Attribution(verdict=Verdict.TRANSIENT, check="gradient", reason="", ranks=(rank,))
        return RetryPolicy(step, strikes).decide([attribution])

    assert Action.STOP not in [strike(step, chance.randrange(1, 4096)) for step in range(1, 1000)]
    assert max(len(strikes.of(rank)) for rank in range(4096)) >= 3
    assert Action.STOP in [strike(step, 0) for step in range(1000, 1006)]


def test_free_memory_respects_the_jobs_control_group(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": "0::/slurm/job\n",
        "sys/fs/cgroup/slurm/job/memory.max": "max\n",
        "sys/fs/cgroup/slurm/memory.max": "5000000\n",
        "sys/fs/cgroup/slurm/memory.stat": "anon 1000000\nfile 3000000\n",
    }
    assert free_host_bytes(tmp_path) is None
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_host_bytes(tmp_path) == 4_000_000
