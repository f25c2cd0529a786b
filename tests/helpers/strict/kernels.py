"""Triton's launches. The plugin's code around a launch runs, and a function here does the arithmetic.

Triton's interpreter, with which test_triton_kernels.py tests the kernels themselves, is too slow for a job.
Each function has the name of its kernel, takes the arguments by name, and returns the tensor that it writes.
"""

import ctypes

import numpy as np
from triton.runtime.jit import JITFunction

from helpers.strict import memory, operators, report
from helpers.strict.memory import DEVICE, HOST
from helpers.strict.streams import current_stream, thread, unchecked
from megatron_sdc.kernels import checksum, fingerprint_cpu, update_sums

_hash_spans = fingerprint_cpu.hash_spans


def _hash(spans, key, totals):
    for address, length in spans:
        memory.read_at(address, length, DEVICE, current_stream())
    return totals.add_(_hash_spans(spans, key % 2**64))


def hash_one(address, length, key, totals, **_):
    return _hash([(address, length)], key, totals)


def hash_many(table, count, key, totals, **_):
    return _hash([(address, length) for _, address, length in table[:count].tolist()], key, totals)


def column_kernel(data, parts, rows, length, **_):
    if not data.is_contiguous():
        report.violation("address", "a kernel takes a strided tensor to be contiguous")
    parts.zero_()[0] = checksum._on_cpu(data.detach().reshape(rows, length))
    return parts


def _floats_at(address, count):
    memory.read_at(address, 4 * count, DEVICE, current_stream())
    return np.frombuffer((ctypes.c_float * count).from_address(address), np.float32)


def tile_kernel(table, factors, sums, **_):
    rows = sums.numpy()
    for (*addresses, count, first), (unbias, epsilon) in zip(table.tolist(), factors.numpy(), strict=True):
        weights, exp_avg, exp_avg_sq = (_floats_at(at, count) if at else None for at in addresses)
        with np.errstate(all="ignore"):
            steps = ratios = np.zeros(count, np.float32) if exp_avg is None else exp_avg
            if exp_avg_sq is not None:
                root = np.sqrt(exp_avg_sq)
                ratios = steps / (root + update_sums.PUBLISHED_EPSILON) + 0 * root
                steps = steps / (root * unbias + epsilon)
            terms = np.stack([weights, abs(weights), steps, steps * steps, ratios * ratios])
            terms = np.pad(terms, ((0, 0), (0, -count % update_sums.TILE)))
            tiles = terms.reshape(len(terms), -1, update_sums.TILE).sum(2).T
        rows[first : first + len(tiles)] = tiles
    return sums


_KERNELS = {kernel.__name__: kernel for kernel in (hash_one, hash_many, column_kernel, tile_kernel)}


def _launch(kernel, *args, grid, warmup, **kwargs):
    name, stream = kernel.__name__, current_stream()
    if name not in _KERNELS:
        report.violation("kernel", f"the stand-in has no arithmetic for {name}")
        raise NotImplementedError(name)
    report.count(f"launches of {name}")
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    stream.start_work()
    for tensor in operators.tensors_in(arguments.values()):
        if memory.side_of(tensor) == HOST:
            report.violation("address", f"{name} is given a host tensor")
        memory.use(tensor, stream, writes=False)
    with unchecked():
        written = _KERNELS[name](**arguments)
    memory.use(written, stream, writes=True)


def _hash_on_host(spans, key):
    thread.host.start_work()
    for address, length in spans:
        memory.read_at(address, length, HOST, thread.host)
    return _hash_spans(spans, key)


def install():
    JITFunction.run = _launch
    fingerprint_cpu.hash_spans = _hash_on_host
