"""The CPU's fingerprints and sums follow their definitions, and miss no damage."""

import random
import sys

import numpy as np
import pytest
import torch

from helpers.outside import require
from helpers.processes import run_command
from helpers.scripts.kernel_cases import DTYPES, KEYS, samples, shards
from megatron_sdc.kernels import compiled
from megatron_sdc.kernels.checksum import column_sums
from megatron_sdc.kernels.fingerprint import bytes_of, fingerprint, fingerprints
from megatron_sdc.kernels.update_sums import tile_sums


@pytest.fixture(params=["numpy", "numba"])
def each_cpu_path(request, monkeypatch):
    require(request.param)
    monkeypatch.setattr(compiled, "is_wanted", request.param == "numba")
    assert (compiled.loops() is not None) == compiled.is_wanted


def by_definition(data, key):
    """Computes the formula of fingerprint_scheme.py in Python's own integers."""

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def stream(seed, index):
        return mix(seed + (index + 1) * 0x9E3779B97F4A7C15)

    total = mix(key ^ len(data))
    for tile, start in enumerate(range(0, len(data), 4096)):
        words = [int.from_bytes(data[at : at + 4], "little") for at in range(start, start + 4096, 4)]
        total += mix(sum(word * stream(key, j) for j, word in enumerate(words)) + stream(~key, tile))
    return total % 2**64


@pytest.mark.parametrize("length", [0, 1, 3, 4, 4095, 4096, 4097, 12_345])
def test_cpu_path_follows_the_definition(length, each_cpu_path):
    data = random.Random(length).randbytes(length)
    tensor = torch.tensor(list(data), dtype=torch.uint8)
    assert [int(fingerprint(tensor, key)) % 2**64 for key in KEYS] == [
        by_definition(data, key) for key in KEYS
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_views_hash_as_their_elements(dtype, each_cpu_path):
    for name, view in samples(dtype).items():
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
        data = view.view(integers).numpy().tobytes()
        assert int(fingerprint(view, KEYS[-1])) % 2**64 == by_definition(data, KEYS[-1]), name


def test_many_at_once_hash_as_each_alone(each_cpu_path):
    views = [view for dtype in DTYPES for view in samples(dtype).values()]
    assert fingerprints(views, KEYS[-1]).tolist() == [int(fingerprint(view, KEYS[-1])) for view in views]


def test_a_tensor_whose_memory_was_freed_is_an_error():
    freed = torch.ones(5000)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        fingerprints([freed], 0)


@pytest.mark.parametrize("shape", [(1, 5), (2, 127), (3, 140_000), (70, 1100)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_column_sums_follow_their_definition(shape, dtype, each_cpu_path):
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = torch.zeros(2, min(shape[0], 32), 127, dtype=torch.float64)
    for number, row in enumerate(rows.double()):
        expected[:, number % 32].index_add_(1, torch.arange(len(row)) % 127, torch.stack([row, row**2]))
    torch.testing.assert_close(column_sums(rows), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_sums_keep_what_is_not_finite(value, each_cpu_path):
    shard = list(shards("cpu"))[2]
    shard.master[1500] = shard.exp_avg[3000] = value
    assert (~tile_sums([shard]).isfinite()).sum(1).tolist() == [0, 2, 3, 0, 0]
    assert (~column_sums(shard.master[None]).isfinite()).nonzero()[:, 2].tolist() == [1500 % 127] * 2


def test_an_infinite_second_moment_shows_in_its_tile(each_cpu_path):
    shard = next(
        shard for shard in shards("cpu") if shard.exp_avg_sq is not None and len(shard.exp_avg_sq) > 2048
    )
    shard.exp_avg_sq[1500] = float("inf")
    assert (~tile_sums([shard]).isfinite()).any(1).nonzero().tolist() == [[1]]


def test_compiled_tile_sums_are_numpys(monkeypatch):
    require("numba")
    found = []
    for is_wanted in (False, True):
        monkeypatch.setattr(compiled, "is_wanted", is_wanted)
        found.append(tile_sums(list(shards("cpu"))))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_without_numba_numpy_does_the_work():
    code = (
        "import sys, torch; sys.modules['numba'] = None\n"
        "from megatron_sdc.kernels import compiled\n"
        "from megatron_sdc.kernels.fingerprint import fingerprint\n"
        "compiled.is_wanted = True; print(compiled.loops(), int(fingerprint(torch.ones(9), 1)))"
    )
    assert run_command([sys.executable, "-c", code]) == (0, f"None {int(fingerprint(torch.ones(9), 1))}\n")


def _flip(words, rng):
    words[rng.randrange(len(words))] ^= 1 << rng.randrange(16)


def _strided_flips(words, rng):
    stride = rng.choice([1, 2, 3, 4, 8, 32, 128, 1024, 2048])
    words[rng.randrange(stride) :: stride][: rng.choice([2, 4, 8, 64, 4096])] ^= 1 << rng.randrange(16)


def _top_bit_pair(words, rng):
    # The top bits of two 16-, 32- or 64-bit words, half of the time at the same place in two tiles.
    width = rng.choice([1, 2, 4])
    first, second = rng.sample(range(width - 1, 4096, width), 2)
    words[[first, rng.choice([second, first + 2048])]] ^= 0x8000


def _swap(words, rng):
    width = rng.choice([1, 2, 4, 2048])
    blocks = words[: len(words) // width * width].reshape(-1, width)
    pair = rng.sample(range(len(blocks)), 2)
    blocks[pair] = blocks[pair[::-1]]


def _compensating_pair(words, rng):
    first, second = rng.sample(range(4096), 2)
    delta = rng.choice([1, 4096, 0x8000])
    words[first : first + 1] += delta
    words[rng.choice([second, first + 2048]) :][:1] -= delta


def _tail_byte(words, rng):
    words.view(np.uint8)[-rng.randrange(1, 9)] ^= rng.randrange(1, 256)


@pytest.mark.parametrize(
    "damage",
    [_flip, _strided_flips, _top_bit_pair, _swap, _compensating_pair, _tail_byte],
    ids=lambda f: f.__name__,
)
def test_no_damage_is_missed(damage):
    rng, values = random.Random(damage.__name__), np.random.default_rng(0)
    changed = 0
    for _ in range(3000):
        length = rng.randrange(6200, 9000)
        # Mostly zeros, as in a sparse gradient, is the harder case for a linear hash.
        original = values.integers(0, 2**16, length, dtype=np.uint16) * (values.random(length) < rng.random())
        damaged = original.copy()
        damage(damaged, rng)
        if not np.array_equal(original, damaged):
            key = rng.getrandbits(64)
            changed += 1
            assert fingerprint(torch.from_numpy(original), key) != fingerprint(torch.from_numpy(damaged), key)
    assert changed > 2000


def test_length_and_key_count():
    digests = [
        int(fingerprint(torch.zeros(n, dtype=torch.uint8), key)) for n in (0, 1, 4, 4096) for key in KEYS
    ]
    assert len(set(digests)) == len(digests)


def test_a_contiguous_tensor_is_not_copied():
    tensor = torch.ones(9, 9)
    assert bytes_of(tensor).data_ptr() == tensor.data_ptr()
