"""`megatron-sdc doctor` foretells what a real job prints."""

import importlib.util
import os
import re
import sys

import pytest

from helpers import jobs
from helpers.layouts import DELAYED, EXPERTS, FULL_RECOMPUTE, PP2, SEQUENCE
from helpers.models import DEEPSEEK, NEMOTRON
from helpers.processes import run_command
from megatron_sdc.lab.cpu import engine
from megatron_sdc.lab.demo import TINY_GPT
from megatron_sdc.mcore.compat import version

pytestmark = pytest.mark.slow

LLAMA = (
    "--bf16 --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope "
    "--group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"
)
COST = re.compile(r"(?:cost: +|with )([\d.]+)%")


@pytest.fixture
def doctor(tmp_path):
    """As a rank, so that Megatron is already imported."""
    (script := tmp_path / "doctor.py").write_text("import sys, megatron_sdc.cli as c; sys.exit(c.main())")

    def run(*words):
        options = {"script": script, "ranks": 1, "only_flags": True, "with_plugin": False}
        return jobs.launch(tmp_path, ["doctor", "--cpu", *words], **options)

    return run


def block(log):
    lines = [line.removeprefix("[sdc] ") for line in log.splitlines()]
    first, last = (
        next(n for n, line in enumerate(lines) if line.startswith(w)) for w in ("mode: ", "records:")
    )
    return [re.sub(r" on \d+ nodes? \(.*\)", "", line) for line in lines[first : last + 1]]


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{jobs.PLAIN} --sdc-budget 30", 3),
        (f"{LLAMA} --use-distributed-optimizer --save saved --save-interval 9 --sdc-snapshot device", 2),
        (f"--bf16 {SEQUENCE} {FULL_RECOMPUTE} --sdc-budget 50", 2),
        (f"{PP2} --optimizer sgd --sdc-mode observe", 4),
        (f"{jobs.SHARDED} {EXPERTS} --swiglu", 4),
        (f"--bf16 {jobs.ENGINE} --attention-backend unfused", 2),
        (f"{jobs.ENGINE} --save saved --save-interval 9 --save-dgrads-interval 9", 2),
        (f"{jobs.SHARDED} {DELAYED} --sdc-budget 30", 2),
        (f"{jobs.SHARDED} {DELAYED} --fp8-param-gather --sdc-budget 30", 2),
        (f"{jobs.SHARDED} {jobs.ENGINE} {DEEPSEEK} {PP2}", 2),
        (f"{jobs.SHARDED} {jobs.ENGINE} {NEMOTRON} --sdc-budget 30", 2),
    ],
    ids=[
        "plain",
        "llama",
        "tensor",
        "pipeline",
        "experts",
        "unfused",
        "engine-fp32",
        "fp8",
        "fp8-weights",
        "mtp",
        "hybrid",
    ],
)
def test_it_foretells_the_start_up_block(train, doctor, flags, ranks):
    job = train(f"--sdc {flags}", ranks=ranks, steps=1)
    job.assert_exit(0)
    told = doctor(f"--ranks={ranks}", "--", *TINY_GPT, f"--global-batch-size={4 * ranks}", *flags.split())
    told.assert_exit(0)
    foretold, printed = ("\n".join(block(log)) for log in (told.log, job.logs[0]))
    assert COST.sub("", foretold) == COST.sub("", printed)
    # `doctor` takes all weights of a job with FP8 weights for FP8.
    costs = [[*map(float, COST.findall(text))] for text in (foretold, printed)]
    assert costs[0] == pytest.approx(costs[1], rel=0.01, abs=0.11)


def test_it_foretells_what_another_class_of_model_gets(train, doctor):
    flags = f"{jobs.SHARDED} --calculate-per-token-loss"
    job = train(f"--sdc {flags}", steps=1, quirks="no_known_family")
    told = doctor("--ranks=3", "--model=BertModel", "--", *TINY_GPT, "--global-batch-size=12", *flags.split())
    assert "can be replayed, and not BertModel" in told.log
    assert "The division of the gradients by the number of tokens is not checked." in told.log
    own = re.compile(rf"{COST.pattern}|after \d+ steps|only .*?can be replayed, and not \w+")
    foretold, printed = (own.sub("", "\n".join(block(log))) for log in (told.log, job.logs[0]))
    assert foretold == printed


def test_versions_and_kernels():
    code, output = run_command([sys.executable, "-m", "megatron_sdc", "doctor"])
    assert code == 0, output
    assert re.search(rf"megatron-core +{version()}, a tested release", output)
    assert "kernels on c" in output


def examine_fp8_job(*options, **variables):
    flags = [*TINY_GPT, "--bf16", *DELAYED.split(), "--save", "saved", "--save-interval", "9"]
    command = [sys.executable, "-m", "megatron_sdc", "doctor", *options, "--ranks=3", "--", *flags]
    return run_command(command, env=os.environ | variables)


def test_it_names_the_engine_and_warns_of_delayed_scaling():
    code, output = examine_fp8_job("--cpu")
    assert code == 0, output
    assert re.search(rf"transformer-engine +2\.[\d.]+ in {re.escape(str(engine.folder()))}, on CPU", output)
    assert "warning: This job could not resume" in output


@pytest.mark.skipif(bool(importlib.util.find_spec("transformer_engine")), reason="an engine is installed")
def test_without_the_engine_only_a_job_in_cpu_mode_has_a_problem(tmp_path):
    code, output = examine_fp8_job("--cpu", MEGATRON_SDC_TE_SOURCE=str(tmp_path))
    assert code == 1 and "Traceback" not in output
    assert re.search("transformer-engine +PROBLEM: .* Get it with: .*pip install", output)
    code, output = examine_fp8_job()
    assert code == 0, output
    assert "warning: Transformer Engine is not installed here. Its releases" in output


def test_a_missing_megatron_is_a_problem():
    code = "import sys, megatron_sdc.cli as c; sys.modules['megatron'] = None; sys.exit(c.main(['doctor']))"
    code, output = run_command([sys.executable, "-c", code])
    assert code == 1
    assert re.search("megatron-core +PROBLEM: cannot import Megatron", output)
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--ranks 0 -- --bf16", "--ranks must be from 1"),
        ("-- --bf16", "both --ranks and its flags"),
        ("--ranks 3 -- TINY --num-layerz 3", "unrecognized arguments: --num-layerz"),
        ("--ranks 3 -- TINY --sdc-budgte 3", "did you mean --sdc-budget?"),
        ("--ranks 3 -- TINY --fake-process-group", "does not support --fake-process-group"),
        ("--ranks 3 -- TINY --optimizer lion --sdc-update-rule published", "published needs a snapshot"),
        ("--ranks 3 -- TINY --tensor-model-parallel-size 2", "Megatron refuses these arguments"),
        ("--ranks 5 -- TINY", "(12) must be divisible"),
        ("--ranks 3 -- --bf16", "Megatron refuses these arguments"),
    ],
)
def test_a_mistake_is_one_line(doctor, words, cause):
    doctor(*words.replace("TINY", " ".join(TINY_GPT)).split()).assert_refused(cause)
