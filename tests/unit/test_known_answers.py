"""The copy test and the attention test: healthy kernels pass, and the injector's faults do not."""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions import fused_softmax
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch.nn import functional

from helpers.engine import on_engine
from helpers.faults import site_of
from helpers.float8 import KINDS, RECIPES, build, config_with, fp8_config
from megatron_sdc.checks.replay.kernel_tests import KernelTests
from megatron_sdc.checks.replay.known_answers import ATTENTION, COPIES, INTEGERS
from megatron_sdc.checks.replay.known_attention import attends_correctly
from megatron_sdc.checks.replay.known_matmuls import copies_exactly
from megatron_sdc.lab.faults import attention_sites, linear_sites
from megatron_sdc.mcore import te
from megatron_sdc.mcore.models.attention import CoreAttention

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SEEDS = [1, 2]
STUCK = [
    f"stuck:{bit}:{value}"
    for bit in ("mantissa:0", "mantissa:-1", "exponent:1", "sign:0")
    for value in (0, 1)
]
PATTERNS = [*STUCK, "stuck:exponent:-2:0", "flip:mantissa:0", "flip:mantissa:-1", "flip:exponent:0", "zero"]


def job_on(place="cpu", tokens=(32, 2)):
    return SimpleNamespace(device=torch.device(place), token_shape=tokens)


def plain_linear(dtype, place, shape=(40, 24), pieces=1, damage=lambda results: None):
    def product(left, right):
        return sum(a @ b for a, b in zip(left.chunk(pieces, -1), right.chunk(pieces), strict=True))

    def multiply(given, weight, gradient, accumulated):
        weight_gradient = product(gradient.flatten(0, 1).t(), given.flatten(0, 1))
        damage(results := (product(given, weight.t()), product(gradient, weight), weight_gradient))
        return results

    return SimpleNamespace(
        weight=torch.empty(shape, dtype=dtype, device=place), multiply=multiply, is_fp8=False
    )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pieces", [1, 8])
