"""Counts one-off faults for each device, to expose a device that is wrong only now and then.

Each one-off fault that is traced to a rank is a strike against it. A device with several recent strikes, and
far more than the others, is faulty. Strikes that fall all over the job point to software instead.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_sdc.verdict.rates import MOST_CHANCE_OF_STRIKES, chance_of_strikes
from megatron_sdc.verdict.votes import is_majority

# A strike lapses after this many steps, so that rare upsets of a healthy device do not add up in a long run.
RECENT_STEPS = 10_000
# A device is called faulty only with at least this many recent strikes, since one or two can be chance.
_MIN_STRIKES = 3
# It also needs this many times the other devices' mean, since a software fault strikes all of them alike.
_TIMES_THE_OTHERS = 4
# A pass proves little about an intermittent fault. So the suspect window starts earlier than the last pass
# before the first strike, by this many times the mean gap between the device's strikes.
SUSPECT_GAPS = 3

# Strikes are widespread if they have hit more than this many devices, or this many twice each on average.
_FEW_DEVICES = 3
# Those devices must also be on most nodes or on this many, which a few bad nodes cannot explain.
_MANY_NODES = 16
# In a large job, this fraction of the devices may really be bad at one time, on however many nodes.
_MAX_BAD_FRACTION = 0.02


@dataclass(frozen=True)
class Strike:
    """One one-off fault that was traced to a rank."""

    rank: int
    step: int
    last_pass: int
    """The last step on which the work that was wrong had passed its check."""
    tensor: str = ""
    """The first tensor that was wrong, if that is known."""
    is_from_earlier_job: bool = False
    """Whether the strike comes from an earlier job, which may have reached a later step than this one."""
    is_dated: bool = True
    """Whether the strike fell on a step of this training. If not, it makes no step suspect."""


class Strikes:
    """The recent strikes of all ranks. Every rank keeps the same copy.

    A step on which no strike is added and none lapses does no work here, however large the job is.
    """

    def __init__(
        self, devices: int, nodes: Sequence[str] = (), earlier: Sequence[Strike] = (), *, stages: int = 1
    ) -> None:
        """Starts from `earlier`, the ledger's strikes.

        `nodes` names each rank's node (by default, one each). `stages` are those of the pipeline.
        """
        self._device_count = devices
        self._alike = devices // stages if devices > stages else devices
        """The number of devices over which a bug would spread. It may strike one stage alone."""
        self._bug_seen_at: int | None = None
        self._node_of = nodes or [str(rank) for rank in range(devices)]
        self._node_count = len(set(self._node_of))
        self._by_rank: dict[int, list[Strike]] = {}
        self._count_by_node: Counter[str] = Counter()
        self._by_age: list[tuple[int, int]] = []
        """A heap of each strike's step and rank."""
        self._count_by_device: dict[str, int] | None = None
        """A cache, which every change clears."""
        self._new: list[Strike] = []
        for strike in earlier:
            self._insert(strike)

    @property
    def recent(self) -> list[Strike]:
        """All strikes that have not lapsed."""
        return [strike for strikes in self._by_rank.values() for strike in strikes]

    def of(self, rank: int) -> list[Strike]:
        """Returns one rank's recent strikes, in the order in which they were added."""
        return list(self._by_rank.get(rank, ()))

    def add(self, strike: Strike) -> None:
        """Records a strike of this job."""
        self._insert(strike)
        self._new.append(strike)

    def note_bug(self, step: int) -> None:
        """Records that a trial has shown a fault to strike all devices alike."""
        self._bug_seen_at = step

    def forget_old(self, step: int) -> None:
        """Drops the strikes that have lapsed by this step."""
        if self._bug_seen_at is not None and self._bug_seen_at <= step - RECENT_STEPS:
            self._bug_seen_at = None
        while self._by_age and self._by_age[0][0] <= step - RECENT_STEPS:
            oldest, rank = heapq.heappop(self._by_age)
            strikes = self._by_rank[rank]
            strikes.remove(next(strike for strike in strikes if strike.step == oldest))
            if not strikes:
                del self._by_rank[rank]
            node = self._node_of[rank]
            self._count_by_node[node] -= 1
            if not self._count_by_node[node]:
                del self._count_by_node[node]
            self._count_by_device = None

    def take_new(self) -> list[Strike]:
        """Returns the strikes that were added since the last call, for the ledger that later jobs read.

        While the strikes point to software, it returns none: a later job on fewer nodes could not see that,
        and would hold them against its devices.
        """
        new, self._new = self._new, []
        if new and self.point_to_software():
            return []
        return new

    def count_by_device(self, device_of: Callable[[int], str]) -> dict[str, int]:
        """Returns the number of strikes of each device, given the name of each rank's device.

        The same dict is returned until the strikes change, and it is never modified.
        """
        if self._count_by_device is None:
            self._count_by_device = dict(Counter(device_of(strike.rank) for strike in self.recent))
        return self._count_by_device

    def stands_out(self, rank: int) -> bool:
        """Returns whether a rank has so many more strikes than the others that its device is faulty."""
        own = len(self.of(rank))
        if own < _MIN_STRIKES:
            return False
        if chance_of_strikes(own, len(self._by_age), self._alike) > MOST_CHANCE_OF_STRIKES:
            return False
        # Among widespread faults some device gets three by chance, so the mean is taken over the struck
        # devices only. The exception is a set of bad devices, which shows in being struck again and again.
        if self.point_to_software() or (self._are_widespread() and not self._hit_the_same_devices_again()):
            compared_devices = len(self._by_rank)
        else:
            compared_devices = self._device_count
        of_others = len(self._by_age) - own
        return own >= _TIMES_THE_OTHERS * of_others / max(compared_devices - 1, 1)

    def point_to_software(self) -> bool:
        """Returns whether a trial has shown a bug, or the strikes are too widespread for hardware."""
        if self._bug_seen_at is not None:
            return True
        are_too_many = len(self._by_rank) > _MAX_BAD_FRACTION * self._device_count
        return self._are_widespread() and (are_too_many or self._are_on_most_nodes())

    def spread(self) -> str:
        """Returns how many devices and nodes have strikes, as words for a message."""
        return f"{len(self._by_rank)} devices on {len(self._count_by_node)} node(s)"

    def first_suspect_step(self, rank: int) -> int:
        """Returns the first step that a rank's faults may have touched. It needs a strike that has a step."""
        strikes = [strike for strike in self.of(rank) if strike.is_dated]
        steps = [strike.step for strike in strikes]
        mean_gap = (max(steps) - min(steps)) / max(len(strikes) - 1, 1)
        return max(1, min(strike.last_pass for strike in strikes) - round(SUSPECT_GAPS * mean_gap))

    def _insert(self, strike: Strike) -> None:
        self._by_rank.setdefault(strike.rank, []).append(strike)
        self._count_by_node[self._node_of[strike.rank]] += 1
        heapq.heappush(self._by_age, (strike.step, strike.rank))
        self._count_by_device = None

    def _are_widespread(self) -> bool:
        struck = len(self._by_rank)
        are_many = struck > _FEW_DEVICES or (struck == _FEW_DEVICES and len(self._by_age) >= 2 * struck)
        return are_many and (len(self._count_by_node) >= _MANY_NODES or self._are_on_most_nodes())

    def _are_on_most_nodes(self) -> bool:
        return is_majority(len(self._count_by_node), self._node_count)

    def _hit_the_same_devices_again(self) -> bool:
        struck_again = sum(len(strikes) > 1 for strikes in self._by_rank.values())
        return is_majority(struck_again, len(self._by_rank))
