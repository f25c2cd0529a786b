"""Reads the values of one table of a study file. Every error names the key."""

from collections.abc import Collection, Mapping
from typing import Any

from megatron_sdc.errors import SDCError, suggest

MOST_CHOICES = 10_000


class Table:
    def __init__(self, values: Any, keys: Collection[str], place: str = "") -> None:
        if not isinstance(values, dict):
            raise SDCError(f"{place} must be a table, not {shown(values)}")
        self.values: Mapping[str, Any] = values
        self.place, self._prefix = place, f"{place}: " if place else ""
        for key in values:
            if key not in keys:
                raise SDCError(f"{self._prefix}unknown key {shown(key)}; {suggest(key, keys)}")

    def error(self, key: str, reason: str) -> SDCError:
        return SDCError(f"{self._prefix}{key}: {reason}")

    def text(self, key: str, default: str, choices: Collection[str] = ()) -> str:
        return self._text(key, self.values.get(key, default), choices)

    def whole(self, key: str, default: int, least: int, most: int) -> int:
        return self._whole(key, self.values.get(key, default), least, most)

    def number(self, key: str, default: float, most: float) -> float:
        value = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= most:
            raise self.error(key, f"{shown(value)} is not a number above 0 and at most {most}")
        return float(value)

    def choices(self, key: str, default: Any) -> list[Any]:
        """One value, a list of them, or `{ from = A, to = B }` for the whole numbers from A to B."""
        value = self.values.get(key, default)
        if isinstance(value, dict):
            span = Table(value, ("from", "to"), f"{self._prefix}{key}")
            if len(value) < 2:
                raise self.error(key, "a range needs both from and to")
            first = span.whole("from", 0, 0, 2**31)
            value = list(range(first, span.whole("to", 0, first, first + MOST_CHOICES - 1) + 1))
        values = value if isinstance(value, list) else [value]
        if not 0 < len(values) <= MOST_CHOICES:
            raise self.error(key, f"it takes 1 to {MOST_CHOICES:,} values, not {len(values):,}")
        return values

    def texts(self, key: str, default: Any, choices: Collection[str] = ()) -> list[str]:
        return [self._text(key, value, choices) for value in self.choices(key, default)]

    def wholes(self, key: str, default: Any, least: int, most: int) -> list[int]:
        return [self._whole(key, value, least, most) for value in self.choices(key, default)]

    def distinct[T](self, key: str, values: list[T]) -> tuple[T, ...]:
        if len(set(values)) < len(values):
            raise self.error(key, f"{shown(max(values, key=values.count))} is given twice")
        return tuple(values)

    def _text(self, key: str, value: Any, choices: Collection[str]) -> str:
        if not isinstance(value, str) or not value.strip():
            raise self.error(key, f"it takes text in quotes, not {shown(value)}")
        if choices and value not in choices:
            raise self.error(key, f"{shown(value)} is unknown; {suggest(value, choices)}")
        return value

    def _whole(self, key: str, value: Any, least: int, most: int) -> int:
        if type(value) is not int or not least <= value <= most:
            raise self.error(key, f"{shown(value)} is not a whole number from {least:,} to {most:,}")
        return value


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
