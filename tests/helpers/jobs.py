"""Starts real Megatron jobs for the tests, and reads what they leave behind.

A job of `launch` has its own processes, process groups and exit codes. `pool` has ranks that stay alive.
"""

import json
import os
import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from helpers import SCRIPTS, gpus, processes
from helpers.layouts import OVERLAPS
from megatron_sdc import cli
from megatron_sdc.lab import launcher
from megatron_sdc.lab.cpu import engine
from megatron_sdc.lab.demo import TINY_GPT
from megatron_sdc.lab.launcher import held_port

SCRIPT = SCRIPTS / "train.py"
# The sample order depends on the length of the run, so all runs share one and leave early.
STEPS = 30

PLAIN = "--bf16 --no-gradient-accumulation-fusion"
SHARDED = f"--bf16 {OVERLAPS}"
ENGINE = "--transformer-impl transformer_engine"
LOCAL = "--transformer-impl local"
# This optimizer's state gets no fingerprint and no snapshot, and it needs no GPU.
UNSEALED = "--use-distributed-optimizer --untie-embeddings-and-output-weights --embedding-min-norm 0.1"


def protect(layer=0, microbatch=0, weights=0):
    """Returns the flags for protection with these intervals."""
    return (
        f"--sdc --sdc-layer-audit-interval {layer} --sdc-microbatch-audit-interval {microbatch} "
        f"--sdc-weight-check-interval {weights}"
    )


EVERYTHING = protect(1, 1, 1)
ON_EVERY_STEP = ("settings", "gradient", "collective", "clip", "optimizer", "update")
both_optimizers = pytest.mark.parametrize("megatron", [PLAIN, SHARDED], ids=["plain", "sharded"])


