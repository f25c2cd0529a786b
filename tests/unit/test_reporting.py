"""Messages, records and the files that hold them."""

import json
import resource
import sys

import pytest
import torch

from helpers.processes import run_command
from megatron_sdc.comm.identity import node_name
from megatron_sdc.config import SDCConfig
from megatron_sdc.core import stopwatch
from megatron_sdc.core.reporter import Reporter
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.formats.identity import Identity
from megatron_sdc.formats.io import append_line, write_atomically
from megatron_sdc.verdict.types import Action, Attribution, Incident, Verdict


def incident(verdict, ranks=(), proposed_action=Action.STOP):
    attribution = Attribution(
        verdict=verdict, check="layer_audit", reason="Why.", ranks=ranks, proposed_action=proposed_action
    )
    return Incident(step=7, verdict=verdict, action=proposed_action, attempts=1, attributions=(attribution,))


def reporter(folder, devices=3):
    identities = [Identity(f'nöde "{rank}"', f"GPU-{rank}", "H100") for rank in range(devices)]
    return Reporter(SDCConfig(), identities, EventFiles(folder), speaks=True)


def test_a_verdict_that_cannot_be_written_is_printed(tmp_path, capsys):
    reporter(tmp_path / "gone").incidents([incident(Verdict.HARDWARE, (1,))])
    line = next(line for line in capsys.readouterr().out.splitlines() if "cannot write verdict.json" in line)
    assert json.loads(line.partition("It would hold: ")[2])["nodes"] == ['nöde "1"']


def test_long_lists_are_cut_in_the_message_and_whole_in_the_record(tmp_path, capsys):
    reporter(tmp_path, 1000).incidents([incident(Verdict.INCONCLUSIVE, tuple(range(1000)))])
    assert "and 992 more" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "verdict.json").read_text())["ranks"]) == 1000


@pytest.mark.parametrize("verdict", list(Verdict))
def test_every_verdict_has_a_full_message(tmp_path, capsys, verdict):
    reporter(tmp_path).incidents([incident(verdict)])
    labels = [line[6:23].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert labels == ["evidence:", "first differs:", "weights:", "done:", "next:"]


def test_a_torn_line_does_not_swallow_the_next(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_bytes(b'{"a": 1}\n{"b"')
    append_line(path, b'{"c": 3}')
    assert path.read_bytes() == b'{"a": 1}\n{"b"\n{"c": 3}\n'


@pytest.mark.parametrize("write", [append_line, write_atomically])
def test_a_write_that_runs_out_of_room_leaves_the_old_content(tmp_path, write):
    path = tmp_path / "file"
    path.write_bytes(b"old\n")
    code = (
        f"import pathlib, resource, sys; from megatron_sdc.formats.io import {write.__name__} as write; "
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (20, 20)); write(pathlib.Path(sys.argv[1]), b'x' * 99)"
    )
    assert "File too large" in run_command([sys.executable, "-c", code, path])[1]
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old\n"]


def test_node_name_prefers_slurm_then_kubernetes_then_the_host():
    pod = {"KUBERNETES_SERVICE_HOST": "set", "NODE_NAME": "hyperpod-i-1"}
    assert node_name(pod | {"SLURMD_NODENAME": "gpu-7"}) == "gpu-7"
    assert node_name(pod) == "hyperpod-i-1"
    assert node_name({"NODE_NAME": "unrelated"}) == node_name({}) != ""


def test_the_overhead_is_our_time_over_megatrons(monkeypatch):
    ticks = iter([0, 10, 11, 19, 21, 30])
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: next(ticks))
    watch = stopwatch.Stopwatch(torch.device("cpu"))
    with watch.timing(is_ours=False), watch.timing(is_ours=True), watch.timing(is_ours=False):
        pass
    monkeypatch.undo()
    watch.settle()
    assert watch.overhead == pytest.approx(3 / 27)
