"""Decides when an FP16 gradient overflow should be investigated, and not just left to the loss scaler."""

from collections.abc import Set

# Single overflows are routine in FP16, and an investigation replays the whole step. So it takes this many
# overflows on consecutive steps from the same source.
_OVERFLOWS_IN_A_ROW = 3


class OverflowTracker:
    """Tells a device that keeps producing Inf from ordinary overflows.

    To the loss scaler the two look the same: it would skip every step and drive the scale to its floor.
    `parties` is the number of sources that an overflow can come from: the replicas, or with one its ranks.
    """

    def __init__(self, parties: int) -> None:
        self._source_count = parties
        self._last_step = 0
        self._streak: list[Set[int]] = []
        """The sources that overflowed on each of the latest consecutive steps."""

    def is_suspicious(self, step: int, overflowed: Set[int], *, is_static: bool, at_floor: bool) -> bool:
        """Records an overflow, and returns whether to investigate it. That is true at most once a step.

        Every rank calls it on each overflow, with the sources whose own gradients overflowed. `is_static`
        says that the loss scale is fixed, and `at_floor` that a dynamic one can go no lower.
        """
        if step == self._last_step:
            return False
        if step != self._last_step + 1:
            self._streak = []
        self._last_step = step
        self._streak = [*self._streak, overflowed][-_OVERFLOWS_IN_A_ROW:]

        is_full = len(self._streak) == _OVERFLOWS_IN_A_ROW
        has_repeated = is_full and bool(set(overflowed).intersection(*self._streak))
        # While a dynamic scale comes down from its initial value, all sources overflow.
        spares_others = all(len(sources) < self._source_count for sources in self._streak)
        if at_floor or (has_repeated and (is_static or spares_others)):
            self._streak = []
            return True
        return False
