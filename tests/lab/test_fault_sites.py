"""Faults in attention and in FP8 operands, and the strike log of real jobs."""

import json
import types

import pytest
import torch
from megatron.core.transformer.enums import AttnBackend

from helpers import SCRIPTS
from helpers.faults import site_of
from helpers.float8 import (
    KINDS,
    OUTPUTS,
    RECIPES,
    TOKENS,
    arguments,
    bits,
    both_passes,
    build,
    config_with,
    fp8_config,
    random,
)
from helpers.jobs import PLAIN, launch, protect
from helpers.layouts import CONTEXT, DELAYED
from megatron_sdc.lab.faults import attention_sites, linear_sites, te_sites
from megatron_sdc.lab.faults.spec import parse_fault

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


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(("kind", "recipe"), [*zip([*KINDS, "plain"], RECIPES[::-1], strict=True)])
@pytest.mark.parametrize("phase", ["fp8_input", "fp8_weight", "fp8_grad"])
def test_only_one_gemm_misreads_an_fp8_operand(kind, recipe, phase):
    def results(step):
        torch.manual_seed(0)
        module = build(kind)
        injector, site = site_of(f"phase={phase},step={step},pattern=flip:sign")
        with linear_sites.armed({module: [site]}, set()):
            passes = [
                both_passes(module, fp8_config(recipe), arguments(module), random(TOKENS, OUTPUTS), is_first)
                for is_first in (True, False)
            ]
        weight_grad = te_sites.first_weight(module).main_grad
        return [*map(bits, (*passes[0], passes[1], weight_grad))], injector.strike_log()

    healthy, _ = results(step=2)
    faulty, (record,) = results(step=1)
    is_grad = phase == "fp8_grad"
    assert [a != b for a, b in zip(healthy, faulty, strict=True)] == [not is_grad, is_grad, False, False]
    assert (record["format"], record["bits"]) == ("e5m2" if is_grad else "e4m3", [7])


def test_transformer_engines_bytes_are_struck_as_fp8():
    stored = torch.ones(1).to(torch.float8_e5m2)
    operand = types.SimpleNamespace(
        _data=stored.view(torch.uint8), _fp8_dtype=types.SimpleNamespace(name="kFloat8E5M2")
    )
    site_of("pattern=flip:mantissa:-1")[1].visit(te_sites.typed_values(operand))
    assert stored.float() == 1.5


class FusedAttention(torch.nn.Module):
    """A stand-in for Transformer Engine's attention, with the attribute by which the injector knows that."""

    unfused_attention = None

    def forward(self, query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)


def test_a_fused_kernel_has_no_scores_but_has_their_gradient():
    def unsupported_reason(spec, **options):
        fault = parse_fault(f"rank=0,pattern=zero,module=attention_{spec}")
        return attention_sites.unsupported_reason(fault, FusedAttention(), config_with(**options))

    assert "never stores its scores" in unsupported_reason("scores")
    assert "runs in FP8" in unsupported_reason("context", fp8_dot_product_attention=True)
    assert unsupported_reason("scores", attention_backend=AttnBackend.unfused) is None
    assert unsupported_reason("scores,phase=input_grad") is unsupported_reason("context") is None

    attention = FusedAttention()
    inputs = [torch.ones(1, 2, 4, 8, requires_grad=True) for _ in range(3)]
    _, site = site_of("module=attention_scores,phase=input_grad,pattern=nan")
    with attention_sites.armed({attention: [site]}):
        gradients = torch.autograd.grad(attention(*inputs), inputs, torch.ones(1, 2, 4, 8))
    assert [int(gradient.isnan().sum()) for gradient in gradients] == [1, 0, 0]
