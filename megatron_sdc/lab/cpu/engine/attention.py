"""The extension's fused attention, which is cuDNN's on a GPU.

Like cuDNN, it sums in FP32, rounds the operands of each matmul to 16 bits, and keeps only each row's
log-sum-exp and the dropout's seed for the backward. Inside, tensors are batch x heads x sequence x features,
and a pack of sequences is one long sequence with a mask.
"""

import functools
import itertools
import math
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_sdc.lab.cpu.engine.memory import DType, raw

_NO_BACKEND, _HALF_PRECISION_BACKEND = -1, 1
# Up to 2.20, the engine gives these in turn. Later it gives one object with these attributes.
_QUESTION = (
    *("is_training", "qkv_dtype", "kv_dtype", "qkv_layout", "bias_type", "attn_mask_type", "softmax_type"),
    *("dropout", "num_attn_heads", "num_gqa_groups", "max_seqlen_q", "max_seqlen_kv", "head_dim_qk"),
    *(
        "head_dim_v",
        "window_size_left",
        "window_size_right",
        "return_max_logit",
        "cuda_graph",
        "deterministic",
    ),
)

type _Spans = tuple[tuple[int, int], ...]
"""Where each sequence starts, and its length without padding."""


class Member(int):
    """A member of one of the extension's enums of layouts, masks and the like, which go by their names."""

    name: str


def _formats(layout: Member) -> list[str]:
    """Returns the format of each tensor in a layout, such as SBHD twice for NVTE_SBHD_SB2HD."""
    return layout.name.replace("2", "").replace("3", "").split("_")[1:]


def _objection(asked: Any) -> str:
    """Returns why cuDNN on a Hopper, or this module, cannot run such an attention, or an empty string."""
    formats, mask = set(_formats(asked.qkv_layout)), asked.attn_mask_type.name
    has_window = asked.window_size_left >= 0 or asked.window_size_right > 0
    is_wide = asked.max_seqlen_q <= asked.max_seqlen_kv
    needs = {
        "FP16 or BF16": asked.qkv_dtype in (DType.kFloat16, DType.kBFloat16),
        "heads of up to 256 features, in multiples of 8": all(
            size % 8 == 0 and size <= 256 for size in (asked.head_dim_qk, asked.head_dim_v)
        ),
        "one of the formats sbhd, bshd and thd": formats in ({"SBHD"}, {"BSHD"}, {"THD"}),
        "scores without a bias": asked.bias_type.name == "NVTE_NO_BIAS",
        "no dropout in a window": not (has_window and asked.dropout),
        "no more queries than keys": is_wide or not (has_window or "BOTTOM_RIGHT" in mask),
    }
    return "; ".join(f"fused attention on CPU needs {need}" for need, is_met in needs.items() if not is_met)


def get_fused_attn_backend(*question: Any) -> int | tuple[int, str]:
    if len(question) == 1:
        objection = _objection(*question)
        return _NO_BACKEND if objection else _HALF_PRECISION_BACKEND, objection
    objection = _objection(types.SimpleNamespace(**dict(zip(_QUESTION, question, strict=True))))
    return _NO_BACKEND if objection else _HALF_PRECISION_BACKEND


def _heads_first(tensor: Tensor, form: str) -> Tensor:
    if form == "THD":
        return tensor.transpose(0, 1)[None]
    return tensor.permute(1, 2, 0, 3) if form == "SBHD" else tensor.transpose(1, 2)


def _stored(tensor: Tensor, form: str, like: Tensor) -> Tensor:
    """Undoes `_heads_first`, into memory of its own with the type of `like`."""
    if form == "THD":
        tensor = tensor[0].transpose(0, 1)
    else:
        tensor = tensor.permute(2, 0, 1, 3) if form == "SBHD" else tensor.transpose(1, 2)
    return like.new_empty(tensor.shape).copy_(tensor)


def _spans(cu_seqlens: Tensor, cu_seqlens_padded: Tensor | None, form: str) -> _Spans:
    ends = cu_seqlens.tolist()
    lengths = [end - start for start, end in itertools.pairwise(ends)]
    if form != "THD":
        return tuple((0, length) for length in lengths)
    starts = ends if cu_seqlens_padded is None else cu_seqlens_padded.tolist()
    return tuple(zip(starts[:-1], lengths, strict=True))


