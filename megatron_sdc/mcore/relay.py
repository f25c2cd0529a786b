"""Passes one microbatch through a pipeline, for an audit that cannot see the real pass's transfers."""

import torch
from torch import Tensor

from megatron_sdc.comm.group import Group


class Relay:
    """The transfers of one forward and one backward pass. Each is a broadcast to all stages, in one order.

    So all stages learn at once that one has failed, and none is left waiting. A `position` counts the model
    chunks of all stages in the order of the forward pass.
    """

    def __init__(self, stages: Group, chunks: int) -> None:
        self._stages = stages
        last = chunks * len(stages) - 1
        self._waiting = [
            *((position, True) for position in range(last)),
            *((position, False) for position in range(last, 0, -1)),
        ]
        """The sender's position and the direction of each transfer that is still to come."""

    def receive(self, chunk: int, *, is_forward: bool) -> Tensor | None:
        """Returns the chunk's input or output gradient, or None at the end at which that pass begins."""
        return self._transfer((self._position(chunk) + (-1 if is_forward else 1), is_forward), None)

    def send(self, chunk: int, tensor: Tensor | None, *, is_forward: bool) -> None:
        self._transfer((self._position(chunk), is_forward), tensor)

    def close(self) -> None:
        """Takes part in the remaining transfers, and ends them at the first that this stage owes."""
        while self._waiting:
            self._next(None)

    def _position(self, chunk: int) -> int:
        return chunk * len(self._stages) + self._stages.position

    def _transfer(self, wanted: tuple[int, bool], tensor: Tensor | None) -> Tensor | None:
        received = None
        while wanted in self._waiting:
            if (received := self._next(tensor if self._waiting[0] == wanted else None)) is None:
                raise RuntimeError("the replay of another pipeline stage has failed")
        return received

    def _next(self, tensor: Tensor | None) -> Tensor | None:
        stages = self._stages
        sender = stages.ranks[self._waiting.pop(0)[0] % len(stages)]
        own = None if tensor is None else [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")]
        if (form := stages.gather(own)[sender]) is None:
            self._waiting.clear()
            return None
        if tensor is None:
            tensor = torch.empty(form[0], dtype=getattr(torch, form[1]), device=stages.device)
        tensor = tensor.detach().contiguous()
        stages.broadcast_tensor(sender, tensor)
        return tensor
