"""What a real job tells the person on call and their scripts."""

import re
from datetime import datetime

import pytest

from helpers.jobs import EVERYTHING, PLAIN, protect

PERMANENT = "rank=2,layer=all,step=5,mode=permanent,pattern=scale:1000"


def test_the_controller_acts_on_a_real_jobs_events_alone(train, request):
    job = train(protect(layer=1), faults=["rank=2,layer=0,step=2,mode=permanent,pattern=scale:1000"])
    assert job.verdict["nodes"] == ["node2"]
    (job.folder / "sdc" / "verdict.json").unlink()
    # Only now, since it changes the environment.
    site = request.getfixturevalue("site")
    site.job = job.folder / "sdc"
    with site.slurm() as cluster:
        cluster["nodes"] = {f"node{rank}": cluster["nodes"]["n1"] for rank in range(3)}
    site.control("--apply")
    assert site.updates() == [("node2", "DRAIN")]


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
    shown = re.sub(r" Redoing the same work.*|\[sdc\]   operator: .*\n", "", job.logs[0])
    assert message in shown
    assert "Redoing the same work, it was wrong in 12 of 12 runs, and its peers in 0 of 24." in job.logs[0]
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


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [("--sdc-mode observe", [(3, "transient", [1], "none")]), ("--sdc-checks weights", [])],
    ids=["observe", "gradient-check-off"],
)
def test_megatron_keeps_its_own_nan_exit_when_we_do_not_act(train, flags, outcomes):
    job = train(f"{PLAIN} {protect()} {flags}", faults=["rank=1,step=3,pattern=nan"])
    job.assert_exit(17)
    assert (job.outcomes, job.events("summary")) == (outcomes, [])


def test_a_full_disk_costs_the_log_and_not_the_training(train, clean):
    job = train(f"{PLAIN} {EVERYTHING}", faults=["rank=1,step=3,pattern=nan"], quirks="disk_fills_up")
    job.assert_same_as(clean(PLAIN), 6)
    assert job.log.count("cannot write events.jsonl (No space left on device)") == 1
    assert "INCIDENT at step 3: transient" in job.log
