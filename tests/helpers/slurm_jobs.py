"""Submits the shipped launch scripts to the tests' Slurm cluster."""

import json
import shlex
import sys

from helpers import ROOT, SCRIPTS

LAUNCH_SCRIPTS = ROOT / "launch_scripts"
STAND_IN = SCRIPTS / "stand_in.py"


def write_program(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["#!/bin/bash", *lines, ""]))
    path.chmod(0o755)
    return path


class Training:
    """One run's folders and settings, for any number of jobs. Its paths would not survive a shell."""

    def __init__(self, cluster, parent):
        self.cluster = cluster
        self.folder = parent / "my $(run); it's"
        self.folder.mkdir()
        self.checkpoints = self.folder / "saved steps"
        self.sdc = self.checkpoints / "sdc"
        self.ledger = self.folder / ".megatron_sdc" / "ledger"
        self.settings = {"HOME": str(self.folder), "CHECKPOINT_DIR": str(self.checkpoints)}
        self.settings |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "SDC_PREFLIGHT": "0"}

    def follow(self, *plan):
        """Put the stand-in in place of training. Each entry has the arguments of its `act` for one launch."""
        (self.folder / "plan.json").write_text(json.dumps(plan))
        python = write_program(
            self.folder / "python", f'exec {shlex.join([sys.executable, str(STAND_IN)])} "$@"'
        )
        self.settings |= {"PYTHON": str(python), "HOST_PYTHON": sys.executable}

    def submit(
        self, *options, script=LAUNCH_SCRIPTS / "gpt_bf16.sbatch", arguments=(), user=None, **settings
    ):
        words = ["--output=job %j.log", *options, *filter(None, [script]), *arguments]
        self.job = self.cluster.submit(*words, env=self.settings | settings, cwd=self.folder, user=user)

    def run(self, *options, code, **more):
        self.submit(*options, **more)
        return self.wait(code)

    def wait(self, code):
        """Returns the job's fields."""
        fields = self.cluster.wait(self.job)
        assert fields["ExitCode"] == f"{code}:0", self.log[-8000:]
        return fields

    @property
    def log(self):
        return (self.folder / f"job {self.job}.log").read_text(errors="replace")

    @property
    def launches(self):
        path = self.folder / "launches.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def by_rank(self, launch):
        """The nodes of one of `launches`, in the order of their ranks."""
        paths = sorted(self.folder.glob(f"rank-{launch['env']['MEGATRON_SDC_LAUNCH']}-*"))
        return " ".join(path.read_text() for path in paths)

    def note_hooks(self):
        """Sets a hook, and returns a function that gives the events which it has got."""
        path = self.folder / "hooked.jsonl"
        self.settings["SDC_HOOK"] = shlex.join(["tee", "-a", str(path)])
        return lambda: [json.loads(line) for line in path.read_text().splitlines()]

    @property
    def events(self):
        return [json.loads(line) for line in (self.sdc / "events.jsonl").read_text().splitlines()]

    @property
    def placements(self):
        return [" ".join(launch["nodes"]) for launch in self.launches]
