"""The controller against a real Slurm."""

import sys

from helpers.slurm_cluster import NODES, running_cluster
from megatron_sdc.formats.events import EventFiles


def test_only_the_named_node_is_drained_and_only_when_asked(tmp_path):
    with running_cluster() as cluster:
        job = cluster.submit("--nodelist=n1,n2,n3", "--nodes=3", "--wrap=true", cwd=tmp_path)
        cluster.wait(job)

        def act_on(node, *options):
            files = EventFiles(tmp_path / f"blames {node}")
            files.open()
            named = {"verdict": "hardware", "check": "layer_audit", "ranks": [1], "nodes": [node]}
            job_fields = {"slurm_job": job, "job_nodes": NODES, "devices": ["GPU-1"]}
            files.write_verdict(files.record("verdict", 5, named | job_fields))
            command = ["-m", "megatron_sdc", "controller", files.folder, "--state", tmp_path / "state"]
            said = cluster.run(sys.executable, *command, *options, check=False)
            drained = [name for name in NODES if "DRAIN" in cluster.show("node", name)["State"]]
            return said.returncode, drained

        assert act_on("n2") == (0, [])
        # Slurm knows that this one was no part of the job.
        assert act_on("n4", "--apply") == (1, [])
        assert act_on("n2", "--apply") == act_on("n2", "--apply") == (0, ["n2"])
