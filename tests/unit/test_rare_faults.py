"""The follow-up's test and bounds, the watch, and the windows into accumulated gradients."""

import random

import numpy as np
import pytest
import torch

from helpers.votes import one_off
from megatron_sdc import SDCConfig
from megatron_sdc.checks.layer_audit import MOST_ACCUMULATED, windows_of
from megatron_sdc.checks.linear_judge import worst_excess
from megatron_sdc.core.plan import make_plan
from megatron_sdc.core.startup_block import startup_block
from megatron_sdc.errors import SDCError
from megatron_sdc.lab.bench.rare_faults import medians
from megatron_sdc.lab.faults.injector import Site
from megatron_sdc.lab.faults.spec import parse_fault
from megatron_sdc.verdict.follow_up import convicted, redo_in_bursts
from megatron_sdc.verdict.rates import RateTest
from megatron_sdc.verdict.strikes import RECENT_STEPS, Strike
from megatron_sdc.verdict.watch import WATCH_STEPS, Watch, Watched
from megatron_sdc.workload import Workload

RUN = 0.001
LARGE = Workload(
    microbatches=16,
    tokens=131_072,
    parameters=4e9,
    layers=32,
    head_in_layers=2,
    weight_bytes=2,
    gradient_bytes=4,
)


def follow_up(rates, chance, watch=None):
    def burst(runs):
        return {rank: chance.binomial(runs, rate) for rank, rate in enumerate(rates)}

    return redo_in_bursts(0, range(1, len(rates)), burst, watch or Watch(100, 1), RUN)


@pytest.mark.parametrize("peers", [1, 3])
def test_a_device_that_is_wrong_once_in_a_thousand_runs_is_convicted(peers):
    chance = np.random.default_rng(0)
    assert all(follow_up([1e-3, *[0] * peers], chance).convicts for _ in range(50))


@pytest.mark.parametrize("rate", [1e-4, 1e-2, 0.3])
def test_a_bug_that_strikes_its_peers_as_often_convicts_nobody(rate):
    chance = np.random.default_rng(0)
    assert not any(follow_up([rate] * 3, chance).convicts for _ in range(500))


