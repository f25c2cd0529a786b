"""The fingerprint on a CPU, in NumPy. fingerprint_scheme.py has the definition."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_sdc.kernels import compiled, fingerprint_scheme
from megatron_sdc.kernels.fingerprint_scheme import MASK, TILE_BYTES, TILE_WORDS, Span

type Words = NDArray[np.uint64]


class _Plan(NamedTuple):
    """Where the tile sums of several tensors go in one array.

    Each tensor has a slot for each whole tile, and then one for its tail, which is a partial last tile.
    """

    starts: NDArray[np.int64]
    """The first slot of each tensor."""
    tail_slots: NDArray[np.int64]
    """The last slot of each tensor that has a tail."""
    positions: Words
    """For each slot, the number of its tile in its tensor, counted from 1."""
    is_used: NDArray[np.bool_]
    """False for the last slot of a tensor that has no tail."""
    lengths: Words
    """The length of each tensor in bytes."""


def _mix(values: Words) -> Words:
    values = (values ^ values >> np.uint64(30)) * np.uint64(fingerprint_scheme.MIX_FIRST)
    values = (values ^ values >> np.uint64(27)) * np.uint64(fingerprint_scheme.MIX_SECOND)
    return values ^ values >> np.uint64(31)


def _stream(seed: int, positions: Words) -> Words:
    """Returns the definition's `stream(seed, i)` for each position `i + 1`."""
    return _mix(positions * np.uint64(fingerprint_scheme.GAMMA) + np.uint64(seed & MASK))


@functools.lru_cache(maxsize=8)
def _multipliers(key: int) -> Words:
    return _stream(key, np.arange(1, TILE_WORDS + 1, dtype=np.uint64))


@functools.lru_cache(maxsize=32)
def _plan(sizes: tuple[int, ...]) -> _Plan:
    lengths = np.array(sizes, dtype=np.int64)
    counts = lengths // TILE_BYTES + 1
    ends = counts.cumsum()
    positions = np.arange(1, ends[-1] + 1) - np.repeat(ends - counts, counts)
    is_used = (positions - 1) * TILE_BYTES < np.repeat(lengths, counts)
    tail_slots = (ends - 1)[lengths % TILE_BYTES > 0]
    return _Plan(ends - counts, tail_slots, positions.astype(np.uint64), is_used, lengths.astype(np.uint64))


def hash_spans(spans: Sequence[Span], key: int) -> Tensor:
    """Returns the fingerprint of each span of CPU memory, as a vector of int64."""
    if loops := compiled.loops():
        return torch.from_numpy(loops.hash_spans(np.array(spans), np.uint64(key & MASK)).view(np.int64))
    multipliers = _multipliers(key)
    plan = _plan(tuple(length for _, length in spans))
    sums = np.zeros(len(plan.positions), dtype=np.uint64)
    tails = np.zeros((len(plan.tail_slots), TILE_WORDS), dtype="<u4")
    next_tail = tails.ctypes.data
    for (address, length), start in zip(spans, plan.starts.tolist(), strict=True):
        tiles, tail = divmod(length, TILE_BYTES)
        if tiles:
            words = np.ndarray((tiles, TILE_WORDS), "<u4", (ctypes.c_char * length).from_address(address))
            # einsum widens the words through a small buffer, so no copy of the input is made.
            np.einsum("tj,j->t", words, multipliers, out=sums[start : start + tiles])
        if tail:
            ctypes.memmove(next_tail, address + length - tail, tail)
            next_tail += TILE_BYTES
    sums[plan.tail_slots] = np.einsum("tj,j->t", tails, multipliers)
    mixed = _mix(sums + _stream(~key, plan.positions)) * plan.is_used
    totals = np.add.reduceat(mixed, plan.starts) + _mix(plan.lengths ^ np.uint64(key & MASK))
    return torch.from_numpy(totals.view(np.int64))
