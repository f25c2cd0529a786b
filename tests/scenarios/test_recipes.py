"""With every check on every step, repaired runs of many recipes equal the run without the plugin."""

import pytest

from helpers.jobs import EVERYTHING, PLAIN, SHARDED
from helpers.layouts import FULL_RECOMPUTE

pytestmark = pytest.mark.slow

LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"
)
NAN_ONCE = "rank=1,phase=weight_grad,step={},call=2,pattern=nan"


@pytest.mark.parametrize(
    ("megatron", "quirks"),
    [
        pytest.param("--bf16 --overlap-grad-reduce --ddp-bucket-size 20000", "", id="overlapped-all-reduce"),
        pytest.param(f"{PLAIN} --use-distributed-optimizer --grad-reduce-in-bf16", "", id="sharded-in-bf16"),
        pytest.param(f"{SHARDED} --global-batch-size 6", "", id="one-microbatch"),
        pytest.param(f"{SHARDED} --global-batch-size 18 {LLAMA}", "", id="llama-three-microbatches"),
        pytest.param(f"{SHARDED} {FULL_RECOMPUTE} --calculate-per-token-loss", "", id="full-recompute"),
        pytest.param("--optimizer sgd --recompute-granularity selective", "", id="fp32-sgd-selective"),
        pytest.param(f"{SHARDED} --split 80,20,0 --eval-iters 1 --eval-interval 2", "", id="evaluation"),
        pytest.param(f"{PLAIN} --rerun-mode disabled --data-parallel-random-init", "", id="no-rerun-machine"),
        pytest.param(f"{PLAIN} --check-for-spiky-loss --check-for-large-grads", "", id="spike-checks"),
        pytest.param(PLAIN, "random_loader batch_changed_in_place", id="awkward-loader"),
        pytest.param(SHARDED, "running_buffer growing_buffers collective_in_loss", id="awkward-model"),
    ],
)
@pytest.mark.thorough("awkward-model", "sharded-in-bf16", "no-rerun-machine", "spike-checks")
def test_a_repaired_run_is_the_clean_run(train, clean, megatron, quirks):
    # The first step is special in Megatron: it has no gather hooks, and learns the order of gradients.
    job = train(f"{megatron} {EVERYTHING}", faults=[NAN_ONCE.format(s) for s in (1, 4)], quirks=quirks)
    assert job.first_strikes == [(1, 1), (1, 4)]
    assert job.outcomes == [(step, "transient", [1], "recompute") for step in (1, 4)]
    assert job.checks == {name: 6 if name in ("clip", "cast", "update") else 8 for name in job.checks}
    assert job.events("notice") == []
    job.assert_same_as(clean(megatron, quirks=quirks, steps=6), 6)
