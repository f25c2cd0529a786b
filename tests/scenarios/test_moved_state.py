"""A script may move the optimizer's state between steps. The checks then read it where it is now."""

import pytest

from helpers.jobs import ENGINE, PLAIN, SHARDED, protect

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("megatron", [PLAIN, f"{SHARDED} {ENGINE}"], ids=["plain", "sharded and fused"])
def test_only_a_flip_in_moved_state_is_a_finding(train, clean, megatron):
    job = train(f"{megatron} {protect(weights=1)}", ranks=2, steps=5, quirks="moved_moment_flipped")
    assert job.logs[1].count("moved the state") == 5
    assert job.log.count("flipped a bit") == 1
    assert [(step, ranks) for step, _, ranks, _ in job.outcomes] == [(4, [1])]
    assert job.notices == []
    job.assert_same_as(clean(megatron, ranks=2, steps=5), 5)
