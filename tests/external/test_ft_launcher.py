"""Real Megatron under the real `ft_launcher` of NVIDIA's Resiliency Extension, one launcher for each node."""

import contextlib
import os
import subprocess
import sys

import pytest

from helpers import jobs
from helpers.outside import installed
from helpers.processes import ENVIRONMENT, TIME_LIMIT, python_path, run_command
from megatron_sdc.lab.demo import TINY_GPT
from megatron_sdc.lab.launcher import held_port

# Later releases need a newer C library than Debian 12 has.
PACKAGES = ("nvidia-resiliency-ext==0.4.1", "defusedxml", "nvidia-ml-py", "psutil")


@pytest.mark.thorough
def test_the_bad_node_is_excluded_and_the_others_go_on(tmp_path, port):
    packages = installed(*PACKAGES)
    launcher = [sys.executable, packages / "bin" / "ft_launcher", "--nnodes=2:3"]
    launcher += ["--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    launcher += ["--local-addr=127.0.0.1", "--ignore-missing-fault-tol-cfg"]
    training = ["-m", "megatron_sdc", "run", "--cpu", jobs.SCRIPT, *TINY_GPT, *jobs.protect(layer=1).split()]
    training += ["--train-iters", "7", "--save", "saved", "--load", "saved", "--save-interval", "2"]
    training += [
        "--sdc-dir",
        "sdc",
        "--sdc-inject",
        "node=n1,layer=all,step=5,mode=permanent,pattern=scale:9",
    ]
    logs = [tmp_path / f"n{node}.txt" for node in range(3)]
    with contextlib.ExitStack() as stack:
        # The launcher would pick a port for the ranks that is only free now, and that another test may take.
        python = [
            "--no-python",
            "env",
            f"MASTER_PORT={stack.enter_context(held_port())}",
            sys.executable,
            "-u",
        ]
        launchers = []
        for node, log in enumerate(logs):
            own = ENVIRONMENT | {"PYTHONPATH": python_path(packages), "SLURMD_NODENAME": f"n{node}"}
            command = [
                *launcher,
                f"--rdzv-conf=is_host={int(node == 0)},last_call_timeout=20",
                *python,
                *training,
            ]
            options = {"stdout": stack.enter_context(log.open("wb")), "stderr": subprocess.STDOUT}
            launchers.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | own, **options))
            stack.enter_context(launchers[-1])
            stack.callback(launchers[-1].terminate)
        codes = [process.wait(3 * TIME_LIMIT) for process in launchers]
    job = jobs.Job(tmp_path, codes, [log.read_text() for log in logs])
    job.assert_exit(0)
    assert [(incident["verdict"], incident["nodes"]) for incident in job.incidents] == [("hardware", ["n1"])]
    assert ["is excluded from the training" in log for log in job.logs] == [False, True, False]
    first, second = job.events("start")
    assert (len(first["job_nodes"]), sorted(second["job_nodes"]), second["step"]) == (3, ["n0", "n2"], 3)
    assert job.events("summary")[-1]["step"] == 7


def test_a_verdict_that_no_restart_cures_ends_the_restarts(tmp_path, port):
    packages = installed(*PACKAGES)
    command = [sys.executable, packages / "bin" / "ft_launcher", "--nproc-per-node=2", "--max-restarts=2"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-conf=is_host=1"]
    command += [
        "--local-addr=127.0.0.1",
        "--ignore-missing-fault-tol-cfg",
        "-m",
        "megatron_sdc",
        "run",
        "--cpu",
    ]
    fault = "rank=1,layer=all,step=2,mode=permanent,pattern=scale:9"
    command += [jobs.SCRIPT, *jobs.arguments(jobs.protect(layer=1), 3, [fault], 2)]
    variables = os.environ | ENVIRONMENT | {"PYTHONPATH": python_path(packages)}
    code, log = run_command(command, cwd=tmp_path, env=variables)
    job = jobs.Job(tmp_path, [code], [log])
    assert (job.verdict["verdict"], len(job.events("start"))) == ("inconclusive", 1), log
    assert "has asked ft_launcher not to restart" in log
