"""Whether a step stands out from the recent ones. That only raises suspicion: a replay decides."""

import contextlib
import math
import statistics
import sys
from collections.abc import Mapping
from typing import Any, Protocol

type Signals = Mapping[str, float]

GRADIENT, LOSS, LOGIT = "gradient norm", "loss", "largest attention logit"
UPDATE = "update size"
"""The largest RMS of a tensor's update, in units of the learning rate."""
PUBLISHED_UPDATE = "R"

ARMED_AFTER = 10
_WINDOW = 50
_DEVIATIONS = 8
_LEAST_RISE = {GRADIENT: 3.0, UPDATE: 2.0, LOSS: 1.25, LOGIT: 2.0}
_SIGMAS_PER_MEDIAN_DEVIATION = 1.4826


class Rule(Protocol):
    def excess(self, signals: Signals) -> dict[str, float]:
        """The signals that stand out, each as a multiple of what is usual."""

    def learn(self, signals: Signals) -> None:
        """From a step that was kept."""

    def start_over(self) -> None:
        """What stood out has lasted so long that it is the new normal."""

    def state(self) -> dict[str, Any]: ...

    def load(self, state: Mapping[str, Any]) -> None:
        """Ignores a state that is not its own."""


class ScaleFreeRule:
    """Compares the logarithm of each signal with its recent median, so no scale or learning rate matters."""

    def __init__(self) -> None:
        self._recent: dict[str, list[float]] = {}

    def excess(self, signals: Signals) -> dict[str, float]:
        found = {}
        for name, value in _logarithms(signals).items():
            if len(recent := self._recent.get(name, [])) >= ARMED_AFTER:
                usual = statistics.median(recent)
                spread = _SIGMAS_PER_MEDIAN_DEVIATION * statistics.median(abs(v - usual) for v in recent)
                if value - usual > max(math.log(_LEAST_RISE[name]), _DEVIATIONS * spread):
                    found[name] = math.exp(min(value - usual, 700))
        return found

    def learn(self, signals: Signals) -> None:
        if not self.excess(signals):
            for name, value in _logarithms(signals).items():
                self._recent[name] = [*self._recent.get(name, []), value][-_WINDOW:]

    def start_over(self) -> None:
        self._recent = {}

    def state(self) -> dict[str, Any]:
        return {"recent": dict(self._recent)}

    def load(self, state: Mapping[str, Any]) -> None:
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            self._recent = {name: list(map(float, values)) for name, values in state["recent"].items()}


class PublishedRule:
    """Altenbernd, Wiesner and Kao (arXiv 2604.00726): alarm if alpha * dR * sqrt(dG) > mean warm-up dR."""

    ALPHA = 0.05
    FIRST_STEP = 10

    def __init__(self, warm_up_steps: int) -> None:
        self._warm_up_steps = max(warm_up_steps, self.FIRST_STEP - 1)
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
        return {"published score": score / mean if mean else math.inf} if score > mean else {}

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


def _logarithms(signals: Signals) -> dict[str, float]:
    """A logit that is not finite counts as the largest number. For other signals that is a finding."""
    if not math.isfinite(signals.get(LOGIT, 0)):
        signals = {**signals, LOGIT: sys.float_info.max}
    return {n: math.log(value) for n, value in signals.items() if n in _LEAST_RISE and 0 < value < math.inf}
