"""Keeps real spikes from costing more than a few recomputes."""

from collections.abc import Mapping

_BURST = 3
_STEPS_PER_FREE_TRY = 300
_CALM_STEPS = 10
_NEW_NORMAL_AFTER = 100
_TIMES_HIGHER = 4


class SpikeWatch:
    """A spike lasts from a step that stood out and proved real, until enough calm steps have followed."""

    def __init__(self) -> None:
        self._tries: float = _BURST
        self._highest: dict[str, float] = {}
        self._calm = self._length = 0

    @property
    def is_in_spike(self) -> bool:
        return bool(self._highest)

    def is_worth_a_recompute(self, excess: Mapping[str, float]) -> bool:
        """Within a spike, only what is far above all that has proved real may still be a fault."""
        is_news = any(value > _TIMES_HIGHER * self._highest.get(name, 0) for name, value in excess.items())
        return is_news and self._tries >= 1

    def proved_real(self, excess: Mapping[str, float]) -> None:
        self._tries -= 1
        self._highest |= {name: max(value, self._highest.get(name, 0)) for name, value in excess.items()}

    def end_step(self, stood_out: bool) -> bool:
        """True if steps have stood out for so long that they are the new normal."""
        self._tries = min(_BURST, self._tries + 1 / _STEPS_PER_FREE_TRY)
        self._calm, self._length = (0, self._length + 1) if stood_out else (self._calm + 1, self._length)
        is_new_normal = self._length >= _NEW_NORMAL_AFTER
        if is_new_normal or self._calm >= _CALM_STEPS:
            self._highest, self._length = {}, 0
        return is_new_normal
