"""The checks' intervals, from the budget."""

import dataclasses

import pytest

from megatron_sdc import SDCConfig
from megatron_sdc.checks import CHECKS, costs
from megatron_sdc.checks.layer_audit import cost_of_one_layer
from megatron_sdc.config import CHECK_NAMES
from megatron_sdc.core.plan import make_plan
from megatron_sdc.workload import Capability, Workload

LARGE = Workload(
    microbatches=8,
    tokens=65_536,
    parameters=8e9,
    layers=32,
    head_in_layers=2,
    weight_bytes=2,
    gradient_bytes=4.5,
    state_bytes=1.5,
)
SHARDS = dataclasses.replace(LARGE, mp_group_size=8, recomputed_bytes=0.5)
# A step takes 0.49 s, and the copy of a snapshot 0.6 s.
FINE_TUNING = dataclasses.replace(LARGE, microbatches=1, tokens=4096, snapshot_bytes=12 * 10**9)
ALWAYS = dict.fromkeys(("settings", "gradient", "collective", "clip", "optimizer", "update"), 1)


def plan(replicas=8, kinds=("H100",), workload=LARGE, **fields):
    return make_plan(SDCConfig(**fields), workload, replicas, kinds)


def intervals(plan):
    return {check.name: check.interval for check in plan.checks}


def test_the_config_knows_every_check():
    assert tuple(check.name for check in CHECKS if not check.is_part) == CHECK_NAMES


@pytest.mark.parametrize("budget", [2, 5, 10])
def test_the_estimate_stays_within_the_budget(budget):
    assert 0 < plan(budget=budget).estimated_cost <= budget / 100
    assert 0 < plan(replicas=2, workload=SHARDS, budget=budget).estimated_cost <= budget / 100


@pytest.mark.parametrize(
    ("replicas", "fields", "interval"),
    [
        (1, {}, 5),
        (2, {}, 5),
        (3, {}, 0),
        (3, {"shard_audit_interval": 9}, 9),
        (2, {"shard_audit_interval": 0}, 0),
    ],
)
def test_the_shard_audit_goes_with_the_layer_audit_under_three_replicas(replicas, fields, interval):
    chosen = intervals(plan(replicas, workload=SHARDS, layer_audit_interval=5, **fields))
    assert (chosen["shard_audit"], chosen["recompute_audit"]) == (interval, 1)


def test_two_percent_audits_a_layer_of_a_large_model_on_every_step():
    assert intervals(plan()) == {"weights": 1, "layer_audit": 1, "microbatch_audit": 29} | ALWAYS


def test_two_percent_audits_a_layer_of_the_benchmarks_model_every_few_steps():
    sizes = {"tokens": 8192, "parameters": 3.3e6, "layers": 16, "head_in_layers": 0.6}
    workload = dataclasses.replace(LARGE, **sizes, is_on_cpu=True, gradient_bytes=6, state_bytes=6)
    chosen = intervals(plan(2, workload=workload))
    assert chosen["layer_audit"] <= 5
    assert min(chosen.values()) >= 1


@pytest.mark.parametrize("budget", [1, 2, 5, 10])
@pytest.mark.parametrize(("layers", "microbatches"), [(32, 8), (16, 4), (64, 16), (8, 2)])
def test_most_of_the_budget_is_used(budget, layers, microbatches):
    workload = dataclasses.replace(LARGE, layers=layers, microbatches=microbatches)
    assert 2 / 3 < plan(workload=workload, budget=budget).estimated_cost / (budget / 100) <= 1


def test_short_steps_overrun_the_budget_only_by_what_keeps_the_audits_alive():
    def shares(tokens):
        workload = dataclasses.replace(LARGE, tokens=tokens)
        no_sampling = {"layer_audit_interval": 0, "microbatch_audit_interval": 0, "weight_check_interval": 0}
        fixed = plan(workload=workload, **no_sampling).estimated_cost
        return fixed / 0.02, plan(workload=workload).estimated_cost / 0.02

    found = [shares(round(100 * 1.2**power)) for power in range(36)]
    assert min(found)[0] < 0.4 and max(found)[0] > 4
    for fixed, total in found:
        assert total - fixed > (0.4 if fixed > 2.5 else 0.16)
        assert total <= (1 if fixed < 0.8 else 1.2 if fixed < 1 else 1.15 * fixed + 0.5)


def test_a_short_given_interval_does_not_starve_the_other_audit():
    small = dataclasses.replace(LARGE, layers=2, microbatches=2)
    by_budget, given = (intervals(plan(workload=small, layer_audit_interval=n)) for n in (None, 1))
    assert given["microbatch_audit"] < 1.1 * by_budget["microbatch_audit"]


def test_given_intervals_and_checks_win():
    chosen = plan(layer_audit_interval=7, weight_check_interval=0, checks=["layer_audit", "weights"])
    assert intervals(chosen) == {"weights": 0, "layer_audit": 7, "microbatch_audit": 0} | dict.fromkeys(
        ALWAYS, 0
    )
    assert "A permanent fault in one layer can last up to 224 steps before it is seen." in chosen.blind_spots
    assert "Embedding, head and loss are not audited." in chosen.blind_spots


