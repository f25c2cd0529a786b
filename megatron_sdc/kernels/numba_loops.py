"""The four kernels for a CPU, each as one loop that Numba compiles: about five times as fast as NumPy.

Only compiled.py imports this module. Numba's cache notices a change only to this file, so touch it after
changing a constant that it imports.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic
from numpy.typing import NDArray

from megatron_sdc.kernels import fingerprint_scheme
from megatron_sdc.kernels.checksum import LINES, WIDTH
from megatron_sdc.kernels.fingerprint_scheme import TILE_BYTES, TILE_WORDS
from megatron_sdc.kernels.update_sums import PUBLISHED_EPSILON, TILE

_GAMMA, _MIX_FIRST, _MIX_SECOND = map(
    np.uint64, (fingerprint_scheme.GAMMA, fingerprint_scheme.MIX_FIRST, fingerprint_scheme.MIX_SECOND)
)
_CACHE_LINE = 64
_ZERO, _EPSILON = np.float32(0), np.float32(PUBLISHED_EPSILON)
# Sums may be taken in any order, but NaN and Inf must survive them.
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"reassoc"}}


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    """Casts an integer address to a pointer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), generate


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Asks the processor to load one cache line."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, number = context.get_value_type(numba.types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_second_level, as_data = number(0), number(2), number(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], pointer), for_reading, into_second_level, as_data]
        )
        return context.get_dummy_value()

    return numba.types.void(address), generate


@numba.njit("void(int64, int64)", **_OPTIONS)
def _read_ahead(address: int, length: int) -> None:
    """Prefetches a range, since the processor's own prefetching stops at each page. Any address is safe."""
    for offset in range(0, length, _CACHE_LINE):
        _prefetch(address + offset)


@numba.njit("uint64(uint64)", **_OPTIONS)
def _mix(value: Any) -> Any:
    value = (value ^ value >> np.uint64(30)) * _MIX_FIRST
    value = (value ^ value >> np.uint64(27)) * _MIX_SECOND
    return value ^ value >> np.uint64(31)


@numba.njit("uint64(uint64, int64)", **_OPTIONS)
def _stream(seed: Any, index: int) -> Any:
    return _mix(seed + np.uint64(index + 1) * _GAMMA)


@numba.njit("uint64(uint32[::1], uint64[::1])", **_OPTIONS)
def _weighted_sum(words: NDArray[np.uint32], multipliers: NDArray[np.uint64]) -> Any:
    total = np.uint64(0)
    for word in range(TILE_WORDS):
        total += np.uint64(words[word]) * multipliers[word]
    return total


