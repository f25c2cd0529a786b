"""The GPU kernels that Megatron's Mamba, gated delta net and sparse attention import, written in torch.

They stand in for those of mamba_ssm, fla and fast_hadamard_transform in training, on sequences that are not
packed. The scans work on all pairs of positions at once, in FP32, which suits only short sequences.
"""

import importlib
import sys
from typing import Any

import torch
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.nn import functional

from megatron_sdc.errors import SDCError

_DELTA_NET = "megatron.core.ssm.gated_delta_net"


def _require_unpacked(boundaries: Tensor | None) -> None:
    if boundaries is not None:
        raise SDCError("--cpu has no kernels for packed sequences in Mamba or a gated delta net")


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns the SiLU of each channel's causal convolution. `x` is batch x sequence x channels."""
    width = weight.shape[-1]
    windows = functional.pad(x.float(), (0, 0, width - 1, 0)).unfold(1, width, 1)
    return functional.silu((windows * weight).sum(-1) + (0 if bias is None else bias)).to(x.dtype)


def _decays(logarithms: Tensor) -> Tensor:
    """Returns how much of each earlier position's state is left at each position, as a lower triangle."""
    sums = logarithms.cumsum(-1)
    return (sums.unsqueeze(-1) - sums.unsqueeze(-2)).tril().exp().tril()


def split_conv1d_scan(
    projected: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor,
    dt_bias: Tensor,
    rates: Tensor,
    *,
    D: Tensor,
    headdim: int | None,
    ngroups: int,
    seq_idx: Tensor | None = None,
    **tuning: Any,
) -> Tensor:
    """Returns Mamba-2's gated scan of its input projection, as batch x sequence x channels."""
    _require_unpacked(seq_idx)
    heads = len(rates)
    inner = heads * (headdim or D.shape[-1])
    gate, mixed, steps = projected.split([inner, len(conv_weight), heads], -1)
    states = (len(conv_weight) - inner) // 2
    x, writes, reads = _convolved(mixed, conv_weight, conv_bias).float().split([inner, states, states], -1)
    x = x.unflatten(-1, (heads, -1)).transpose(1, 2)
    writes, reads = (t.unflatten(-1, (ngroups, -1)).transpose(1, 2) for t in (writes, reads))
    steps = functional.softplus(steps.float() + dt_bias).transpose(1, 2)
    scores = (reads @ writes.mT).repeat_interleave(heads // ngroups, 1) * _decays(steps * rates[:, None])
    y = scores @ (x * steps.unsqueeze(-1)) + x * D.view(heads, 1, -1)
    return (y.transpose(1, 2).flatten(2) * functional.silu(gate.float())).to(projected.dtype)


class GroupedRMSNorm(nn.Module):
    """The norm after Mamba's scan. Megatron derives its own from mamba_ssm's, so without that it has none."""

    tp_group: Any

    def __init__(self, features: int, *, eps: float, group_size: int, dtype: torch.dtype, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features, dtype=dtype))
        self.eps = eps
        self.group_size = group_size

    def forward(self, x: Tensor) -> Tensor:
        groups = x.float().unflatten(-1, (-1, self.group_size))
        normed = functional.rms_norm(groups, [self.group_size], eps=self.eps)
        return (normed.flatten(-2) * self.weight).to(x.dtype)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        weights = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(weights, prefix, {"weight": 0}, sharded_offsets, **groups)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    _require_unpacked(cu_seqlens)
    return _convolved(x, weight, bias), None


def l2norm(x: Tensor, eps: float = 1e-6, **_: Any) -> Tensor:
    return (x.float() * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Returns the rule's output from an empty state, as batch x sequence x heads x features."""
    _require_unpacked(cu_seqlens)
    queries, keys, values, gates, rates = (t.float().transpose(1, 2) for t in (q, k, v, g, beta[..., None]))
    decays = _decays(gates)
    # Each position writes its value less what the earlier writes already give for its key.
    overlaps = (rates * (keys @ keys.mT) * decays).tril(-1)
    writes = torch.linalg.solve_triangular(overlaps, rates * values, upper=False, unitriangular=True)
    output = (queries @ keys.mT * decays) @ writes * q.shape[-1] ** -0.5
    return output.transpose(1, 2).contiguous().to(q.dtype), None


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (x.float() @ matrix[: x.shape[-1], : x.shape[-1]] * scale).to(x.dtype)


def enable() -> None:
    dsa.hadamard_transform = hadamard_transform
    vars(importlib.import_module("megatron.core.ssm.mamba_mixer")).update(
        HAVE_MAMBA_SSM=True,
        mamba_split_conv1d_scan_combined=split_conv1d_scan,
        ExtendedRMSNorm=GroupedRMSNorm,
    )
    importlib.import_module(_DELTA_NET)
    kernels = {"causal_conv1d": causal_conv1d, "l2norm": l2norm, "chunk_gated_delta_rule": gated_delta_rule}
    # Each of these modules binds the names when it is imported.
    for name in sys.modules.keys() & {_DELTA_NET, f"{_DELTA_NET}.common", f"{_DELTA_NET}.gdn"}:
        vars(sys.modules[name]).update(kernels, HAVE_FLA=True)
