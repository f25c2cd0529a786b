"""The docs' examples run."""

import os
import re
import sys
from pathlib import Path

import pytest

from helpers import ROOT, jobs
from helpers.docs import DOCS, blocks, page
from helpers.processes import ENVIRONMENT, run_command

pytestmark = pytest.mark.slow

TESTED = {
    f"{path.stem}-{n}": block
    for path, text in DOCS.items()
    for n, block in enumerate(blocks(text, "bash", "<!-- tested -->\n"))
}


@pytest.mark.parametrize("name", TESTED)
def test_a_block_that_needs_no_gpu_runs(name, tmp_path, port, request):
    block = TESTED[name]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    paths = [ROOT, request.getfixturevalue("bridge_site")] if "bridge" in block else [ROOT]
    environment = os.environ | ENVIRONMENT | {"PET_MASTER_PORT": str(port)}
    environment |= {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(map(str, paths)),
    }
    code, output = run_command(["bash", "-euc", block], cwd=tmp_path, env=environment)
    assert code == 0, output[-4000:]
    assert ("INCIDENT at step 3: transient" if "inject" in block else "cost: ") in output
    if name.startswith("results"):
        for cost in re.findall(r"cost: +(\S+%)", output):
            assert f"**{cost}**" in page("results.md")


LISTING_THE_CHECK = """
import sys
from megatron_sdc import checks, config
checks.CHECKS.insert(checks.CHECKS.index(checks.GradientCheck), LossSignCheck)
config.CHECK_NAMES += (LossSignCheck.name,)
import megatron_sdc, quirks, train
megatron_sdc.install()
train.adapt_to_flags()
struck = []

def flip_the_sign_once(loss):
    if (torch.distributed.get_rank(), quirks.step()) == (1, 3) and not struck:
        struck.append(loss.data.neg_())
        print("the fault struck")

quirks.after_loss.append(flip_the_sign_once)
train.train_gpt.main([train.History()], quirks.forward_step)
"""


def test_the_contributors_example_is_a_working_check(train, clean, tmp_path):
    (example,) = blocks(page("contributing.md"), "python")
    (script := tmp_path / "script.py").write_text(example + LISTING_THE_CHECK)
    job = train(f"{jobs.PLAIN} {jobs.protect()} --sdc-checks loss_sign", script=script, with_plugin=False)
    assert "the fault struck" in job.log
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert (job.incidents[0]["check"], job.checks["loss_sign"]) == ("loss_sign", 7)
    job.assert_same_as(clean(jobs.PLAIN), 6)
