"""The extension's rotary position embedding. It computes in FP32."""

import itertools

import torch
from torch import Tensor

from megatron_sdc.lab.cpu.engine.attention import Member
from megatron_sdc.lab.cpu.engine.memory import raw, refuse


def _positions(length: int, ranks: int, rank: int) -> Tensor:
    """Returns where a rank's `length` tokens are in their sequence, of which it holds two chunks."""
    places = torch.arange(length)
    return places + length // 2 * torch.where(places < length // 2, rank, 2 * (ranks - 1) - rank)


def _angles(
    x: Tensor, freqs: Tensor, form: Member, cu_seqlens: Tensor | None, ranks: int, rank: int
) -> Tensor:
    """Returns each token's angles, in a shape that broadcasts over `x`."""
    if cu_seqlens is None:
        is_batch_first = form.name == "NVTE_BSHD"
        angles = raw(freqs)[_positions(x.shape[is_batch_first], ranks, rank)]
        return angles[:, 0] if is_batch_first else angles
    # Any tokens after the last sequence count as one more.
    bounds = [*(cu_seqlens // ranks).tolist(), len(x)]
    positions = torch.cat([_positions(end - start, ranks, rank) for start, end in itertools.pairwise(bounds)])
    return raw(freqs)[positions.clamp_max(len(freqs) - 1), 0]


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim)
    return torch.stack([-second, first], dim).flatten(-2)


def fused_rope_forward(
    x: Tensor, freqs: Tensor, start_positions: Tensor | None, form: Member, interleaved: bool,
    cu_seqlens: Tensor | None, ranks: int, rank: int,
) -> Tensor:  # fmt: skip
    refuse("fused_rope_forward", start_positions=start_positions)
    angles = _angles(x, freqs, form, cu_seqlens, ranks, rank)
    out = x.clone(memory_format=torch.contiguous_format)
    part = out[..., : angles.shape[-1]]
    part.copy_(part * angles.cos() + _quarter_turn(part, interleaved) * angles.sin())
    return out


def fused_rope_backward(
    gradient: Tensor, freqs: Tensor, start_positions: Tensor | None, form: Member, interleaved: bool,
    cu_seqlens: Tensor | None, ranks: int, rank: int,
) -> Tensor:  # fmt: skip
    refuse("fused_rope_backward", start_positions=start_positions)
    angles = _angles(gradient, freqs, form, cu_seqlens, ranks, rank)
    out = gradient.clone(memory_format=torch.contiguous_format)
    part = out[..., : angles.shape[-1]]
    part.copy_(part * angles.cos() - _quarter_turn(part * angles.sin(), interleaved))
    return out


KERNELS = (fused_rope_forward, fused_rope_backward)
