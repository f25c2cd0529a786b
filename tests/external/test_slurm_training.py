"""The shipped scripts train real Megatron on a real Slurm. One node is bad, and no person steps in."""

import json
import re

import pytest

from helpers import ROOT
from helpers.processes import ENVIRONMENT
from helpers.slurm_cluster import running_cluster
from helpers.slurm_jobs import LAUNCH_SCRIPTS, Training
from megatron_sdc.lab.demo import TINY_GPT

SETTINGS = ENVIRONMENT | {
    "TRAIN_SCRIPT": str(ROOT / "megatron_sdc" / "lab" / "demo" / "train_gpt.py"),
    "SDC_CPU": "1",
    "SDC_PREFLIGHT": "1",
    "GPUS_PER_NODE": "1",
    "TRAIN_ITERS": "10",
    "SAVE_INTERVAL": "3",
}
ARGUMENTS = [*TINY_GPT, "--sdc-layer-audit-interval", "1"]


def final_weights(log):
    """A launch that stops prints its weights too."""
    return re.findall(r"final weights: sha256 (\w+)", log)[-1]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def clean_weights(cluster, tmp_path_factory):
    """Of a fault-free run, from the script for plain torchrun."""
    training = Training(cluster, tmp_path_factory.mktemp("clean"))
    settings = training.settings | SETTINGS | {"GPUS_PER_NODE": "3"}
    done = cluster.run(LAUNCH_SCRIPTS / "gpt_torchrun.sh", *ARGUMENTS, env=settings, cwd=training.folder)
    return final_weights(done.stdout)


@pytest.mark.parametrize(
    ("bad_node", "spares", "requeues"), [("n1", 1, 0), ("n2", 0, 1)], ids=["spare", "requeue"]
)
@pytest.mark.thorough("spare")
def test_training_ends_on_the_other_nodes_with_clean_weights(
    cluster, clean_weights, tmp_path, bad_node, spares, requeues
):
    cluster.reset()
    training = Training(cluster, tmp_path)
    fault = f"node={bad_node},layer=all,step=6,mode=permanent,pattern=column:4"
    arguments = [*ARGUMENTS, "--sdc-inject", fault]
    job = training.run(
        f"--nodes={3 + spares}", arguments=arguments, code=0, SDC_SPARE_NODES=str(spares), **SETTINGS
    )
    events = [json.loads(line) for line in (training.sdc / "events.jsonl").read_text().splitlines()]
    incidents = [(e["step"], e["verdict"], e["nodes"]) for e in events if e["kind"] == "incident"]
    assert incidents == [(6, "hardware", [bad_node])]
    first, second = (event for event in events if event["kind"] == "start")
    assert set(first["job_nodes"]) == {"n1", "n2", "n3"}
    assert set(second["job_nodes"]) == {"n1", "n2", "n3", "n4"} - {bad_node}
    assert second["step"] > 3, "it did not resume from a checkpoint"
    assert job["Restarts"] == str(requeues)
    assert final_weights(training.log) == clean_weights


def test_bridge_goes_on_without_the_bad_node(cluster, bridge_site, tmp_path):
    cluster.reset()
    training = Training(cluster, tmp_path)
    settings = SETTINGS | {"TRAIN_SCRIPT": str(ROOT / "examples" / "bridge_gpt.py"), "SDC_PREFLIGHT": "0"}
    settings |= {"PYTHONPATH": f"{ROOT}:{bridge_site}", "SDC_SPARE_NODES": "1"}
    arguments = ["--tiny", "--steps=6", "--save-interval=2", "--global-batch-size=12"]
    arguments += ["--inject", "node=n1,step=4,mode=permanent,pattern=nan"]
    training.run(
        "--nodes=4", script=LAUNCH_SCRIPTS / "bridge.sbatch", arguments=arguments, code=0, **settings
    )
    events = [json.loads(line) for line in (training.sdc / "events.jsonl").read_text().splitlines()]
    incidents = [(e["step"], e["verdict"], e["nodes"]) for e in events if e["kind"] == "incident"]
    assert incidents == [(4, "hardware", ["n1"])]
    assert set([event for event in events if event["kind"] == "start"][1]["job_nodes"]) == {"n2", "n3", "n4"}
    assert (events[-1]["kind"], events[-1]["step"]) == ("summary", 6)
    assert any(training.ledger.iterdir())
