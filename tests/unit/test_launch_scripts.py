"""The commands that the launch scripts put together, with no cluster."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT
from helpers.jobs import ENGINE
from helpers.launch_scripts import Shell
from helpers.outside import give_up
from helpers.processes import run_command
from helpers.slurm_jobs import LAUNCH_SCRIPTS

# Megatron's own parser and validation, once for each list of arguments.
PARSE = """
import json, sys
from megatron.training.arguments import parse_args, validate_args

for words in json.loads(sys.argv[1]):
    sys.argv[1:] = words
    args = parse_args()
    validate_args(args)
    print("parsed", json.dumps([args.bf16, args.fp16, args.fp8, args.sdc, args.deterministic_mode]))
"""


def value(words, flag):
    return words[words.index(flag) + 1]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def test_shellcheck_passes():
    shellcheck = shutil.which(Path(sys.executable).with_name("shellcheck")) or shutil.which("shellcheck")
    if not shellcheck:
        give_up("needs shellcheck")
    files = [*LAUNCH_SCRIPTS.glob("*.sh"), *LAUNCH_SCRIPTS.glob("*.sbatch"), ROOT / ".ci" / "run"]
    command = [shellcheck, "--external-sources", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(files)) == (0, "", 8)


def test_megatron_accepts_each_precision(shell):
    data = {"DATA_PATH": "my corpus", "TOKENIZER_MODEL": "my tokenizer", "TP_SIZE": "2", "PP_SIZE": "2"}
    calls = [shell.last_call(f"gpt_{name}.sbatch", **data) for name in ("bf16", "fp16", "fp8")]
    lists = [words[words.index("pretrain_gpt.py") + 1 :] for words in calls]
    script = shell.folder / "parse.py"
    script.write_text(PARSE)
    command = [
        sys.executable,
        "-m",
        "megatron_sdc",
        "run",
        "--cpu",
        script,
        json.dumps(lists),
        *ENGINE.split(),
    ]
    code, output = run_command(
        command, env=os.environ | {"WORLD_SIZE": "24", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    )
    assert code == 0, output
    assert [json.loads(line[7:]) for line in output.splitlines() if line.startswith("parsed ")] == [
        [True, False, None, True, True],
        [False, True, None, True, True],
        [True, False, "hybrid", True, True],
    ]


def test_an_fp8_run_keeps_its_recipe_unless_told_otherwise(shell):
    def start(*arguments, **settings):
        code, output = shell.run("gpt_fp8.sbatch", *arguments, **settings)
        assert code == 0 and not any("UNSAFE" in word for word in shell.calls[-1])
        return value(shell.calls[-1], "--fp8-recipe"), output

    saved = shell.folder / "saved steps"
    assert start() == ("tensorwise", "")
    (saved / "latest_checkpointed_iteration.txt").write_text("500")
    assert start() == ("tensorwise", "")

    # Earlier scripts used delayed scaling, and left no note.
    (saved / "sdc" / "fp8_recipe").unlink()
    recipe, output = start()
    assert recipe == "delayed" and "keeps delayed FP8 scaling" in output
    assert value(shell.calls[-1], "--fp8-amax-history-len") == "1024"
    assert start() == ("delayed", "")
    recipe, output = start(FP8_RECIPE="tensorwise")
    assert recipe == "tensorwise" and "from delayed to tensorwise" in output
    assert "from tensorwise to mxfp8" in start("--fp8-recipe", "mxfp8")[1]
    assert start("--fp8-recipe=mxfp8") == start() == ("mxfp8", "")

    (saved / "latest_checkpointed_iteration.txt").unlink()
    assert start() == ("tensorwise", "")


def test_the_supervisor_the_preflight_and_the_job_share_their_folders(shell):
    words = shell.last_call("gpt_bf16.sbatch")
    preflight, training = words[words.index("--") : words.index("--then")], words[words.index("--then") :]
    saved, ledger = str(shell.folder / "saved steps"), str(shell.folder / ".megatron_sdc" / "ledger")
    assert {value(words, "--checkpoints"), value(training, "--save"), value(training, "--load")} == {saved}
    assert {value(words, "--dir"), value(preflight, "--dir"), value(training, "--sdc-dir")} == {
        f"{saved}/sdc"
    }
    assert {value(words, "--ledger"), value(preflight, "--ledger"), value(training, "--sdc-ledger")} == {
        ledger
    }
    assert value(training, "--sdc-on-quarantined") == "stop"
    assert "preflight" not in shell.last_call("gpt_bf16.sbatch", SDC_PREFLIGHT="0")


def test_bridges_script_gets_only_its_own_arguments(shell):
    words = shell.last_call("bridge.sbatch", "--tiny", TRAIN_SCRIPT="my recipe.py")
    assert words[-2:] == ["my recipe.py", "--tiny"]
    code, output = shell.run("bridge.sbatch")
    assert (code, "TRAIN_SCRIPT must be a script" in output) == (2, True)


def test_a_container_sees_the_folders_under_their_own_paths(shell, tmp_path_factory):
    shared = tmp_path_factory.mktemp("shared")
    settings = {"CONTAINER_IMAGE": "/images/a.sqsh", "CONTAINER_MOUNTS": "/data:/data:ro"}
    settings |= {"SDC_LEDGER": f"{shared}/our ledger", "HOST_PYTHON": shell.settings["PYTHON"]}
    words = shell.last_call("gpt_hyperpod.sbatch", PYTHON="inner-python", PRECISION="fp8", **settings)
    assert [word.removeprefix("--srun=") for word in words if word.startswith("--srun=")] == [
        "--auto-resume=1",
        "--container-image=/images/a.sqsh",
        f"--container-mounts={shell.folder}:{shell.folder},{shared}:{shared},/data:/data:ro",
        f"--container-workdir={shell.folder}",
    ]
    assert value(words, "--") == "inner-python" and "--fp8-format" in words


def test_plain_torchrun_trains_only_after_a_good_preflight(shell):
    place = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "first"}
    words = shell.last_call("gpt_torchrun.sh", "--seed", "7", **place)
    assert [value(words, flag) for flag in ("--nnodes", "--node-rank", "--master-addr")] == [*place.values()]
    assert words[-2:] == ["--seed", "7"] and "preflight" in shell.calls[0]
    assert shell.run("gpt_torchrun.sh", FAILING="preflight")[0] == 1
    assert len(shell.calls) == 1


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        ("gpt_bf16.sbatch", {"CHECKPOINT_DIR": ""}, "CHECKPOINT_DIR must be a folder"),
        ("gpt_bf16.sbatch", {"CHECKPOINT_DIR": "saved\r"}, "CHECKPOINT_DIR holds a Windows line end"),
        ("gpt_bf16.sbatch", {"CHECKPOINT_DIR": "python/saved"}, "cannot make the folders"),
        ("gpt_bf16.sbatch", {"TP_SIZE": "two"}, "TP_SIZE must be a whole number, and is 'two'"),
        ("gpt_bf16.sbatch", {"SDC_PREFLIGHT": "no"}, "SDC_PREFLIGHT must be 0 or 1"),
        ("gpt_bf16.sbatch", {"HOST_PYTHON": "false"}, "false cannot import megatron_sdc"),
        ("gpt_bf16.sbatch --swiglu\r", {}, "an argument holds a Windows line end"),
        ("gpt_bf16.sbatch --save elsewhere", {}, "leave out --save"),
        ("gpt_bf16.sbatch --sdc-dir=elsewhere", {}, "leave out --sdc-dir"),
        ("gpt_fp8.sbatch", {"FP8_RECIPE": "current"}, "FP8_RECIPE must be tensorwise, delayed"),
        ("gpt_hyperpod.sbatch", {"SDC_SPARE_NODES": "1"}, "SDC_SPARE_NODES must be 0"),
        ("gpt_torchrun.sh", {"PRECISION": "int8"}, "PRECISION must be bf16, fp16 or fp8"),
        ("gpt_torchrun.sh", {"NNODES": "2"}, "NODE_RANK must be a whole number"),
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(shell, words, settings, message):
    code, output = shell.run(*words.split(" "), **settings)
    assert (code, shell.calls) == (2, [])
    assert message in output


@pytest.mark.parametrize("name", ["core.sh", "gpt_torchrun.sh"])
def test_a_script_with_windows_line_ends_says_so(shell, name):
    copy = shutil.copytree(LAUNCH_SCRIPTS, shell.folder / "copy")
    (copy / name).write_text((copy / name).read_text(), newline="\r\n")
    code, output = shell.run(copy / "gpt_torchrun.sh")
    assert (code, output) == (2, f"error: {copy / name} has Windows line ends; run dos2unix on it\n")
