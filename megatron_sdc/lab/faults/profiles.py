"""Which bits a fault changes in any number format, and in which elements.

The `read_*` functions parse the single values that specs and signatures share, and raise SDCError.
"""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.lab.faults.formats import ANY_FIELD, FIELDS, FORMATS, Format

OPERATIONS = ("flip", "set", "clear")
_SHAPE_FORMS = {"element": "element", "lane": "lane:PERIOD", "tile": "tile:ROWSxCOLUMNS"}
_WIDEST = FORMATS["fp32"]


@dataclass(frozen=True)
class Shape:
    """The elements that a fault can hit."""

    kind: str = "element"
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A change of bits, described so that it means the same in every number format."""

    operation: str = "flip"
    field: str | None = None
    bit: int | None = None
    """The bit within the field, counted from its top if negative. None draws `count` bits from the seed."""
    count: int = 1
    masks: tuple[tuple[str, int], ...] = ()
    """The bits for single formats, by name. A mask takes precedence over the field."""
    shape: Shape | None = None
    density: float | None = None
    weight: float = 1.0
    """The odds of this profile among the variants of a signature."""

    def unsupported_reason(self, target: Format) -> str | None:
        """Returns why this profile has no bits in the format, or None."""
        if target.name in dict(self.masks):
            return None
        if self.field is None:
            return f"the signature has no mask for {target.name}, and no field"
        size = len(target.bits_of(self.field))
        if not size:
            return f"{target.name} have no {self.field}; use the field {ANY_FIELD}"
        if self.bit is not None and not -size <= self.bit < size:
            part = target.name if self.field == ANY_FIELD else f"the {self.field} of {target.name}"
            return f"{part} has no bit {self.bit}, only 0 to {size - 1}, or -1 to -{size} from the top"
        return None

    def mask(self, target: Format, seed: int) -> int:
        """Returns the bits to change in the format, or 0 if this profile has none there."""
        if self.field is None or target.name in dict(self.masks) or self.unsupported_reason(target):
            return dict(self.masks).get(target.name, 0)
        bits = target.bits_of(self.field)
        if self.bit is not None:
            return 1 << bits[self.bit]
        return sum(1 << bit for bit in random.Random(f"{seed} bits").sample(bits, min(self.count, len(bits))))


ZERO = Profile(operation="clear", field=ANY_FIELD, count=64)


@contextlib.contextmanager
def errors_about(key: str) -> Iterator[None]:
    """Puts the key in front of the message of any SDCError that is raised inside."""
    try:
        yield
    except SDCError as error:
        raise SDCError(f"{key}: {error}") from None


def read_integer(text: str, least: int) -> int:
    try:
        value = int(text, 0 if text[:2].lower() in ("0x", "0b") else 10)
    except ValueError:
        value = least - 1
    if not least <= value < 2**64:
        raise SDCError(f"{text!r} is not a whole number from {least} to 2^64-1")
    return value


def read_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise SDCError(f"{text!r} is not a number")
    return value


def read_fraction(text: str) -> float:
    if not 0 < read_number(text) <= 1:
        raise SDCError(f"{text} is not above 0 and at most 1")
    return float(text)


def read_choice(text: str, choices: Iterable[str]) -> str:
    if text not in choices:
        raise SDCError(f"{text!r} is unknown; {suggest(text, choices)}")
    return text


def read_field(text: str) -> str:
    return read_choice(text, (*FIELDS, ANY_FIELD))


def read_bit(text: str, field: str) -> int:
    size = len(_WIDEST.bits_of(field))
    if text not in map(str, range(-size, size)):
        raise SDCError(f"{text!r} is no bit of the field {field}: the widest has {-size} to {size - 1}")
    return int(text)


def read_count(text: str, field: str) -> int:
    if (count := read_integer(text, 1)) > (size := len(_WIDEST.bits_of(field))):
        raise SDCError(f"{count} is too many bits for the field {field}: the widest has {size}")
    return count


def read_shape(text: str) -> Shape:
    kind, _, rest = (part.strip() for part in text.partition(":"))
    form = _SHAPE_FORMS[read_choice(kind, _SHAPE_FORMS)]
    sizes = [rest] if rest else []
    if kind == "tile":
        sizes = rest.lower().split("x")
    if len(sizes) != form.count(":") + form.count("x"):
        raise SDCError(f"write it as {form}")
    return Shape(kind, tuple(read_integer(size.strip(), 1) for size in sizes))
