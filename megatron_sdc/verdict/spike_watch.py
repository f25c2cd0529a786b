"""Keeps real spikes from costing more than a few recomputes."""

from collections.abc import Mapping

_BURST = 3
_STEPS_PER_FREE_TRY = 300
_CALM_STEPS = 10
_NEW_NORMAL_AFTER = 100
_TIMES_HIGHER = 4
_TIMES_HIGHER_WITHOUT_TRIES = 100
OUT_OF_TRIES = (
    f"Several steps that stood out have proved real. For up to {_STEPS_PER_FREE_TRY} steps, only one that is "
    f"{_TIMES_HIGHER_WITHOUT_TRIES} times higher than those is examined."
)


class SpikeWatch:
    """A spike lasts from a step that stood out and proved real, until enough calm steps have followed."""

    def __init__(self) -> None:
        self._tries: float = _BURST
        self._highest: dict[str, float] = {}
        self._highest_of_late = 1.0
        self._calm = self._length = 0

    @property
    def is_in_spike(self) -> bool:
        return bool(self._highest)

    @property
    def has_tries(self) -> bool:
        return self._tries >= 1

    def is_worth_a_recompute(self, excess: Mapping[str, float]) -> bool:
        """Within a spike, only what is far above all that has proved real may still be a fault."""
        if not self.has_tries:
            return max(excess.values(), default=0) > _TIMES_HIGHER_WITHOUT_TRIES * self._highest_of_late
        return any(value > _TIMES_HIGHER * self._highest.get(name, 0) for name, value in excess.items())

    def proved_real(self, excess: Mapping[str, float]) -> None:
        self._highest_of_late = max(
            1 if self._tries == _BURST else self._highest_of_late, *excess.values(), 1
        )
        self._tries = max(self._tries - 1, 0)
        self._highest |= {name: max(value, self._highest.get(name, 0)) for name, value in excess.items()}

    def end_step(self, stood_out: bool) -> bool:
        """True if steps have stood out for so long that they are the new normal."""
        self._tries = min(_BURST, self._tries + 1 / _STEPS_PER_FREE_TRY)
        self._calm, self._length = (0, self._length + 1) if stood_out else (self._calm + 1, self._length)
        is_new_normal = self._length >= _NEW_NORMAL_AFTER
        if is_new_normal or self._calm >= _CALM_STEPS:
            self._highest, self._length = {}, 0
        return is_new_normal
