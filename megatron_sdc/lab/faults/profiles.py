"""Which bits a fault changes in any number format, and in which elements."""

import random
from dataclasses import dataclass

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.faults.formats import ANY_FIELD, FIELDS, FORMATS, Format
from megatron_sdc.lab.faults.words import one_of, whole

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
    operation: str = "flip"
    field: str | None = None
    bit: int | None = None
    """Within the field, negative from its top. None draws `count` bits from the seed."""
    count: int = 1
    masks: tuple[tuple[str, int], ...] = ()
    """By the name of a format. They go before the field."""
    shape: Shape | None = None
    density: float | None = None
    weight: float = 1.0
    """Its odds among the variants of a signature."""

    def misfit(self, target: Format) -> str | None:
        """Why it has no bits in this format."""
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
        if self.field is None or target.name in dict(self.masks) or self.misfit(target):
            return dict(self.masks).get(target.name, 0)
        bits = target.bits_of(self.field)
        if self.bit is not None:
            return 1 << bits[self.bit]
        return sum(1 << bit for bit in random.Random(f"{seed} bits").sample(bits, min(self.count, len(bits))))


ZERO = Profile(operation="clear", field=ANY_FIELD, count=64)


def read_field(text: str) -> str:
    return one_of(text, (*FIELDS, ANY_FIELD))


def read_bit(text: str, field: str) -> int:
    size = len(_WIDEST.bits_of(field))
    if text not in map(str, range(-size, size)):
        raise SDCError(f"{text!r} is no bit of the field {field}: the widest has {-size} to {size - 1}")
    return int(text)


def read_count(text: str, field: str) -> int:
    if (count := whole(text, 1)) > (size := len(_WIDEST.bits_of(field))):
        raise SDCError(f"{count} is too many bits for the field {field}: the widest has {size}")
    return count


def read_shape(text: str) -> Shape:
    kind, _, rest = (part.strip() for part in text.partition(":"))
    form = _SHAPE_FORMS[one_of(kind, _SHAPE_FORMS)]
    sizes = rest.lower().split("x") if kind == "tile" else [rest] * bool(rest)
    if len(sizes) != form.count(":") + form.count("x"):
        raise SDCError(f"write it as {form}")
    return Shape(kind, tuple(whole(size.strip(), 1) for size in sizes))
