"""Gets a recording to the peer that will look at it, if possible without making the host wait.

To unpack a parcel, the host must read it, and all ranks must know that theirs arrived whole. That is a wait
and a collective. But peers mostly record the same shapes and the same random state. So once that has been
seen, a rank reads its peer's tensors by its own outline, and the device checks the guess. If any rank's guess
is wrong or its parcel damaged, the step's tally says so, and all of them do it again the careful way.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_sdc.checks.base import Check, Contribution
from megatron_sdc.comm.packing import SEAL_BYTES, pack_with_host_part, unpack
from megatron_sdc.interfaces import Tree

type Opener = Callable[[], Tree]
type Look = Callable[[Opener | None], Tensor]
"""Given the means to unpack what arrived, if anything did: a boolean scalar, true for a finding."""

# After each wrong guess, twice as many must be alike. The first is free: early parcels may be smaller.
_MOST_DOUBLINGS = 10


class PeerTransfer:
    def __init__(self, check: Check, channel: str) -> None:
        self._check, self._channel = check, f"{check.name} {channel}"
        self._alike_in_a_row = self._wrong_guesses = 0

    def share(self, tree: Tree, offset: int, look: Look, *, is_whole: bool = True) -> Contribution:
        """All ranks call it together, also one whose `tree` is not fit to be sent."""
        check, packed = self._check, None
        if is_whole:
            with check.failing_softly():
                packed = pack_with_host_part(tree, check.job.device)
        carefully = functools.partial(self._carefully, packed, offset, look)
        if self._alike_in_a_row < 2 ** min(max(self._wrong_guesses - 1, 0), _MOST_DOUBLINGS):
            return carefully()

        own = packed[0] if packed else None
        received, is_damaged = check.ring.send_recv_once(own, offset, self._channel)
        if packed and own is not None:
            is_alike = _starts_alike(received, *packed)
            is_usable = is_alike & ~is_damaged
            # Bytes that are not what the outline says could send a kernel out of bounds.
            if len(received) >= len(own):
                words = received[: len(own)].view(torch.int64)
                own = torch.where(is_usable, words, own.view(torch.int64), out=words).view(torch.uint8)
            finding = look(functools.partial(unpack, own, packed[1]))
        else:
            # Its team waits for it in the replay's collectives.
            look(lambda: tree)
            finding = is_usable = torch.zeros_like(is_damaged)

        def judge(totals: Tensor) -> bool | Contribution:
            findings, unusable, damaged = totals.tolist()
            if damaged:
                check.ring.note_damage(offset, is_damaged)
            elif unusable:
                self._alike_in_a_row, self._wrong_guesses = 0, self._wrong_guesses + 1
            return carefully() if unusable else bool(findings)

        return Contribution(torch.stack([finding, ~is_usable, is_damaged]), judge)

    def _carefully(self, packed: tuple[Tensor, Tensor] | None, offset: int, look: Look) -> Contribution:
        received = self._check.ring.send_recv(packed[0] if packed else None, offset, self._channel)
        finding = look(None if received is None else functools.partial(unpack, received))
        is_alike = _starts_alike(received, *packed) if packed and received is not None else finding & False

        def judge(totals: Tensor) -> bool:
            findings, unlike = totals.tolist()
            self._alike_in_a_row = 0 if unlike else self._alike_in_a_row + 1
            return bool(findings)

        return Contribution(torch.stack([finding, ~is_alike]), judge)


def _starts_alike(received: Tensor, own: Tensor, host_part: Tensor) -> Tensor:
    if len(received) < len(own):
        return torch.zeros((), dtype=torch.bool, device=own.device)
    return torch.eq(received[SEAL_BYTES : len(host_part)], own[SEAL_BYTES : len(host_part)]).all()
