"""`megatron-sdc selftest`: on CPU, on the strict stand-in for CUDA, and with defects planted."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from helpers import ROOT, outside, selftest
from helpers.processes import python_path, run_command
from megatron_sdc import cli
from megatron_sdc.lab import gpus
from megatron_sdc.lab.selftest import command, parts

slow = pytest.mark.slow


def results(found):
    return {name: part["result"] for name, part in found.items() if name != "machine"}


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def run_as_a_user(folder, *words, **variables):
    report = folder / "report.json"
    words = [sys.executable, "-m", "megatron_sdc", "selftest", "--report", report, *words]
    code, output = run_command(words, time_limit=command.SECONDS, env=os.environ | variables)
    return code, output, json.loads(report.read_text())


@slow
def test_every_part_passes_on_cpu_with_the_engine(tmp_path):
    outside.require("numba")
    secrets = {"NCCL_PLUGIN_TOKEN": "hush", "TORCH_HUB": "https://me:hush@host", "MY_NOTES": "hush"}
    code, output, report = run_as_a_user(tmp_path, "--cpu", NCCL_ALGO="Tree", **secrets)
    assert (code, results(report["parts"])) == (0, dict.fromkeys(parts.PARTS, "passed")), output
    assert [line.split()[0] for line in output.splitlines() if " passed " in line] == [
        "machine",
        *parts.PARTS,
    ]
    assert "no measure of a GPU" in report["parts"]["overhead"]["summary"]
    assert all("transformer_engine" in job["command"] for job in report["parts"]["healthy"]["jobs"])
    assert all("--fp8-format" in job["command"] for job in report["parts"]["fp8"]["jobs"])
    assert (report["schema"], report["variables"]["NCCL_ALGO"]) == (1, "Tree")
    assert {"torch", "megatron-core"} <= set(report["versions"])
    assert "hush" not in json.dumps(report)


@slow
def test_it_needs_no_optional_package(tmp_path):
    blocked = ["pytest", "pydantic", "numba", "botocore", "kubernetes"]
    # Every interpreter that the self-test starts imports this file.
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked}))\n")
    chosen = "kernels,preflight,naming,snapshot,fp8"
    _, output, report = run_as_a_user(tmp_path, "--cpu", "--parts", chosen, PYTHONPATH=python_path(tmp_path))
    assert list(results(report["parts"]).values()) == ["skipped", *["passed"] * 3, "skipped"], output
    assert "without Numba" in output
    assert "Transformer Engine is not installed" in output


@slow
def test_without_megatron_it_says_what_it_skips(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['megatron'] = None\n")
    chosen = "healthy,resume,snapshot,overhead"
    code, output, report = run_as_a_user(
        tmp_path, "--cpu", "--parts", chosen, PYTHONPATH=python_path(tmp_path)
    )
    assert (code, output.count("megatron-core is not installed")) == (0, 3), output
    assert report["parts"]["snapshot"]["result"] == "passed"


@slow
@pytest.mark.thorough
@pytest.mark.parametrize("replicas", [1, 3])
def test_the_jobs_of_one_gpu_and_of_many_pass_with_the_engine(tmp_path, monkeypatch, capsys, replicas):
    monkeypatch.setattr(parts.Site, "replicas", replicas)
    monkeypatch.setattr(parts, "_GRAPHS_ON_CPU", parts._GRAPHS)
    monkeypatch.setattr(command, "SECONDS", 1200)
    report = tmp_path / "report.json"
    words = [
        "--cpu",
        "--report",
        str(report),
        "--dir",
        str(tmp_path),
        "--parts=healthy,repair,resume,fp8,graphs",
    ]
    assert cli.main(["selftest", *words]) == 0, capsys.readouterr().out
    found = json.loads(report.read_text())["parts"]
    assert set(results(found).values()) == {"passed"}
    assert list(found["graphs"]["figures"]) == list(parts._GRAPHS)


@slow
def test_its_branches_for_one_gpu_run_on_the_stand_in_with_no_violation(tmp_path, monkeypatch):
    from helpers import strict

    monkeypatch.setattr(parts, "_SIZE_ON_GPUS", "")
    small = "--sequence 32 --micro-batch 2 --microbatches 1 --rounds 2 --block 2 --breakdown-steps 1"
    monkeypatch.setattr(
        parts, "_BENCH_ON_GPUS", f"{parts._BENCH_ON_GPUS} --hidden 64 --vocabulary 255 {small}"
    )
    # No machine meets the first goal, and every machine the second.
    monkeypatch.setattr(parts, "BANDWIDTH_GOAL", 1000)
    monkeypatch.setattr(parts, "OVERHEAD_GOAL", 1000)
    monkeypatch.setattr(parts, "SNAPSHOT_GOAL", 1000)
    # With so many cores, the jobs run side by side. Here they share two.
    monkeypatch.setitem(parts.TIME_LIMITS, "train", 450)
    monkeypatch.setattr(command, "SECONDS", 1200)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    code, found = selftest.run(tmp_path, prepare=selftest.on_one_gpu)
    expected = dict.fromkeys(parts.PARTS, "passed") | {"kernels": "goal missed"}
    expected |= dict.fromkeys(("fp8", "graphs"), "skipped")
    assert (code, results(found)) == (0, expected), json.dumps(found, indent=1)
    assert found["naming"]["figures"]["transport"] == "3 ranks sharing 1 GPU, NCCL over sockets"
    assert found["overhead"]["figures"]["hardware"]["gpus"] == 1
    reports = {log.parent.name: strict.reports(log.parent) for log in tmp_path.rglob("log-0.txt")}
    assert [line for own in reports.values() for report in own for line in report.violations] == []
    for job in ("kernels", "protected", "repair", "naming", "resumed", "1-defaults"):
        assert all(reports[job][0].counts[f"launches of {name}"] for name in ("hash_many", "tile_kernel")), (
            job
        )
    assert reports["snapshot"][0].counts["registered bytes"] >= found["snapshot"]["figures"]["bytes"]


@slow
def test_a_wrong_kernel_fails_the_kernels(tmp_path):
    outside.require("numba")
    words = "--cpu", "--parts", "kernels,snapshot"
    code, found = selftest.run(tmp_path, *words, prepare=selftest.with_a_wrong_kernel)
    assert (code, results(found)) == (1, {"kernels": "FAILED", "snapshot": "passed"})
    assert {name.split()[0] for name in found["kernels"]["figures"]["devices"][0]["wrong"]} == {"checksum"}


@slow
def test_a_plugin_that_changes_the_run_fails_only_the_healthy_run(tmp_path):
    words = "--cpu", "--parts", "healthy,repair"
    code, found = selftest.run(tmp_path, *words, prepare=selftest.with_a_plugin_that_draws)
    assert (code, results(found)) == (1, {"healthy": "FAILED", "repair": "passed"})
    assert "differ: loss, weights, masters, moments after step 1" in found["healthy"]["summary"]


@slow
def test_a_crash_and_a_hang_fail_alone_and_leave_their_stacks(tmp_path, monkeypatch):
    outside.require("numba")
    monkeypatch.setitem(parts.TIME_LIMITS, "preflight", 8)
    words = "--cpu", "--parts", "kernels,preflight,snapshot"
    code, found = selftest.run(tmp_path, *words, prepare=selftest.with_a_crash_and_a_hang)
    assert (code, results(found)) == (1, {"kernels": "FAILED", "preflight": "FAILED", "snapshot": "passed"})
    assert "ZeroDivisionError" in found["kernels"]["jobs"][0]["logs"]["kernels/log-0.txt"][-1]
    assert "had not ended" in found["preflight"]["summary"]
    assert "in hang_with_a_child" in str(found["preflight"]["jobs"][0]["logs"]["preflight/log-2.txt"])
    pids = selftest.hung_processes(tmp_path)
    assert len(pids) == 6
    eventually(lambda: not any(map(selftest.is_running, pids)), 10)


@slow
def test_the_deadline_ends_a_hang_and_skips_what_is_left(tmp_path, monkeypatch):
    # The fork server is started before the time counts.
    selftest.run(tmp_path, "--cpu", "--parts", "fp8")
    monkeypatch.setattr(command, "SECONDS", command._SECONDS_TO_END + 8)
    monkeypatch.setitem(parts.PARTS, "preflight", parts.Part(parts.preflight, 1))
    words = "--cpu", "--parts", "preflight,overhead"
    code, found = selftest.run(tmp_path, *words, prepare=selftest.with_a_crash_and_a_hang)
    assert (code, results(found)) == (0, {"preflight": "skipped", "overhead": "skipped"})
    assert found["preflight"]["summary"].startswith("time ran out")
    assert (found["overhead"]["summary"], found["overhead"]["jobs"]) == (
        "it needs 90 s or more, and 0 s are left",
        [],
    )


@slow
@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_leaves_a_report_and_no_process(tmp_path, number, exit_code):
    words = [sys.executable, "-m", "helpers.selftest", tmp_path, "--cpu", "--parts", "preflight,healthy"]
    with subprocess.Popen(words, env=os.environ | {"PYTHONPATH": python_path(ROOT / "tests")}) as process:
        try:
            eventually(lambda: len(selftest.hung_processes(tmp_path)) == 6, 120)
            process.send_signal(number)
            assert process.wait(30) == exit_code
        finally:
            process.kill()
    eventually(lambda: not any(map(selftest.is_running, selftest.hung_processes(tmp_path))), 10)
    found = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert [part["result"] for part in found.values()] == ["passed", "skipped", "skipped"]
    assert ("interrupted" in found["preflight"]["summary"]) == (number == signal.SIGINT)


@slow
def test_without_a_gpu_it_fails_and_says_what_to_do(tmp_path):
    code, output, report = run_as_a_user(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (code, set(results(report["parts"]).values())) == (1, {"skipped"})
    assert "finds no GPU; --cpu" in output


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["--parts", "kernel"], {}, "did you mean kernels?"),
        (["--report", "missing/report.json"], {}, "--report: cannot write 'missing/report.json'"),
        (["--report", "."], {}, "--report: cannot write '.'"),
        ([], {"TORCHELASTIC_RUN_ID": "0"}, "not under torchrun"),
        ([], {"SLURM_STEP_NUM_TASKS": "8"}, "run it once"),
    ],
)
def test_a_bad_command_is_refused_before_anything_starts(
    tmp_path, monkeypatch, capsys, words, variables, cause
):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["selftest", *words])
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_only_ranks_that_share_a_gpu_pass_for_hosts_of_their_own():
    assert gpus.placement(2, 3, 4) == {"LOCAL_RANK": "2"}
    shared = [gpus.placement(rank, 3, 2) for rank in range(3)]
    assert [own["LOCAL_RANK"] for own in shared] == ["0", "1", "0"]
    assert len({own["NCCL_HOSTID"] for own in shared}) == 3
