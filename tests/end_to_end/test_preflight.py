"""`megatron-sdc preflight`, on real processes."""

import os
import re
import sys

import pytest

from helpers import diagnosis
from helpers.processes import ENVIRONMENT, run_command
from megatron_sdc import cli
from megatron_sdc.formats.device_ledger import QUARANTINE, STRIKE, DeviceLedger
from megatron_sdc.formats.verdict_file import read_verdict_file

BAD_ATTENTION = ("faulty", "scaled_dot_product_attention", "mode=permanent,pattern=column:3")


def entries(job, kind):
    return [(entry.device, entry.node) for entry in DeviceLedger(job.folder / "the ledger").entries(kind)]


def test_healthy_devices_pass_under_torchrun_without_megatron(tmp_path, port):
    folder = tmp_path / "a run"
    folder.mkdir()
    (folder / "verdict.json").write_text("an earlier launch's")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "-m", "megatron_sdc", "preflight", "--cpu", "--dir", folder]
    code, output = run_command(command, env=os.environ | ENVIRONMENT | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert code == 0, output[-3000:]
    assert "passed. 2 devices on 1 node did 16 exercises" in output
    assert "warning:" not in output
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", output, re.M))
    assert "megatron_sdc.ops.diagnosis.exercises" in imported
    assert "megatron" not in imported
    assert read_verdict_file(folder) is None


def test_an_outvoted_device_is_named_and_quarantined_although_the_kernel_is_noisy(tmp_path):
    quirks = {rank: [("noisy_attention",), *[BAD_ATTENTION] * (rank == 0)] for rank in range(3)}
    job = diagnosis.run(tmp_path, "preflight", quirks=quirks, as_srun=True)
    job.assert_exit(86)
    assert job.first_strikes == [(0, 1)]
    stop = read_verdict_file(tmp_path / "sdc")
    assert (stop.verdict, stop.check, stop.step, stop.bad_nodes) == ("hardware", "preflight", 0, ["node0"])
    assert (stop.launch, stop.job_nodes) == ("this", ["node0", "node1", "node2"])
    assert job.verdict["tensor"] == "bf16.attention.output"
    assert entries(job, QUARANTINE) == [("node0/cpu:0", "node0")]


def test_rounding_a_one_off_and_another_model_stop_nothing(tmp_path):
    once = ("faulty", "softmax", "call=2,pattern=nan")
    quirks = {1: [("matmul_in_halves",)], 2: [once], 3: [("other_model",)]}
    job = diagnosis.run(tmp_path, "preflight", ranks=4, quirks=quirks)
    job.assert_exit(0)
    assert job.first_strikes == [(2, 1)]
    assert re.search(
        r"differ by rounding, from bf16.square_matmul.output, on: rank 1, [^;]*\. Compare", job.log
    )
    assert "for lack of a peer, on: rank 3" in job.log
    assert job.outcomes == [(0, "transient", [2], "none")]
    assert (entries(job, QUARANTINE), entries(job, STRIKE)) == ([], [("node2/cpu:2", "node2")])
    assert read_verdict_file(tmp_path / "sdc") is None


def test_two_devices_that_differ_are_inconclusive(tmp_path):
    job = diagnosis.run(tmp_path, "preflight", ranks=2, quirks={1: [BAD_ATTENTION]})
    job.assert_exit(86)
    assert job.first_strikes == [(1, 1)]
    assert job.outcomes == [(0, "inconclusive", [0, 1], "stop")]
    assert read_verdict_file(tmp_path / "sdc").bad_nodes == entries(job, QUARANTINE) == []


def test_a_known_answer_decides_between_two_devices_even_for_the_lowest_bit(tmp_path):
    quirks = {1: [("faulty", "matmul", "mode=permanent,pattern=bits:0x1")]}
    job = diagnosis.run(tmp_path, "preflight", ranks=2, quirks=quirks)
    job.assert_exit(86)
    assert job.first_strikes == [(1, 1)]
    assert job.outcomes == [(0, "hardware", [1], "stop")]
    assert "small-integer test" in job.verdict["evidence"][0]["reason"]


@pytest.mark.parametrize("command", ["preflight", "diagnose"])
def test_without_a_launcher_the_command_says_so(command, tmp_path, monkeypatch, capsys):
    for name in ("RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SystemExit, match="2"):
        cli.main([command, "--cpu", "--dir", str(tmp_path)])
    assert "under torchrun or srun" in capsys.readouterr().err
