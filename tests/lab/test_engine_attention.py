"""The real engine's attention on CPU: its kernels against plain torch, its known answers, and its faults."""

import contextlib
import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from helpers.engine import on_engine
from helpers.faults import site_of

pytestmark = pytest.mark.slow

HEADS, FEATURES = 4, 16
both_backends = pytest.mark.parametrize("backend", ["fused", "unfused"])


def choose(backend):
    from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention

    os.environ["NVTE_FUSED_ATTN"] = str(int(backend != "unfused"))
    os.environ["NVTE_UNFUSED_ATTN"] = str(int(backend != "fused"))
    dot_product_attention._attention_backends["backend_selection_requires_update"] = True


def engine_attention(backend="fused", groups=HEADS, **options):
    from transformer_engine.pytorch import DotProductAttention

    choose(backend)
    return DotProductAttention(HEADS, FEATURES, groups, **options)


def operands(*tokens, groups=HEADS, dtype=torch.bfloat16):
    return [torch.randn(*tokens, n, FEATURES).to(dtype).requires_grad_() for n in (HEADS, groups, groups)]


def plain_scores(query, key, seen):
    key = key.repeat_interleave(HEADS // key.shape[1], 1)
    return (torch.einsum("qhd,khd->hqk", query.double(), key.double()) / 4).masked_fill(~seen, -torch.inf)


def plain(query, key, value, seen, offset=None, kept=1):
    """Returns one sequence's context, in FP64."""
    scores = plain_scores(query, key, seen)
    if offset is not None:
        scores = torch.cat([scores, offset.view(-1, 1, 1).expand(-1, len(query), 1)], 2)
    value = value.double().repeat_interleave(HEADS // value.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)] * kept, value).flatten(1)


def band(size, left=None, right=0):
    return torch.ones(size, size, dtype=torch.bool).tril(right).triu(-(left or size))


def assert_same_with_gradients(found, expected, inputs):
    gradient = torch.randn_like(found)
    found, expected = ([y, *torch.autograd.grad(y, inputs, gradient.type_as(y))] for y in (found, expected))
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).abs().max() <= 2 * torch.finfo(gradient.dtype).eps * exact.abs().max()


@on_engine
def test_formats_masks_windows_and_groups():
    masks = [
        ("causal", None, band(32)),
        ("causal", (5, 0), band(32, 5)),
        ("no_mask", None, band(32, right=32)),
        ("no_mask", (3, 2), band(32, 3, 2)),
    ]
    cases = itertools.product(("fused", "unfused"), masks, (0, 1), (4, 2), (torch.bfloat16, torch.float16))
    for backend, (mask, window, seen), batch_dim, groups, dtype in cases:
        form, tokens = [("bshd", (2, 32)), ("sbhd", (32, 2))][batch_dim]
        attention = engine_attention(
            backend, groups, qkv_format=form, attn_mask_type=mask, window_size=window
        )
        qkv = operands(*tokens, groups=groups, dtype=dtype)
        expected = [plain(*(x.select(batch_dim, n) for x in qkv), seen) for n in (0, 1)]
        assert_same_with_gradients(attention(*qkv), torch.stack(expected, batch_dim), qkv)


@on_engine
def test_operands_that_are_slices_of_one_tensor():
    for shape, dim in (((3, HEADS), 2), ((HEADS, 3), 3)):
        joined = torch.randn(32, 1, *shape, FEATURES).bfloat16().requires_grad_()
        expected = plain(*(x[:, 0] for x in joined.unbind(dim)), band(32))[:, None]
        assert_same_with_gradients(engine_attention()(*joined.unbind(dim)), expected, [joined])


@on_engine
def test_fewer_queries_than_keys_and_padded_rows():
    query, key, value = qkv = [operands(2, 8)[0], *operands(2, 32)[1:]]
    attention = engine_attention(qkv_format="bshd", attn_mask_type="causal_bottom_right")
    expected = torch.stack([plain(query[n], key[n], value[n], band(32)[-8:]) for n in (0, 1)])
    assert_same_with_gradients(attention(*qkv), expected, qkv)

    qkv, expected = operands(2, 32), torch.zeros(2, 32, HEADS * FEATURES).double()
    for n, length in enumerate((20, 7)):
        expected[n, :length] = plain(*(x[n, :length] for x in qkv), band(length))
    bounds = torch.tensor([0, 20, 27]).int()
    attention = engine_attention(qkv_format="bshd", attn_mask_type="padding_causal")
    assert_same_with_gradients(attention(*qkv, cu_seqlens_q=bounds, cu_seqlens_kv=bounds), expected, qkv)


@on_engine
def test_packed_sequences_see_neither_each_other_nor_the_padding():
    bounds = torch.tensor([0, 5, 6, 30]).int()
    for backend, starts in (
        ("fused", bounds),
        ("unfused", bounds),
        ("fused", torch.tensor([0, 8, 12, 40]).int()),
    ):
        tokens = int(starts[-1])
        qkv, expected = operands(tokens, groups=2), torch.zeros(tokens, HEADS * FEATURES).double()
        for start, length, end in zip(starts, bounds.diff(), starts[1:], strict=False):
            for x in qkv:
                x.data[start + length : end] = torch.nan
            expected[start : start + length] = plain(*(x[start : start + length] for x in qkv), band(length))
        found = engine_attention(backend, 2, qkv_format="thd", attn_mask_type="padding_causal")(
            *qkv, cu_seqlens_q=bounds, cu_seqlens_kv=bounds, cu_seqlens_q_padded=starts,
            cu_seqlens_kv_padded=starts, max_seqlen_q=32, max_seqlen_kv=32,
        )  # fmt: skip
        assert_same_with_gradients(found, expected, qkv)


@on_engine
def test_dropout_follows_the_device_generator_and_the_backward_drops_the_same():
    attention, qkv = engine_attention(attention_dropout=0.25), operands(FEATURES, 1)
    state = torch.cuda.get_rng_state()
    found = attention(*qkv)
    assert not attention(*qkv).equal(found)
    torch.cuda.set_rng_state(state)
    assert attention(*qkv).equal(found)
    # With one-hot values, the context shows each probability.
    torch.cuda.set_rng_state(state)
    one_hot = torch.eye(FEATURES).bfloat16()[:, None, None].repeat(1, 1, HEADS, 1)
    kept = attention(*qkv[:2], one_hot).view(FEATURES, HEADS, FEATURES).transpose(0, 1) != 0
    assert 0.7 < kept[:, band(FEATURES)].float().mean() < 0.8
    sequence = [x[:, 0] for x in qkv]
    assert_same_with_gradients(found, plain(*sequence, band(FEATURES), kept=kept / 0.75)[:, None], qkv)
    assert attention.eval()(*qkv).equal(engine_attention()(*qkv))


@on_engine
def test_softmax_offsets_and_the_largest_scores():
    qkv = operands(32, 1)
    sequence = [x[:, 0] for x in qkv]
    attention = engine_attention(softmax_type="learnable")
    offset = torch.nn.init.normal_(attention.softmax_offset)
    assert_same_with_gradients(attention(*qkv), plain(*sequence, band(32), offset)[:, None], [*qkv, offset])
    _, largest = engine_attention(return_max_logit=True)(*qkv)
    assert largest.equal(plain_scores(*sequence[:2], band(32)).amax((1, 2)).bfloat16())


@on_engine
def test_the_engine_falls_back_or_explains_where_there_is_no_fused_kernel():
    cases = [
        (torch.float32, {}, {}),
        (torch.bfloat16, {"window_size": (5, 0), "attention_dropout": 0.1}, {}),
        (torch.bfloat16, {}, {"core_attention_bias_type": "alibi"}),
    ]
    for dtype, options, arguments in cases:
        qkv = operands(32, 2, dtype=dtype)
        assert engine_attention("auto", **options)(*qkv, **arguments).isfinite().all()
        with pytest.raises(ValueError, match="No dot product attention backend"):
            engine_attention("fused", **options)(*qkv, **arguments)


@on_engine
def test_fused_rope_matches_the_engines_unfused_one():
    from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb

    forms = {"sbhd": (12, 2), "bshd": (2, 12), "thd": (12,)}
    cases = itertools.product(forms, (False, True), (FEATURES, 8), ((1, 0), (2, 0), (2, 1)))
    for form, interleaved, width, (ranks, rank) in cases:
        x, freqs = operands(*forms[form])[0], torch.randn(12 * ranks, 1, 1, width)
        options = {"tensor_format": form, "interleaved": interleaved, "cp_size": ranks, "cp_rank": rank}
        options["cu_seqlens"] = torch.tensor([0, 4, 12]).int() * ranks if form == "thd" else None
        expected = apply_rotary_pos_emb(x.float(), freqs, **options)
        assert_same_with_gradients(apply_rotary_pos_emb(x, freqs, fused=True, **options), expected, [x])


def megatrons_attention(backend, dtype=torch.bfloat16, **options):
    """Returns the engine's attention as Megatron builds it, and the known-answer test's view of it."""
    from megatron.core.extensions.transformer_engine import TEDotProductAttention
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend, AttnMaskType

    from megatron_sdc.mcore.models.attention import CoreAttention

    choose(backend)
    os.environ["NVTE_APPLY_QK_LAYER_SCALING"] = str(int("apply_query_key_layer_scaling" in options))
    config = TransformerConfig(
        num_layers=3, hidden_size=HEADS * FEATURES, num_attention_heads=HEADS, params_dtype=dtype,
        attention_backend=AttnBackend[backend], **options,
    )  # fmt: skip
    groups = ProcessGroupCollection(tp=torch.distributed.group.WORLD)
    module = TEDotProductAttention(
        config, 3, AttnMaskType.causal, "self", softmax_scale=config.softmax_scale, pg_collection=groups
    )
    return module, CoreAttention(module, config, 3, lambda _: contextlib.nullcontext())


def job_of(*tokens):
    return SimpleNamespace(device=torch.device("cpu"), token_shape=tokens)


@both_backends
@on_engine
def test_healthy_attention_gives_the_known_answers(backend):
    from megatron_sdc.checks.replay.known_attention import attends_correctly

    variants = [
        {"log_max_attention_logit": True},
        {"kv_channels": 128, "num_query_groups": 2},
        {"kv_channels": 64, "apply_query_key_layer_scaling": True},
        {"window_size": (5, 0), "softmax_scale": 0.3},
    ]
    dtypes = [torch.bfloat16, torch.float16, *[torch.float32] * (backend == "unfused")]
    for dtype, options in itertools.product(dtypes, variants):
        module, attention = megatrons_attention(backend, dtype, **options)
        assert attends_correctly(job_of(32, 2), attention, 0), (dtype, options)
        assert module.fused_attention.attention_dropout == module.unfused_attention.attention_dropout.p == 0.1


@both_backends
@on_engine
def test_a_stuck_bit_fails_the_known_answers(backend):
    from megatron_sdc.checks.replay.known_answers import ATTENTION
    from megatron_sdc.lab.faults import attention_sites

    module, attention = megatrons_attention(backend)
    places = ["context", "context,phase=input_grad", "scores,phase=input_grad"]
    places += ["scores"] * (backend == "unfused")
    for place, bit, value in itertools.product(places, ("mantissa:0", "exponent:1", "sign:0"), (0, 1)):
        _, site = site_of(f"module=attention_{place},mode=permanent,pattern=stuck:{bit}:{value},index=677")
        with attention_sites.armed({module: [site]}):
            passes = ATTENTION.passes(job_of(32, 1), [attention], [1, 2])
        assert passes is False and site.strikes, (place, bit, value)


@both_backends
@on_engine
def test_a_fault_hits_only_its_own_tensor(backend):
    from megatron_sdc.lab.faults import attention_sites

    module, attention = megatrons_attention(backend)
    inputs = [*operands(32, 2), operands(32, 2)[0].detach()]
    healthy = attention.attend(*inputs)
    # The results are the context, and the gradients of the queries, the keys and the values.
    for place, hit in (("context", 0), ("scores,phase=input_grad", 1), ("context,phase=input_grad", 3)):
        _, site = site_of(f"module=attention_{place},pattern=bits:1,index=677")
        with attention_sites.armed({module: [site]}):
            changed = [int((a != b).sum()) for a, b in zip(attention.attend(*inputs), healthy, strict=True)]
        # A fused backward reads the context.
        reached = changed[: 1 if (backend, hit) == ("fused", 0) else 4]
        assert reached == [n == hit for n in range(len(reached))], place


@on_engine
def test_the_injector_refuses_what_it_cannot_reach():
    from megatron_sdc.lab.faults import attention_sites
    from megatron_sdc.lab.faults.spec import parse_fault

    def reason(place, backend="auto", **options):
        module, _ = megatrons_attention(backend)
        vars(module.config).update(options)
        fault = parse_fault(f"rank=0,pattern=zero,module=attention_{place}")
        return attention_sites.unsupported_reason(fault, module, module.config)

    assert "never stores its scores" in reason("scores")
    assert "runs in FP8" in reason("context", fp8_dot_product_attention=True)
    assert reason("scores", "unfused") is reason("scores,phase=input_grad") is reason("context") is None
