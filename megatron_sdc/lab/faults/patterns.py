"""What a fault does to a tensor's values."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_sdc.lab.faults.formats import Format, format_named
from megatron_sdc.lab.faults.profiles import Profile, Shape
from megatron_sdc.lab.faults.spec import LARGEST, Fault

type Positions = slice | Tensor
"""Indices into the flattened tensor."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Positions are cached for a few sizes, since an expert's number of tokens changes from call to call.
_CACHED_SIZES = 4


def positions(size: Sequence[int], shape: Shape, density: float | None, index: int) -> Positions:
    """Returns the elements that a fault hits in a tensor of this size.

    `index` names an element, and with it the lane or the tile. It also seeds the draw for a density.
    """
    total = math.prod(size)
    first = index % total
    if shape.kind == "tile":
        tile = _tile(size, shape.sizes, first)
        return tile if density is None else tile[_drawn(len(tile), density, index)]
    if shape.kind == "element" and density is None:
        return slice(first, first + 1, 1)
    period = min(shape.sizes[0], total) if shape.kind == "lane" else 1
    start = first % period
    if density is None or density == 1:
        return slice(start, total, period)
    return start + period * _drawn(len(range(start, total, period)), density, index)


def _tile(size: Sequence[int], tile: Sequence[int], first: int) -> Tensor:
    """Returns the positions of the tile that holds the element `first`.

    Tiles lie on a grid, as a kernel's do. In a vector, a tile is the same number of neighbouring elements.
    """
    height, width = tile if len(size) > 1 else (1, math.prod(tile))
    columns = size[-1] if size else 1
    rows = math.prod(size) // columns
    row, column = divmod(first, columns)
    top = row - row % height
    left = column - column % width
    starts = columns * torch.arange(top, min(top + height, rows))
    return (starts[:, None] + torch.arange(left, min(left + width, columns))).flatten()


def _drawn(eligible: int, density: float, seed: int) -> Tensor:
    count = max(1, round(density * eligible))
    return torch.from_numpy(np.sort(np.random.default_rng(seed).choice(eligible, count, replace=False)))


def bit_patterns(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def format_of(dtype: torch.dtype) -> Format:
    return format_named(str(dtype), dtype.itemsize)


@dataclass(frozen=True)
class Change:
    """The bit patterns at some positions of a tensor, before and after a strike."""

    tensor: Tensor
    where: Positions
    before: Tensor
    after: Tensor

    def apply(self) -> None:
        self._write(self.after)

    def undo(self) -> None:
        self._write(self.before)

    def position(self, nth: int) -> int:
        """Returns the index, in the flattened tensor, of the nth element that is hit."""
        where = self.where
        return int(where.start + nth * where.step if isinstance(where, slice) else where[nth])

    def _write(self, patterns: Tensor) -> None:
        bits = bit_patterns(self.tensor)
        flat = bits.contiguous().view(-1)
        flat[self.where] = patterns
        if not bits.is_contiguous():
            bits.copy_(flat.view(bits.shape))


class Damage:
    """One fault's place and bits, which stay the same from call to call."""

    def __init__(self, fault: Fault, index: int, noise: torch.Generator) -> None:
        self._pattern = fault.pattern
        self._index = index
        self._follows_largest = index == LARGEST
        self._noise = noise
        variants = fault.pattern.profiles or (Profile(),)
        odds = [variant.weight for variant in variants]
        self._profile = profile = random.Random(f"{fault.seed} variant").choices(variants, odds)[0]
        self._shape = fault.shape or profile.shape
        self._density = fault.density or profile.density
        self._mask = functools.cache(lambda dtype: profile.mask(format_of(dtype), fault.seed))
        self._positions = functools.lru_cache(_CACHED_SIZES)(self._find_positions)

    def change_of(self, tensor: Tensor) -> Change:
        """Returns the change that a strike would make. Applying it bypasses autograd, as hardware does."""
        tensor = tensor.data
        if self._follows_largest:
            self._index = int(tensor.float().abs().argmax())
            self._positions.cache_clear()
        where = self._positions(tensor.shape, tensor.device)
        before = bit_patterns(tensor).reshape(-1)[where].clone(memory_format=torch.contiguous_format)
        return Change(tensor, where, before, self._after(tensor, where, before))

    def _find_positions(self, size: torch.Size, device: torch.device) -> Positions:
        kind = self._pattern.kind
        shape = self._shape
        density = self._density
        total = size.numel()
        if kind in ("swap", "pair"):
            return torch.tensor([self._index % total, (self._index + 1) % total][:total], device=device)
        if kind in ("stride", "column"):
            shape = Shape("lane", (self._pattern.stride if kind == "stride" else size[-1],))
        elif kind == "noise":
            density = density or 1
        found = positions(size, shape or Shape(), density, self._index)
        return found.to(device) if isinstance(found, Tensor) else found

    def _after(self, tensor: Tensor, where: Positions, before: Tensor) -> Tensor:
        """Returns the bit patterns that replace `before`."""
        pattern = self._pattern
        # The bits are viewed as signed integers, so the mask must become one too.
        sign_bit = 1 << (8 * tensor.element_size() - 1)
        operand: int = ((pattern.bits or self._mask(tensor.dtype)) ^ sign_bit) - sign_bit
        match self._profile.operation if pattern.profiles else pattern.kind:
            case "flip" | "bits" | "stride":
                return before ^ operand
            case "set":
                return before | operand
            case "clear":
                return before & ~operand
            case "swap":
                return before.flip(0)
            case "pair":
                return torch.cat([before[:1] + operand, before[1:] - operand]) if len(before) > 1 else before
            case "column" if tensor.element_size() > 1:
                # The column keeps its stride, since torch's vector kernels write other bits for a NaN.
                whole = tensor.clone(memory_format=torch.contiguous_format)
                whole[..., self._index % whole.shape[-1]] *= pattern.factor
                return bit_patterns(whole).view(-1)[where]
        return bit_patterns(self._computed(before.view(tensor.dtype)))

    def _computed(self, values: Tensor) -> Tensor:
        """Returns the new values of a pattern that works on numbers and not on bits."""
        kind = self._pattern.kind
        factor = self._pattern.factor
        dtype = values.dtype
        is_float8 = dtype.itemsize == 1
        if kind == "nan":
            return torch.full(values.shape, math.nan, dtype=dtype).to(values.device)
        if kind == "noise":
            noise = torch.randn(len(values), generator=self._noise).to(values.device)
            result = values.float() * (1 + factor * noise)
        else:
            result = (values.float() if is_float8 else values) * factor
        if is_float8:
            # A cast to FP8 saturates.
            largest = torch.finfo(dtype).max
            result = result.clamp(-largest, largest)
        return result.to(dtype)
