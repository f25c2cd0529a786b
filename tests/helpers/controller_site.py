"""A job's folder, the controller's folder and stand-ins for the cluster. Nothing real can be reached."""

import contextlib
import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from helpers import SCRIPTS
from helpers.controller_servers import ARN, Kubernetes, SageMaker
from megatron_sdc import cli
from megatron_sdc.formats.events import EventFiles

NODES = ["n1", "n2", "n3"]
HYPERPOD = ("--hyperpod", ARN)


class Site:
    def __init__(self, folder, capsys):
        self.job, self.state = folder / "my job" / "sdc", folder / "the state"
        self.slurm_file, self._capsys = folder / "slurm.json", capsys
        self.long_ago = int(time.time()) - 30 * 86400
        self.aws, self.kubernetes = SageMaker(self.long_ago), Kubernetes(self.long_ago)
        idle = {"state": "IDLE", "reason": "", "boot": self.long_ago}
        nodes = {f"n{number}": {**idle, "address": f"10.0.0.{number}"} for number in range(1, 5)}
        jobs = {"7": [{"nodes": ",".join(NODES), "start": self.long_ago}]}
        cluster = {"nodes": nodes, "jobs": jobs, "updates": [], "denied": [], "is_down": False}
        self.slurm_file.write_text(json.dumps(cluster))

    @contextlib.contextmanager
    def slurm(self):
        cluster = json.loads(self.slurm_file.read_text())
        yield cluster
        self.slurm_file.write_text(json.dumps(cluster))

    def set_node(self, name, **fields):
        with self.slurm() as cluster:
            cluster["nodes"][name].update(fields)

    def updates(self):
        return [(node, state) for node, state, _ in json.loads(self.slurm_file.read_text())["updates"]]

    def launch(self, folder=None):
        files = EventFiles(folder or self.job)
        files.open()
        return files

    def stop(self, *nodes, job_nodes=NODES, slurm_job="7", age=timedelta(minutes=20), folder=None, **fields):
        """Leaves what a job leaves that stops with a verdict on these nodes."""
        files = self.launch(folder)
        job = {"launch": None, "slurm_job": slurm_job, "job_nodes": job_nodes}
        incident = {"verdict": "hardware", "check": "layer_audit", "ranks": [2], "nodes": nodes}
        incident |= {"devices": ["GPU-1"], "action": "stop", "time": (datetime.now(UTC) - age).isoformat()}
        files.append(files.record("start", 1, job))
        if fields.get("action") != "none":
            files.write_verdict(files.record("verdict", 5, incident | fields | job))
        files.append(files.record("incident", 5, incident | fields))

    def run(self, *words):
        try:
            code = cli.main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return SimpleNamespace(code=code, said="".join(self._capsys.readouterr()))

    def control(self, *flags, code=0):
        done = self.run("controller", self.job, "--state", self.state, *flags)
        assert done.code == code, done.said
        return done.said

    def approve(self, *words, code=0):
        done = self.run("approve", "--state", self.state, *words)
        assert done.code == code, done.said
        return done.said

    def log(self):
        return [json.loads(line) for line in (self.state / "actions.jsonl").read_text().splitlines()]

    def events(self):
        return [entry["event"] for entry in self.log()]

    def request(self, node):
        """The id of its newest."""
        return [entry["request"] for entry in self.log() if entry["node"] == node][-1]

    def let_pass(self, span):
        """Moves every saved time back."""
        for path in (self.state / "requests").glob("*.json"):
            request = json.loads(path.read_text())
            for name in (name for name in request if name.endswith("_time") and request[name]):
                request[name] = (datetime.fromisoformat(request[name]) - span).isoformat()
            path.write_text(json.dumps(request))


@pytest.fixture(name="site")
def site_fixture(tmp_path, capsys, monkeypatch):
    site = Site(tmp_path, capsys)
    scontrol = tmp_path / "bin" / "scontrol"
    scontrol.parent.mkdir()
    source = (SCRIPTS / "controller_scontrol.py").read_text()
    scontrol.write_text(f"#!{os.path.realpath(sys.executable)} -IS\n{source}")
    scontrol.chmod(0o755)
    kubeconfig = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": site.kubernetes.url}}],
        "users": [{"name": "test", "user": {"token": "dummy"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    for name in list(os.environ):
        if name.startswith(("AWS_", "KUBE", "SLURM_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    environment = {
        "PATH": scontrol.parent,
        "HOME": tmp_path,
        "SUDO_USER": "ada",
        "STAND_IN_SLURM": site.slurm_file,
        "SLURM_TIME_FORMAT": "%H:%M",
        "KUBECONFIG": tmp_path / "kubeconfig",
        "AWS_ENDPOINT_URL": site.aws.url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    # The clients' pauses between retries.
    monkeypatch.setattr(time, "sleep", lambda _: None)
    yield site
    site.aws.close()
    site.kubernetes.close()