@dataclass
class Job:
    folder: Path
    exit_codes: list
    logs: list

    @property
    def log(self):
        return "\n".join(self.logs)

    def events(self, kind=None):
        lines = (self.folder / "sdc" / "events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if kind in (None, event["kind"])]

    @property
    def incidents(self):
        return self.events("incident")

    @property
    def outcomes(self):
        return [(i["step"], i["verdict"], i["ranks"], i["action"]) for i in self.incidents]

    @property
    def notices(self):
        return [notice["text"] for notice in self.events("notice")]

    @property
    def checks(self):
        return self.events("summary")[-1]["checks"]

    @property
    def verdict(self):
        return json.loads((self.folder / "sdc" / "verdict.json").read_text())

    @property
    def first_strikes(self):
        """Returns (rank, step) of each fault site's first strike, as the injector has logged it."""
        return sorted({(int(r), int(s)) for r, s in re.findall(r"STRUCK rank (\d+) at step (\d+)", self.log)})

    @property
    def history(self):
        """Returns, for each step, every rank's digests of weights, optimizer, RNG and samples after it."""
        ranks = [json.loads(path.read_text()) for path in sorted(self.folder.glob("history-*.json"))]
        assert len(ranks) == len(self.exit_codes), self.tail()
        return {int(step): [rank[step] for rank in ranks] for step in ranks[0]}

    def tail(self):
        return "\n".join(f"--- rank {rank}\n{log[-3000:]}" for rank, log in enumerate(self.logs))

    def assert_exit(self, code):
        assert set(self.exit_codes) == {code}, f"{self.exit_codes}\n{self.tail()}"

    def assert_refused(self, cause):
        self.assert_exit(2)
        for log in self.logs:
            (line,) = re.findall(r"megatron_sdc: error: .*", log)
            assert cause in line
            assert "Traceback" not in log
            assert "usage:" not in log
            assert "lm loss" not in log

    def assert_same_as(self, clean, steps, since=0):
        """Asserts that the job finished normally, and was bit-identical to `clean` after every step."""
        self.assert_exit(0)
        history, expected = self.history, clean.history
        assert max(history) == steps
        steps = [step for step in history if step >= since]
        assert [history[step] for step in steps] == [expected[step] for step in steps]

    def assert_stopped_at(self, step, is_unchanged=True):
        """Asserts that every rank left with the stop code, and that the step's update did not happen."""
        self.assert_exit(86)
        history = self.history
        assert max(history) == self.verdict["step"] == step
        for before, after in zip(history[step - 1], history[step], strict=True):
            assert after["scheduler"] == before["scheduler"]
            assert after["optimizer"] == before["optimizer"] or not is_unchanged


def arguments(flags, steps, faults, ranks):
    words = [*TINY_GPT, "--train-iters", str(STEPS), "--exit-interval", str(steps)]
    words += ["--global-batch-size", str(4 * ranks), "--distributed-timeout-minutes", "1"]
    words += flags.split() if isinstance(flags, str) else flags
    if faults and "--sdc" in words and "--sdc-microbatches" not in words:
        # Most tests aim a fault at audited work, or count the steps to its audit.
        words += ["--sdc-microbatches", "first"]
    return words + [word for fault in faults for word in ("--sdc-inject", fault)]


def for_this_rank(words):
    return [word.replace("{rank}", os.environ["RANK"]) for word in words]


def environment(rank, ranks, port):
    """Returns the variables that torchrun would set, with each rank on a node of its own."""
    return launcher.rank_environment(rank, ranks, port) | {"SLURMD_NODENAME": f"node{rank}"}


def prepare(folder):
    """Removes the logs and histories of an earlier job. Its checkpoints and records stay."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in (*folder.glob("history-*.json"), *folder.glob("log-*.txt")):
        old.unlink()


def finished(folder, exit_codes, may_be_killed=False):
    logs = [(folder / f"log-{rank}.txt").read_text(errors="replace") for rank in range(len(exit_codes))]
    job = Job(folder, exit_codes, logs)
    assert may_be_killed or min(exit_codes) >= 0, f"a rank hung or crashed: {exit_codes}\n{job.tail()}"
    return job


def _rank(folder, script, words, with_plugin, on_gpu):
    os.chdir(folder)
    if with_plugin:
        device = [] if on_gpu else ["--cpu"]
        cli.main(["run", *device, str(script), *for_this_rank(words)])
        return
    sys.argv = [str(script), *for_this_rank(words)]
    if not on_gpu:
        from megatron_sdc.lab.cpu import mode as cpu_mode

        cpu_mode.enable()
    runpy.run_path(str(script), run_name="__main__")


def launch(
    folder,
    flags,
    *,
    steps=6,
    faults=(),
    ranks=3,
    quirks="",
    with_plugin=True,
    script=SCRIPT,
    on_gpu=False,
    repeating=True,
    time_limit=processes.TIME_LIMIT,
    may_be_killed=False,
    only_flags=False,
    variables=None,
    start=None,
):
    """Runs a job on fresh ranks to its end, and returns it as a `Job`.

    `quirks` names functions in quirks.py. In flags, {rank} becomes each rank's number.
    `only_flags` is for a script without Megatron's parser, and `variables` add to the ranks' environment.
    """
    words = list(flags) if only_flags else arguments(flags, steps, faults, ranks)
    if on_gpu:
        if obstacle := gpus.obstacle(" ".join(words)):
            pytest.skip(obstacle)
        words += gpus.extra_flags(" ".join(words))
        if repeating:
            words.append("--deterministic-mode")
        if not gpus.FORKS:
            start = processes.spawn
    prepare(folder)
    with launcher.running(start or processes.forker(not on_gpu and engine.is_asked_for(words))) as job:
        for rank in range(ranks):
            own = environment(rank, ranks, job.port) | {"QUIRKS": quirks} | (variables or {})
            if on_gpu:
                own |= gpus.environment(rank, ranks)
            job.start(own, folder / f"log-{rank}.txt", _rank, folder, script, words, with_plugin, on_gpu)
        return finished(folder, processes.wait(job.processes, time_limit), may_be_killed)


def torchrun(folder, flags, *, steps=6, faults=(), ranks=3, quirks="", program=None):
    """Runs the job of `launch` under torchrun, as a user would. The result has one exit code and one log."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    program = program or ["-m", "megatron_sdc", "run", "--cpu", SCRIPT]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "QUIRKS": quirks}
    with held_port() as port:
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", *program]
        command += arguments(flags, steps, faults, ranks)
        code, output = processes.run_command(command, cwd=folder, env=variables)
    return Job(folder, [code] * ranks, [output])