def test_a_healthy_device_takes_a_tenth_of_the_time_and_all_signs_together_no_more_than_all():
    watch, chance = Watch(100, 1), np.random.default_rng(0)
    assert follow_up([0, 0], chance, watch).own_runs == pytest.approx(10 / RUN, abs=2)
    assert sum(follow_up([0, 0], chance, watch).own_runs for _ in range(30)) == pytest.approx(
        90 / RUN, abs=20
    )
    watch.begin_step(1 + RECENT_STEPS // 2)
    assert watch.time_left == pytest.approx(50, abs=0.1)


def test_a_rank_that_cannot_run_the_work_ends_the_follow_up():
    test = redo_in_bursts(0, [1], lambda runs: {0: runs, 1: None}, Watch(100, 1), RUN)
    assert (test.convicts, test.own_runs) == (False, 0)


def test_the_rarer_the_fault_the_further_back_the_doubt():
    starts = [
        convicted(one_off(0), RateTest(0, runs, 10), 9000, 10).suspect_from for runs in (1000, 10_000, 10**6)
    ]
    assert starts == [8970, 8700, 1]


def test_a_watch_ends_by_itself_also_for_a_strike_from_a_job_that_got_further():
    watch = Watch(100, 1000)
    for rank, step in enumerate((1000 - WATCH_STEPS - 1, 900, 5000)):
        watch.add(Strike(rank, step, step, "tensor"))
    assert watch.ranks == {1: Watched(900 + WATCH_STEPS, "tensor"), 2: Watched(1000 + WATCH_STEPS, "tensor")}
    watch.begin_step(901 + WATCH_STEPS)
    assert list(watch.ranks) == [2]
    watch.spend(100)
    watch.begin_step(902 + WATCH_STEPS)
    assert watch.ranks == {}


def test_by_simulation_a_fault_in_one_layer_does_a_third_of_the_harm():
    old, new, repeating, repeating_now = medians(make_plan(SDCConfig(), LARGE, 32, ["H100"]), 1, 301).values()
    assert all(new[rate] <= old[rate] / 3 for rate in (1e-2, 1e-3))
    assert repeating_now == repeating


def test_the_windows_are_bounded_and_reach_every_value():
    chance = random.Random(0)
    for _ in range(20):
        sizes = {str(number): chance.randrange(1, 3 * 10**7) for number in range(chance.randint(1, 6))}
        windows = [windows_of(sizes, key) for key in range(30)]
        assert all(
            sum(w.stop - w.start for w in own.values()) <= MOST_ACCUMULATED + 256 * 6 for own in windows
        )
        for name, size in sizes.items():
            starts, stops = zip(*sorted({(own[name].start, own[name].stop) for own in windows}), strict=True)
            assert starts == (0, *stops[:-1]) and starts[-1] < size <= stops[-1]


def test_another_order_of_summation_is_rounding_and_one_wrong_value_is_not():
    generator = torch.Generator().manual_seed(0)
    # Tokens and features differ in size by orders of magnitude.
    inputs, weight = (
        (
            torch.randn(n, 512, generator=generator) * torch.randn(n, 1, generator=generator).mul(3).exp()
        ).bfloat16()
        for n in (300, 200)
    )
    exact = (inputs.float() @ weight.float().T).bfloat16()
    in_parts = sum(a @ b.T for a, b in zip(inputs.split(128, 1), weight.split(128, 1), strict=True))
    rounding = 8 * torch.finfo(torch.bfloat16).eps
    assert 0 < worst_excess({"output": in_parts}, {"output": exact}, rounding)[0] < 0.5
    in_parts.view(-1)[exact.float().abs().argmax()] *= 1.25
    assert worst_excess({"output": in_parts}, {"output": exact}, rounding)[0] > 1


def test_start_up_says_how_much_is_audited_and_how_long_faults_last():
    config = SDCConfig(layer_audit_interval=1, microbatch_audit_interval=8)
    plan = make_plan(config, LARGE, 32, ["H100"])
    text = " ".join(" ".join(startup_block(plan, mode="protect", budget=2, layout="", folder="")).split())
    assert plan.audited_share == pytest.approx(1 / (16 * 34) + 1 / (16 * 8))
    assert "audited: 0.97% of the passes' work" in text
    assert "is seen after 4 steps a kernel that is wrong once in 1,000 calls is seen after 102 steps" in text


def strikes_of(spec, tensors):
    site = Site(parse_fault(f"rank=0,pattern=scale:2,{spec}"), "a place")
    site.begin_step(1)
    return [site.strike(tensor.clone()) is not None for tensor in tensors]


def test_a_fault_can_depend_on_the_values():
    tensors = list(torch.arange(1.0, 401).view(-1, 1))
    struck = strikes_of("mode=values,rate=0.1", tensors * 2)
    assert struck[:400] == struck[400:]
    assert 25 < sum(struck[:400]) < 55


def test_a_fault_can_depend_on_the_load():
    assert strikes_of("mode=permanent,load=2", [torch.ones(1)] * 4) == [False, False, True, True]


def test_a_fault_can_be_as_rare_as_one_in_100_000_calls():
    site, tensor = (
        Site(parse_fault("rank=0,pattern=bits:1,mode=intermittent,rate=1e-5"), "a place"),
        torch.ones(1),
    )
    site.begin_step(1)
    for _ in range(500_000):
        site.visit(tensor)
    assert 1 <= site.strikes <= 12


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("mode=values", "rate and mode=values"),
        ("load=3", "load does not go with mode=once"),
        ("microbatch=3-2", "microbatch"),
        ("microbatch=2,call=1", "a call or a microbatch"),
        ("microbatch=2,phase=optimizer", "is in no microbatch"),
    ],
)
def test_a_bad_spec_names_its_cause(spec, cause):
    with pytest.raises(SDCError, match=cause):
        parse_fault(f"rank=0,pattern=nan,{spec}")
