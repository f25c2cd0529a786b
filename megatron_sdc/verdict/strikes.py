"""The count of one-off faults per device, which exposes a device that is wrong only now and then."""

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
    is_earlier: bool = False
    """From an earlier job, which may have got further than this one has."""
    is_dated: bool = True
    """False if it did not fall on a step of this training. It then says nothing about any."""


class Strikes:
    def __init__(self, devices: int, nodes: Sequence[str] = (), earlier: Sequence[Strike] = ()) -> None:
        self._devices = devices
        self._nodes = nodes or [str(rank) for rank in range(devices)]
        self.recent = list(earlier)
        self._new: list[Strike] = []

    def forget_old(self, step: int) -> None:
        self.recent = [strike for strike in self.recent if strike.step > step - RECENT_STEPS]

    def add(self, strike: Strike) -> None:
        self.recent.append(strike)
        self._new.append(strike)

    def take_new(self) -> list[Strike]:
        """For later jobs. Those on fewer nodes could not see that faults wander, so then there are none."""
        new, self._new = self._new, []
        return [] if new and self.wander() else new

    def of(self, rank: int) -> list[Strike]:
        return [strike for strike in self.recent if strike.rank == rank]

    def stands_out(self, rank: int) -> bool:
        own = len(self.of(rank))
        # Among many faults that wander, some device gets three by chance.
        devices = len({strike.rank for strike in self.recent}) if self.wander() else self._devices
        mean_of_others = (len(self.recent) - own) / max(devices - 1, 1)
        return own >= STRIKES_TO_CONVICT and own >= TIMES_THE_OTHERS * mean_of_others

    def wander(self) -> bool:
        """Whether one-off faults are too widespread for hardware."""
        ranks = {strike.rank for strike in self.recent}
        nodes = len({self._nodes[rank] for rank in ranks})
        are_many = len(ranks) > 3 or (len(ranks) == 3 and len(self.recent) >= 6)
        return are_many and (nodes >= _MANY_NODES or 2 * nodes > len(set(self._nodes)))

    def spread(self) -> str:
        ranks = {strike.rank for strike in self.recent}
        return f"{len(ranks)} devices on {len({self._nodes[rank] for rank in ranks})} node(s)"

    def window_start(self, rank: int) -> int:
        """The first step in doubt, for a rank with at least one strike."""
        strikes = [strike for strike in self.of(rank) if strike.is_dated]
        steps = [strike.step for strike in strikes]
        mean_gap = (max(steps) - min(steps)) / max(len(strikes) - 1, 1)
        return max(1, min(strike.last_pass for strike in strikes) - round(GAPS_OF_DOUBT * mean_gap))