def test_mixed_devices_are_not_audited_against_each_other():
    mixed = plan(kinds=["H100", "A100"])
    assert intervals(mixed) == {"weights": 1, "layer_audit": 0, "microbatch_audit": 0} | ALWAYS
    assert "(A100; H100)" in mixed.checks[2].note


@pytest.mark.parametrize(
    ("fields", "reason", "snapshot", "host_copies"),
    [
        ({}, "", "host", 3),
        ({"snapshot": "device"}, "", "device", 2),
        ({"mode": "observe"}, "", "off", 0),
        ({"checks": ["weights"]}, "", "off", 0),
        ({}, "--optimizer-cpu-offload keeps state", "off", 0),
    ],
)
def test_a_snapshot_is_kept_only_where_it_can_be_used(fields, reason, snapshot, host_copies):
    chosen = plan(
        workload=dataclasses.replace(
            LARGE, unsupported={Capability.OPTIMIZER_STATE: reason} if reason else {}
        ),
        **fields,
    )
    assert (chosen.snapshot, chosen.host_copies) == (snapshot, host_copies)
    assert reason in " ".join(chosen.blind_spots)


def test_only_the_part_of_the_copy_that_outlasts_the_pass_is_charged():
    hidden = plan(workload=dataclasses.replace(LARGE, snapshot_bytes=12 * 10**9))
    assert (hidden.snapshot_interval, hidden.snapshot_cost) == (1, 0)
    exposed = plan(workload=FINE_TUNING, snapshot="host")
    assert exposed.snapshot_cost == pytest.approx(0.6 / 0.49152 - 1)
    assert (
        exposed.estimated_cost
        > exposed.snapshot_cost + plan(workload=FINE_TUNING, snapshot="off").estimated_cost - 0.01
    )


def test_the_hosts_time_grows_with_the_layers():
    def seconds(layers):
        workload = dataclasses.replace(LARGE, layers=layers)
        return plan(workload=workload, checks=["gradient"]).estimated_cost * costs.step_seconds(workload)

    assert seconds(80) - seconds(16) == pytest.approx(64 * costs._EVERY_STEP.per_layer)


def test_an_audits_time_on_the_host_is_counted():
    def cost(interval):
        options = {"checks": ["layer_audit"], "layer_audit_interval": interval, "snapshot": "off"}
        return plan(workload=LARGE, **options).estimated_cost

    on_host = costs.cost_of_host(costs.REPLAY_OF_A_LAYER, LARGE)
    assert 2 * (cost(1) - cost(2)) == pytest.approx(cost_of_one_layer(LARGE) + on_host)


@pytest.mark.parametrize("snapshot", ["auto", "device"])
@pytest.mark.parametrize("budget", [2, 10, 30])
def test_however_long_the_copy_is_the_budget_holds_if_it_would_without_the_copy(snapshot, budget):
    found = set()
    for tokens in (1024, 4096, 16_384, 65_536):
        without = dataclasses.replace(LARGE, tokens=tokens)
        least = plan(workload=without, snapshot=snapshot, budget=budget).estimated_cost
        for power in range(60):
            workload = dataclasses.replace(without, snapshot_bytes=round(1e9 * 1.1**power))
            chosen = plan(workload=workload, snapshot=snapshot, budget=budget)
            found.add(chosen.snapshot_interval)
            is_in_reach = least <= budget / 100
            assert chosen.estimated_cost <= (budget / 100 if is_in_reach else 1.1 * least + budget / 500)
    assert min(found) == 1 and max(found) > 100


def test_short_steps_get_fewer_snapshots_and_the_plan_says_what_that_gives_up():
    chosen = plan(workload=FINE_TUNING)
    assert (chosen.snapshot, chosen.snapshot_interval, chosen.rescues) == ("host", 89, True)
    assert chosen.snapshot_cost <= 0.0025
    spots = " ".join(chosen.blind_spots)
    assert "Only one update in 89 can be undone" in spots
    assert "--sdc-snapshot-interval 1 takes 22.1% of step time" in spots


@pytest.mark.parametrize(
    ("fields", "changes", "interval"),
    [
        ({"snapshot": "host"}, {}, 1),
        ({"snapshot_interval": 1}, {}, 1),
        ({"snapshot": "host", "snapshot_interval": 7}, {}, 7),
        ({"update_rule": "published"}, {}, 1),
        ({}, {"is_on_cpu": True, "tokens": 1}, 1),
        # The host's time dwarfs both the step and the copy of a tiny model.
        ({}, {"parameters": 1e5, "tokens": 128, "snapshot_bytes": 1_200_000}, 1),
    ],
)
def test_the_snapshots_interval_is_not_the_budgets_to_set(fields, changes, interval):
    chosen = plan(workload=dataclasses.replace(FINE_TUNING, **changes), **fields)
    assert chosen.snapshot_interval == interval
    assert ("can be undone" in " ".join(chosen.blind_spots)) == (interval > 1)


def test_a_snapshot_on_the_device_undoes_every_step_and_only_the_rescue_follows_the_budget():
    chosen = plan(workload=FINE_TUNING, snapshot="device")
    assert (chosen.snapshot, chosen.snapshot_interval) == ("device", 89)
    assert "can be undone" not in " ".join(chosen.blind_spots)
