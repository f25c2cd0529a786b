"""The benchmark on real ranks. Nothing here asserts a speed."""

import json
import os
import re
import sys

import pytest
import torch

from helpers import SCRIPTS, jobs
from helpers.processes import ENVIRONMENT, run_command

pytestmark = pytest.mark.slow

TINY = "--cpu --layers 2 --hidden 32 --sequence 16 --micro-batch 2 --microbatches 2"
TINY += " --rounds 2 --breakdown-steps 2"


def test_a_plain_step_runs_nothing_of_ours_and_both_arms_train_alike(tmp_path):
    script = SCRIPTS / "bench_arms.py"
    words = f"{jobs.SHARDED} {jobs.EVERYTHING} --hidden-dropout 0 --attention-dropout 0"
    job = jobs.launch(tmp_path, words, ranks=2, script=script, with_plugin=False)
    job.assert_exit(0)
    # Both arms run Megatron's logging, and one has the plugin's part in it.
    assert (job.logs[1].count("loss scale:"), job.logs[1].count("sdc overhead:")) == (6, 3)
    for rank in range(2):
        found = json.loads((tmp_path / f"found-{rank}.json").read_text())
        plain, protected = found["plain"], found["sdc"]
        harmless = ("lab/bench/", "lab/demo/", "lab/cpu/")
        assert [name for name in plain["files"] if not name.startswith(harmless)] == []
        assert {"core/monitoring.py", "state/snapshots.py", "checks/replay/trace_hooks.py"} <= set(
            protected["files"]
        )
        assert plain["weights"] == protected["weights"]
        assert protected["problems"] == []
        assert "layer_audit ran 3 times, and was due 4 times" in found["after a missed step"]


def bench(folder, options, *launcher):
    words = [*launcher, "-m", "megatron_sdc", "bench", *TINY.split(), "--json", "figures.json"]
    environment = os.environ | ENVIRONMENT
    code, output = run_command([sys.executable, *words, *options.split()], cwd=folder, env=environment)
    assert code == 0, output
    record = json.loads((folder / "figures.json").read_text())
    assert record["schema"] == 1
    assert list(folder.iterdir()) == [folder / "figures.json"]
    return record["trials"], output


def test_side_by_side_reports_each_interval():
    flags = "--layers 1 --micro-batch 1 --rounds 6 -- --sdc-checks layer_audit --sdc-layer-audit-interval 2"
    code, output = run_command([sys.executable, "-m", "megatron_sdc.lab.bench.side_by_side", *flags.split()])
    assert code == 0, output
    assert re.search(r"Overhead: -?[\d.]+% \+- .*\n.*\n.*  1: \n.*  2: layer_audit", output)


def test_the_command_measures_real_training(tmp_path):
    (megatron, hashing), output = bench(tmp_path, "--suite megatron,fingerprint")
    arms = {arm["name"]: arm for arm in megatron["arms"]}
    ours = arms["defaults"]
    assert list(arms) == ["plain", "control", "defaults", "weight_hash", "spike_checks"]
    assert {len(arm["samples"]) for arm in arms.values()} == {megatron["rounds"]}
    assert f"{1 + ours['overhead']['share']:.4f}" in output
    assert megatron["versions"]["torch"] == torch.__version__

    parts = {name: part["share"] for name, part in ours["breakdown"]["parts"].items()}
    assert set(parts) == {*ours["intervals"], "snapshot", "rest"}
    assert sum(parts.values()) == pytest.approx(ours["breakdown"]["total"]["share"])
    assert min(ours["runs"].values()) >= 3
    assert (ours["snapshot"]["place"], ours["snapshot"]["interval"]) == ("host", 1)
    # Each microbatch's loss, and the gradient's one bucket.
    assert arms["spike_checks"]["runs"]["spike_checks"] == 3 * arms["weight_hash"]["runs"]["weight_hash"] > 0

    memory = megatron["memory"]
    layer_gradients = 4 * 12 * 32**2
    assert layer_gradients < memory["one_layer"] < memory["peak"]["plain"]["device"]
    assert memory["extra"]["defaults"]["device_first_step"] > 0
    assert (hashing["ranks"], hashing["hashes"]["bytes"]) == (1, 2 * hashing["parameters"])


@pytest.mark.thorough
def test_it_times_fp8_on_the_engine(tmp_path):
    (trial,), _ = bench(tmp_path, "--no-memory -- --fp8-format hybrid --fp8-recipe tensorwise")
    assert trial["arms"][2]["problems"] == []
    assert trial["arms"][2]["runs"]["layer_audit"] > 0


def test_rare_snapshots_are_sampled(tmp_path):
    (trial,), _ = bench(tmp_path, "--no-memory -- --sdc-checks gradient,update --sdc-snapshot-interval 500")
    ours = trial["arms"][2]
    assert sum(step % 500 == 0 for _, step, _ in ours["samples"]) >= 3
    assert set(ours["overhead"]["by_interval"]) == {"1", "500"}


def test_without_rounds_there_is_still_a_breakdown(tmp_path):
    (trial,), output = bench(tmp_path, "--rounds 0 --no-memory")
    ours = trial["arms"][2]
    assert (trial["rounds"], ours["overhead"]) == (0, None)
    assert f"{ours['breakdown']['total']['share']:+.2%}" in output


@pytest.mark.thorough
def test_under_torchrun_trials_follow_each_other(tmp_path, port):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options = "--suite growth --block 2 --no-memory -- --sdc-checks gradient"
    (short, large), output = bench(tmp_path, options, *launcher, f"--master-port={port}")
    early, late = short["long_run"]
    assert late["steps"] == 10 * early["steps"]
    assert short["arms"][2]["runs"]["gradient"] > late["steps"]
    assert large["parameters"] > short["parameters"]
    assert output.count("== growth: 2 ranks") == 2
