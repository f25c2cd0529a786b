"""Which arm steps when, and which step numbers it is given."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

LEAST_SAMPLES = 3
# Long runs keep at least this much of each kind's natural share, whatever falls on untimed steps.
_LEAST_SHARE = 0.25


def orders[T](arms: Sequence[T]) -> Iterator[Sequence[T]]:
    """A shuffled order and then its mirror image, which cancels a steady drift. The same on all ranks."""
    shuffler = random.Random(0)
    while True:
        order = shuffler.sample(arms, len(arms))
        yield order
        yield order[::-1]


class Steps:
    """An arm's step numbers. They count up as in training, but skip ahead to a kind that lacks samples.

    A step's kind is the longest interval that divides its number.
    """

    def __init__(self, intervals: Iterable[int]) -> None:
        self.intervals = sorted({1, *filter(None, intervals)})
        self.latest = 0
        self.due: Counter[int] = Counter()
        """For each interval, on how many steps so far its checks had to run."""
        self.start_sampling()

    def start_sampling(self) -> None:
        self._rounds: dict[int, set[int]] = defaultdict(set)

    def is_sampled(self) -> bool:
        return all(len(self._rounds[kind]) >= LEAST_SAMPLES for kind in self.intervals)

    def following(self) -> int:
        return self._go_to(self.latest + 1)

    def busiest(self) -> int:
        """The next step on which every check is due."""
        return self._go_to(next(self._multiples(math.lcm(*self.intervals))))

    def sample(self, round_: int) -> int:
        def is_lacking(kind: int) -> bool:
            seen = self._rounds[kind]
            return round_ not in seen and len(seen) < max(LEAST_SAMPLES, int(_LEAST_SHARE * round_ / kind))

        step = self.latest + 1
        if (lacking := list(filter(is_lacking, self.intervals))) and self._kind(step) not in lacking:
            kind = min(lacking, key=lambda kind: len(self._rounds[kind]))
            step = next(step for step in self._multiples(kind) if self._kind(step) == kind)
        self._rounds[self._kind(step)].add(round_)
        return self._go_to(step)

    def _kind(self, step: int) -> int:
        return max(interval for interval in self.intervals if step % interval == 0)

    def _multiples(self, interval: int) -> Iterator[int]:
        return itertools.count((self.latest // interval + 1) * interval, interval)

    def _go_to(self, step: int) -> int:
        self.due.update(interval for interval in self.intervals if step % interval == 0 or not self.latest)
        self.latest = step
        return step
