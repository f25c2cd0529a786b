"""The shipped scripts train real Megatron on a real Slurm. One node is bad, and no person steps in."""

import json
import re
import shlex
import sys

import pytest

from helpers import ROOT, SCRIPTS, outside
from helpers.processes import ENVIRONMENT
from helpers.slurm_cluster import running_cluster, wait_until
from helpers.slurm_jobs import LAUNCH_SCRIPTS, Training, write_program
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
@pytest.mark.thorough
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
    events = training.events
    incidents = [(e["step"], e["verdict"], e["nodes"]) for e in events if e["kind"] == "incident"]
    assert incidents == [(6, "hardware", [bad_node])]
    first, second = (event for event in events if event["kind"] == "start")
    assert set(first["job_nodes"]) == {"n1", "n2", "n3"}
    assert set(second["job_nodes"]) == {"n1", "n2", "n3", "n4"} - {bad_node}
    assert second["step"] > 3, "it did not resume from a checkpoint"
    assert job["Restarts"] == str(requeues)
    assert final_weights(training.log) == clean_weights


# The example recipe's settings, as a user would write them.
OWN_RECIPE = """
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --bf16 --train-iters 10
    --min-lr 2e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01 --weight-decay 0.1 --adam-beta2 0.95
    --save-interval 2 --deterministic-mode
"""
EVENTFUL = SETTINGS | {"TRAIN_SCRIPT": str(SCRIPTS / "eventful_train.py"), "SDC_PREFLIGHT": "0"}


def starts(training):
    return [(event["step"], *event["job_nodes"]) for event in training.events if event["kind"] == "start"]


def test_one_sbatch_survives_a_bad_node_a_killed_rank_and_a_time_limit(cluster, clean_weights, tmp_path):
    cluster.reset()
    training = Training(cluster, tmp_path)
    hooked = training.note_hooks()
    arguments = [*ARGUMENTS, *OWN_RECIPE.split(), "--num-workers", "1"]
    # Upstream's Mixtral example has the last two, which must not reset the run at each restart.
    arguments += ["--async-save", "--use-persistent-ckpt-worker", "--no-load-optim", "--no-load-rng"]
    arguments += ["--sdc-inject", "node=n2,layer=all,step=6,mode=permanent,pattern=nan"]
    settings = EVENTFUL | {"PYTHONPATH": f"{ROOT}:{outside.installed(*outside.RESILIENCY)}"}
    settings |= {"SDC_SPARE_NODES": "1", "MISHAPS": "8:kill 9:wait"}
    script = LAUNCH_SCRIPTS / "recipe.sbatch"
    training.submit("--nodes=4", "--time=60", script=script, arguments=arguments, **settings)
    is_over = lambda: cluster.show("job", training.job)["JobState"] not in ("PENDING", "RUNNING")  # noqa: E731
    wait_until(lambda: (training.folder / "9:wait").exists() or is_over(), lambda: training.log)
    # The script's warning is now due. The requeued job is to have time again.
    cluster.run("scontrol", "update", f"JobId={training.job}", "TimeLimit=10")
    wait_until(lambda: "asking training to save" in training.log, lambda: training.log)
    cluster.run("scontrol", "update", f"JobId={training.job}", "TimeLimit=60")
    wait_until(lambda: len(starts(training)) == 4 or "waiting for" in training.log, lambda: training.log)
    assert training.wait(0)["Restarts"] == "1"

    assert [(e["step"], e["verdict"], e["nodes"]) for e in hooked()] == [(6, "hardware", ["n2"])]
    steps, *_ = zip(*starts(training), strict=True)
    assert (steps[0], steps[-1]) == (1, 10), "the save at the limit is lost"
    assert [nodes for _, *nodes in starts(training)[:3]] == [["n1", "n2", "n3"], *[["n1", "n4", "n3"]] * 2]
    assert "exit code 1 and no verdict" in training.log
    assert final_weights(training.log) == clean_weights
    assert json.loads((training.sdc / "status.json").read_text())["incidents"]["hardware"] == 1


@pytest.mark.parametrize("bad_node", ["n1", "n2"], ids=["rendezvous host", "other"])
@pytest.mark.thorough("rendezvous host")
def test_ft_launcher_ends_a_hang_and_takes_a_spare(cluster, clean_weights, tmp_path, bad_node):
    cluster.reset()
    training = Training(cluster, tmp_path)
    site = outside.installed(*outside.RESILIENCY)
    needs = outside.installed(with_dependencies=("defusedxml", "grpcio", "httpx", "nvidia-ml-py"))
    status = shlex.quote(str(training.sdc / "status.json"))
    # All nodes are one machine here, so each needs to be told its address, and whether it is the host.
    launcher = write_program(
        training.folder / "ft_launcher",
        "PET_RDZV_CONF+=,is_host=$((SLURM_PROCID == 0))",
        # ft_launcher starts on the first three nodes that join, and the bad one has to be among them.
        f"until ((SLURM_PROCID < 3 || SECONDS > 600)) || [[ -e {status} ]]; do sleep 1; done",
        f"exec {sys.executable} {site}/bin/ft_launcher --local-addr=127.0.0.$((SLURM_PROCID + 1)) "
        '--ft-workload-check-interval=1 "$@"',
    )
    arguments = [*ARGUMENTS, *OWN_RECIPE.split(), "--ft-num-warmup-iters", "1"]
    arguments += ["--sdc-inject", f"node={bad_node},layer=all,step=6,mode=permanent,pattern=nan"]
    settings = EVENTFUL | {"PYTHONPATH": f"{ROOT}:{site}:{needs}", "FT_LAUNCHER": str(launcher)}
    settings |= {"SDC_SPARE_NODES": "1", "MISHAPS": "6:slow_attribution 9:hang"}
    settings |= {"FT_TIMEOUTS": "setup:900,step:20,checkpointing:300,sdc:300"}
    training.run(
        "--nodes=4", script=LAUNCH_SCRIPTS / "ft_launcher.sbatch", arguments=arguments, code=0, **settings
    )
    incidents = [(e["step"], e["verdict"], e["nodes"]) for e in training.events if e["kind"] == "incident"]
    assert incidents == [(6, "hardware", [bad_node])]
    assert [bad_node in nodes for _, *nodes in starts(training)] == [True, False, False]
    assert starts(training)[-1][0] == 9
    assert training.log.count("supervisor: starting on") == (2 if bad_node == "n1" else 1)
    assert "Section 'step'" in training.log
    assert final_weights(training.log) == clean_weights


@pytest.mark.thorough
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
    events = training.events
    incidents = [(e["step"], e["verdict"], e["nodes"]) for e in events if e["kind"] == "incident"]
    assert incidents == [(4, "hardware", ["n1"])]
    assert set([event for event in events if event["kind"] == "start"][1]["job_nodes"]) == {"n2", "n3", "n4"}
    assert (events[-1]["kind"], events[-1]["step"]) == ("summary", 6)
    assert any(training.ledger.iterdir())
