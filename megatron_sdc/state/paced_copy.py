"""Copies from a GPU to the host that hold up no other read of the GPU for long.

A copy engine serves one direction in order, whatever the stream. Behind a whole snapshot, Megatron's next
`item` would wait with the GPU idle. So a thread queues a small piece only when the one before has arrived.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

PIECE_BYTES = 4 << 20
"""A piece takes 0.2 ms at 20 GB/s, which is long against the few microseconds between two pieces."""
PIECES_IN_A_CALL = 16
"""The thread needs the GIL only between calls into torch, and can be stopped only there."""

# Python joins this thread before it shuts down. A daemon would abort the process if it were inside torch.
_PACER = ThreadPoolExecutor(1, thread_name_prefix="megatron_sdc snapshot")


def pieces_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns flat views of at most `PIECE_BYTES` that cover these contiguous tensors."""
    pieces = []
    for tensor in tensors:
        if tensor.nbytes <= PIECE_BYTES:
            pieces.append(tensor)
        else:
            pieces += tensor.view(-1).split(PIECE_BYTES // tensor.itemsize)
    return pieces


def wait_for_pacer() -> None:
    """Returns once the thread has no copy left. It hurries none."""
    _PACER.submit(lambda: None).result()


class PacedCopier:
    """Makes one copy at a time, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._must_stop = threading.Event()
        self._copy: tuple[list[Tensor], list[Tensor], Future[int]] | None = None
        """The targets and the sources of the copy under way, and how many of them the thread has copied."""

    def start(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Begins to copy pieces as the current stream's work leaves them. It drops an unfinished copy."""
        self._stop()
        self._must_stop.clear()
        self._stream.wait_stream(torch.cuda.current_stream())
        self._copy = targets, sources, _PACER.submit(self._pace, targets, sources)

    def finish(self) -> None:
        """Queues the rest at once, and makes the current stream wait for it. Raises the thread's error.

        The host waits only for the thread's present call.
        """
        targets, sources = self._stop()
        if sources:
            with torch.cuda.stream(self._stream):
                torch._foreach_copy_(targets, sources, non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._stream)

    def _stop(self) -> tuple[list[Tensor], list[Tensor]]:
        """Stops the thread, and returns the targets and the sources that it has left."""
        if self._copy is None:
            return [], []
        (targets, sources, pacing), self._copy = self._copy, None
        self._must_stop.set()
        done = pacing.result()
        return targets[done:], sources[done:]

    def _pace(self, targets: list[Tensor], sources: list[Tensor]) -> int:
        # A new thread is on the first GPU, where it would open a context for every rank of the node.
        torch.cuda.set_device(self._device)
        done = 0
        with torch.cuda.stream(self._stream):
            while done < len(sources) and not self._must_stop.is_set():
                end = done + PIECES_IN_A_CALL
                # Between devices, torch makes these copies one by one, and waits for each without the GIL.
                torch._foreach_copy_(targets[done:end], sources[done:end], non_blocking=False)
                done = end
        return done
