"""The evidence's files."""

import dataclasses
import os
import stat
import threading
from types import SimpleNamespace

import pytest
import torch

from helpers.outside import require
from megatron_sdc import SDCError
from megatron_sdc.ops.diagnosis import bundle, save
from megatron_sdc.ops.diagnosis.capture import Capture

require("safetensors")

from safetensors.torch import save_file

ABOUT = bundle.About(
    training="/run",
    step=1,
    last_pass=0,
    check="layer_audit",
    tensor=None,
    origin=0,
    candidates={"GPU-1": "n1"},
    form="layer",
    part="decoder.layers.0",
    is_real=True,
    shows_dispute=True,
    key=7,
    blueprint={},
)
CPU = torch.device("cpu")


def write(sdc_dir, step=1, tree=None):
    folder = sdc_dir / "evidence" / bundle.bundle_name(f"20260101T{step:012}", step)
    bundle.write(folder, ABOUT, bundle.staged({"operands": tree or [torch.ones(64)]}))
    return folder / "rank0.safetensors"


def test_contents_come_back_with_their_layout(tmp_path):
    given = torch.randn(3, 5).bfloat16().t().requires_grad_()
    path = write(tmp_path, tree={"args": (given, None), "state": (b"\0\1", 2.5), "none": torch.zeros(0)})
    found = bundle.read(path).contents("operands", CPU)
    assert (found["state"], found["args"][1], len(found["none"])) == ((b"\0\1", 2.5), None, 0)
    assert torch.equal(found["args"][0], given)
    assert (found["args"][0].stride(), found["args"][0].requires_grad) == (given.stride(), True)


def test_a_draft_is_private_too_and_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    modes = []

    def disk_full(descriptor):
        modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        raise OSError(28, "No space left on device")

    (tmp_path / "evidence").mkdir(mode=0o755)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path)
    assert (modes, stat.S_IMODE((tmp_path / "evidence").stat().st_mode)) == ([0o600], 0o700)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_number_and_size_are_bounded(tmp_path, monkeypatch):
    paths = [write(tmp_path, step) for step in range(1, 6)]
    (tmp_path / "evidence" / "kept by hand").mkdir()
    bundle.prune(tmp_path / "evidence")
    assert [path.exists() for path in paths] == [False, False, True, True, True]
    assert (tmp_path / "evidence" / "kept by hand").exists()
    assert bundle.find(tmp_path, None) == paths[-1:]
    monkeypatch.setattr(bundle, "MOST_BYTES", 1 << 20)
    with pytest.raises(SDCError, match="the limit is 1 MiB"):
        write(tmp_path, 6, [torch.ones(1 << 20)])


def test_storage_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(save, "_SECONDS_TO_WRITE", 0)
    never = threading.Event()
    assert "did not answer" in save._in_time(never.wait)
    never.set()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "is cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "is cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"), "checksum does not match"),
        (lambda path: save_file({}, path, {"schema": "2"}), "has schema '2', and this release reads 1"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "is not evidence"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(spoil, message, tmp_path):
    spoil(path := write(tmp_path))
    with pytest.raises(SDCError, match=message):
        bundle.read(path)


def test_a_field_of_another_type_is_named(tmp_path):
    bundle.write(tmp_path / "bundle", dataclasses.replace(ABOUT, step="1"), bundle.staged({}))
    with pytest.raises(SDCError, match=r"rank0\.safetensors' has no valid 'step'"):
        bundle.read(tmp_path / "bundle" / "rank0.safetensors")


def test_missing_evidence_is_named(tmp_path):
    with pytest.raises(SDCError, match="a job needs --sdc-evidence"):
        bundle.find(tmp_path, None)
    with pytest.raises(SDCError, match=r"no evidence at .*typo"):
        bundle.find(tmp_path, tmp_path / "typo")


@pytest.mark.parametrize(
    ("part", "kept"), [("first", {"gradient"}), ("middle", {"input", "gradient"}), ("last", {"input"})]
)
def test_what_tells_tokens_or_labels_is_replaced(part, kept):
    values = {"input": torch.rand(8, 4), "gradient": torch.rand(8, 4), "tokens": torch.arange(1, 9)}
    recording = {
        "args": (values["input"],),
        "kwargs": {"ids": values["tokens"]},
        "output_grad": values["gradient"],
    }
    check, attempt = SimpleNamespace(model=SimpleNamespace(device=CPU)), SimpleNamespace(step=1)
    capture = Capture(check=check, attempt=attempt, part=part, ends=("first", "last"), whole_layers=set())
    saved = capture._without_tokens(recording).operands
    saved = {"input": saved["args"][0], "gradient": saved["output_grad"], "tokens": saved["kwargs"]["ids"]}
    assert {name for name in values if (saved[name] == values[name]).any()} == kept
