"""Faults in attention and in FP8 operands, and the strike log of real jobs."""

import json

import pytest

from helpers import SCRIPTS
from helpers.jobs import PLAIN, launch, protect
from helpers.layouts import CONTEXT, DELAYED

pytestmark = pytest.mark.slow


def logged(job, rank, folder="sdc"):
    return [
        json.loads(line) for line in (job.folder / folder / f"injected-{rank}.jsonl").read_text().splitlines()
    ]


def test_attention_faults_hit_their_own_tensor_each_time_they_are_armed(tmp_path):
    launch(tmp_path, PLAIN, steps=1, ranks=1, script=SCRIPTS / "rearming.py").assert_exit(0)
    *kernels, no_fp8, no_bit, misspelt = json.loads((tmp_path / "found.json").read_text()).values()
    for first, again in kernels:
        assert first == again
        assert [(record["changed"], record["bits"]) for record in first[1]] == [(1, [15])]
    scores, *others = (first[0] for first, _ in kernels)
    assert others == [{"query": 1}, {"output": 1}, {"value": 1}]
    # One score feeds one query of one head.
    assert 1 < scores["output"] <= 16
    assert "mlp.linear_fc1 does not run in FP8" in no_fp8
    assert "the mantissa of bf16 has no bit 7" in no_bit
    assert "did you mean attention_scores?" in misspelt


@pytest.mark.parametrize(
    "site",
    ["module=attention_scores", "module=attention_context,phase=input_grad"],
    ids=["scores", "context"],
)
def test_a_permanent_attention_fault_stays_live_in_replays(train, site):
    fault = f"rank=1,layer=all,{site},step=2,mode=permanent,pattern=flip:exponent:-1,shape=lane:16"
    job = train(f"{PLAIN} {protect(layer=1)}", steps=3, faults=[fault])
    job.assert_stopped_at(2)
    assert job.verdict["ranks"] == [1]
    records = logged(job, 1)
    assert [(r["schema"], r["rank"], r["step"], r["bits"]) for r in records] == [(1, 1, 2, [14])] * 2
    assert max(record["strikes"] for record in records) > 2


def test_a_burst_in_context_parallel_attention_is_logged_without_the_checks(train):
    burst = "step=2,mode=burst,length=2,pattern=zero,shape=tile:4x4"
    faults = [
        f"rank=1,{site},{burst}" for site in ("module=attention_context,phase=input_grad", "phase=reduction")
    ]
    job = train(f"{PLAIN} {CONTEXT} --sdc-dir logs", steps=4, ranks=2, faults=faults)
    job.assert_exit(0)
    assert "can have no effect" not in job.log
    assert [path.name for path in (job.folder / "logs").iterdir()] == ["injected-1.jsonl"]
    found = [(r["step"], r["format"], r["changed"] / r["strikes"]) for r in logged(job, 1, "logs")]
    assert found == [(2, "bf16", 16), (2, "fp32", 16), (3, "bf16", 16), (3, "fp32", 16)]


def test_an_fp8_operand_fault_stays_live_in_the_shard_audit(train):
    fault = "rank=1,layer=all,phase=fp8_grad,step=2,mode=permanent,pattern=flip:mantissa,density=0.01"
    flags = f"--bf16 {DELAYED} --tensor-model-parallel-size 4 {protect()} --sdc-shard-audit-interval 1"
    job = train(flags, steps=3, ranks=4, faults=[fault])
    job.assert_stopped_at(2)
    assert (job.verdict["check"], job.verdict["ranks"]) == ("shard_audit", [1])
    assert {(r["format"], *r["fields"]) for r in logged(job, 1)} == {("e5m2", "mantissa")}
