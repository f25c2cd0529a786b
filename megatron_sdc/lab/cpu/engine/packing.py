"""The extension's kernels for packed sequences, in the format thd: tokens x heads x features.

With context parallelism, each sequence is cut into 2 * ranks chunks, and rank n holds the n-th from either
end. Those are the two halves of its part. Softmax statistics are heads x tokens, as in cuDNN since 9.6.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.lab.cpu.engine.memory import raw, refuse


def _tokens(spans: list[tuple[int, int]]) -> Tensor:
    """Returns the indices of all tokens in these spans, each of which is a start and a length."""
    return torch.cat([torch.arange(start, start + length) for start, length in spans])


def _spans(cu_seqlens: Tensor) -> list[tuple[int, int]]:
    return [(start, end - start) for start, end in itertools.pairwise(cu_seqlens.tolist())]


def _half(cu_seqlens: Tensor, half: int) -> Tensor:
    return _tokens([(start + half * length // 2, length // 2) for start, length in _spans(cu_seqlens)])


def thd_get_partitioned_indices(cu_seqlens: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """Returns the positions of a rank's tokens in the whole pack."""
    spans = _spans(cu_seqlens)
    if tokens % (2 * ranks) or any(length % (2 * ranks) for _, length in spans):
        raise ValueError(
            f"each sequence must be a multiple of {2 * ranks} tokens long: {cu_seqlens.tolist()}"
        )
    chunks = [(start, length // (2 * ranks)) for start, length in spans]
    own = _tokens([(start + n * size, size) for start, size in chunks for n in (rank, 2 * ranks - 1 - rank)])
    # The kernel lets the last chunk run on into any tokens that follow the last sequence.
    start, size = chunks[-1]
    return torch.cat(
        [own, start + (2 * ranks - rank) * size + torch.arange(tokens // ranks - len(own))]
    ).int()


def _by_rank(cu_seqlens: Tensor, ranks: int, tokens: int) -> Tensor:
    return torch.cat([thd_get_partitioned_indices(cu_seqlens, tokens, ranks, n) for n in range(ranks)]).long()


def thd_sequence_order_to_cp_rank_order(x: Tensor, cu_seqlens: Tensor, ranks: int, tokens: int) -> Tensor:
    return x[_by_rank(cu_seqlens, ranks, tokens)]


def thd_cp_rank_order_to_sequence_order(x: Tensor, cu_seqlens: Tensor, ranks: int, tokens: int) -> Tensor:
    return x.new_zeros(x.shape).index_copy_(0, _by_rank(cu_seqlens, ranks, tokens), x)


def thd_copy_valid_tokens_from_per_split_to_rank_local(
    out: Tensor, x: Tensor, cu_seqlens_padded: Tensor, cu_seqlens: Tensor
) -> None:
    valid = _tokens(list(zip(cu_seqlens_padded[:-1].tolist(), cu_seqlens.diff().tolist(), strict=True)))
    raw(out)[valid] = x[valid]


def _read(x: Tensor, dim: int, tokens: Tensor, size: int) -> Tensor:
    """Returns these tokens, and then zeros up to `size`."""
    out = x.new_zeros(*x.shape[:dim], size, *x.shape[dim + 1 :])
    out.narrow(dim, 0, len(tokens)).copy_(raw(x).index_select(dim, tokens))
    return out


def thd_read_half_tensor(x: Tensor, cu_seqlens: Tensor, half: int) -> Tensor:
    """Returns one half of each sequence. Keys and values may come stacked."""
    return _read(x, x.ndim - 3, _half(cu_seqlens, half), x.shape[-3] // 2)


def thd_read_second_half_lse(lse: Tensor, cu_seqlens: Tensor, is_packed: bool, size: int) -> Tensor:
    refuse("thd_read_second_half_lse", padded_statistics=not is_packed)
    return _read(lse, 1, _half(cu_seqlens, 1), size)


def thd_second_half_lse_correction(
    lse: Tensor, step_lse: Tensor, cu_seqlens: Tensor, is_packed: bool
) -> None:
    refuse("thd_second_half_lse_correction", padded_statistics=not is_packed)
    tokens = _half(cu_seqlens, 1)
    raw(lse)[:, tokens] = lse[:, tokens].logaddexp(raw(step_lse)[:, : len(tokens)])


def thd_out_correction(out: Tensor, step_out: Tensor, *rest: Any) -> None:
    """Adds one step of the ring to the context, weighted by its share of the softmax.

    Engine 2.17 adds all steps at the end. 2.21 adds each at once, and so also gives the log-sum-exp by which
    the context has been weighted so far.
    """
    *earlier, lse, step_lse, cu_seqlens, only_second_half, is_packed = rest
    refuse("thd_out_correction", padded_statistics=not is_packed)
    tokens = _half(cu_seqlens, 1) if only_second_half else _tokens(_spans(cu_seqlens))

    def weighted(context: Tensor, own_lse: Tensor) -> Tensor:
        shares = (own_lse - raw(lse)[:, tokens]).exp().T[..., None]
        # The statistics of padding are not numbers.
        return (context * shares).masked_fill_(context == 0, 0)

    so_far = weighted(out[tokens], raw(earlier[0])[:, tokens]) if earlier else out[tokens]
    step = weighted(raw(step_out)[: len(tokens)], raw(step_lse)[:, : len(tokens)])
    raw(out)[tokens] = (so_far + step).type_as(out)


def thd_grad_correction(gradient: Tensor, step: Tensor, cu_seqlens: Tensor, first: str, second: str) -> None:
    """Does "add", "copy" or "none" to each half of each sequence. `step` lacks a half that gets "none"."""
    refuse("thd_grad_correction", fp8_attention="zero" in (first, second))
    for half, action in enumerate((first, second)):
        if action != "none":
            tokens = _half(cu_seqlens, half)
            new = raw(step)[..., torch.arange(len(tokens)) if "none" in (first, second) else tokens, :, :]
            raw(gradient)[..., tokens, :, :] = new + gradient[..., tokens, :, :] if action == "add" else new


def convert_thd_to_bshd(x: Tensor, cu_seqlens: Tensor, batch: int, longest: int) -> Tensor:
    out = x.new_zeros(batch, longest, *x.shape[1:])
    for row, (start, length) in zip(out, _spans(cu_seqlens), strict=True):
        row[:length] = raw(x)[start : start + length]
    return out


def convert_bshd_to_thd(x: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
    out = x.new_zeros(tokens, *x.shape[2:])
    for row, (start, length) in zip(raw(x), _spans(cu_seqlens), strict=True):
        out[start : start + length] = row[:length]
    return out


KERNELS = (
    *(thd_get_partitioned_indices, thd_sequence_order_to_cp_rank_order, thd_cp_rank_order_to_sequence_order),
    *(thd_copy_valid_tokens_from_per_split_to_rank_local, thd_read_half_tensor, thd_read_second_half_lse),
    *(thd_second_half_lse_correction, thd_out_correction, thd_grad_correction),
    *(convert_thd_to_bshd, convert_bshd_to_thd),
)
