"""Full protection where no hook sees the real pass: under CUDA graphs, overlapped experts and offloading.

On CPU, Megatron's and the engine's own code drives a stand-in for graphs, inside whose replays faults strike.
"""

import pytest

from helpers.jobs import EVERYTHING, SHARDED, protect
from helpers.layouts import EXPERTS, PP2
from helpers.protection import LINEAR, SAVING

pytestmark = pytest.mark.slow

# Megatron's own graphs are captured in step 1, the engine's before step 2, and a whole iteration in step 2.
LOCAL = "--cuda-graph-impl local"
PARTIAL = "--cuda-graph-impl transformer_engine --cuda-graph-warmup-steps 1 --cuda-graph-modules attn"
WHOLE = "--cuda-graph-impl full_iteration --cuda-graph-warmup-steps 1"
OVERLAPPED = f"{EXPERTS} --moe-grouped-gemm --overlap-moe-expert-parallel-comm --delay-wgrad-compute"
OFFLOADING = (
    "--fine-grained-activation-offloading --offload-modules qkv_linear expert_fc1 moe_act "
    "--min-offloaded-tensor-size 1"
)
FP8 = "--fp8-format hybrid --fp8-recipe tensorwise"
# The injector cannot reach into a linear that delays its weight gradient.
HEAD = "module=output_layer"


@pytest.mark.parametrize(
    ("flags", "ranks", "site", "nans", "bad_update", "repairs"),
    [
        pytest.param(LOCAL, 3, LINEAR, (1, 3), 1, {1: [0, 2], 3: [0]}, id="local"),
        pytest.param(f"{PARTIAL} {FP8}", 3, LINEAR, (2,), 3, {2: [0], 3: [2]}, id="partial"),
        # Only the last stage shows the first stage's NaN, so no rank may be named for it.
        pytest.param(f"{WHOLE} {PP2}", 6, LINEAR, (1, 2), 3, {1: [], 2: [], 3: [2]}, id="whole_iteration"),
        pytest.param(f"{OVERLAPPED} {OFFLOADING}", 4, HEAD, (2,), 3, {2: [], 3: [2]}, id="experts"),
    ],
)
def test_it_repairs_names_and_rescues(train, clean, flags, ranks, site, nans, bad_update, repairs):
    flags, options = f"{SHARDED} {flags}", {"ranks": ranks, "steps": 5, "quirks": "announcing_graphs"}
    faults = [f"rank=0,step={step},{site},pattern=nan" for step in nans]
    faults += [f"rank=2,step={bad_update},phase=optimizer,pattern=nan"]
    faults += [f"rank=1,step=5,{site},mode=permanent,pattern=bits:1"]
    protected, expected = f"{flags} {EVERYTHING} {SAVING}", clean(flags, **options).history

    job = train(protected, faults=faults, **options)
    assert job.first_strikes == [*((0, step) for step in nans), (1, 5), (2, bad_update)]
    assert job.outcomes[:-1] == [(step, "transient", named, "recompute") for step, named in repairs.items()]
    assert job.outcomes[-1] == (5, "hardware", [1], "stop")
    assert [job.history[step] for step in range(1, 5)] == [expected[step] for step in range(1, 5)]
    assert job.notices == []
    assert job.checks["microbatch_audit"] >= 5
    assert "Audits compare two eager replays" in job.log
    assert all(("a graph is replayed" in log) == ("--cuda-graph-impl" in flags) for log in job.logs)
    job.assert_stopped_at(5)
    rescue = job.verdict["resume_from"]

    resumed = train(f"{protected} --sdc-on-quarantined warn", **options)
    resumed.assert_exit(0)
    assert min(resumed.history) == rescue + 1 > 1
    # After a launch's first step, the warm-up of Megatron's own graphs draws dropout masks.
    step = rescue + 1 if LOCAL in flags else 5
    assert [rank["weights"] for rank in resumed.history[step]] == [rank["weights"] for rank in expected[step]]


def test_a_spike_in_a_whole_iteration_is_recomputed_in_its_graph(train, clean):
    flags, options = f"{SHARDED} {WHOLE} --num-layers 1", {"ranks": 2, "steps": 14}
    fault = "rank=1,step=14,module=output_layer,index=largest,pattern=scale:100000"
    job = train(f"{flags} {protect()}", faults=[fault], **options)
    assert job.first_strikes == [(1, 14)]
    assert job.outcomes == [(14, "transient", [], "recompute")]
    job.assert_same_as(clean(flags, **options), 14)
