"""The extension's softmax, which the engine's unfused attention calls."""

from torch import Tensor


def scaled_softmax_forward(scores: Tensor, scale: float) -> Tensor:
    return (scores.float() * scale).softmax(-1).type_as(scores)


def scaled_masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Puts -10000 where the mask is set, as the kernel does, and gives zeros for a row that is all masked."""
    mask = mask.bool()
    probabilities = (scores.float() * scale).masked_fill(mask, -10000.0).softmax(-1)
    return (probabilities * ~mask.all(-1, keepdim=True)).type_as(scores)


def scaled_softmax_backward(gradient: Tensor, probabilities: Tensor, scale: float) -> Tensor:
    weighted = gradient.float() * probabilities.float()
    return (scale * (weighted - probabilities.float() * weighted.sum(-1, keepdim=True))).type_as(gradient)


def scaled_masked_softmax_backward(gradient: Tensor, probabilities: Tensor, scale: float) -> Tensor:
    return scaled_softmax_backward(gradient, probabilities, scale)


KERNELS = (
    *(scaled_softmax_forward, scaled_softmax_backward),
    *(scaled_masked_softmax_forward, scaled_masked_softmax_backward),
)
