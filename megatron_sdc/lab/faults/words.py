"""Reads the single values of a spec or a signature."""

import contextlib
import math
from collections.abc import Iterable, Iterator

from megatron_sdc.errors import SDCError, suggest


@contextlib.contextmanager
def about(key: str) -> Iterator[None]:
    """Errors inside name this key."""
    try:
        yield
    except SDCError as error:
        raise SDCError(f"{key}: {error}") from None


def whole(text: str, least: int) -> int:
    try:
        value = int(text, 0 if text[:2].lower() in ("0x", "0b") else 10)
    except ValueError:
        value = least - 1
    if not least <= value < 2**64:
        raise SDCError(f"{text!r} is not a whole number from {least} to 2^64-1")
    return value


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise SDCError(f"{text!r} is not a number")
    return value


def one_of(text: str, choices: Iterable[str]) -> str:
    if text not in choices:
        raise SDCError(f"{text!r} is unknown; {suggest(text, choices)}")
    return text


def share(text: str) -> float:
    if not 0 < number(text) <= 1:
        raise SDCError(f"{text} is not above 0 and at most 1")
    return float(text)
