"""A model of no known family gets the checks that replay nothing, and audits of its linears."""

from dataclasses import replace

import pytest

from helpers import SCRIPTS, jobs, processes

pytestmark = pytest.mark.slow

CHECKS = ("settings", "weights", "shard_audit", "gradient", "collective", "clip", "optimizer")


@pytest.mark.parametrize(
    ("models", "linear"),
    [
        (["llava", "bert"], "encoder.layers.1.mlp.linear_fc1"),
        (["own_class", "t5"], "decoder.layers.1.cross_attention.linear_kv"),
    ],
    ids=["bert", "t5"],
)
def test_it_is_checked_and_unchanged_and_a_low_bit_is_named(tmp_path, models, linear):
    # The last layer's turn comes on step 4.
    fault = f"rank=1,step=4,module={linear},mode=permanent,pattern=bits:1"
    options = {"script": SCRIPTS / "other_models.py", "only_flags": True, "with_plugin": False}
    # LLaVA's vision model needs the engine's norm.
    job = jobs.launch(tmp_path, [*models, "--inject", fault], start=processes.forker(True), **options)
    job.assert_exit(86)
    for name in models:
        assert all(f"{name} is unchanged: True" in log for log in job.logs)
        healthy = replace(job, folder=tmp_path / name)
        assert healthy.incidents == healthy.notices == []
        assert {healthy.checks[check] for check in CHECKS} == {4}
        assert healthy.checks["layer_audit"] == healthy.checks["microbatch_audit"] == 0
    assert "only HybridModel and GPTModel can be replayed" in job.log
    assert job.first_strikes == [(1, 4)]
    assert job.outcomes == [(4, "hardware", [1], "stop")]
    assert job.verdict["tensor"] == f"{linear}.output"
