"""From timed steps to the share that an arm adds to a long run, with its 95% confidence interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_NORMAL_QUANTILE = 1.959964


class Sample(NamedTuple):
    round: int
    step: int
    extra: float
    """Seconds beyond `plain`."""
    plain: float


@dataclass(frozen=True)
class Estimate:
    share: float
    margin: float
    """Half the width of the confidence interval."""
    by_interval: dict[int, float]
    """What a step adds because its number is a multiple of this. `share` counts each once in so many."""


def student_quantile(freedom: int) -> float:
    """The 97.5% point, by its series in 1 / freedom: within 1% from two degrees of freedom on."""
    z = _NORMAL_QUANTILE
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))


def estimate(samples: Sequence[Sample], intervals: Sequence[int] = (1,)) -> Estimate:
    """Least squares gives each interval's cost, so the result does not depend on how often it was sampled.

    The margin is the jackknife's, over whole rounds: the steps of a round share their plain steps.
    Each kind of step must occur in two rounds or more.
    """
    _, rounds = np.unique([sample.round for sample in samples], return_inverse=True)
    count = int(rounds.max()) + 1
    due = np.array([[sample.step % interval == 0 for interval in intervals] for sample in samples], float)
    extra, plain = np.array([(sample.extra, sample.plain) for sample in samples]).T

    def sums(values: np.ndarray) -> np.ndarray:
        """Over all rounds, and then over all but each one."""
        by_round = np.zeros((count + 1, *values.shape[1:]))
        np.add.at(by_round, rounds + 1, values)
        return np.asarray(by_round.sum(axis=0) - by_round)

    seconds = np.linalg.solve(sums(due[:, :, None] * due[:, None]), sums(due * extra[:, None])[..., None])
    costs = seconds[..., 0] / (sums(plain) / sums(np.ones_like(plain)))[:, None]
    shares = costs @ (1 / np.array(intervals))
    error = np.sqrt((count - 1) * shares[1:].var())
    by_interval = dict(zip(intervals, costs[0].tolist(), strict=True))
    return Estimate(float(shares[0]), student_quantile(count - 1) * float(error), by_interval)
