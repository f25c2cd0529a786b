"""The fields of the number formats that faults strike."""

from dataclasses import dataclass

FIELDS = ("sign", "exponent", "mantissa")
ANY_FIELD = "any"


@dataclass(frozen=True)
class Format:
    name: str
    width: int
    mantissa: int = 0
    """The number of mantissa bits. It is 0 for raw bits, which have no fields."""

    def bits_of(self, field: str) -> range:
        """Returns the field's bit positions, where 0 is the lowest bit of the value."""
        if field == ANY_FIELD:
            return range(self.width)
        if not self.mantissa:
            return range(0)
        sign = self.width - 1
        return {
            "sign": range(sign, self.width),
            "exponent": range(self.mantissa, sign),
            "mantissa": range(self.mantissa),
        }[field]


_BY_DTYPE = {
    "torch.float32": Format("fp32", 32, 23),
    "torch.float16": Format("fp16", 16, 10),
    "torch.bfloat16": Format("bf16", 16, 7),
    "torch.float8_e4m3fn": Format("e4m3", 8, 3),
    "torch.float8_e5m2": Format("e5m2", 8, 2),
    "torch.uint8": Format("bytes", 8),
}
FORMATS = {known.name: known for known in _BY_DTYPE.values()}


def format_named(dtype: str, itemsize: int) -> Format:
    """Returns the format of a torch dtype. It takes the name, so that reading a spec needs no torch."""
    return _BY_DTYPE.get(dtype) or Format(dtype.removeprefix("torch."), 8 * itemsize)
