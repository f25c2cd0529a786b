"""What a fault did to training. The names follow LLM-PRISM; the thresholds are our own."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

SEEDS_FOR_THE_SPREAD = 4
DEGRADED_SPREADS = 2
SPIKE_SPREADS = 3
DRIFT_GROWTH = 1.5
# In nats. A few seeds may agree by chance.
LEAST_SPREAD = 0.005
DIVERGED_AFTER = 12
"""This many steps in a row with a loss of NaN or Inf are a crash."""


@dataclass(frozen=True)
class Spread:
    """Standard deviations between clean runs that differ only in their seed, in nats."""

    held_out_loss: float
    training_loss: float

    @classmethod
    def of(cls, held_out_losses: Sequence[float], curves: Sequence[Sequence[float]]) -> Self:
        """The training loss's is that of one step, pooled over the second half of training."""
        variances = [statistics.variance(step) for step in zip(*curves, strict=True)]
        pooled = math.sqrt(statistics.fmean(variances[len(variances) // 2 :]))
        return cls(max(statistics.stdev(held_out_losses), LEAST_SPREAD), max(pooled, LEAST_SPREAD))


def classify(excess: Sequence[float], final_gap: float | None, spread: Spread) -> str:
    """`excess` is the training loss less the twin's, from the onset. `final_gap` is None after a crash."""
    if final_gap is None or not math.isfinite(final_gap):
        return "crash"
    has_spiked = any(not value <= SPIKE_SPREADS * spread.training_loss for value in excess)
    if final_gap <= DEGRADED_SPREADS * spread.held_out_loss:
        return "spike-and-recover" if has_spiked else "unaffected"
    if has_spiked:
        return "spike-and-degrade"
    if third := len(excess) // 3:
        middle, last = statistics.fmean(excess[-2 * third : -third]), statistics.fmean(excess[-third:])
        if last > max(DRIFT_GROWTH * middle, spread.held_out_loss):
            return "gradual drift"
    return "silent degradation"