@numba.njit("uint64[::1](int64[:, ::1], uint64)", **_OPTIONS)
def hash_spans(spans: NDArray[np.int64], key: np.uint64) -> NDArray[np.uint64]:
    """Returns the fingerprint of each row of `spans`, which is an address and a length in bytes."""
    multipliers = np.empty(TILE_WORDS, np.uint64)
    totals = np.empty(len(spans), np.uint64)
    for word in range(TILE_WORDS):
        multipliers[word] = _stream(key, word)
    spare = np.empty(TILE_WORDS, np.uint32)
    spare_bytes = spare.view(np.uint8)
    for span in range(len(spans)):
        address, length = spans[span, 0], spans[span, 1]
        total = _mix(key ^ np.uint64(length))
        for tile in range(-(-length // TILE_BYTES)):
            start, size = address + tile * TILE_BYTES, min(length - tile * TILE_BYTES, TILE_BYTES)
            _read_ahead(start + size, min(address + length - start - size, TILE_BYTES))
            # A partial or unaligned tile is copied into a whole, aligned one first.
            if size < TILE_BYTES or address % 4:
                data = numba.carray(_pointer(start), size, np.uint8)
                spare[:] = 0
                for byte in range(size):
                    spare_bytes[byte] = data[byte]
                tile_sum = _weighted_sum(spare, multipliers)
            else:
                tile_sum = _weighted_sum(numba.carray(_pointer(start), TILE_WORDS, np.uint32), multipliers)
            total += _mix(tile_sum + _stream(~key, tile))
        totals[span] = total
    return totals


@numba.njit("void(int64[:, ::1], float32[:, ::1], float32[:, ::1])", **_OPTIONS)
def tile_sums(table: NDArray[np.int64], factors: NDArray[np.float32], sums: NDArray[np.float32]) -> None:
    """Fills `sums` for `update_sums.tile_sums`, given `Shards.address_table` and `divisor_terms`."""
    row = 0
    for shard in range(len(table)):
        master_address, exp_avg_address, exp_avg_sq_address, length = table[shard]
        unbias, epsilon = factors[shard]
        for start in range(0, length, TILE):
            size = min(length - start, TILE)
            weights = numba.carray(_pointer(master_address + 4 * start), size, np.float32)
            exp_avg = numba.carray(_pointer(exp_avg_address + 4 * start), size, np.float32)
            exp_avg_sq = numba.carray(_pointer(exp_avg_sq_address + 4 * start), size, np.float32)
            total, magnitudes, steps, squared_steps, squared_ratios = 0.0, _ZERO, _ZERO, _ZERO, _ZERO
            for index in range(size):
                total += weights[index]
                magnitudes += abs(weights[index])
            if exp_avg_address and exp_avg_sq_address:
                for index in range(size):
                    root = np.sqrt(exp_avg_sq[index])
                    step, ratio = (
                        exp_avg[index] / (root * unbias + epsilon),
                        exp_avg[index] / (root + _EPSILON),
                    )
                    steps += step
                    squared_steps += step * step
                    # An infinite second moment gives a step of zero, so it must show in another way.
                    squared_ratios += ratio * ratio + _ZERO * root
            elif exp_avg_address:
                for index in range(size):
                    steps += exp_avg[index]
                    squared_steps += exp_avg[index] * exp_avg[index]
                squared_ratios = squared_steps
            sums[row] = np.float32(total), magnitudes, steps, squared_steps, squared_ratios
            row += 1


@numba.njit("void(float32[:, ::1], float64[:, :, ::1])", **_OPTIONS)
def column_sums(rows: NDArray[np.float32], totals: NDArray[np.float64]) -> None:
    """Adds the rows' sums and sums of squares to `totals`, whose shape is (2, row buckets, WIDTH)."""
    sums, squares = np.empty(WIDTH, np.float32), np.empty(WIDTH, np.float32)
    for row in range(len(rows)):
        row_bucket = row % totals.shape[1]
        for start in range(0, rows.shape[1], LINES * WIDTH):
            chunk = rows[row, start : start + LINES * WIDTH]
            sums[:] = squares[:] = 0
            for line_start in range(0, len(chunk), WIDTH):
                line = chunk[line_start : line_start + WIDTH]
                _read_ahead(line.ctypes.data + 4 * WIDTH, 4 * WIDTH)
                for column in range(len(line)):
                    sums[column] += line[column]
                    squares[column] += line[column] * line[column]
            for column in range(WIDTH):
                totals[0, row_bucket, column] += sums[column]
                totals[1, row_bucket, column] += squares[column]


@numba.njit("void(float32[::1], float32, float32[:, ::1])", **_OPTIONS)
def sketch(values: NDArray[np.float32], floor: float, result: NDArray[np.float32]) -> None:
    """Writes the sketch of `values` to `result`, which starts at zero. `floor` is added to each norm."""
    sums, norms = result[0], result[1]
    width = result.shape[1]
    for start in range(0, len(values), width):
        row = values[start : start + width]
        for bucket in range(len(row)):
            sums[bucket] += row[bucket]
            norms[bucket] += row[bucket] * row[bucket]
    for bucket in range(width):
        norms[bucket] = np.sqrt(norms[bucket]) + floor
