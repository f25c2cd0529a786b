"""The devices that are watched after a strike, and the time that following up and watching may still take."""

from dataclasses import dataclass

from megatron_sdc.verdict.strikes import RECENT_STEPS, Strike

WATCH_STEPS = 300
"""A device is watched for this many steps after its latest sign."""
WATCH_SHARE = 0.05
"""On a watch, the audits' budget grows by this share of a step, and the suspect's linear takes as much."""


@dataclass(frozen=True)
class Watched:
    until: int
    tensor: str
    """The first tensor that was wrong, or an empty string."""


class Watch:
    """Every rank keeps the same copy. All wait for the slowest, so any time counts for the whole job."""

    def __init__(self, most_time: float, step: int) -> None:
        """`most_time` is in steps, like all times here. What is spent comes back over `RECENT_STEPS`."""
        self.most_time = most_time
        self.time_left = most_time
        self.ranks: dict[int, Watched] = {}
        self._step = step

    def add(self, strike: Strike) -> None:
        # An earlier job may have got further than this one has.
        until = min(strike.step, self._step) + WATCH_STEPS
        if self.time_left > 0 and until >= self._step:
            earlier = self.ranks.get(strike.rank, Watched(0, ""))
            self.ranks[strike.rank] = Watched(max(until, earlier.until), strike.tensor or earlier.tensor)

    def spend(self, time: float) -> None:
        self.time_left = max(self.time_left - time, 0)

    def begin_step(self, step: int) -> None:
        """Releases the devices whose watch is over, or all if there is no time left for a step of it."""
        regained = max(step - self._step, 0) * self.most_time / RECENT_STEPS
        self.time_left, self._step = min(self.time_left + regained, self.most_time), step
        has_time = self.time_left >= 2 * WATCH_SHARE
        self.ranks = {rank: own for rank, own in self.ranks.items() if has_time and own.until >= step}
