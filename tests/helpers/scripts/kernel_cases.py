"""Compares the Triton kernels with the CPU paths. Usage: kernel_cases.py PART [DEVICE]"""

import sys

import torch

from megatron_sdc.interfaces import Coefficients, Shard
from megatron_sdc.kernels.fingerprint import bytes_of, fingerprint, fingerprints

PARTS = ["views", "many", "huge", "tiles", "columns"]
KEYS = (0, 1, 2**63, 0xFEDCBA9876543210)
DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)


def samples(dtype, device="cpu"):
    """Returns views of random data in every kind of layout, by name."""
    generator = torch.Generator().manual_seed(dtype.itemsize)
    top = 2 if dtype is torch.bool else 256
    data = torch.randint(top, (5000 * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    values = data.to(device).view(dtype)
    return {
        "whole": values,
        "odd length": values[:4099],
        "unaligned": values[1:],
        "strided": values[3::7],
        "transposed": values.view(50, 100).t(),
        "expanded": values[:5].expand(3, 5),
        "one strided element": values[4::5000],
        "scalar": values[7],
        "empty": values[:0],
    }


def by_kernel(tensors, key, **shape):
    """Returns the Triton kernel's fingerprints, also for CPU tensors, which the interpreter reads."""
    from megatron_sdc.kernels import fingerprint_triton

    plain = [bytes_of(tensor) for tensor in tensors]
    spans = tuple((data.data_ptr(), data.nbytes) for data in plain)
    return fingerprint_triton.hash_spans(
        spans, key, tensors[0].device, fingerprint_triton.SHAPE._replace(**shape)
    ).tolist()


def compare(tensor, key, **shape):
    """Asserts that the Triton kernel and the CPU give a tensor the same fingerprint, and returns it."""
    expected = int(fingerprint(tensor.cpu(), key))
    assert by_kernel([tensor], key, **shape) == [expected], (tensor.dtype, tensor.shape)
    return expected


def many(device):
    data = torch.randint(256, (600_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    places = [(0, 0), (0, 300_000), (3, 4), (16, 16), (4096, 8192), (2, 140_000), (64, 600_000), (0, 0)]
    for count, key in zip((2, 3, 7, 8), KEYS, strict=True):
        moved = data.to(device)
        expected = fingerprints([data[start:end] for start, end in places[:count]], key).tolist()
        assert by_kernel([moved[start:end] for start, end in places[:count]], key) == expected


def columns(device):
    from megatron_sdc.kernels import checksum_triton
    from megatron_sdc.kernels.checksum import column_sums

    generator = torch.Generator().manual_seed(0)
    dtypes = [torch.float32, torch.float16]
    if device != "cpu":
        dtypes.append(torch.bfloat16)
    for shape in ((1, 1), (1, 127), (3, 5000), (33, 130), (70, 2033), (1, 40_000)):
        for dtype in dtypes:
            rows = torch.randn(shape, generator=generator).to(dtype)
            found = checksum_triton.column_sums(rows.to(device), programs=8 * min(shape[0], 8)).cpu()
            torch.testing.assert_close(found, column_sums(rows), rtol=1e-5, atol=1e-4)


def views(device):
    for number, dtype in enumerate(DTYPES):
        for view in samples(dtype, device).values():
            compare(view, KEYS[number % len(KEYS)])
    # These lengths are around the ends of a block and of a program's part.
    data = torch.randint(256, (300_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for length in (16_383, 16_384, 16_385, 131_071, 131_072, 131_073, 299_000):
        for start in range(4):
            compare(data.to(device)[start : start + length], KEYS[start])


def shards(device):
    """Yields optimizer shards of several sizes, with two moments, one or none."""
    generator = torch.Generator().manual_seed(0)
    rates = Coefficients(1, 1, 1.7, 1e-6, 1)
    for size, moments in ((1, 2), (1024, 2), (5000, 2), (1500, 1), (70, 0)):
        master, first, second = torch.randn(3, size, generator=generator).to(device)
        first = first if moments >= 1 else None
        second = second.square() if moments == 2 else None
        yield Shard(name="", slot=0, master=master, exp_avg=first, exp_avg_sq=second, coefficients=rates)


def tiles(device):
    from megatron_sdc.kernels import update_sums_triton
    from megatron_sdc.kernels.update_sums import tile_sums

    found = update_sums_triton.tile_sums(list(shards(device))).cpu()
    torch.testing.assert_close(found, tile_sums(list(shards("cpu"))), rtol=1e-4, atol=1e-3)


def huge(device):
    data = torch.zeros(2**31 + 2**23 + 5, dtype=torch.uint8, device=device)
    data[[3, 2**31 - 1, 2**31 + 4097, -1]] = 201
    # Large blocks only make the interpreter finish sooner.
    shape = {"tiles": 1024, "rounds": 8} if device == "cpu" else {}
    digest = compare(data, KEYS[-1], **shape)
    for position in (2**31 + 4097, -1):
        data[position] ^= 1
        assert int(fingerprint(data, KEYS[-1])) != digest
        data[position] ^= 1


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] if sys.argv[2:] else "cpu")
    print("equal")
