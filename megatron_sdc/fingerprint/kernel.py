"""The fingerprint in Triton."""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_sdc.fingerprint import scheme

TILE_WORDS = tl.constexpr(scheme.TILE_WORDS)
TILE_BYTES = tl.constexpr(scheme.TILE_BYTES)
GAMMA = tl.constexpr(scheme.GAMMA)
MIX_FIRST = tl.constexpr(scheme.MIX_FIRST)
MIX_SECOND = tl.constexpr(scheme.MIX_SECOND)

# The block shape does not change the result. A program derives its multipliers once, for ROUNDS blocks.
TILES_PER_BLOCK = 4
ROUNDS = 8


@triton.jit
def _mix(values: tl.tensor) -> tl.tensor:
    values = (values ^ (values >> 30)) * MIX_FIRST
    values = (values ^ (values >> 27)) * MIX_SECOND
    return values ^ (values >> 31)


@triton.jit
def _stream(seed: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return _mix(seed.to(tl.int64).to(tl.uint64, bitcast=True) + (indices + 1).to(tl.uint64) * GAMMA)


@triton.jit(do_not_specialize=["length", "word_seed", "tile_seed"])
def hash_kernel(
    data: tl.tensor,
    total: tl.tensor,
    length: tl.int64,
    word_seed: tl.int64,
    tile_seed: tl.int64,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE_WORDS)
    multipliers = _stream(word_seed, columns)
    # 64-bit indices throughout: tensors have more than 2**31 bytes.
    first_tile = tl.program_id(0).to(tl.int64) * (TILES * ROUNDS)
    mixed = tl.zeros((TILES,), tl.uint64)
    for block in range(ROUNDS):
        block_start = first_tile + block * TILES
        if block_start * TILE_BYTES < length:
            tiles = block_start + tl.arange(0, TILES)
            positions = tiles[:, None] * TILE_WORDS + columns[None, :]
            if ALIGNED and (block_start + TILES) * TILE_BYTES <= length:
                words = tl.load(data.to(tl.pointer_type(tl.uint32)) + positions)
            else:
                words = tl.zeros((TILES, TILE_WORDS), tl.uint32)
                for byte in tl.static_range(4):
                    offsets = positions * 4 + byte
                    words |= tl.load(data + offsets, mask=offsets < length, other=0).to(tl.uint32) << 8 * byte
            sums = tl.sum(words.to(tl.uint64) * multipliers[None, :], axis=1)
            in_range = (tiles * TILE_BYTES < length).to(tl.uint64)
            mixed += _mix(sums + _stream(tile_seed, tiles)) * in_range
    tl.atomic_add(total, tl.sum(mixed, axis=0).to(tl.int64, bitcast=True), sem="relaxed")


def hash_bytes(data: Tensor, key: int, tiles_per_block: int = TILES_PER_BLOCK) -> Tensor:
    length = data.numel()
    start = scheme.as_signed(scheme.length_term(length, key))
    total = torch.full((), start, dtype=torch.int64, device=data.device)
    if length:
        programs = triton.cdiv(length, scheme.TILE_BYTES * tiles_per_block * ROUNDS)
        with torch.cuda.device(data.device) if data.is_cuda else contextlib.nullcontext():
            hash_kernel[(programs,)](
                data,
                total,
                length,
                scheme.as_signed(key),
                scheme.as_signed(~key),
                ALIGNED=data.data_ptr() % 4 == 0,
                TILES=tiles_per_block,
                ROUNDS=ROUNDS,
            )
    return total
