"""Simulates how often a bug gets a healthy device convicted: `python -m megatron_sdc.lab.bench.convictions`.

The bug strikes one batch now and then, and makes each run of that batch wrong with some chance, on whichever
device it runs. The vote, the trial, the strikes and the policy are the code that a job runs.
"""

import argparse
import functools
import itertools
import random
from collections.abc import Collection

from megatron_sdc.checks.replay.attribution import REPEATS
from megatron_sdc.verdict import trial
from megatron_sdc.verdict.policy import RetryPolicy
from megatron_sdc.verdict.strikes import Strikes
from megatron_sdc.verdict.types import Action, Verdict
from megatron_sdc.verdict.vote_rules import attribute_replays
from megatron_sdc.verdict.votes import ReplayResult, Vote, count_votes

RANKS = (3, 64, 16_384)
RATES = (0.001, 0.03, 0.1, 0.3)
INCIDENTS = 20
"""A job ends after this many incidents, all within the time for which strikes count, or when it stops."""
_PEERS = 3


class Job:
    """A job in which a bug strikes at random ranks, or a device that is `faulty` is wrong at that rate."""

    def __init__(self, ranks: int, rate: float, chance: random.Random, faulty: int | None = None) -> None:
        self._ranks, self._rate, self._chance, self._faulty = ranks, rate, chance, faulty
        self._strikes = Strikes(ranks)
        self._wrong_results = itertools.count(1)

    def convicted(self) -> Collection[int]:
        """Runs the job to its end, and returns the ranks that it has named as `hardware`."""
        for step in range(1, INCIDENTS + 1):
            policy = RetryPolicy(step, self._strikes)
            origin = self._chance.randrange(self._ranks) if self._faulty is None else self._faulty
            action = self._failed_attempt(policy, step, origin)
            while action is Action.RECOMPUTE and self._chance.random() < self._rate:
                action = self._failed_attempt(policy, step, origin)
            if action is Action.STOP:
                return [rank for i in policy.incidents() if i.verdict is Verdict.HARDWARE for rank in i.ranks]
        return []

    def _failed_attempt(self, policy: RetryPolicy, step: int, origin: int) -> Action:
        original = ReplayResult(origin, origin, next(self._wrong_results), is_original=True)
        found = trial.try_suspects(
            attribute_replays("layer_audit", [original, *self._round(origin)]),
            step=step,
            strikes=self._strikes,
            redo=functools.partial(self._vote, origin),
            device_of=lambda rank: rank,
            effort=trial.FOR_AUDITS,
        )
        return policy.decide(found)

    def _vote(self, origin: int) -> Vote:
        return count_votes(self._round(origin))

    def _round(self, struck: int) -> list[ReplayResult]:
        """Returns the replays of the struck rank and its peers, which stand for the whole ring."""
        devices = [(struck + offset) % self._ranks for offset in range(min(self._ranks, 1 + _PEERS))]
        results = []
        for origin, device, _ in itertools.product(devices, devices, range(REPEATS)):
            is_exposed = origin == struck and self._faulty in (None, device)
            is_wrong = is_exposed and self._chance.random() < self._rate
            results.append(ReplayResult(origin, device, next(self._wrong_results) if is_wrong else 0))
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1000, help="for each size and rate (default: 1000)")
    jobs, chance = parser.parse_args().jobs, random.Random(0)
    print(f"Of {jobs} jobs with up to {INCIDENTS} incidents each, those that convict a healthy device")
    print(f"{'chance in a run':>16}" + "".join(f"{f'{ranks} ranks':>14}" for ranks in RANKS))
    for rate in RATES:
        counts = (sum(bool(Job(ranks, rate, chance).convicted()) for _ in range(jobs)) for ranks in RANKS)
        print(f"{rate:16}" + "".join(f"{count:14}" for count in counts), flush=True)


if __name__ == "__main__":
    main()
