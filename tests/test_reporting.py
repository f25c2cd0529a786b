"""What the person on call and their scripts get to see."""

import json
import resource
import sys
from datetime import datetime

import pytest
from jobs import EVERYTHING, PLAIN, SHARDED, launch, protect, run_command

from megatron_sdc.config import SDCConfig
from megatron_sdc.files import append_line, write_atomically
from megatron_sdc.peers.identity import Identity, node_name
from megatron_sdc.report.events import EventFiles
from megatron_sdc.report.reporter import Reporter
from megatron_sdc.verdict.rulings import Action, Incident, Ruling, Verdict

PERMANENT = "rank=2,layer=all,step=5,mode=permanent,pattern=scale:1000"


def test_an_incident_is_printed_once_and_recorded(train):
    job = train(f"{PLAIN} {protect(layer=1)}", faults=[PERMANENT])
    message = """\
[sdc] INCIDENT at step 5: hardware (a device computes wrong results)
[sdc]   at fault:      rank 2, node node2, device cpu:2
[sdc]   evidence:      layer_audit: Rank 2 was outvoted on 8 of its 8 runs of the disputed work.
[sdc]   first differs: decoder.layers.0.mlp.linear_fc1.output
[sdc]   weights:       step 5 was not applied
[sdc]                  MAY BE TOUCHED by steps 3 to 4, since this work last passed a check
[sdc]   done:          stopped the job before the update, with exit code 86; see verdict.json
[sdc]   next:          take node2 out of service, then resume from a checkpoint of step 2 or earlier
"""
    assert message in job.logs[0]
    assert job.log.count("INCIDENT") == 1
    assert [log.count("FAULT INJECTION IS ON") for log in job.logs] == [1, 0, 1]

    events = job.events()
    assert [(event["kind"], event["step"]) for event in events] == [
        ("start", 1),
        ("incident", 5),
        ("summary", 5),
    ]
    assert all(event["schema"] == 1 and datetime.fromisoformat(event["time"]).tzinfo for event in events)
    expected = {
        "verdict": "hardware",
        "check": "layer_audit",
        "ranks": [2],
        "nodes": ["node2"],
        "action": "stop",
    }
    assert expected.items() <= events[1].items()
    assert (
        expected | {"run": events[0]["run"], "devices": ["cpu:2"], "exit_code": 86}
    ).items() <= job.verdict.items()
    assert events[2]["stopped"]


def test_observe_reports_and_changes_nothing(train, clean, tmp_path):
    faults = ["rank=0,step=2,call=2,pattern=scale:1000", "rank=1,phase=weight,step=3,pattern=swap", PERMANENT]
    job = train(f"{SHARDED} {EVERYTHING} --sdc-mode observe", faults=faults)
    assert job.outcomes == [
        (2, "transient", [0], "none"),
        (3, "transient", [1], "none"),
        (5, "hardware", [2], "none"),
        (6, "hardware", [2], "none"),
    ]
    assert [incident["protect_action"] for incident in job.incidents] == [
        "recompute",
        "repair",
        "stop",
        "stop",
    ]
    assert job.log.count("INCIDENT") == 3
    assert not (tmp_path / "sdc" / "verdict.json").exists()

    # Unprotected, no replay runs before the first real microbatch.
    faults[0] = faults[0].replace("call=2", "call=1")
    unprotected = launch(tmp_path / "unprotected", SHARDED, faults=faults)
    job.assert_same_as(unprotected, 6)
    assert unprotected.history[1] == clean(SHARDED).history[1]
    assert unprotected.history[2] != clean(SHARDED).history[2]


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [("--sdc-mode observe", [(3, "transient", [1], "none")]), ("--sdc-checks weights", [])],
    ids=["observe", "gradient-check-off"],
)
def test_megatron_keeps_its_own_nan_exit_when_we_do_not_act(train, flags, outcomes):
    job = train(f"{PLAIN} {protect()} {flags}", faults=["rank=1,step=3,pattern=nan"])
    job.assert_exit(17)
    assert job.outcomes == outcomes


def test_a_full_disk_costs_the_log_and_not_the_training(train, clean):
    job = train(f"{PLAIN} {EVERYTHING}", faults=["rank=1,step=3,pattern=nan"], quirks="disk_fills_up")
    job.assert_same_as(clean(PLAIN), 6)
    assert job.log.count("cannot write events.jsonl (No space left on device)") == 1
    assert "INCIDENT at step 3: transient" in job.log


def incident(verdict, ranks=(), remedy=Action.STOP):
    ruling = Ruling(verdict=verdict, check="layer_audit", reason="Why.", ranks=ranks, remedy=remedy)
    return Incident(step=7, verdict=verdict, action=remedy, attempts=1, rulings=(ruling,))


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
        f"import pathlib, resource, sys; from megatron_sdc.files import {write.__name__} as write; "
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (20, 20)); write(pathlib.Path(sys.argv[1]), b'x' * 99)"
    )
    assert "File too large" in run_command([sys.executable, "-c", code, path])[1]
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old\n"]


def test_node_name_prefers_slurm_then_kubernetes_then_the_host():
    pod = {"KUBERNETES_SERVICE_HOST": "set", "NODE_NAME": "hyperpod-i-1"}
    assert node_name(pod | {"SLURMD_NODENAME": "gpu-7"}) == "gpu-7"
    assert node_name(pod) == "hyperpod-i-1"
    assert node_name({"NODE_NAME": "unrelated"}) == node_name({}) != ""
