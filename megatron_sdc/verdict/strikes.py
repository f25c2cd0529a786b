"""The count of one-off faults per device, which exposes a device that is wrong only now and then."""

from collections import deque
from dataclasses import dataclass

RECENT_STEPS = 10_000
STRIKES_TO_CONVICT = 3
TIMES_THE_OTHERS = 4
# A pass proves little about an intermittent fault, so its window reaches back by this many mean gaps.
GAPS_OF_DOUBT = 3


@dataclass(frozen=True)
class Strike:
    rank: int
    step: int
    last_pass: int


class Strikes:
    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._recent: deque[Strike] = deque()

    def forget_old(self, step: int) -> None:
        while self._recent and self._recent[0].step <= step - RECENT_STEPS:
            self._recent.popleft()

    def add(self, strike: Strike) -> None:
        self._recent.append(strike)

    def of(self, rank: int) -> list[Strike]:
        return [strike for strike in self._recent if strike.rank == rank]

    def stands_out(self, rank: int) -> bool:
        own = len(self.of(rank))
        mean_of_others = (len(self._recent) - own) / max(self._devices - 1, 1)
        return own >= STRIKES_TO_CONVICT and own >= TIMES_THE_OTHERS * mean_of_others

    def window_start(self, rank: int) -> int:
        """The first step in doubt, for a rank with at least one strike."""
        strikes = self.of(rank)
        mean_gap = (strikes[-1].step - strikes[0].step) / max(len(strikes) - 1, 1)
        return max(1, min(strike.last_pass for strike in strikes) - round(GAPS_OF_DOUBT * mean_gap))
