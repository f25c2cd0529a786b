"""The statistics that tell a faulty device from a bug that strikes all devices at random.

Under such a bug, each wrong result is as likely to come from one device as from any other that runs the same
work. A device is convicted only if that would very seldom give it so large a share.
"""

import math
from collections.abc import Set
from dataclasses import dataclass

from megatron_sdc.verdict.votes import Vote

MOST_CHANCE_IN_A_TRIAL = 1e-4
"""The most that one trial's chance of convicting a healthy device can be, however long it goes on."""
MOST_CHANCE_OF_STRIKES = 1e-3
"""Strikes convict only if chance would give any device so many of them as seldom as this."""
# The test takes a faulty device to give this share of the wrong results. With less, it only takes longer.
_SHARE_IF_FAULTY = 0.95
# The device is cleared once the results are this many times as likely under a bug.
_ODDS_TO_CLEAR = 100


def chance_of_strikes(own: int, total: int, devices: int) -> float:
    """Returns a bound on the chance that any of the devices gets `own` of `total` strikes at random."""
    if devices < 2:
        return 1.0
    share = 1 / devices

    def chance_of(count: int) -> float:
        ways = math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)
        return math.exp(ways + count * math.log(share) + (total - count) * math.log1p(-share))

    return min(devices * sum(map(chance_of, range(own, total + 1))), 1.0)


@dataclass
class RateTest:
    """Wald's sequential test of whether one device is wrong more often than its peers on the same work."""

    device: int
    own_runs: int = 0
    own_wrong: int = 0
    peer_runs: int = 0
    peer_wrong: int = 0
    _log_odds: float = 0.0

    def add(self, vote: Vote, suspects: Set[int]) -> None:
        """Counts a round of replays. Other `suspects` are no control, and nor is work that it did not run."""
        marked = [*((run, False) for run in vote.right), *((run, True) for run in vote.wrong)]
        origins = {run.origin for run, _ in marked if run.device == self.device}
        for origin in origins:
            runs = [(run.device, is_wrong) for run, is_wrong in marked if run.origin == origin]
            own = [is_wrong for device, is_wrong in runs if device == self.device]
            peers = [is_wrong for device, is_wrong in runs if device not in suspects]
            if peers:
                self.add_counts(len(own), sum(own), len(peers), sum(peers))

    def add_counts(self, own_runs: int, own_wrong: int, peer_runs: int, peer_wrong: int) -> None:
        """Counts runs of one piece of work."""
        share = own_runs / (own_runs + peer_runs)
        self._log_odds += own_wrong * math.log(_SHARE_IF_FAULTY / share)
        self._log_odds += peer_wrong * math.log((1 - _SHARE_IF_FAULTY) / (1 - share))
        self.own_runs += own_runs
        self.own_wrong += own_wrong
        self.peer_runs += peer_runs
        self.peer_wrong += peer_wrong

    @property
    def convicts(self) -> bool:
        return self._log_odds >= -math.log(MOST_CHANCE_IN_A_TRIAL)

    @property
    def clears(self) -> bool:
        return self._log_odds <= -math.log(_ODDS_TO_CLEAR)

    def __str__(self) -> str:
        return (
            f"Redoing the same work, it was wrong in {self.own_wrong} of {self.own_runs} runs, "
            f"and its peers in {self.peer_wrong} of {self.peer_runs}."
        )
