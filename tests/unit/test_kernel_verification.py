"""The trial of all kernels at start-up, and the folder that Triton compiles into."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from helpers import SCRIPTS
from helpers.processes import run_command
from megatron_sdc.errors import SDCError
from megatron_sdc.kernels import verification
from megatron_sdc.kernels.verification import private_triton_cache, verify_kernels

CPU = torch.device("cpu")
ENTRY_POINTS = [("fingerprint", "fingerprints"), ("checksum", "column_sums"), ("update sums", "tile_sums")]


@pytest.fixture(autouse=True)
def default_cache(monkeypatch):
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("name", "function"), ENTRY_POINTS)
def test_one_wrong_value_of_any_kernel_is_refused(name, function, monkeypatch):
    right = getattr(verification, function)

    def wrong_once(*args):
        monkeypatch.setattr(verification, function, right)
        result = right(*args).contiguous()
        result.view(-1)[-1] += 1
        return result

    verify_kernels(CPU)
    monkeypatch.setattr(verification, function, wrong_once)
    with pytest.raises(SDCError, match=f"the {name} kernel gives wrong results on cpu"):
        verify_kernels(CPU)


@pytest.mark.parametrize(("name", "function"), ENTRY_POINTS)
def test_a_kernel_that_does_not_compile_is_named(name, function, monkeypatch):
    def fail(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(verification, function, fail)
    with pytest.raises(SDCError, match=f"the {name} kernel does not run on cpu.*no C compiler"):
        verify_kernels(CPU)


def test_the_trial_draws_no_random_number():
    before = torch.get_rng_state()
    verify_kernels(CPU)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_tritons_kernels_pass_the_trial_in_each_variant():
    code, output = run_command(
        [sys.executable, SCRIPTS / "kernel_trial.py"], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert code == 0, output
    types = ("bfloat16", "float16", "float32")
    columns = [f"column_kernel {dtype} {place}" for dtype in types for place in ("aligned", "unaligned")]
    others = ["hash_many int64 aligned", "hash_one int64 aligned", "tile_kernel int64 aligned"]
    assert output.splitlines()[-9:] == [*columns, *others]


def test_only_our_kernels_are_compiled_into_a_private_folder(monkeypatch):
    from triton import knobs

    usual, folders, right = knobs.cache.dir, [], verification.tile_sums

    def noting_folder(shards):
        folder = Path(knobs.cache.dir)
        folders.append((folder, folder.exists() and folder.stat().st_mode & 0o777))
        return right(shards)

    monkeypatch.setattr(verification, "tile_sums", noting_folder)
    verify_kernels(CPU)
    folder, mode = folders[0]
    assert (folder.name.startswith("megatron-sdc-triton-"), mode, folder.exists()) == (True, 0o700, False)
    assert (knobs.cache.dir, "TRITON_CACHE_DIR" in os.environ) == (usual, False)


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_the_users_folder_is_kept(variable, monkeypatch, tmp_path):
    from triton import knobs

    monkeypatch.setenv(variable, str(tmp_path))
    with private_triton_cache():
        assert Path(knobs.cache.dir).is_relative_to(tmp_path)
    assert os.environ[variable] == str(tmp_path)


@pytest.mark.skipif(not hasattr(os, "ST_NOEXEC"), reason="only Linux has this flag")
def test_a_temporary_folder_that_cannot_hold_libraries_is_not_used(monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with private_triton_cache():
        assert "TRITON_CACHE_DIR" not in os.environ


def test_the_preflight_and_the_diagnosis_compile_into_a_private_folder(monkeypatch):
    from triton import knobs

    from megatron_sdc.ops.diagnosis.devices import open_device_set

    lone_rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in lone_rank.items():
        monkeypatch.setenv(name, str(value))
    with open_device_set(on_cpu=True):
        assert Path(knobs.cache.dir).name.startswith("megatron-sdc-triton-")
