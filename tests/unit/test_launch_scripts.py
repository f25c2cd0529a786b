"""The commands that the launch scripts put together, with no cluster."""

import json
import os
import shlex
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
from helpers.slurm_jobs import LAUNCH_SCRIPTS, write_program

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
CLASHING = [
    "--train-samples 100000 --lr-warmup-samples 1000",
    "--lr-warmup-iters 100 --lr=1e-5 --seq-length 4096",
    "--train-data-path 1 a 2 b --valid-data-path c",
    "--step-batch-size-schedule '0:96 1M:768' --train-samples 100000",
    "--tp-comm-overlap --mock-data",
    "--cross-entropy-loss-fusion --fp16",
    "--save-params-interval 100",
]
_MODERN = """
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --swiglu --bf16
    --group-query-attention --num-query-groups 8 --normalization RMSNorm --position-embedding-type rope
    --untie-embeddings-and-output-weights --disable-bias-linear --attention-dropout 0 --hidden-dropout 0
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --sequence-parallel
    --micro-batch-size 1 --lr-decay-style cosine --data-path corpus --eval-iters 10 --eval-interval 100
"""
# These have the settings of Megatron-LM's examples.
RECIPES = {
    "Llama 3": f"""{_MODERN}
        --seq-length 8192 --max-position-embeddings 8192 --attention-backend fused --global-batch-size 128
        --train-samples 1953125000 --lr-decay-samples 1949218748 --lr-warmup-samples 3906252 --lr 1.5e-4
        --decoupled-lr 5e-4 --grad-reduce-in-bf16 --cross-entropy-loss-fusion --calculate-per-token-loss
        --fp8-format hybrid --fp8-amax-history-len 1024 --fp8-param-gather --manual-gc --split 99,1,0
        --exit-duration-in-mins 235 --tokenizer-type HuggingFaceTokenizer --tokenizer-model llama""",
    "Mixtral": f"""{_MODERN}
        --seq-length 4096 --max-position-embeddings 32768 --num-experts 8 --moe-router-topk 2
        --moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 1e-2 --split 99990,8,2
        --pipeline-model-parallel-size 4 --expert-model-parallel-size 8 --global-batch-size 256 --lr 1e-4
        --train-iters 500000 --lr-decay-iters 320000 --lr-warmup-iters 500 --no-load-optim --no-load-rng
        --tokenizer-type Llama2Tokenizer --tokenizer-model mixtral""",
    "GPT-3": """
        --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 --fp16 --lr 6e-5
        --max-position-embeddings 2048 --micro-batch-size 1 --step-batch-size-schedule '0:16 12B:1536'
        --train-iters 500000 --lr-decay-iters 430000 --lr-warmup-fraction .001 --min-lr 6e-6
        --tensor-model-parallel-size 8 --pipeline-model-parallel-size 16 --data-path corpus --split 949,50,1
        --vocab-file vocabulary.json --merge-file merges.txt --eval-interval 1000""",
}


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
    assert (done.returncode, done.stdout, len(files)) == (0, "", 12)


def parsed_by_megatron(shell, calls, ranks=24):
    """For each call: whether it has BF16, FP16, FP8, the plugin and deterministic kernels."""
    script = shell.folder / "parse.py"
    script.write_text(PARSE)
    lists = json.dumps([words[words.index("pretrain_gpt.py") + 1 :] for words in calls])
    command = [sys.executable, "-m", "megatron_sdc", "run", "--cpu", script, lists, *ENGINE.split()]
    variables = {"WORLD_SIZE": str(ranks), "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    code, output = run_command(command, env=os.environ | variables)
    assert code == 0, output
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("parsed ")]


def test_megatron_accepts_each_precision_and_what_a_default_would_clash_with(shell):
    data = {"DATA_PATH": "my corpus", "TOKENIZER_MODEL": "my tokenizer", "TP_SIZE": "2", "PP_SIZE": "2"}
    calls = [shell.last_call(f"gpt_{name}.sbatch", **data) for name in ("bf16", "fp16", "fp8")]
    expected = [[True, False, None, True, True], [False, True, None, True, True]]
    expected += [[True, False, "hybrid", True, True]]
    for arguments in CLASHING:
        assert shell.run("gpt_bf16.sbatch", *shlex.split(arguments), **data)[0] == 0
        calls.append(shell.calls[-1])
        is_fp16, is_sped_up = "--fp16" in arguments, "overlap" in arguments or "fusion" in arguments
        expected.append([not is_fp16, is_fp16, None, True, not is_sped_up])
    assert parsed_by_megatron(shell, calls) == expected


