"""When an FP16 gradient overflow is more than the loss scaler's business."""

from collections.abc import Set

IN_A_ROW = 3


class OverflowWatch:
    """A permanent Inf looks like an overflow, and drives the scale to its floor while steps are skipped."""

    def __init__(self, parties: int) -> None:
        self._parties = parties
        self._step = 0
        self._streak: list[Set[int]] = []

    def is_suspicious(self, step: int, overflowed: Set[int], *, is_static: bool, at_floor: bool) -> bool:
        """Call it on each overflow, with the parties whose own gradients overflowed. True once a step."""
        if step == self._step:
            return False
        earlier = self._streak[1 - IN_A_ROW :] if step == self._step + 1 else []
        self._step, self._streak = step, [*earlier, overflowed]
        always = (
            frozenset(overflowed).intersection(*earlier) if len(self._streak) == IN_A_ROW else frozenset()
        )
        # While a dynamic scale comes down from its start, all parties overflow.
        stands_out = all(len(parties) < self._parties for parties in self._streak)
        if at_floor or (always and (is_static or stands_out)):
            self._streak = []
            return True
        return False
