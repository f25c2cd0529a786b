"""Megatron-Bridge's own recipes: what all of them get, and shrunken forms of four under `SDCCallback`."""

import os
import sys

import pytest

from helpers import ROOT, processes
from helpers.bridge import EVERYTHING, launch


def test_the_docs_give_what_each_recipe_gets(bridge_site, tmp_path):
    variables = os.environ | {"PYTHONPATH": processes.python_path(bridge_site), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "megatron_sdc.lab.recipes"]
    code, output = processes.run_command(command, cwd=tmp_path, env=variables)
    assert code == 0, output[-3000:]
    table = [line for line in output.splitlines() if line.startswith("|")]
    rows = {title.strip(" *"): numbers for title, *numbers in (row[1:-1].split("|") for row in table[2:])}
    assert {int(refused) for _, refused, *_ in rows.values()} == {0}
    *_, full, _ = map(int, rows["All in BF16 or FP8"])
    assert full >= 220
    assert "\n".join(table) in (ROOT / "docs" / "support.md").read_text(), "paste what scripts/recipes prints"


@pytest.mark.parametrize(
    ("recipe", "ranks", "linear"),
    [
        ("llama", 3, "layer=1,module=mlp.linear_fc2"),
        ("qwen", 4, "layer=1,module=mlp.experts.linear_fc1"),
        ("deepseek", 4, "layer=1,module=self_attention.linear_kv_up_proj"),
        ("nemotron", 4, "layer=0,module=mixer.out_proj"),
    ],
)
def test_a_shrunken_recipe_is_repaired_and_then_names_a_rank(bridge_site, tmp_path, recipe, ranks, linear):
    clean = launch(bridge_site, tmp_path / "clean", ranks, recipe=recipe, cfg={"train.exit_interval": 3})
    clean.assert_exit(0)
    faults = [
        f"rank=1,{linear},phase=weight_grad,step=3,call=1,pattern=nan",
        f"rank=2,{linear},step=4,mode=permanent,pattern=scale:1.5",
    ]
    # Step 3 has no audit, so its fault strikes the real pass.
    config = dict.fromkeys(EVERYTHING, 2) | {"inject": faults}
    job = launch(bridge_site, tmp_path / "faulty", ranks, recipe=recipe, sdc=config)
    job.assert_stopped_at(4)
    assert job.first_strikes == [(1, 3), (2, 4)]
    # Ranks that share their experts may be suspected together of a one-off.
    assert job.outcomes in (
        [(3, "transient", named, "recompute"), (4, "hardware", [2], "stop")] for named in ([1], [])
    )
    assert {step: job.history[step] for step in (1, 2, 3)} == clean.history
    assert min(job.checks[name] for name in ("layer_audit", "microbatch_audit", "optimizer")) >= 3
