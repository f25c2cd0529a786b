import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import run_command
from kernel_cases import DTYPES, KEYS, samples

from megatron_sdc.fingerprint import bytes_of, fingerprint, verify_device

KERNEL_CASES = Path(__file__).with_name("kernel_cases.py")


def by_definition(data, key):
    """The formula in scheme.py, in Python's own integers."""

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
def test_cpu_path_follows_the_definition(length):
    data = random.Random(length).randbytes(length)
    tensor = torch.tensor(list(data), dtype=torch.uint8)
    assert [int(fingerprint(tensor, key)) % 2**64 for key in KEYS] == [
        by_definition(data, key) for key in KEYS
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_views_hash_as_their_elements(dtype):
    for name, view in samples(dtype).items():
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
        data = view.view(integers).numpy().tobytes()
        assert int(fingerprint(view, KEYS[-1])) % 2**64 == by_definition(data, KEYS[-1]), name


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


@pytest.mark.parametrize("part", ["views", "huge", "tiles"])
def test_kernel_in_the_interpreter_gives_the_cpu_bits(part):
    # Triton reads this switch when the kernel is defined, so it takes a process of its own.
    code, output = run_command(
        [sys.executable, KERNEL_CASES, part], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert (code, output.splitlines()[-1]) == (0, "equal"), output


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_kernel_compiles(architecture, aligned, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from megatron_sdc.fingerprint import kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"ALIGNED": aligned, "TILES": kernel.TILES_PER_BLOCK, "ROUNDS": kernel.ROUNDS}
    types = {"data": "*u8", "total": "*i64", "length": "i64", "word_seed": "i64", "tile_seed": "i64"}
    source = triton.compiler.ASTSource(
        kernel.hash_kernel, types | dict.fromkeys(constants, "constexpr"), constants
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_update_guards_kernel_compiles(architecture, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from megatron_sdc.fingerprint.tile_kernel import tile_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = {"owners": "*i64", "table": "*i64", "factors": "*fp32", "sums": "*fp32"}
    compiled = triton.compile(
        triton.compiler.ASTSource(tile_kernel, types), target=GPUTarget("cuda", architecture, 32)
    )
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["views", "huge", "tiles"])
def test_kernel_on_a_gpu_gives_the_cpu_bits(part):
    verify_device(torch.device("cuda"))
    code, output = run_command([sys.executable, KERNEL_CASES, part, "cuda"])
    assert (code, output.splitlines()[-1]) == (0, "equal"), output
