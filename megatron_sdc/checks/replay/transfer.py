"""Gets a recording to the peer that will replay it, if possible without making the host wait.

To unpack a buffer, the host must read its metadata, and all ranks must know that theirs came whole. That is
a wait and a collective. But peers mostly record the same shapes and the same random state. So once that has
been seen, a rank reads its peer's tensors by its own metadata, and the device checks the guess. If any rank's
guess is wrong or its buffer damaged, the step's all-reduce says so, and all ranks do it again with the wait.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_sdc.checks.base import Check, Contribution
from megatron_sdc.comm.packing import CHECKSUM_BYTES, pack_with_cpu_part, unpack
from megatron_sdc.interfaces import Tree

type Unpack = Callable[[], Tree]
type Compare = Callable[[Unpack | None], Tensor]
"""Gets the function that unpacks what has arrived, if anything has, and returns a flag for a finding."""

# After each wrong guess, twice as many buffers must be alike. The first is free: early ones may be smaller.
_MOST_DOUBLINGS = 10


class PeerTransfer:
    def __init__(self, check: Check, channel: str) -> None:
        self._check = check
        self._channel = f"{check.name} {channel}"
        self._alike_in_a_row = 0
        self._wrong_guesses = 0

    def send_and_compare(
        self, tree: Tree, offset: int, compare: Compare, *, is_whole: bool = True
    ) -> Contribution:
        """Sends `tree` to the peer `offset` ahead, and runs `compare` on that of the peer as far behind.

        All ranks call it together, also one whose tree is not whole. Returns the check's contribution.
        """
        check, packed = self._check, None
        if is_whole:
            with check.failing_softly():
                packed = pack_with_cpu_part(tree, check.model.device)
        with_wait = functools.partial(self._with_wait, packed, offset, compare)
        if self._alike_in_a_row < 2 ** min(max(self._wrong_guesses - 1, 0), _MOST_DOUBLINGS):
            return with_wait()

        received, is_damaged = check.ring.send_recv_once(packed[0] if packed else None, offset, self._channel)
        if packed:
            buffer, host_part = packed
            is_usable = _starts_alike(received, buffer, host_part) & ~is_damaged
            # Bytes that are not what the metadata says could send a kernel out of bounds.
            if len(received) >= len(buffer):
                words = received[: len(buffer)].view(torch.int64)
                buffer = torch.where(is_usable, words, buffer.view(torch.int64), out=words).view(torch.uint8)
            finding = compare(functools.partial(unpack, buffer, host_part))
        else:
            # The rest of its model-parallel group waits for this rank in the replay's collectives.
            compare(lambda: tree)
            finding = is_usable = torch.zeros_like(is_damaged)

        def evaluate(totals: Tensor) -> bool | Contribution:
            findings, unusable, damaged = totals.tolist()
            if damaged:
                check.ring.record_damaged_links(offset, is_damaged)
            elif unusable:
                self._alike_in_a_row = 0
                self._wrong_guesses += 1
            return with_wait() if unusable else bool(findings)

        return Contribution(torch.stack([finding, ~is_usable, is_damaged]), evaluate)

    def _with_wait(self, packed: tuple[Tensor, Tensor] | None, offset: int, compare: Compare) -> Contribution:
        received = self._check.ring.send_recv(packed[0] if packed else None, offset, self._channel)
        finding = compare(None if received is None else functools.partial(unpack, received))
        is_alike = (
            _starts_alike(received, *packed) if packed and received is not None else torch.zeros_like(finding)
        )

        def evaluate(totals: Tensor) -> bool:
            findings, unlike = totals.tolist()
            self._alike_in_a_row = 0 if unlike else self._alike_in_a_row + 1
            return bool(findings)

        return Contribution(torch.stack([finding, ~is_alike]), evaluate)


def _starts_alike(received: Tensor, own: Tensor, host_part: Tensor) -> Tensor:
    if len(received) < len(own):
        return torch.zeros((), dtype=torch.bool, device=own.device)
    return torch.eq(received[CHECKSUM_BYTES : len(host_part)], own[CHECKSUM_BYTES : len(host_part)]).all()
