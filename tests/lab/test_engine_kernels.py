"""Transformer Engine's modules, on CPU mode's extension, compute what plain torch does."""

import pytest
import torch
from torch.nn import functional

from helpers.engine import on_engine
from helpers.float8 import INPUTS, OUTPUTS, RECIPES, SPLITS, TOKENS, both_passes, build, fp8_config, random
from helpers.processes import fork
from megatron_sdc.lab.cpu import engine
from megatron_sdc.mcore import te


def with_layer_norm(x, layer_norm_weight, layer_norm_bias, weight, bias):
    return functional.linear(
        functional.layer_norm(x, [INPUTS], layer_norm_weight, layer_norm_bias), weight, bias
    )


def with_rms_norm(x, layer_norm_weight, weight, bias):
    return functional.linear(functional.rms_norm(x, [INPUTS], layer_norm_weight, 1e-5), weight, bias)


def grouped(x, weight0, weight1, bias0, bias1):
    return torch.cat(list(map(functional.linear, x.split(SPLITS), (weight0, weight1), (bias0, bias1))))


REFERENCES = {
    "plain": lambda x, weight, bias: functional.linear(x, weight, bias),
    "with_norm": with_layer_norm,
    "with_rms_norm": with_rms_norm,
    "grouped": grouped,
}


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@on_engine
def test_linears_differ_from_fp32_by_their_precision(recipe):
    for kind, reference in REFERENCES.items():
        module = build(kind, fused=False)
        x, gradient = random(TOKENS, INPUTS).requires_grad_(), random(TOKENS, OUTPUTS)
        # The first pass gives delayed scaling its scales.
        for _ in range(2):
            with te.autocast(fp8_config(recipe), 1):
                y = module(x, *[SPLITS] * (kind == "grouped"))
            found = [y, *torch.autograd.grad(y, [x, *module.parameters()], gradient)]
        plain = {n: p.detach().float().requires_grad_() for n, p in [("x", x), *module.named_parameters()]}
        y = reference(**plain)
        wanted = [y, *torch.autograd.grad(y, list(plain.values()), gradient.float())]
        errors = [float((f - w).norm() / w.norm()) for f, w in zip(found, wanted, strict=True)]
        # E4M3 has three bits of mantissa, and the gradient's E5M2 has two.
        assert (
            (0.02 < errors[0] < 0.045 < errors[1] and max(errors) < 0.09) if recipe else max(errors) < 0.005
        )


@on_engine
def test_an_outlier_costs_only_its_own_block():
    import transformer_engine.pytorch as engine

    e4m3 = engine.DType.kFloat8E4M3
    matrix = torch.ones(128, 256)
    matrix[0, 0] = 1e9
    for quantizer, lost in (
        (engine.Float8CurrentScalingQuantizer(e4m3, "cpu"), 128 * 256),
        (engine.Float8BlockQuantizer(e4m3, rowwise=True, columnwise=True), 128 * 128),
        (engine.Float8BlockQuantizer(e4m3, rowwise=True, columnwise=True, block_scaling_dim=1), 128),
        (engine.MXFP8Quantizer(e4m3), 32),
    ):
        values = quantizer(matrix).dequantize()
        assert (values == 0).sum() == lost - 1
        assert values[0, 0] == pytest.approx(1e9, rel=1 / 16)
        assert (values == 1).sum() == matrix.numel() - lost


@on_engine
def test_delayed_scales_follow_the_history():
    module, config = build(), fp8_config(fp8_amax_compute_algo="max")
    seen = []
    for amax in (4, 1, 1, 1, 1):
        inputs = torch.full((TOKENS, INPUTS), amax).bfloat16().requires_grad_()
        both_passes(module, config, [inputs], torch.full((TOKENS, OUTPUTS), 2).bfloat16())
        seen.append(module.fp8_meta["scaling_fwd"].scale[0].item())
    assert seen == [112, 112, 112, 112, 448]
    assert module.fp8_meta["scaling_bwd"].scale[0] == 57344 / 2


@pytest.mark.parametrize(
    ("ours", "torchs", "options"),
    [("FusedAdam", "AdamW", {}), ("FusedSGD", "SGD", {"momentum": 0.9})],
)
@on_engine
def test_optimizers_agree_with_torchs(ours, torchs, options):
    from transformer_engine.pytorch import optimizers

    weights = [torch.nn.Parameter(torch.linspace(-1, 1, 100)) for _ in range(2)]
    kinds = getattr(optimizers, ours), getattr(torch.optim, torchs)
    pair = [kind([w], lr=0.01, weight_decay=0.1, **options) for kind, w in zip(kinds, weights, strict=True)]
    for gradient in torch.randn(5, 100):
        for weight, optimizer in zip(weights, pair, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    torch.testing.assert_close(*weights)


@on_engine
def test_an_unknown_kernel_or_option_is_named():
    import transformer_engine.pytorch as engine
    import transformer_engine_torch

    with pytest.raises(NotImplementedError, match=r"no transformer_engine_torch\.nvfp4_data_transpose$"):
        transformer_engine_torch.nvfp4_data_transpose(torch.ones(1))
    with pytest.raises(NotImplementedError, match="generic_gemm with gelu"):
        engine.cpp_extensions.general_gemm(random(16, 16), random(16, 16), torch.bfloat16, gelu=True)


@pytest.mark.parametrize(
    ("words", "is_asked_for"),
    [
        ("--bf16", False),
        ("--transformer-impl local --transformer-impl=transformer_engine", True),
        ("--transformer-impl transformer_engine --transformer-impl local", False),
        ("--save transformer_engine", False),
        ("--transformer-impl local --fp8-format=hybrid", True),
    ],
)
def test_the_flags_that_ask_for_the_engine(words, is_asked_for):
    assert engine.is_asked_for(words.split()) == is_asked_for


def test_without_its_source_a_job_says_how_to_get_it(train, tmp_path):
    job = train("--fp8-format hybrid", ranks=1, start=fork, variables={"MEGATRON_SDC_TE_SOURCE": "not here"})
    job.assert_refused(f"pip install --no-deps --target '{tmp_path}/not here' transformer-engine==")
