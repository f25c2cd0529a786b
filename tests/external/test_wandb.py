"""A stop reaches Weights & Biases, through its real client, offline."""

import functools

from helpers import outside, processes
from helpers.jobs import PLAIN, protect


def test_a_stop_is_in_the_runs_history(train, tmp_path):
    site = outside.installed(with_dependencies=["wandb"])
    flags = f"{PLAIN} {protect()} --tensorboard-dir board --wandb-project sdc --wandb-exp-name stop"
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    job = train(
        f"{flags} --wandb-save-dir logged",
        faults=["rank=1,step=3,mode=permanent,pattern=nan"],
        variables=variables,
        start=functools.partial(processes.fork, site=site),
    )
    job.assert_exit(86)
    (path,) = tmp_path.glob("logged/wandb/offline-run-*/*.wandb")
    assert all(
        text in path.read_bytes() for text in (b"sdc/stopped", b"hardware verdict at step 3, on node1")
    )