def test_the_example_leaves_the_optimizer_to_fsdp(shell):
    assert "--use-distributed-optimizer" not in shell.last_call("gpt_bf16.sbatch", "--use-megatron-fsdp")


def test_upstreams_recipes_go_through_as_they_are_and_over_the_example(shell):
    calls = []
    for recipe in map(shlex.split, RECIPES.values()):
        recipe += ["--save", "saved steps", "--load=saved steps/"]
        words = shell.last_call("recipe.sbatch", *recipe, CHECKPOINT_DIR="")
        added = words[words.index("pretrain_gpt.py") + 1 : -len(recipe)]
        assert words[-len(recipe) :] == recipe
        flags = [word for word in added if word.startswith("--")]
        assert flags == ["--save", "--load", "--save-interval", "--sdc", "--sdc-dir", "--sdc-ledger"]
        assert shell.run("gpt_bf16.sbatch", *recipe)[0] == 0
        calls += [words, shell.calls[-1]]
    assert [(row[1], row[2], row[4]) for row in parsed_by_megatron(shell, calls, ranks=128)] == [
        *[(False, "hybrid", False)] * 2,
        *[(False, None, False), (False, None, True)],
        *[(True, None, False), (True, None, True)],
    ]


@pytest.mark.parametrize(("script", "asked"), [("recipe.sbatch", "1"), ("gpt_bf16.sbatch", "0")])
def test_deterministic_kernels_are_a_setting(shell, script, asked):
    assert ("--sdc-deterministic" in shell.last_call(script, "--bf16", SDC_DETERMINISTIC=asked)) == int(asked)


