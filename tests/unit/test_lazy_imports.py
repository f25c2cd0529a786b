"""A job loads only the parts of the package that its flags ask for."""

import json
import sys

import pytest

from helpers.processes import ENVIRONMENT, run_command

# Prints the package's modules twice: after the start of a run without flags, and with all that `--sdc` needs.
SCRIPT = """
import argparse, json, sys
import megatron_sdc
from megatron.training import arguments, global_vars, training

def start_a_run(*words):
    args = arguments.add_megatron_arguments(argparse.ArgumentParser()).parse_args(words)
    args.rank = 0
    global_vars.set_args(args)
    manager = training.normalize_callbacks(None)
    manager.list_callbacks("on_setup_start")[0](manager.callback_context)
    names = [name.partition(".")[2] for name in sys.modules if name.startswith("megatron_sdc.")]
    return {"modules": sorted(names), "callbacks": len(manager.list_callbacks("on_train_step_start"))}

megatron_sdc.install()
plain = start_a_run()
import megatron_sdc.mcore.trainers.own_loop
print(json.dumps([plain, start_a_run("--sdc")]))
"""


@pytest.fixture(scope="module")
def runs():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        code, output = run_command([sys.executable, "-c", SCRIPT])
    assert code == 0, output
    return json.loads(next(line for line in output.splitlines() if line.startswith("[{")))


def test_without_flags_install_loads_only_the_flags(runs):
    plain, _ = runs
    assert plain["callbacks"] == 0
    assert plain["modules"] == [
        "api",
        "config",
        "errors",
        "mcore",
        "mcore.compat",
        "mcore.compat.events",
        "mcore.compat.probe",
        "mcore.flags",
        "mcore.install",
        "mcore.patch",
    ]


def test_a_protected_job_loads_neither_the_lab_nor_the_operators_tools(runs):
    _, protected = runs
    assert protected["callbacks"] == 1
    assert "core.manager" in protected["modules"]
    assert [name for name in protected["modules"] if name.partition(".")[0] in ("lab", "ops")] == []
