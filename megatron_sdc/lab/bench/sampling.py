"""Which steps the benchmark times, in which order, and what it estimates from them for a long run."""

import itertools
import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LEAST_SAMPLES = 3
# Long runs keep at least this much of each kind's natural share, whatever falls on untimed steps.
_LEAST_SHARE = 0.25


def orders[T](arms: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yields shuffled orders, the same on all ranks. Each is followed by its reverse, to cancel a drift."""
    shuffler = random.Random(0)
    while True:
        order = shuffler.sample(arms, len(arms))
        yield order
        yield order[::-1]


class StepNumbers:
    """Numbers an arm's steps. It counts up as training does, but skips ahead to a kind that lacks samples.

    A step's kind is the longest interval that divides its number.
    """

    def __init__(self, intervals: Iterable[int]) -> None:
        self.intervals = sorted({1, *filter(None, intervals)})
        self.latest = 0
        self.due: Counter[int] = Counter()
        """For each interval, the number of steps so far on which its checks had to run."""
        self.start_sampling()

    def start_sampling(self) -> None:
        self._rounds: dict[int, set[int]] = defaultdict(set)

    def is_sampled(self) -> bool:
        return all(len(self._rounds[kind]) >= LEAST_SAMPLES for kind in self.intervals)

    def following(self) -> int:
        return self._go_to(self.latest + 1)

    def busiest(self) -> int:
        """Goes to the next step on which every check is due."""
        return self._go_to(next(self._multiples(math.lcm(*self.intervals))))

    def sample(self, round_: int) -> int:
        """Goes to the next step that this round should time, and returns its number."""

        def is_lacking(kind: int) -> bool:
            seen = self._rounds[kind]
            return round_ not in seen and len(seen) < max(LEAST_SAMPLES, int(_LEAST_SHARE * round_ / kind))

        step = self.latest + 1
        lacking = [kind for kind in self.intervals if is_lacking(kind)]
        if lacking and self._kind(step) not in lacking:
            kind = min(lacking, key=lambda kind: len(self._rounds[kind]))
            step = next(step for step in self._multiples(kind) if self._kind(step) == kind)
        self._rounds[self._kind(step)].add(round_)
        return self._go_to(step)

    def _kind(self, step: int) -> int:
        return max(interval for interval in self.intervals if step % interval == 0)

    def _multiples(self, interval: int) -> Iterator[int]:
        return itertools.count((self.latest // interval + 1) * interval, interval)

    def _go_to(self, step: int) -> int:
        # Every check runs on the first step.
        self.due.update(interval for interval in self.intervals if step % interval == 0 or not self.latest)
        self.latest = step
        return step


class Sample(NamedTuple):
    round: int
    step: int
    extra: float
    """The seconds by which the step took longer than `plain`."""
    plain: float


@dataclass(frozen=True)
class Estimate:
    """The share that an arm adds to a long run, with its 95% confidence interval."""

    share: float
    margin: float
    """Half the width of the confidence interval."""
    by_interval: dict[int, float]
    """A step adds each value if its number is a multiple of the key. `share` is the sum of value / key."""


def student_quantile(freedom: int) -> float:
    """Returns the 97.5% point of Student's t, within 1% from two degrees of freedom on.

    Neither the standard library nor NumPy has this quantile, so it comes from its series in 1 / freedom.
    """
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))


def estimate(samples: Sequence[Sample], intervals: Sequence[int] = (1,)) -> Estimate:
    """Fits each interval's cost by least squares, so the result does not depend on how often it was sampled.

    The margin is the jackknife's, over whole rounds: the steps of a round share their plain steps.
    Each kind of step must occur in two rounds or more.
    """
    _, rounds = np.unique([sample.round for sample in samples], return_inverse=True)
    count = int(rounds.max()) + 1
    due = np.array([[sample.step % interval == 0 for interval in intervals] for sample in samples], float)
    extra, plain = np.array([(sample.extra, sample.plain) for sample in samples]).T

    def sums(values: np.ndarray) -> np.ndarray:
        """Returns the sum over all rounds, followed by the sums that each leave out one round."""
        by_round = np.zeros((count + 1, *values.shape[1:]))
        np.add.at(by_round, rounds + 1, values)
        return np.asarray(by_round.sum(axis=0) - by_round)

    seconds = np.linalg.solve(sums(due[:, :, None] * due[:, None]), sums(due * extra[:, None])[..., None])
    costs = seconds[..., 0] / (sums(plain) / sums(np.ones_like(plain)))[:, None]
    shares = costs @ (1 / np.array(intervals))
    error = np.sqrt((count - 1) * shares[1:].var())
    by_interval = dict(zip(intervals, costs[0].tolist(), strict=True))
    return Estimate(float(shares[0]), student_quantile(count - 1) * float(error), by_interval)
