"""The extension's softmax, which the engine's unfused attention calls."""

from torch import Tensor


def scaled_masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Puts -10000 where the mask is set, as the kernel does, and gives zeros for a row that is all masked."""
    mask = mask.bool()
    probabilities = (scores.float() * scale).masked_fill(mask, -10000.0).softmax(-1)
    return (probabilities * ~mask.all(-1, keepdim=True)).to(scores.dtype)


def scaled_masked_softmax_backward(gradient: Tensor, probabilities: Tensor, scale: float) -> Tensor:
    weighted = gradient.float() * probabilities.float()
    return (scale * (weighted - probabilities.float() * weighted.sum(-1, keepdim=True))).to(gradient.dtype)


def get_fused_attn_backend(*args: object) -> tuple[int, str]:
    return -1, "CPU mode has no fused attention"


KERNELS = (scaled_masked_softmax_forward, scaled_masked_softmax_backward, get_fused_attn_backend)
