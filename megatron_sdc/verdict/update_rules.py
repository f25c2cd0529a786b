"""The rules by which the `update` check decides that a step stands out from the recent ones.

Standing out only raises suspicion: a replay of the step decides whether it was a fault (spikes.py).
`--sdc-update-rule` chooses between the two rules.
"""

import contextlib
import itertools
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

type Signals = Mapping[str, float]
"""What was measured on one step, by the names below. The names appear in messages and in checkpoints."""

GRADIENT = "gradient norm"
"""The norm of the whole gradient, before clipping."""
LOSS = "loss"
"""The mean loss of the step's microbatches."""
LOGIT = "largest attention logit"
"""A signal that is zero unless Megatron tracks it, with --log-max-attention-logit."""
UPDATE = "update size"
"""The largest RMS of one tensor's update, over all its shards, in units of the learning rate."""
PUBLISHED_UPDATE = "R"
"""The largest RMS of one tensor's `lr * m / (sqrt(v) + 1e-8)`. Only the published rule reads it."""

# A median and a spread need some history. So no step stands out in the first steps of a run.
_ARMED_AFTER = 10
# The history is short, so that it follows signals that drift as training goes on.
_HISTORY_STEPS = 50
# A signal stands out if its logarithm is this many robust standard deviations above the median. That keeps a
# noisy signal from raising false alarms, each of which costs a recompute.
_MIN_DEVIATIONS = 8
# It must also be this many times its median, or a very steady signal would stand out on a harmless change.
_MIN_RISE = {GRADIENT: 3.0, UPDATE: 2.0, LOSS: 1.25, LOGIT: 2.0}
# For normal data, the standard deviation is this many times the median absolute deviation.
_SIGMAS_PER_MEDIAN_DEVIATION = 1.4826
# math.exp overflows a little above this.
_MAX_EXPONENT = 700


class SpikeRule(Protocol):
    """Decides which signals of a step stand out. Every rank has one, and gives it the same signals."""

    def excess(self, signals: Signals) -> dict[str, float]:
        """Returns the signals that stand out, each as a multiple of what is usual. It changes nothing."""

    def learn(self, signals: Signals) -> None:
        """Adds a step to the history. It is called once for each step that was kept."""

    def start_over(self) -> None:
        """Accepts the current level as normal. It is called when steps have stood out for a long time."""

    def state(self) -> dict[str, Any]:
        """Returns the history as JSON, for a checkpoint's record."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Restores the history from a checkpoint's record. Another rule's or a malformed one is ignored."""


class ScaleFreeRule:
    """The default rule, which compares the logarithm of each signal with its recent median.

    Neither the scale of a signal nor the learning rate matters to it. Steps that stand out are left out of
    the history, so that a fault cannot raise the bar for the next one.
    """

    def __init__(self) -> None:
        self._recent: dict[str, list[float]] = {}

    def excess(self, signals: Signals) -> dict[str, float]:
        found = {}
        for name, value in _logarithms(signals).items():
            recent = self._recent.get(name, [])
            if len(recent) < _ARMED_AFTER:
                continue
            usual, min_rise = statistics.median(recent), math.log(_MIN_RISE[name])
            # The limit is never below the first term, which spares a healthy step its computation.
            if value > usual + min_rise and value > _limit(recent, usual, min_rise):
                found[name] = math.exp(min(value - usual, _MAX_EXPONENT))
        return found

    def learn(self, signals: Signals) -> None:
        if not self.excess(signals):
            for name, value in _logarithms(signals).items():
                self._recent[name] = [*self._recent.get(name, []), value][-_HISTORY_STEPS:]

    def start_over(self) -> None:
        self._recent = {}

    def state(self) -> dict[str, Any]:
        return {"recent": dict(self._recent)}

    def load(self, state: Mapping[str, Any]) -> None:
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            self._recent = {name: list(map(float, values)) for name, values in state["recent"].items()}


class PublishedRule:
    """The rule of Altenbernd, Wiesner and Kao (arXiv 2604.00726).

    With R the size of the update, G the gradient norm, and d the change since the last step, a step stands
    out if G is not finite, or if `ALPHA * |dR| * sqrt(max(dG, 0))` exceeds the mean |dR| of the warm-up.
    R holds the learning rate, so the rule loses sensitivity as that decays.
    """

    ALPHA = 0.05
    FIRST_STEP = 10
    """The first step that is scored. The warm-up is Megatron's, but at least the steps before this one."""

    def __init__(self, warm_up_steps: int) -> None:
        self._warm_up_steps = max(warm_up_steps, self.FIRST_STEP - 1)
        # Checkpoints store these keys.
        self._state = dict.fromkeys(("steps", "R", "G", "sum of dR"), 0.0)

    def excess(self, signals: Signals) -> dict[str, float]:
        if not math.isfinite(signals[GRADIENT]):
            return {GRADIENT: math.inf}
        state = self._state
        if state["steps"] + 1 < self.FIRST_STEP:
            return {}
        mean = state["sum of dR"] / (min(state["steps"], self._warm_up_steps) - 1)
        rise = max(signals[GRADIENT] - state["G"], 0)
        score = self.ALPHA * abs(signals[PUBLISHED_UPDATE] - state["R"]) * math.sqrt(rise)
        if score > mean:
            return {"published score": score / mean if mean else math.inf}
        return {}

    def learn(self, signals: Signals) -> None:
        state = self._state
        if 0 < state["steps"] < self._warm_up_steps:
            state["sum of dR"] += abs(signals[PUBLISHED_UPDATE] - state["R"])
        state.update(steps=state["steps"] + 1, R=signals[PUBLISHED_UPDATE], G=signals[GRADIENT])

    def start_over(self) -> None:
        # The next step's gradient norm cannot be a rise from this.
        self._state["G"] = sys.float_info.max

    def state(self) -> dict[str, Any]:
        return {"published": dict(self._state)}

    def load(self, state: Mapping[str, Any]) -> None:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            self._state = {name: float(state["published"][name]) for name in self._state}


def _limit(recent: Sequence[float], usual: float, min_rise: float) -> float:
    """Returns the logarithm above which a signal stands out.

    A drift widens the spread, and early in training that would hide a hundredfold rise. So it is also enough
    to be far above all recent values, and beyond the noise from one step to the next.
    """
    spread = statistics.median(abs(past - usual) for past in recent)
    noise = statistics.median(abs(one - other) for one, other in itertools.pairwise(recent)) / math.sqrt(2)
    deviations = _MIN_DEVIATIONS * _SIGMAS_PER_MEDIAN_DEVIATION
    return min(
        usual + max(min_rise, deviations * spread), max(max(recent) + min_rise, usual + deviations * noise)
    )


def _logarithms(signals: Signals) -> dict[str, float]:
    """Returns the logarithm of each signal that the scale-free rule watches and that has one.

    A logit that is not finite counts as the largest number. Any other such signal is a finding of its own.
    """
    if not math.isfinite(signals.get(LOGIT, 0)):
        signals = {**signals, LOGIT: sys.float_info.max}
    return {
        name: math.log(value) for name, value in signals.items() if name in _MIN_RISE and 0 < value < math.inf
    }
