"""Decides when an FP16 gradient overflow should be investigated, and not just left to the loss scaler."""

from collections.abc import Set

# Single overflows are routine in FP16, and an investigation replays the whole step. So it takes this many
# overflows from the same source, within so many steps.
_OVERFLOWS = 3
_RECENT_STEPS = 100


class OverflowTracker:
    """Tells a device that keeps producing Inf from ordinary overflows.

    To the loss scaler the two look the same: it would skip the steps and drive the scale to its floor.
    `parties` is the number of sources that an overflow can come from: the replicas, or with one its ranks.
    """

    def __init__(self, parties: int) -> None:
        self._source_count = parties
        self._last_step = 0
        self._recent: dict[int, Set[int]] = {}
        """The sources that overflowed on each recent step, since the last investigation."""

    def is_suspicious(
        self, step: int, overflowed: Set[int], *, is_static: bool, at_floor: bool, can_retry: bool
    ) -> bool:
        """Records an overflow, and returns whether to investigate it. That is true at most once a step.

        Every rank calls it on each overflow, with the sources whose own gradients overflowed. `is_static`
        says that the loss scale is fixed, and `at_floor` that a dynamic one can go no lower.
        """
        if step == self._last_step:
            return False
        self._last_step = step
        # Where no recompute can clear a healthy job, they must come in a row.
        start = step - (_RECENT_STEPS if can_retry else _OVERFLOWS)
        self._recent = {at: sources for at, sources in self._recent.items() if at > start}
        # While a dynamic scale comes down from its initial value, all sources overflow.
        if is_static or len(overflowed) < self._source_count:
            self._recent[step] = overflowed
        counts = (sum(source in sources for sources in self._recent.values()) for source in overflowed)
        if at_floor or max(counts, default=0) >= _OVERFLOWS:
            self._recent = {}
            return True
        return False
