"""The core scenarios, on each older release of Megatron and of Transformer Engine that is supported."""

import os
import re
import sys

import pytest

from helpers import ROOT, bridge
from helpers.outside import installed
from helpers.processes import run_command
from megatron_sdc.lab.cpu import engine
from megatron_sdc.mcore.compat import TESTED, TESTED_BRIDGES, TESTED_ENGINES, version

CORE = {
    "scenarios/test_audits.py": [
        "permanent_forward_fault_is_named_at_the_first_audit_of_its_layer[cpu-bit3]",
        "one_off_in_audited_work_is_pinned_on_the_right_party[cpu-layer-origin]",
        "one_off_in_audited_work_is_pinned_on_the_right_party[cpu-microbatch-origin]",
        "permanent_backward_fault_is_named[cpu-dgrad-layer]",
        "permanent_backward_fault_is_named[cpu-wgrad-layer]",
    ],
    "scenarios/test_any_microbatch.py": ["the_kernel_that_adds_to_a_weight_gradient_in_fp8_is_audited"],
    "scenarios/test_recomputation.py": ["a_one_off_in_the_second_microbatch_is_recomputed[moe_act]"],
    "scenarios/test_non_finite.py": ["one_off_nan_between_audits_is_recomputed"],
    "scenarios/test_weights.py": ["damaged_weights_name_their_replica[cpu-sharded]"],
    "scenarios/test_updates.py": ["the_first_update_can_be_undone_too"],
    "scenarios/test_parallel_faults.py": [
        "a_nan_is_traced_to_its_pipeline_stage",
        "two_shards_and_one_replica_are_told_apart_on_integers",
        "a_damaged_expert_is_repaired_from_its_replicas",
    ],
    "end_to_end/test_unchanged_training.py": [
        "no_fault_changes_nothing[cpu-sharded]",
        "without_sdc_nothing_changes",
    ],
    "end_to_end/test_checkpoints.py": ["a_newer_non_persistent_checkpoint_is_resumed_from"],
    "end_to_end/test_suspect_checkpoints.py": [
        "a_fault_right_after_a_save_leaves_that_checkpoint_alone",
        "a_fault_between_audits_costs_one_window_and_no_corrupted_step_survives[fp16-shards]",
    ],
    "end_to_end/test_monitoring.py": [
        "megatrons_log_line_has_the_counters",
        "tensorboard_and_wandb_have_them",
    ],
    "end_to_end/test_own_loop.py": [
        "a_healthy_run_is_checked_and_unchanged",
        "a_permanent_fault_stops_every_rank_and_the_run_resumes",
    ],
    "end_to_end/test_doctor.py": ["versions_and_kernels"],
}
# Megatron has callbacks since 0.20.
WITH_CALLBACKS = {
    "end_to_end/test_callback.py": [
        "a_one_off_is_repaired",
        "a_permanent_fault_stops_the_job_and_it_resumes_clean",
    ]
}


ON_THE_ENGINE = [
    "tests/unit/test_engine_adapter.py",
    "tests/lab/test_engine_kernels.py",
    "tests/lab/test_engine_attention.py",
    "tests/scenarios/test_precisions.py::test_every_fp8_recipe_is_clean_until_a_shards_lowest_bit_is_wrong",
]
ON_BRIDGE = [
    "tests/external/test_bridge.py::test_one_off_faults_are_repaired",
    "tests/external/test_bridge.py::test_a_rescue_keeps_the_work_since_the_last_save",
]
VERSIONS = """
from megatron_sdc.lab.cpu import engine
engine.load()
import megatron.core, transformer_engine
print(megatron.core.__version__.partition("+")[0], transformer_engine.__version__)
"""


def with_sites(*sites):
    # The options and the worker of this run are not those of the inner one.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return environment | {"PYTHONPATH": os.pathsep.join([*map(str, sites), os.environ.get("PYTHONPATH", "")])}


def run_tests(tests, environment, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-m", "not gpu"]
    command += ["-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}", *tests]
    code, output = run_command(command, cwd=ROOT, env=environment, time_limit=1200)
    assert code == 0, output[-6000:]
    assert int(re.findall(r"(\d+) passed", output)[-1]) >= len(tests)


def test_the_other_tests_run_on_the_newest_releases():
    assert version() == TESTED[-1]
    assert (engine.folder() / f"transformer_engine-{TESTED_ENGINES[-1]}.dist-info").is_dir()


# NeMo's image has the first pair.
@pytest.mark.parametrize(("release", "its_engine"), [*zip(TESTED[:-1], TESTED_ENGINES, strict=True)])
@pytest.mark.thorough("0.20.1-2.21.0")
def test_the_core_scenarios_pass_on_older_releases(release, its_engine, tmp_path):
    site = installed(f"megatron-core=={release}")
    environment = with_sites(site)
    chosen = CORE | WITH_CALLBACKS if release >= "0.20" else CORE
    if release != TESTED[0]:
        # The scenarios run on the releases before and after it. Only its trainer is unlike both.
        chosen = {file: names for file, names in chosen.items() if file.startswith("end_to_end")}
    tests = [f"tests/{file}::test_{name}" for file, names in chosen.items() for name in names]
    if its_engine != TESTED_ENGINES[-1]:
        environment["MEGATRON_SDC_TE_SOURCE"] = str(installed(f"transformer-engine=={its_engine}"))
        tests += ON_THE_ENGINE
    _, versions = run_command([sys.executable, "-c", VERSIONS], env=environment)
    assert f"{release} {its_engine}" in versions.splitlines()
    run_tests(tests, environment, tmp_path)


def test_bridge_repairs_stops_and_resumes_on_the_releases_in_nemos_image(tmp_path):
    needs = "transformers>=5.8,<=5.12.1", "omegaconf", "rich"
    sites = [
        installed(f"megatron-core=={TESTED[0]}"),
        installed(f"megatron-bridge=={TESTED_BRIDGES[0]}", with_dependencies=needs),
    ]
    environment = with_sites(*sites)
    environment["MEGATRON_SDC_TE_SOURCE"] = str(installed(f"transformer-engine=={TESTED_ENGINES[0]}"))
    environment[bridge.SITE] = str(sites[-1])
    run_tests(ON_BRIDGE, environment, tmp_path)
