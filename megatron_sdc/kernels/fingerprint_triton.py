"""The fingerprint on a GPU, in Triton: one launch for any number of tensors, through a table of addresses.

fingerprint_scheme.py has the definition. Each program hashes a run of one tensor's tiles, and adds its result
atomically. Integer addition gives the same bits in any order.
"""

import contextlib
import functools
import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_sdc.kernels import fingerprint_scheme
from megatron_sdc.kernels.fingerprint_scheme import Span
from megatron_sdc.kernels.transfers import upload

TILE_WORDS = tl.constexpr(fingerprint_scheme.TILE_WORDS)
TILE_BYTES = tl.constexpr(fingerprint_scheme.TILE_BYTES)
GAMMA = tl.constexpr(fingerprint_scheme.GAMMA)
MIX_FIRST = tl.constexpr(fingerprint_scheme.MIX_FIRST)
MIX_SECOND = tl.constexpr(fingerprint_scheme.MIX_SECOND)


class LaunchShape(NamedTuple):
    """How the work is divided among programs. It changes the speed, and not the result."""

    tiles: int
    """The number of tiles in a block, which a program loads at once."""
    rounds: int
    """The number of blocks for each program, which derives its multipliers only once for all of them."""
    warps: int


SHAPE = LaunchShape(tiles=4, rounds=8, warps=4)


@triton.jit
def _mix(values: tl.tensor) -> tl.tensor:
    values = (values ^ (values >> 30)) * MIX_FIRST
    values = (values ^ (values >> 27)) * MIX_SECOND
    return values ^ (values >> 31)


@triton.jit
def _stream(seed: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return _mix(seed + (indices + 1).to(tl.uint64) * GAMMA)


@triton.jit
def _add_part(
    address: tl.tensor,
    length: tl.tensor,
    part: tl.tensor,
    key: tl.tensor,
    total: tl.tensor,
    TILES: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """Adds to `total` the terms of one program's tiles. `part` is the program's number within the tensor."""
    # Indices have 64 bits, since a tensor can have more than 2**31 bytes.
    word_seed = key.to(tl.int64).to(tl.uint64, bitcast=True)
    tile_seed = (-1 - key.to(tl.int64)).to(tl.uint64, bitcast=True)
    columns = tl.arange(0, TILE_WORDS)
    multipliers = _stream(word_seed, columns)
    tile = part.to(tl.int64) * (TILES * ROUNDS)
    end = tl.minimum((tile + TILES * ROUNDS) * TILE_BYTES, length)
    mixed = tl.zeros((TILES,), tl.uint64)
    if address % 16 == 0:
        words = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
        while (tile + TILES) * TILE_BYTES <= end:
            tiles = tile + tl.arange(0, TILES)
            block = tl.load(words + tiles[:, None] * TILE_WORDS + columns[None, :])
            sums = tl.sum(block.to(tl.uint64) * multipliers[None, :], axis=1)
            mixed += _mix(sums + _stream(tile_seed, tiles))
            tile += TILES
    result = tl.sum(mixed, axis=0)
    # What is left over, or not aligned, is read byte by byte.
    data = address.to(tl.pointer_type(tl.uint8))
    while tile * TILE_BYTES < end:
        row = tl.zeros((TILE_WORDS,), tl.uint32)
        for byte in tl.static_range(4):
            offsets = columns * 4 + byte
            inside = offsets < (end - tile * TILE_BYTES).to(tl.int32)
            row |= tl.load(data + tile * TILE_BYTES + offsets, mask=inside, other=0).to(tl.uint32) << 8 * byte
        result += _mix(tl.sum(row.to(tl.uint64) * multipliers, axis=0) + _stream(tile_seed, tile))
        tile += 1
    if part == 0:
        result += _mix(word_seed ^ length.to(tl.uint64))
    tl.atomic_add(total, result.to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit(do_not_specialize=["address", "length", "key"])
def hash_one(
    address: tl.int64,
    length: tl.int64,
    key: tl.int64,
    totals: tl.tensor,
    TILES: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """Adds one tensor's fingerprint to `totals`, which starts at zero."""
    _add_part(address.to(tl.int64), length.to(tl.int64), tl.program_id(0), key, totals, TILES, ROUNDS)


@triton.jit(do_not_specialize=["count", "key"])
def hash_many(
    table: tl.tensor,
    count: tl.int32,
    key: tl.int64,
    totals: tl.tensor,
    TILES: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """Adds the fingerprints of `count` tensors to `totals`, which starts at zero.

    The table has a row for each tensor: its first program, its address and its length.
    """
    program = tl.program_id(0)
    # A binary search finds the tensor that this program belongs to.
    owner = count * 0
    beyond = count
    while beyond - owner > 1:
        middle = (owner + beyond) // 2
        is_later = tl.load(table + 3 * middle) <= program
        owner, beyond = tl.where(is_later, middle, owner), tl.where(is_later, beyond, middle)
    row = table + 3 * owner
    _add_part(tl.load(row + 1), tl.load(row + 2), program - tl.load(row), key, totals + owner, TILES, ROUNDS)


def hash_spans(spans: tuple[Span, ...], key: int, device: torch.device, shape: LaunchShape = SHAPE) -> Tensor:
    """Returns the fingerprint of each span of the device's memory, as a vector of int64 on that device."""
    totals = torch.zeros(len(spans), dtype=torch.int64, device=device)
    rest = fingerprint_scheme.as_signed(key), totals, shape.tiles, shape.rounds
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        # An activation is at another address each time, and is not worth a table.
        if len(spans) == 1:
            hash_one[(_programs(spans[0][1], shape),)](*spans[0], *rest, num_warps=shape.warps)
        else:
            table, programs = _table(spans, shape, device)
            hash_many[(programs,)](table, len(spans), *rest, num_warps=shape.warps)
    return totals


def _programs(length: int, shape: LaunchShape) -> int:
    """Returns how many programs a tensor takes. An empty one takes one, which hashes its length."""
    return -(-length // (fingerprint_scheme.TILE_BYTES * shape.tiles * shape.rounds)) or 1


@functools.lru_cache(maxsize=16)
def _table(spans: tuple[Span, ...], shape: LaunchShape, device: torch.device) -> tuple[Tensor, int]:
    """Returns the table for `hash_many` and the number of programs. Weights stay put, so it is cached."""
    *firsts, programs = itertools.accumulate((_programs(length, shape) for _, length in spans), initial=0)
    rows = [(first, *span) for first, span in zip(firsts, spans, strict=True)]
    return upload(rows, device, torch.int64), programs
