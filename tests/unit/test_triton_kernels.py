"""The Triton kernels, in the interpreter and through the compiler."""

import os
import sys

import pytest

from helpers import SCRIPTS
from helpers.processes import run_command
from helpers.scripts.kernel_cases import PARTS

KERNEL_CASES = SCRIPTS / "kernel_cases.py"


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.thorough("huge")
def test_kernel_in_the_interpreter_gives_the_cpu_bits(part):
    # Triton reads this switch when the kernel is defined, so it takes a process of its own.
    code, output = run_command(
        [sys.executable, KERNEL_CASES, part], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert (code, output.splitlines()[-1]) == (0, "equal"), output


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("name", ["hash_one", "hash_many", "tile_kernel", "column_kernel"])
@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_kernel_compiles(architecture, name, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from megatron_sdc.kernels import checksum_triton, fingerprint_triton, update_sums_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    shape = {"TILES": fingerprint_triton.SHAPE.tiles, "ROUNDS": fingerprint_triton.SHAPE.rounds}
    function, types, constants = {
        "hash_one": (fingerprint_triton.hash_one, "i64 i64 i64 *i64", shape),
        "hash_many": (fingerprint_triton.hash_many, "*i64 i32 i64 *i64", shape),
        "tile_kernel": (update_sums_triton.tile_kernel, "*i64 *i64 *fp32 *fp32", {}),
        "column_kernel": (
            checksum_triton.column_kernel,
            "*bf16 *fp32 i64 i64",
            {"LINES": checksum_triton.LINES},
        ),
    }[name]
    signature = dict(zip(function.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(function, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    # Narrower loads would not reach the memory's bandwidth.
    assert "hash" not in name or "ld.global.v4.b32" in compiled.asm["ptx"]
