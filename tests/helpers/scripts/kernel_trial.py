"""Runs start-up's trial with Triton's interpreter as the device, and prints each variant that it launches."""

import contextlib
from unittest import mock

import torch
from triton.runtime.interpreter import InterpretedFunction

from megatron_sdc.kernels import (
    checksum_triton,
    fingerprint_cpu,
    fingerprint_triton,
    update_sums_triton,
    verification,
)

CPU = torch.device("cpu")
DEVICE = torch.device("cpu", 0)
variants = set()


def noting_variant(kernel, *args, run=InterpretedFunction.run, **options):
    first = next(value for value in args if isinstance(value, torch.Tensor))
    dtype, place = (
        str(first.dtype).removeprefix("torch."),
        "unaligned" if first.data_ptr() % 16 else "aligned",
    )
    variants.add(f"{kernel.fn.__name__} {dtype} {place}")
    return run(kernel, *args, **options)


@contextlib.contextmanager
def in_triton():
    with (
        mock.patch.object(fingerprint_cpu, "hash_spans", lambda *a: fingerprint_triton.hash_spans(*a, CPU)),
        mock.patch.object(verification, "column_sums", checksum_triton.column_sums),
        mock.patch.object(verification, "tile_sums", update_sums_triton.tile_sums),
        mock.patch.object(InterpretedFunction, "run", noting_variant),
    ):
        yield


def on_either(run):
    return lambda device: in_triton()(run)(CPU) if device is DEVICE else run(device)


if __name__ == "__main__":
    for name, trial in verification.TRIALS.items():
        verification.TRIALS[name] = trial._replace(run=on_either(trial.run))
    verification.verify_kernels(DEVICE)
    print(*sorted(variants), sep="\n")