@functools.lru_cache(maxsize=32)
def _hidden(
    shape: tuple[int, int, int], queries: _Spans, keys: _Spans, left: float, right: float, bottom_right: bool
) -> Tensor:
    """Returns a mask of the scores, which is True where a query may not see a key."""
    hidden = torch.ones(shape, dtype=torch.bool)
    for n, ((top, rows), (start, columns)) in enumerate(zip(queries, keys, strict=True)):
        ahead = torch.arange(columns) - torch.arange(rows)[:, None] - bottom_right * (columns - rows)
        hidden[n % shape[0], top : top + rows, start : start + columns] = (ahead < -left) | (ahead > right)
    return hidden[:, None]


class _Operands(NamedTuple):
    """What the forward and the backward both start from, in FP32, with keys and values for each head."""

    query: Tensor
    key: Tensor
    value: Tensor
    hidden: Tensor

    def scores(self, scale: float) -> Tensor:
        return (self.query @ self.key.mT).mul_(scale)


def _operands(
    qkv: Sequence[Tensor], form: str, mask: Member, window: Sequence[int], bottom_right: bool,
    cu_seqlens: tuple[Tensor, Tensor | None, Tensor, Tensor | None],
) -> _Operands:  # fmt: skip
    query, key, value = (_heads_first(tensor, form).float() for tensor in qkv)
    left, right = (math.inf if side < 0 else side for side in window)
    right = 0 if "CAUSAL" in mask.name else right
    shape = len(query), query.shape[2], key.shape[2]
    if "PADDING" in mask.name:
        queries, keys = _spans(*cu_seqlens[:2], form), _spans(*cu_seqlens[2:], form)
        hidden = _hidden(shape, queries, keys, left, right, bottom_right)
        # A kernel does not read the padding, which may hold anything.
        query = query.masked_fill(hidden.all(3)[..., None], 0)
        key, value = (tensor.masked_fill(hidden.all(2)[..., None], 0) for tensor in (key, value))
    else:
        hidden = _hidden((1, *shape[1:]), ((0, shape[1]),), ((0, shape[2]),), left, right, bottom_right)
    if (heads_per_group := query.shape[1] // key.shape[1]) > 1:
        key, value = (tensor.repeat_interleave(heads_per_group, 1) for tensor in (key, value))
    return _Operands(query, key, value, hidden)


def _dropout_factors(shape: torch.Size, dropout: float, rng_state: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(rng_state.tolist()[0])
    return torch.rand(shape, generator=generator).ge_(dropout).div_(1 - dropout)


def fused_attn_fwd(
    max_seqlen_q: int, max_seqlen_kv: int, is_training: bool, scale: float, dropout: float, set_zero: bool,
    layout: Member, o_format: Member, scale_inv_format: Member, bias_type: Member, mask: Member,
    softmax: Member, window: Sequence[int], bottom_right: bool, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor,
    q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, padded_q: Tensor | None, padded_kv: Tensor | None,
    page_table_k: None, page_table_v: None, s_quantizer: None, o_quantizer: None, bias: None,
    softmax_offset: Tensor | None, generator: torch.Generator | None, draws_per_thread: int,
    return_max_logit: bool, cuda_graph: bool,
) -> list[Tensor]:  # fmt: skip
    """Returns the context, the log-sum-exp, any maxima, the RNG state, and any softmax offset."""
    form = _formats(layout)[0]
    cu_seqlens = cu_seqlens_q, padded_q, cu_seqlens_kv, padded_kv
    operands = _operands((q, k, v), form, mask, window, bottom_right, cu_seqlens)
    # The generator moves on even without dropout, as on a GPU.
    rng_state = torch.randint(2**62, (2,), generator=generator)
    scores = operands.scores(scale).masked_fill_(operands.hidden, -math.inf)
    maxima = scores.amax(3, keepdim=True)
    offsets = [] if softmax_offset is None or "VANILLA" in softmax.name else [softmax_offset]
    # The bound is for a query that sees no key. Its context is 0, and its log-sum-exp is -inf.
    peaks = maxima.clamp_min(offsets[0]) if offsets else maxima.clamp_min(torch.finfo(torch.float32).min)
    weights = scores.sub_(peaks).exp_()
    sums = weights.sum(3, keepdim=True)
    for offset in offsets:
        sums += (offset - peaks).exp()
    if is_training and dropout:
        weights *= _dropout_factors(weights.shape, dropout, rng_state)
    context = (weights.type_as(q).float() @ operands.value).div_(sums.clamp_min(1))
    statistics = [sums.log_().add_(peaks), maxima][: 1 + return_max_logit]
    if form == "THD":
        statistics = [_stored(tensor, form, tensor) for tensor in statistics]
    return [_stored(context, form, q), *statistics, rng_state, *offsets]


def _laid_out(gradients: list[Tensor], layout: Member) -> list[Tensor]:
    """Returns the three gradients, as slices of one tensor where the layout joins them."""
    for joint, dim in (("3HD", -3), ("H3D", -2), ("2HD", -3), ("H2D", -2)):
        if layout.name.endswith(joint):
            apart = int("2" in joint)
            joined = torch.stack(gradients[apart:], dim)
            return [*gradients[:apart], *(joined.select(dim, n) for n in range(3 - apart))]
    return gradients


def fused_attn_bwd(
    max_seqlen_q: int, max_seqlen_kv: int, scale: float, dropout: float, set_zero: bool, layout: Member,
    o_format: Member, do_format: Member, gradient_layout: Member, scale_inv_format: Member,
    do_scale_inv_format: Member, bias_type: Member, mask: Member, softmax: Member, window: Sequence[int],
    bottom_right: bool, deterministic: bool, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor, q: Tensor,
    k: Tensor, v: Tensor, o: Tensor, d_o: Tensor, dtype: torch.dtype, saved: Sequence[Tensor],
    padded_q: Tensor | None, padded_kv: Tensor | None, s_quantizer: None, dp_quantizer: None,
    dqkv_quantizer: None, cuda_graph: bool,
) -> list[Tensor | None]:  # fmt: skip
    """Returns the gradients of the queries, the keys, the values, the bias and the softmax offset."""
    form = _formats(layout)[0]
    cu_seqlens = cu_seqlens_q, padded_q, cu_seqlens_kv, padded_kv
    query, key, value, hidden = operands = _operands((q, k, v), form, mask, window, bottom_right, cu_seqlens)
    context, d_context = (_heads_first(raw(t).view(*q.shape[:-1], -1), form).float() for t in (o, d_o))
    lse = raw(saved[0])
    lse = _heads_first(lse.view(len(q), -1, 1), form) if form == "THD" else lse.view(*query.shape[:3], 1)
    if "PADDING" in mask.name:
        context, d_context, lse = (
            t.masked_fill(hidden.all(3)[..., None], 0) for t in (context, d_context, lse)
        )
    kept = probabilities = operands.scores(scale).sub_(lse).exp_().masked_fill_(hidden, 0)
    d_probabilities = d_context @ value.mT
    if dropout:
        factors = _dropout_factors(kept.shape, dropout, saved[1])
        kept, d_probabilities = kept * factors, d_probabilities * factors
    row_sums = (d_context * context).sum(3, keepdim=True)
    d_scores = d_probabilities.sub_(row_sums).mul_(probabilities).mul_(scale).type_as(q).float()
    d_key, d_value = d_scores.mT @ query, kept.type_as(q).float().mT @ d_context
    if k.shape[-2] < q.shape[-2]:
        d_key, d_value = (tensor.unflatten(1, (k.shape[-2], -1)).sum(2) for tensor in (d_key, d_value))
    gradients = [_stored(tensor, form, q) for tensor in (d_scores @ key, d_key, d_value)]
    d_offset = None
    if "VANILLA" not in softmax.name:
        d_offset = -((saved[-1] - lse).exp() * row_sums).sum((0, 2), keepdim=True)
    return [*_laid_out(gradients, gradient_layout), None, d_offset]


KERNELS = (get_fused_attn_backend, fused_attn_fwd, fused_attn_bwd)
