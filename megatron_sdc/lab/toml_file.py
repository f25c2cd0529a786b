"""Reads a TOML file that a user wrote, and validates its tables. Every error names the key."""

import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError, suggest

MOST_CHOICES = 10_000
_MOST_BYTES = 1 << 20


def read_toml[T](path: Path, kind: str, interpret: Callable[[dict[str, Any]], T]) -> T:
    """Returns what `interpret` makes of the file. The caller adds the path to any `SDCError`.

    `kind` names the file in a message, as in "a study file".
    """
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise SDCError(f"a {kind} file takes at most 1 MiB")
        return interpret(tomllib.loads(content.decode("utf-8-sig")))
    except OSError as error:
        raise SDCError(error.strerror) from None
    except UnicodeDecodeError:
        raise SDCError("it is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise SDCError("it is nested too deeply") from None
    except ValueError as error:
        raise SDCError(str(error)) from None


class Table:
    """One table of a file, which may have only these `keys`. Messages call it `place`."""

    def __init__(self, values: object, keys: Collection[str], place: str = "") -> None:
        if not isinstance(values, dict):
            raise SDCError(f"{place} must be a table, not {shown(values)}")
        self.values: Mapping[str, Any] = values
        self.place = place
        self._prefix = f"{place}: " if place else ""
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

    def choices(self, key: str, default: object) -> list[Any]:
        """Reads one value, a list of them, or `{ from = A, to = B }` for the whole numbers from A to B."""
        value = self.values.get(key, default)
        if isinstance(value, dict):
            span = Table(value, ("from", "to"), f"{self._prefix}{key}")
            if len(value) < 2:
                raise self.error(key, "a range needs both from and to")
            first = span.whole("from", 0, 0, 2**31)
            last = span.whole("to", 0, first, first + MOST_CHOICES - 1)
            value = list(range(first, last + 1))
        values = value if isinstance(value, list) else [value]
        if not 0 < len(values) <= MOST_CHOICES:
            raise self.error(key, f"it takes 1 to {MOST_CHOICES:,} values, not {len(values):,}")
        return values

    def texts(self, key: str, default: object, choices: Collection[str] = ()) -> list[str]:
        return [self._text(key, value, choices) for value in self.choices(key, default)]

    def wholes(self, key: str, default: object, least: int, most: int) -> list[int]:
        return [self._whole(key, value, least, most) for value in self.choices(key, default)]

    def distinct[T](self, key: str, values: list[T]) -> tuple[T, ...]:
        if len(set(values)) < len(values):
            raise self.error(key, f"{shown(max(values, key=values.count))} is given twice")
        return tuple(values)

    def _text(self, key: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or not value.strip():
            raise self.error(key, f"it takes text in quotes, not {shown(value)}")
        if choices and value not in choices:
            raise self.error(key, f"{shown(value)} is unknown; {suggest(value, choices)}")
        return value

    def _whole(self, key: str, value: object, least: int, most: int) -> int:
        if type(value) is not int or not least <= value <= most:
            raise self.error(key, f"{shown(value)} is not a whole number from {least:,} to {most:,}")
        return value


def shown(value: object) -> str:
    """Returns the value as a message quotes it, cut to 60 characters."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
