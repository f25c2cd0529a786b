"""All of a rank's optimizer shards as columns, so that a step can read them with no Python for each."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_sdc.interfaces import Coefficients, Shard
from megatron_sdc.kernels.transfers import converted

_BATCH_ELEMENTS = 1 << 24


def batches(sizes: Sequence[int] | NDArray[np.int64], limit: int) -> Iterator[slice]:
    """Yields runs of items whose sizes add up to about `limit`, and one more item."""
    starts = np.flatnonzero(np.diff(np.cumsum(sizes) // limit, prepend=-1)).tolist()
    return itertools.starmap(slice, itertools.pairwise([*starts, len(sizes)]))


def whole_masters(masters: Sequence[Tensor], remainders: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Returns the masters in FP32. A remainder is a signed number that is added to the bits."""
    whole = converted(masters, torch.float32)
    if any(has := [*map(operator.is_not, remainders, itertools.repeat(None))]):
        bits = map(Tensor.view, itertools.compress(whole, has), itertools.repeat(torch.int32))
        lower: list[Any] = [*itertools.compress(remainders, has)]
        torch._foreach_add_([*bits], [*converted(lower, torch.int32)])
    return whole


def _in_fp32(tensors: Sequence[Any]) -> Sequence[Tensor | None]:
    kinds = {*map(type, tensors)}
    if kinds == {type(None)}:
        return tensors
    if type(None) in kinds:
        return [None if tensor is None else tensor.float() for tensor in tensors]
    return converted(tensors, torch.float32)


def _addresses(tensors: Sequence[Any]) -> list[int]:
    kinds = {*map(type, tensors)}
    if kinds == {type(None)}:
        return [0] * len(tensors)
    if type(None) in kinds:
        return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    return [*map(Tensor.data_ptr, tensors)]


@dataclass(frozen=True, kw_only=True)
class Shards(Sequence[Shard]):
    """Each field but `formulas` has an item for each shard. The tensors are contiguous, in any shape.

    It holds the tensors and notes their addresses, so it is for one use and is not to be kept.
    """

    names: Sequence[str]
    slots: Sequence[int]
    masters: Sequence[Tensor]
    exp_avg: Sequence[Tensor | None]
    exp_avg_sq: Sequence[Tensor | None]
    groups: NDArray[np.int64]
    """The index of each shard's coefficients in `formulas`."""
    formulas: Sequence[Coefficients]
    remainders: Sequence[Tensor | None] = ()
    """The lower halves of the masters that are stored as a BF16 weight and a remainder, if any is."""
    is_fp32: bool = True
    """Whether all tensors are in FP32, as the kernels need them."""

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> Self:
        if isinstance(shards, cls):
            return shards
        return cls(
            names=[shard.name for shard in shards],
            slots=[shard.slot for shard in shards],
            masters=[shard.master for shard in shards],
            exp_avg=[shard.exp_avg for shard in shards],
            exp_avg_sq=[shard.exp_avg_sq for shard in shards],
            groups=np.arange(len(shards)),
            formulas=[shard.coefficients for shard in shards],
        )

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Shard]:
        return map(self._shard, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Shard: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Shard]: ...
    def __getitem__(self, index: int | slice) -> Shard | Sequence[Shard]:
        return list(self)[index] if isinstance(index, slice) else self._shard(index)

    @property
    def device(self) -> torch.device:
        return self.masters[0].device

    @functools.cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.fromiter(map(Tensor.numel, self.masters), np.int64, len(self))

    @functools.cached_property
    def address_table(self) -> NDArray[np.int64]:
        """For each shard, the addresses of its masters and two moments (0 if absent), and its length."""
        addresses = np.array([*map(_addresses, (self.masters, self.exp_avg, self.exp_avg_sq))], np.int64)
        return np.column_stack([*addresses, self.lengths])

    def coefficient(self, name: str) -> NDArray[np.float64]:
        """Returns one field of `Coefficients` for each shard."""
        return np.array([getattr(formula, name) for formula in self.formulas], np.float64)[self.groups]

    def in_fp32(self) -> Iterator["Shards"]:
        """Yields copies of these shards in FP32, a few at a time."""
        for own in batches(self.lengths, _BATCH_ELEMENTS):
            yield Shards(
                names=self.names[own],
                slots=self.slots[own],
                masters=whole_masters(self.masters[own], self.remainders[own]),
                exp_avg=_in_fp32(self.exp_avg[own]),
                exp_avg_sq=_in_fp32(self.exp_avg_sq[own]),
                groups=self.groups[own],
                formulas=self.formulas,
            )

    def _shard(self, index: int) -> Shard:
        exp_avg, exp_avg_sq = self.exp_avg[index], self.exp_avg_sq[index]
        return Shard(
            name=self.names[index],
            slot=self.slots[index],
            master=self.masters[index].detach().view(-1),
            exp_avg=None if exp_avg is None else exp_avg.view(-1),
            exp_avg_sq=None if exp_avg_sq is None else exp_avg_sq.view(-1),
            coefficients=self.formulas[self.groups[index]],
        )
