"""However the plugin is switched on, a healthy launch equals one without it."""

import re
import shutil
from pathlib import Path

import pytest

from helpers.jobs import (
    EVERYTHING,
    ON_EVERY_STEP,
    PLAIN,
    SCRIPT,
    SHARDED,
    STEPS,
    both_optimizers,
    protect,
    torchrun,
)
from megatron_sdc import cli


@pytest.mark.slow
def test_the_default_checks_run_under_torchrun_and_change_nothing(tmp_path, clean):
    job = torchrun(tmp_path, f"{SHARDED} --sdc")
    job.assert_same_as(clean(SHARDED), 6)
    intervals = job.events("start")[0]["intervals"]
    assert set(intervals) == {"weights", "cast", "layer_audit", "microbatch_audit", *ON_EVERY_STEP}
    assert job.checks == {name: len({1, *range(n, 7, n)}) for name, n in intervals.items()}
    assert job.log.count("is on\n") == job.log.count("blind spots:") == 1


def test_without_sdc_nothing_changes(train, clean, tmp_path):
    job = train(f"{PLAIN} --sdc-dir sdc --sdc-deterministic")
    job.assert_same_as(clean(PLAIN), 6)
    assert not (tmp_path / "sdc").exists()
    assert re.findall(r"\[sdc\] (.*)", job.log) == [
        "NOT PROTECTED: --sdc is not given, so --sdc-dir, --sdc-deterministic can have no effect."
    ]
    assert re.search(r"deterministic_mode \.+ False", job.log)


def test_deterministic_sets_megatrons_switches_before_any_library_reads_them(train, tmp_path):
    script = tmp_path / "early.py"
    script.write_text(
        "import os, torch\n"
        "from megatron_sdc.lab.demo import train_gpt\n"
        "names = 'NVTE_ALLOW_NONDETERMINISTIC_ALGO', 'CUBLAS_WORKSPACE_CONFIG', 'NCCL_ALGO'\n"
        "start = torch.distributed.init_process_group\n"
        "def noting(*args, **kwargs):\n"
        "    print('switches:', *map(os.getenv, names), torch.are_deterministic_algorithms_enabled())\n"
        "    start(*args, **kwargs)\n"
        "torch.distributed.init_process_group = noting\n"
        "train_gpt.main()\n"
    )
    for flags in ("--sdc --sdc-deterministic", "--deterministic-mode"):
        job = train(f"{PLAIN} {flags}", steps=2, ranks=1, script=script)
        job.assert_exit(0)
        assert "switches: 0 :4096:8 Ring True" in job.log
        assert re.search(r"deterministic_mode \.+ True", job.log)


def patch(action, path):
    return cli.main(["patch", action, str(path)])


@pytest.mark.parametrize("also_through_run", [False, True])
def test_a_patched_script_is_protected(train, clean, tmp_path, also_through_run):
    script = Path(shutil.copy(SCRIPT, tmp_path / "pretrain_gpt.py"))
    patch("apply", script)
    options = {"script": script, "with_plugin": also_through_run}
    job = train(f"{PLAIN} {protect()}", faults=["rank=1,step=2,pattern=nan"], **options)
    assert job.outcomes == [(2, "transient", [1], "recompute")]
    job.assert_same_as(clean(PLAIN), 6)


@both_optimizers
@pytest.mark.also_on_gpu
def test_no_fault_changes_nothing(train, clean, megatron):
    job = train(f"{megatron} {EVERYTHING}", steps=STEPS)
    job.assert_same_as(clean(megatron, steps=STEPS), STEPS)
    assert set(job.checks) >= {"weights", "layer_audit", "microbatch_audit", *ON_EVERY_STEP}
    assert set(job.checks.values()) == {STEPS}
    assert [event["kind"] for event in job.events()] == ["start", "summary"]
