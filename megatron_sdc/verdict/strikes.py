"""The count of one-off faults per device, which exposes a device that is wrong only now and then."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

RECENT_STEPS = 10_000
STRIKES_TO_CONVICT = 3
TIMES_THE_OTHERS = 4
# A pass proves little about an intermittent fault, so its window reaches back by this many mean gaps.
GAPS_OF_DOUBT = 3
_MANY_NODES = 16


@dataclass(frozen=True)
class Strike:
    rank: int
    step: int
    last_pass: int


class Strikes:
    def __init__(self, devices: int, nodes: Sequence[str] = ()) -> None:
        self._devices = devices
        self._nodes = nodes or [str(rank) for rank in range(devices)]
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
        # Among many faults that wander, some device gets three by chance.
        devices = len({strike.rank for strike in self._recent}) if self.wander() else self._devices
        mean_of_others = (len(self._recent) - own) / max(devices - 1, 1)
        return own >= STRIKES_TO_CONVICT and own >= TIMES_THE_OTHERS * mean_of_others

    def wander(self) -> bool:
        """Whether one-off faults are too widespread for hardware."""
        ranks = {strike.rank for strike in self._recent}
        nodes = len({self._nodes[rank] for rank in ranks})
        are_many = len(ranks) > 3 or (len(ranks) == 3 and len(self._recent) >= 6)
        return are_many and (nodes >= _MANY_NODES or 2 * nodes > len(set(self._nodes)))

    def spread(self) -> str:
        ranks = {strike.rank for strike in self._recent}
        return f"{len(ranks)} devices on {len({self._nodes[rank] for rank in ranks})} node(s)"

    def window_start(self, rank: int) -> int:
        """The first step in doubt, for a rank with at least one strike."""
        strikes = self.of(rank)
        mean_gap = (strikes[-1].step - strikes[0].step) / max(len(strikes) - 1, 1)
        return max(1, min(strike.last_pass for strike in strikes) - round(GAPS_OF_DOUBT * mean_gap))
