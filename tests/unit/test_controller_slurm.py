"""The controller on Slurm: what it drains, and what it leaves alone."""

import json
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from megatron_sdc.ops.controller import command


def test_a_dry_run_changes_nothing_and_takes_nothing_from_the_real_run(site):
    site.stop("n2")
    assert "dry run: n2: drain" in site.control()
    assert site.updates() == []
    assert [(entry["event"], entry["dry_run"]) for entry in site.log()] == [
        ("accepted", True),
        ("drain", True),
    ]
    site.control("--apply")
    assert site.updates() == [("n2", "DRAIN")]
    assert site.events()[2:] == ["accepted", "drain", "isolated"]
    assert {entry["schema"] for entry in site.log()} == {1}


def test_a_node_that_was_put_back_is_drained_only_for_a_new_verdict(site):
    site.stop("n2")
    site.control("--apply")
    site.set_node("n2", state="IDLE", reason="")
    assert site.control("--apply") == "Nothing to do.\n"
    assert site.updates() == [("n2", "DRAIN")]
    site.stop("n2")
    site.control("--apply")
    assert site.updates() == [("n2", "DRAIN")] * 2


@pytest.mark.parametrize(
    "fields",
    [{"verdict": name} for name in ("transient", "inconclusive", "software", "reproducible", "transport")]
    + [{"action": "none"}, {"check": "ledger"}],
    ids=str,
)
def test_only_a_hardware_verdict_that_stopped_the_job_counts(site, fields):
    site.stop("n2", **fields)
    assert site.control("--apply") == "Nothing to do.\n"
    assert site.updates() == []


def test_verdicts_that_later_launches_renamed_away_are_not_missed(site):
    for node in ("n1", "n2", "n3"):
        site.stop(node)
    site.launch()
    site.control("--apply")
    assert site.updates() == [("n1", "DRAIN"), ("n2", "DRAIN"), ("n3", "DRAIN")]


def test_a_renamed_verdict_is_found_when_the_events_were_lost(site):
    site.stop("n2")
    (site.job / "events.jsonl").write_text("")
    site.launch()
    site.control("--apply")
    assert site.updates() == [("n2", "DRAIN")]


@pytest.mark.parametrize(
    ("nodes", "fields", "cause"),
    [
        (["n4"], {}, "'n4', which is not part of the job"),
        (["n2", "n4"], {}, "'n4', which is not part of the job"),
        (["n4"], {"job_nodes": ["n4"]}, "'n4', which is not part of Slurm job 7"),
        (["n9"], {"job_nodes": ["n9"], "slurm_job": "8"}, "slurm has no node 'n9'"),
        (["n2"], {"job_nodes": None}, "'job_nodes'"),
        (["n2"], {"slurm_job": "--all"}, "not the id of a Slurm job"),
        (["n2"], {"age": timedelta(hours=-1)}, "in the future"),
        *(
            ([name], {"job_nodes": [name], "slurm_job": None}, "not the name of one Slurm node")
            for name in ("ALL", "n[1-4]", "n1,n2", "n2; echo", "n2 State=DOWN", "\x1b[2J")
        ),
    ],
)
def test_a_verdict_that_is_refused_changes_nothing(site, nodes, fields, cause):
    site.stop(*nodes, **fields)
    said = site.control("--apply", code=1)
    assert cause in said
    assert "\x1b" not in said
    assert set(site.events()) == {"refused"}
    with site.slurm() as cluster:
        cluster["jobs"].clear()
    site.control("--apply")
    assert site.updates() == []