@pytest.mark.parametrize(
    ("arguments", "capability", "expected"),
    [
        ("--bf16", "9.0", ""),
        ("--tensor-model-parallel-size 2", "9.0", "1"),
        ("--context-parallel-size=2", "9.0", "1"),
        ("--tensor-model-parallel-size 2", "10.0", ""),
        ("--tensor-model-parallel-size 2 --use-megatron-fsdp", "9.0", ""),
    ],
)
def test_connections_are_limited_only_where_megatron_needs_it(shell, arguments, capability, expected):
    tools = write_program(shell.folder / "bin" / "nvidia-smi", f"echo {capability}").parent
    python = write_program(tools / "python", 'printf %s "$CUDA_DEVICE_MAX_CONNECTIONS"')
    settings = {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHON": str(python)}
    assert shell.run("recipe.sbatch", *arguments.split(), **settings) == (0, expected)


def test_a_script_needs_no_home(shell):
    del shell.settings["HOME"]
    words = shell.last_call("gpt_fp8.sbatch", SDC_LEDGER="ledger")
    assert value(words, "--sdc-ledger") == str(shell.folder / "ledger")


def test_a_folder_in_object_storage_stays_a_url(shell):
    settings = {"CHECKPOINT_DIR": "msc://bucket/run", "SDC_DIR": "records", "CONTAINER_IMAGE": "a.sqsh"}
    words = shell.last_call("gpt_fp8.sbatch", HOST_PYTHON=shell.settings["PYTHON"], **settings)
    assert {value(words, flag) for flag in ("--checkpoints", "--save", "--load")} == {"msc://bucket/run"}
    assert value(words, "--sdc-dir") == str(shell.folder / "records") and "--enable-msc" in words
    assert not list(shell.folder.glob("msc*"))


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
    assert "preflight" not in shell.last_call("gpt_bf16.sbatch", SDC_PREFLIGHT="0")


def test_bridges_script_gets_only_its_own_arguments(shell):
    words = shell.last_call("bridge.sbatch", "--tiny", TRAIN_SCRIPT="my recipe.py")
    assert words[-2:] == ["my recipe.py", "--tiny"]
    code, output = shell.run("bridge.sbatch")
    assert (code, "TRAIN_SCRIPT must be a script" in output) == (2, True)


def test_a_container_sees_the_folders_and_the_data_under_their_own_paths(shell, tmp_path_factory):
    shared, data, tokenizer, mapped = map(tmp_path_factory.mktemp, ("shared", "data", "tokenizer", "mapped"))
    (data / "corpus.idx").touch()
    settings = {"CONTAINER_IMAGE": "/images/a.sqsh", "CONTAINER_MOUNTS": f"/data:{mapped}:ro"}
    settings |= {"SDC_LEDGER": f"{shared}/our ledger", "HOST_PYTHON": shell.settings["PYTHON"]}
    settings |= {"TOKENIZER_MODEL": str(tokenizer), "SDC_SPARE_NODES": "1", "SLURM_JOB_ID": "7"}
    arguments = [
        "--train-data-path",
        "0.7",
        f"{data}/corpus",
        "0.3",
        mapped,
        "--vocab-file=/opt/in/the/image",
    ]
    words = shell.last_call(
        "gpt_hyperpod.sbatch", *arguments, PYTHON="inner-python", PRECISION="fp8", **settings
    )
    mounts = ",".join(f"{folder}:{folder}" for folder in (shell.folder, shared, tokenizer, data))
    assert [word.removeprefix("--srun=") for word in words if word.startswith("--srun=")] == [
        "--auto-resume=1",
        "--container-image=/images/a.sqsh",
        "--container-name=sdc-7",
        f"--container-mounts={mounts},/data:{mapped}:ro",
        f"--container-workdir={shell.folder}",
    ]
    assert (value(words, "--"), value(words, "--spare-nodes")) == ("inner-python", "1")


def test_a_container_sees_the_script_and_a_new_folder_for_checkpoints(shell, tmp_path_factory):
    code, saved = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("shared") / "new"
    (script := code / "train.py").touch()
    settings = {"CONTAINER_IMAGE": "a.sqsh", "TRAIN_SCRIPT": str(script)}
    words = shell.last_call("recipe.sbatch", "--non-persistent-global-ckpt-dir", saved, **settings)
    mounts = ",".join(f"{folder}:{folder}" for folder in (shell.folder, code, saved))
    assert f"--srun=--container-mounts={mounts}" in words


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
        ("gpt_bf16.sbatch", {"HOST_PYTHON": "false"}, "false cannot run the supervisor"),
        ("gpt_bf16.sbatch --swiglu\r", {}, "an argument holds a Windows line end"),
        ("gpt_bf16.sbatch --save elsewhere", {}, "leave out --save"),
        ("gpt_bf16.sbatch --sdc-dir=elsewhere", {"SDC_DIR": "here"}, "leave out --sdc-dir"),
        ("gpt_bf16.sbatch", {"CHECKPOINT_DIR": "msc://a/b"}, "SDC_DIR must be a folder"),
        ("bridge.sbatch", {"TRAIN_SCRIPT": "a.py", "SDC_DETERMINISTIC": "1"}, "deterministic_mode"),
        ("recipe.sbatch", {}, "give your recipe's Megatron arguments"),
        ("gpt_fp8.sbatch", {"FP8_RECIPE": "current"}, "FP8_RECIPE must be tensorwise, delayed"),
        ("gpt_torchrun.sh", {"PRECISION": "int8"}, "PRECISION must be bf16, fp16 or fp8"),
        ("gpt_torchrun.sh", {"NNODES": "2"}, "NODE_RANK must be a whole number"),
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(shell, words, settings, message):
    code, output = shell.run(*words.split(" "), **settings)
    assert (code, shell.calls) == (2, [])
    assert message in output


@pytest.mark.parametrize("name", ["core.sh", "gpt_torchrun.sh", "example_recipe.sh"])
def test_a_script_with_windows_line_ends_says_so(shell, name):
    copy = shutil.copytree(LAUNCH_SCRIPTS, shell.folder / "copy")
    (copy / name).write_text((copy / name).read_text(), newline="\r\n")
    code, output = shell.run(copy / "gpt_torchrun.sh")
    assert code == 2 and output.endswith(f"error: {copy / name} has Windows line ends; run dos2unix on it\n")
