"""The fingerprint in NumPy."""

import functools

import numpy as np
from numpy.typing import NDArray

from megatron_sdc.fingerprint import scheme
from megatron_sdc.fingerprint.scheme import MASK, TILE_BYTES, TILE_WORDS

type Words = NDArray[np.uint64]


def _mix(values: Words) -> Words:
    values = (values ^ values >> np.uint64(30)) * np.uint64(scheme.MIX_FIRST)
    values = (values ^ values >> np.uint64(27)) * np.uint64(scheme.MIX_SECOND)
    return values ^ values >> np.uint64(31)


def _stream(seed: int, count: int) -> Words:
    return _mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(scheme.GAMMA) + np.uint64(seed & MASK))


@functools.lru_cache(maxsize=8)
def _multipliers(key: int) -> Words:
    return _stream(key, TILE_WORDS)


def hash_bytes(data: NDArray[np.uint8], key: int) -> int:
    multipliers = _multipliers(key)
    whole_tiles, tail = divmod(data.size, TILE_BYTES)
    sums = np.empty(whole_tiles + bool(tail), dtype=np.uint64)
    words = data[: data.size - tail].view("<u4").reshape(whole_tiles, TILE_WORDS)
    # einsum widens the words through a small buffer, so no copy of the input is made.
    np.einsum("tj,j->t", words, multipliers, out=sums[:whole_tiles])
    if tail:
        padded = np.zeros(TILE_BYTES, dtype=np.uint8)
        padded[:tail] = data[-tail:]
        sums[-1] = padded.view("<u4") @ multipliers
    total = int(_mix(sums + _stream(~key, sums.size)).sum())
    return scheme.as_signed(total + scheme.length_term(data.size, key))