def test_copies_are_exact_in_any_order(place, dtype, pieces, request):
    request.addfinalizer(functools.partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("high" if pieces > 1 else "highest")
    shape, tokens = ((6144, 4096), (2048, 2)) if place == "cuda" else ((40, 24), (24, 2))
    assert COPIES.passes(job_on(place, tokens), [plain_linear(dtype, place, shape, pieces)], SEEDS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("product", range(3))
def test_every_bit_of_one_element_is_tried_both_ways(dtype, product):
    for bit, value in itertools.product(range(8 * dtype.itemsize), (0, 1)):
        site = site_of(f"mode=permanent,pattern=stuck:any:{bit}:{value},seed={bit}")[1]
        linear = plain_linear(dtype, "cpu", damage=lambda results, site=site: site.visit(results[product]))
        assert not copies_exactly(job_on(), linear, bit), (bit, value)


@pytest.mark.parametrize("recipe", [*RECIPES, None])
@on_engine
def test_the_engines_linears_copy_exactly_unless_a_bit_is_stuck(recipe):
    for kind, fused in zip(KINDS, (False, True, True), strict=True):
        assert copies_exactly(job_on(), te.linear_of(build(kind, fused), fp8_config(recipe), 1), 0)
    phases = ["forward", "input_grad", "weight_grad", *["fp8_input", "fp8_weight", "fp8_grad"] * bool(recipe)]
    for phase, bit in itertools.product(phases, (0, -1)):
        module, site = build(), site_of(f"phase={phase},mode=permanent,pattern=stuck:mantissa:{bit}:0")[1]
        with linear_sites.armed({module: [site]}, set()):
            passes = COPIES.passes(job_on(), [te.linear_of(module, fp8_config(recipe), 1)], SEEDS)
        assert passes is False and site.strikes, (phase, bit)


class TorchAttention(torch.nn.Module):
    def forward(self, query, key, value, mask, attn_mask_type):
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True).permute(2, 0, 1, 3)


@pytest.fixture
def attention_of(monkeypatch):
    """Megatron's attention, without the process groups and generators that training would set up."""
    buffer = SimpleNamespace()
    monkeypatch.setattr(parallel_state, "get_global_memory_buffer", lambda: buffer)
    monkeypatch.setattr(
        tensor_parallel, "get_cuda_rng_tracker", lambda: SimpleNamespace(fork=contextlib.nullcontext)
    )

    def window_mask(queries, keys, window):
        """Megatron's own is always on a GPU."""
        seen = torch.ones(queries, keys, dtype=torch.bool).triu(-window[0]).tril(window[1])
        return ~seen

    def attention_of(dtype, place="cpu", module=None, **options):
        if place == "cpu":
            monkeypatch.setattr(fused_softmax, "get_sliding_window_causal_mask", window_mask)
        buffer.get_tensor = lambda shape, dtype, _: torch.empty(shape, dtype=dtype, device=place)
        config = config_with(
            params_dtype=dtype, bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16, **options
        )
        groups = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
        module = module or DotProductAttention(
            config, 3, AttnMaskType.causal, "self", softmax_scale=config.softmax_scale, pg_collection=groups
        )
        return module, CoreAttention(module, config, 3, lambda _: contextlib.nullcontext())

    return attention_of


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"attention_softmax_in_fp32": False},
        {"kv_channels": 128, "num_query_groups": 2},
        {"kv_channels": 64, "apply_query_key_layer_scaling": True},
        {"window_size": (5, 0), "softmax_scale": 0.3},
    ],
    ids=["small", "grouped", "scaled", "window"],
)
def test_megatrons_attention_gives_the_known_answers(attention_of, place, dtype, options):
    module, attention = attention_of(dtype, place, **options)
    assert attends_correctly(job_on(place, (2048 if place == "cuda" else 24, 2)), attention, 0)
    assert module.attention_dropout.p == 0.1


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", [64, 128])
@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_torchs_kernels_give_the_known_answers(attention_of, place, dtype, features, backend):
    on_cpu, in_fp32 = ("MATH", "FLASH_ATTENTION"), ("MATH", "EFFICIENT_ATTENTION")
    if (backend not in on_cpu) if place == "cpu" else (dtype == torch.float32 and backend not in in_fp32):
        pytest.skip("torch has no such kernel")
    _, attention = attention_of(dtype, place, TorchAttention(), kv_channels=features, num_query_groups=2)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        assert attends_correctly(job_on(place, (4096 if place == "cuda" else 24, 1)), attention, 0)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("kernel", ["scores", "context"])
@pytest.mark.parametrize("phase", ["forward", "input_grad"])
def test_a_wrong_bit_in_attention_fails_its_test(attention_of, dtype, kernel, phase):
    module, attention = attention_of(dtype)
    # The causal mask hides neither element. The tile holds all that its rows see.
    shapes = ["index=677", "index=935", "shape=lane:16", "shape=tile:8x8,index=66"]
    for pattern, shape in itertools.product(PATTERNS, shapes):
        site = site_of(f"module=attention_{kernel},phase={phase},mode=permanent,pattern={pattern},{shape}")[1]
        with attention_sites.armed({module: [site]}):
            passes = ATTENTION.passes(job_on(tokens=(32, 1)), [attention], SEEDS)
        assert passes is False and site.strikes, (pattern, shape)


def test_a_test_that_most_devices_fail_leaves_the_others_in_force():
    said = {0: [True, False, None], 1: [True, False, False], 2: [False, True, True], 3: [True, False, True]}
    layout = SimpleNamespace(stages=[0], stage_ranks=lambda _: list(said))
    peers = SimpleNamespace(layout=layout, world=SimpleNamespace(gather=lambda _: said))
    kernel_tests = KernelTests(SimpleNamespace(model=None, peers=peers))
    failed = kernel_tests._failing({INTEGERS: [], COPIES: [], ATTENTION: []}, 1, SimpleNamespace(key=0))
    assert failed == [{1: ATTENTION.failing, 2: INTEGERS.failing}]
