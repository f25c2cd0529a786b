"""The definition of the fingerprint. All arithmetic is modulo 2**64.

The bytes are padded with zeros to whole tiles and read as little-endian 32-bit words. With `mix` the
finalizer of SplitMix64, and `stream(seed, i) = mix(seed + (i + 1) * GAMMA)`:

    tile_sum[t] = sum over j of word[t, j] * stream(key, j)
    fingerprint = mix(key ^ length in bytes) + sum over t of mix(tile_sum[t] + stream(~key, t))

Words are half as wide as their multipliers, so a change to a word has at most 31 trailing zero bits, and
with random multipliers a changed tile keeps its sum for at most one key in 2**33. With 64-bit words, two
top-bit flips would cancel for every other key. The outer `mix` keeps changes in different tiles from
cancelling, and the outer sum can be taken in any order.

Checkpoints and evidence bundles store fingerprints, so this definition and `derive_key` must never change.
"""

import hashlib

type Span = tuple[int, int]
"""The address and the length of a tensor's bytes."""

TILE_WORDS = 1024
TILE_BYTES = 4 * TILE_WORDS
MASK = 2**64 - 1
# These three are SplitMix64's constants.
GAMMA = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB


def derive_key(*parts: str | int) -> int:
    """Returns a 64-bit key that depends only on `parts`, so it draws from no generator that training uses."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def as_signed(value: int) -> int:
    """Returns the signed integer with the same 64 bits, which is how torch's int64 holds them."""
    return ((value + 2**63) & MASK) - 2**63
