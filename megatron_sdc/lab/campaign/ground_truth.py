"""The ground truth: whether a rank's state is its twin's, and how far its weights are off."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

_MOST_SAMPLED_WEIGHTS = 1 << 16
_WORDS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Reading:
    digest: int
    weights: Tensor
    """All of a small model's, and an even sample of a large one's."""

    def distance_from(self, twin: "Reading") -> float:
        own, expected = self.weights.double(), twin.weights.double()
        return float((own - expected).norm() / expected.norm())


class GroundTruth:
    """It shares no code with the checks, whose work it judges."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        # Odd, so that the sample does not keep to a few columns.
        stride = sum(map(Tensor.numel, weights)) // _MOST_SAMPLED_WEIGHTS | 1
        self._samples = [weight.view(-1)[::stride] for weight in weights]
        draws = torch.randint(1 << 62, (_WORDS_AT_ONCE,), generator=torch.Generator().manual_seed(0))
        # With odd factors, a change in any one word changes the sum.
        self._factors = (draws | 1).to(weights[0].device)

    @torch.no_grad()
    def read(self, state: Sequence[Tensor]) -> Reading:
        sums = [(words * self._factors[: len(words)]).sum() for words in _in_pieces(state)]
        return Reading(hash(tuple(torch.stack(sums).tolist())), torch.cat(self._samples).cpu())


def _in_pieces(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """As 16-bit words. Small tensors are joined and large ones cut: few calls, and little memory."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        waiting, size, own = [], 0, [tensor for tensor in tensors if tensor.dtype == dtype]
        for tensor in own:
            waiting.append(tensor)
            size += tensor.numel()
            if size >= _WORDS_AT_ONCE or tensor is own[-1]:
                yield from _flatten_dense_tensors(waiting).view(torch.int16).split(_WORDS_AT_ONCE)
                waiting, size = [], 0
