"""The docs' examples run."""

import functools
import os
import re
import sys
from pathlib import Path

import pytest

from helpers import ROOT, jobs
from helpers.docs import DOCS, blocks, page
from helpers.processes import ENVIRONMENT, fork, run_command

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


def test_the_contributors_example_is_a_working_check(train, clean, tmp_path):
    (example,) = blocks(page("contributing.md"), "python")
    listing = """
from megatron_sdc import checks
place = checks.CHECKS.index(LayerAudit) + 1
checks.CHECKS = (*checks.CHECKS[:place], LastLayerAudit, *checks.CHECKS[place:])
import megatron_sdc, train
megatron_sdc.install()
train.adapt_to_flags()
train.train_gpt.main([train.History()])
"""
    (script := tmp_path / "script.py").write_text(example + listing)
    fault = "rank=1,layer=1,step=3,pattern=bits:0x8"
    # The usual fork server has imported the modules that read the list.
    start = functools.partial(fork, preload="megatron_sdc.lab.cpu.preload")
    job = train(
        f"{jobs.PLAIN} {jobs.protect()}", faults=[fault], script=script, with_plugin=False, start=start
    )
    assert job.first_strikes == [(1, 3)]
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert job.incidents[0]["check"] == "last_layer_audit"
    job.assert_same_as(clean(jobs.PLAIN), 6)