@pytest.mark.parametrize(
    ("parts", "is_drained"),
    [
        pytest.param(None, True, id="forgotten"),
        pytest.param([{"nodes": "n1,n3,n4", "restarts": 1, "ago": 60}], True, id="requeued since"),
        pytest.param([{"nodes": "", "restarts": 1}], True, id="requeued and pending"),
        pytest.param([{"nodes": "n1,n3,n4", "restarts": 1}], False, id="requeued before"),
        pytest.param([{"nodes": "n1,n3", "is_resized": True}], True, id="shrunk"),
        pytest.param([{"nodes": "n1", "state": "COMPLETING"}], True, id="ending"),
        pytest.param([{"nodes": "(null)"}], False, id="never ran"),
        pytest.param([{"nodes": "n1"}, {"nodes": "n2", "id": 8, "head": "HetJobId=7"}], True, id="two parts"),
        pytest.param([{"nodes": "n1"}, {"nodes": "n2", "id": 8, "head": "ArrayJobId=7"}], False, id="array"),
    ],
)
def test_slurm_is_believed_where_it_still_knows_the_run(site, parts, is_drained):
    site.stop("n2")
    with site.slurm() as cluster:
        parts = [{**part, "start": int(time.time()) - part.get("ago", 9000)} for part in parts or []]
        cluster["jobs"] = {"7": parts} if parts else {}
    site.control("--apply", code=int(not is_drained))
    assert site.updates() == [("n2", "DRAIN")] * is_drained


def test_a_silent_slurm_is_not_taken_for_one_that_forgot_the_job(site):
    site.stop("n4", job_nodes=["n4"])
    with site.slurm() as cluster:
        cluster["is_down"] = True
    assert "Unable to contact" in site.control("--apply", code=1)
    with site.slurm() as cluster:
        cluster["is_down"] = False
    assert "not part of Slurm job 7" in site.control("--apply", code=1)


def test_stale_verdicts_drain_nothing(site):
    site.stop("n1", age=timedelta(hours=25))
    site.stop("n2")
    site.set_node("n2", boot=int(time.time()) - 60)
    said = site.control("--apply")
    assert "n1: stale" in said and "over a day old" in said
    assert "n2: stale: the node booted" in said
    assert site.updates() == []


def test_a_drained_node_keeps_its_reason_and_one_that_is_only_down_is_drained(site):
    site.stop("n1", "n2")
    site.set_node("n1", state="IDLE+DRAIN", reason="new fans")
    site.set_node("n2", state="DOWN+NOT_RESPONDING", reason="Not responding")
    site.control("--apply")
    assert site.updates() == [("n2", "DRAIN")]


def test_one_failure_holds_up_no_other_node_and_is_tried_again(site):
    site.stop("n1", "n2")
    with site.slurm() as cluster:
        cluster["denied"] = ["n1"]
    assert "n1: failed: scontrol failed: slurm_update error: Invalid user" in site.control("--apply", code=1)
    assert site.updates() == [("n2", "DRAIN")]
    with site.slurm() as cluster:
        cluster["denied"] = []
    site.control("--apply", "--daily-cap", 2)
    assert site.updates() == [("n2", "DRAIN"), ("n1", "DRAIN")]


def test_the_cap_holds_across_passes_and_lifts_after_a_day(site):
    site.stop("n1", "n2", "n3")
    assert "dry run: n3: waiting: to drain it" in site.control("--daily-cap", 2)
    for _ in range(2):
        assert "--daily-cap 2 is reached" in site.control("--apply", "--daily-cap", 2)
    assert len(site.updates()) == 2
    assert [entry["event"] for entry in site.log() if not entry["dry_run"]].count("waiting") == 1
    site.let_pass(timedelta(hours=25))
    site.control("--apply", "--daily-cap", 2)
    assert len(site.updates()) == 3


def test_nothing_is_done_that_cannot_be_logged(site):
    site.stop("n2")
    (site.state / "actions.jsonl").mkdir(parents=True)
    assert "--state: cannot use" in site.control("--apply", code=2)
    assert site.updates() == []


