"""A fault in any one operator is found, however little of it reaches a trace point."""

import re

import pytest

from helpers.jobs import EVERYTHING, PLAIN
from helpers.sweep import GOOD, Sweep

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("operator", "file"),
    [pytest.param("baddbmm", "dot_product_attention", marks=pytest.mark.quick), ("exp_", "cross_entropy")],
)
def test_one_wrong_value_is_judged_at_its_operator(train, operator, file):
    fault = f"rank=1,phase=operator,operator={operator},step=2,mode=permanent,index=largest,pattern=scale:-8"
    job = train(f"{PLAIN} {EVERYTHING}", faults=[fault])
    assert job.first_strikes == [(1, 2)]
    assert job.outcomes == [(2, "hardware", [1], "stop")]
    assert re.search(rf"operator: +{operator} at {file}\.py:\d+", job.log)


@pytest.mark.parametrize(("name", "count"), [("local", 8), ("engine", 4), ("expert", 4)])
@pytest.mark.thorough("local-8", "expert-4")
def test_a_sample_of_the_sweep_keeps_no_bad_step(pools, tmp_path, name, count):
    sweep = Sweep(pools, tmp_path, name)
    assert len(sweep.operators) > 40
    outcomes = {operator: sweep.outcome(operator)[0] for operator in sweep.sample(count, seed=0)}
    assert {operator: outcome for operator, outcome in outcomes.items() if outcome not in GOOD} == {}
    assert {"named", "stopped"} & set(outcomes.values())
