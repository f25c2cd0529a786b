"""The formulas from which `doctor` knows a model's size give each stage's parameters exactly."""

import json
import re

import pytest

from helpers import SCRIPTS, jobs
from helpers.layouts import PP2, TP2
from helpers.models import DEEPSEEK, NEMOTRON, QWEN_NEXT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{DEEPSEEK} {PP2} --pipeline-model-parallel-layout Et||t|mL", 2),
        (f"{NEMOTRON} {TP2} --sequence-parallel --moe-latent-size 16", 2),
        (QWEN_NEXT, 1),
    ],
    ids=["deepseek", "nemotron", "qwen-next"],
)
def test_the_formulas_count_what_megatron_builds(train, flags, ranks):
    script = SCRIPTS / "model_sizes.py"
    job = train(f"--bf16 {jobs.ENGINE} {flags}", ranks=ranks, script=script, with_plugin=False)
    job.assert_exit(0)
    for log in job.logs:
        sizes = json.loads(re.search("sizes: ({.*})", log)[1])
        assert sizes["built"] == sizes["expected"]