def test_controllers_at_once_act_once_and_import_no_heavy_library(site):
    site.stop("n1", "n2", "n3")
    program = (
        "import sys; from megatron_sdc.cli import main; code = main();"
        "assert not {'torch', 'boto3', 'kubernetes'} & set(sys.modules); sys.exit(code)"
    )
    words = ["controller", site.job, "--state", site.state, "--apply", "--daily-cap=2"]
    processes = [subprocess.Popen([sys.executable, "-c", program, *words]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(site.updates()) == site.events().count("drain") == 2


def test_watching_finds_new_jobs_outlives_trouble_and_says_each_thing_once(site, monkeypatch):
    damaged = site.state / "requests" / "damaged.json"
    between_passes = [
        lambda: None,
        lambda: (site.stop("n2"), damaged.write_text("{")),
        lambda: None,
        damaged.unlink,
        lambda: None,
    ]

    class Clock:
        def sleep(_):
            if not between_passes:
                raise KeyboardInterrupt
            between_passes.pop(0)()

    monkeypatch.setattr(command, "time", Clock)
    done = site.run(
        "controller", site.job.parents[1] / "*" / "sdc", "--state", site.state, "--apply", "--watch"
    )
    assert done.code == 130
    assert [done.said.count(words) for words in ("no job's --sdc-dir", "is cut short", "n2: drain")] == [
        1
    ] * 3
    assert site.updates() == [("n2", "DRAIN")]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("verdict.json", "utf-8-sig"), ("verdict.json", "utf-16"), ("events.jsonl", "utf-8-sig")],
)
def test_files_saved_on_windows(site, name, encoding):
    site.stop("n2")
    text = (site.job / name).read_text()
    for path in site.job.iterdir():
        path.unlink()
    (site.job / name).write_text(text + "\n", encoding=encoding, newline="\r\n")
    site.control("--apply")
    assert site.updates() == [("n2", "DRAIN")]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("verdict.json", lambda text: text[:-30], "verdict.json is cut short"),
        ("verdict.json", lambda text: text.replace('"schema": 1', '"schema": 2'), "has schema 2"),
        ("verdict.json", lambda text: json.dumps(json.loads(text) | {"nodes": "n2"}), "no valid 'nodes'"),
        ("verdict.json", lambda text: text.replace("+00:00", ""), "no valid 'time'"),
        ("events.jsonl", lambda text: text[:-30], "line 2 of events.jsonl is cut short"),
        ("events.jsonl", lambda text: text.replace('"schema": 1', '"schema": 2'), "does not have schema 1"),
    ],
)
def test_a_damaged_file_is_named_and_the_other_one_serves(site, name, damage, cause):
    site.stop("n2")
    (site.job / name).write_text(damage((site.job / name).read_text()))
    assert cause in site.control("--apply", code=1)
    assert site.updates() == [("n2", "DRAIN")]


def test_a_line_that_a_killed_job_left_open_is_passed_over(site):
    site.launch()
    (site.job / "events.jsonl").write_text('{"schema": 1, "kind": "noti')
    site.stop("n2")
    site.launch()
    (site.job / "verdict.previous.json").unlink()
    site.control("--apply")
    assert site.updates() == [("n2", "DRAIN")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"schema": 2}, "has schema 2"),
        ({"stage": "done"}, "no valid 'stage'"),
        ({"isolation_time": "noon"}, "no valid 'isolation_time'"),
        ({"node": "n3"}, "was changed"),
    ],
)
def test_a_damaged_request_stops_everything(site, change, cause):
    site.stop("n1")
    site.control("--apply")
    (path,) = (site.state / "requests").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    site.stop("n2")
    assert cause in site.control("--apply", code=2)
    assert site.updates() == [("n1", "DRAIN")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--daily-cap=0"], "at least 1"),
        (["--auto-replace"], "--auto-replace needs --hyperpod"),
        (["--replace-by=api"], "--replace-by needs --hyperpod"),
        (["--hyperpod="], "neither the name nor the ARN"),
        (["--app"], "unrecognized"),
    ],
)
def test_a_bad_flag_is_named(site, flags, cause):
    assert cause in site.control(*flags, code=2)


def test_a_bad_folder_or_a_missing_package_is_named(site, monkeypatch):
    assert "is no job's --sdc-dir" in site.control(code=1)
    site.state.chmod(0o777)
    assert "anyone may write" in site.control(code=2)
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    assert "extra 'aws'" in site.control("--hyperpod=training", code=2)
    assert "extra 'kubernetes'" in site.control("--scheduler=kubernetes", code=2)
    monkeypatch.setenv("PATH", str(site.job))
    assert "no scontrol on PATH" in site.control(code=2)
