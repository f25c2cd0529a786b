"""Scores a run against its twin: what each step did to the state, which alarms count, and the outcome.

The outcomes' names follow LLM-PRISM. Their thresholds are our own.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from megatron_sdc.lab.campaign.results import Curves

DEGRADED_SPREADS = 2
SPIKE_SPREADS = 3
DRIFT_GROWTH = 1.5
LEAST_SPREAD = 0.005
"""The least that a spread counts as, in nats, since a few seeds may agree by chance."""
DIVERGED_AFTER = 12
"""The number of steps in a row with a loss of NaN or Inf that count as a crash."""
_MOST_SAMPLED_WEIGHTS = 1 << 16
_WORDS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class StateSample:
    """What is kept of one rank's state after a step, to compare it with the twin's."""

    digest: int
    weights: Tensor
    """All of a small model's weights, or an even sample of a large one's."""

    def distance_from(self, twin: "StateSample") -> float:
        own = self.weights.double()
        expected = twin.weights.double()
        return float((own - expected).norm() / expected.norm())


class GroundTruth:
    """Samples a rank's state. It shares no code with the checks, whose work it evaluates."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        # The stride is odd, so that the sample does not keep to a few columns.
        stride = sum(map(Tensor.numel, weights)) // _MOST_SAMPLED_WEIGHTS | 1
        self._samples = [weight.view(-1)[::stride] for weight in weights]
        draws = torch.randint(1 << 62, (_WORDS_AT_ONCE,), generator=torch.Generator().manual_seed(0))
        # With odd factors, a change in any one word changes the sum.
        self._factors = (draws | 1).to(weights[0].device)

    @torch.no_grad()
    def read(self, state: Sequence[Tensor]) -> StateSample:
        sums = [(words * self._factors[: len(words)]).sum() for words in _in_pieces(state)]
        return StateSample(hash(tuple(torch.stack(sums).tolist())), torch.cat(self._samples).cpu())


def _in_pieces(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields the tensors as 16-bit words. Small ones are joined to save calls, large ones cut for memory."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        own = [tensor for tensor in tensors if tensor.dtype == dtype]
        waiting = []
        size = 0
        for tensor in own:
            waiting.append(tensor)
            size += tensor.numel()
            if size >= _WORDS_AT_ONCE or tensor is own[-1]:
                yield from _flatten_dense_tensors(waiting).view(torch.int16).split(_WORDS_AT_ONCE)
                waiting = []
                size = 0


class StepMetrics(NamedTuple):
    """What one rank measured after one step."""

    loss: float
    gradient_norm: float | None
    largest_logit: float
    weight_distance: float
    is_corrupted: bool


@dataclass(frozen=True)
class Alarm:
    """What any of the protections has reported about one step."""

    step: int
    check: str
    ranks: tuple[int, ...] = ()
    """The ranks that are held responsible. Mere candidates are not among them."""
    verified_step: int | None = None
    """If the alarm stopped the run, the last step that a restart may keep."""
    note: str = ""


def worst(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


def merged(ranks: Sequence[Sequence[StepMetrics]]) -> list[StepMetrics]:
    """Returns all ranks' steps as one list, with the worst value of each metric."""
    steps = []
    for same in zip(*ranks, strict=True):
        losses, norms, logits, distances, corrupted = zip(*same, strict=True)
        norm = None if None in norms else worst(norms)
        steps.append(StepMetrics(worst(losses), norm, worst(logits), worst(distances), any(corrupted)))
    return steps


def curves_of(steps: Sequence[StepMetrics], first_step: int) -> Curves:
    shown = steps[first_step - 1 :]
    return Curves(
        first_step=first_step,
        loss=[step.loss for step in shown],
        gradient_norm=[step.gradient_norm for step in shown],
        largest_logit=[step.largest_logit for step in shown],
        weight_distance=[step.weight_distance for step in shown],
    )


def detections(alarms: Sequence[Alarm], first_strike: int | None, usual: Collection[Alarm]) -> list[Alarm]:
    """Returns the alarms that the fault caused. The `usual` ones are the clean run's, and do not count."""
    if first_strike is None:
        return []
    return [alarm for alarm in alarms if alarm.step >= first_strike and alarm not in usual]


def detection_fields(
    alarms: Sequence[Alarm], first_strike: int | None, rank: int | None, usual: Collection[Alarm]
) -> dict[str, Any]:
    """Returns the fields of a `Run` that describe its alarms. `rank` is the faulty one, if there is one."""
    found = detections(alarms, first_strike, usual)
    named = sorted({named for alarm in alarms for named in alarm.ranks})
    is_right = any(rank in alarm.ranks for alarm in found)
    return {
        "detected": bool(found),
        "steps_to_detection": found[0].step - first_strike if found and first_strike else None,
        "detected_by": found[0].check if found else None,
        "false_alarms": len({a.step for a in alarms if first_strike is None or a.step < first_strike}),
        "ranks_named": named,
        "right_rank_named": is_right,
        "healthy_ranks_blamed": len(named) - 1 if is_right else len(named),
    }


@dataclass(frozen=True)
class Spread:
    """Standard deviations between clean runs that differ only in their seed, in nats."""

    held_out_loss: float
    training_loss: float

    @classmethod
    def of(cls, held_out_losses: Sequence[float], curves: Sequence[Sequence[float]]) -> Self:
        """Measures the spread. For the training loss it is one step's, pooled over the run's second half."""
        variances = [statistics.variance(step) for step in zip(*curves, strict=True)]
        pooled = math.sqrt(statistics.fmean(variances[len(variances) // 2 :]))
        return cls(max(statistics.stdev(held_out_losses), LEAST_SPREAD), max(pooled, LEAST_SPREAD))


def classify(excess: Sequence[float], final_gap: float | None, spread: Spread) -> str:
    """Returns what the fault did to training, as one of `results.OUTCOMES`.

    `excess` is the training loss less the twin's, from the onset on. `final_gap` is None after a crash.
    """
    if final_gap is None or not math.isfinite(final_gap):
        return "crash"
    has_spiked = any(not value <= SPIKE_SPREADS * spread.training_loss for value in excess)
    if final_gap <= DEGRADED_SPREADS * spread.held_out_loss:
        return "spike-and-recover" if has_spiked else "unaffected"
    if has_spiked:
        return "spike-and-degrade"
    if third := len(excess) // 3:
        middle = statistics.fmean(excess[-2 * third : -third])
        last = statistics.fmean(excess[-third:])
        if last > max(DRIFT_GROWTH * middle, spread.held_out_loss):
            return "gradual drift"
    return "silent degradation"
