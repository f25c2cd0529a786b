"""The parts of the self-test: which jobs each runs, and what it concludes from them."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from megatron_sdc.core.startup_block import count
from megatron_sdc.errors import EXIT_STOPPED
from megatron_sdc.formats.events import latest_events
from megatron_sdc.formats.io import JsonObject
from megatron_sdc.lab import gpus
from megatron_sdc.lab.demo import TINY_GPT
from megatron_sdc.lab.selftest.jobs import FailedError, Job, Runner, SkippedError

BANDWIDTH_GOAL = 0.7
OVERHEAD_GOAL = 0.02
# A read should not wait for, and a fork should not copy, more than this share of a snapshot.
SNAPSHOT_GOAL = 0.1
TIME_LIMITS = {"machine": 60, "kernels": 90, "preflight": 90, "train": 150, "snapshot": 45, "overhead": 240}

_STEPS = 6
_SAVED_STEP = 3
_FAULTY_STEP = 4
# Fewer replicas cannot outvote one.
_REPLICAS = 3
_PROTECTION = (
    "--sdc --sdc-snapshot host --sdc-layer-audit-interval 1 --sdc-microbatch-audit-interval 2 "
    "--sdc-weight-check-interval 1"
)
_SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
_FP8 = "--fp8-format hybrid --fp8-recipe tensorwise"
_GRAPHS = ("transformer_engine", "local", "full_iteration")
# A CPU has only a stand-in for graphs, which one kind shows well enough.
_GRAPHS_ON_CPU = _GRAPHS[:1]
# Older releases cannot validate results inside a graph.
_WITH_GRAPHS = "--cuda-graph-warmup-steps 1 --no-check-for-nan-in-loss-and-grad"
_SIZE_ON_GPUS = "--hidden-size 256 --seq-length 128 --max-position-embeddings 128"
_REPEATING = {
    "NCCL_ALGO": "Ring",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    # Compiling would be most of a job's time, and tunes sums by timing, so that two launches may differ.
    "TORCHDYNAMO_DISABLE": "1",
}
# The first fault is repaired by a recompute, and the second from the snapshot.
_ONE_OFFS = {2: "layer=0,phase=forward,pattern=nan", 5: "phase=optimizer,pattern=scale:2"}
_PERMANENT = f"rank=2,layer=all,phase=weight_grad,step={_FAULTY_STEP},mode=permanent,pattern=bits:0x1"
_BENCH_ON_GPUS = (
    "--hidden 2048 --heads 16 --sequence 2048 --vocabulary 32000 --micro-batch 2 --microbatches 16 "
    "--seconds 30 --block 3 --breakdown-steps 3"
)
_BENCH_ON_CPU = (
    "--cpu --layers 2 --sequence 32 --micro-batch 2 --microbatches 2 --rounds 2 --breakdown-steps 0"
)
# `bench` holds three models and pins snapshots. A layer of theirs needs this much, with room for the rest.
_GPU_BYTES_PER_LAYER, _HOST_BYTES_PER_LAYER, _MOST_LAYERS = 10**10, 4 * 10**9, 8


@dataclass
class Site:
    """What the parts share: the runner, and what is known of the machine."""

    runner: Runner
    is_on_cpu: bool
    has_engine: bool
    machine: JsonObject = field(default_factory=dict)

    @property
    def can_share_gpus(self) -> bool:
        return not any("Exclusive" in line for line in self.machine.get("driver", ()))

    @property
    def replicas(self) -> int:
        """Returns the ranks of a job that needs no vote. They have a GPU each, so they need no sockets."""
        return min(self.runner.gpus, _REPLICAS) or 2

    def require_megatron(self) -> list[int]:
        """Returns megatron-core's version. Without one, it skips the part."""
        if "megatron" not in self.machine:
            raise SkippedError("megatron-core is not installed")
        return list(self.machine["megatron"])

    def transport(self, ranks: int) -> str:
        if self.is_on_cpu:
            return f"{count(ranks, 'rank')}, gloo"
        if ranks > self.runner.gpus:
            return f"{ranks} ranks sharing {count(self.runner.gpus, 'GPU')}, NCCL over sockets"
        return f"{count(ranks, 'rank')}, NCCL"

    def probe(self, name: str, ranks: int | None = None) -> list[JsonObject]:
        """Runs one of `probes`, and returns each rank's result."""
        device = "cpu" if self.is_on_cpu else "cuda"
        words = [f"{__package__}.probes", name, device, str(self.runner.folder / name)]
        folder = self.runner.run(Job(name, words, TIME_LIMITS[name], ranks))
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks or 1)]

    def training(self, name: str, *flags: str, is_protected: bool = True, ranks: int = 0) -> Job:
        self.require_megatron()
        folder, ranks = str(self.runner.folder / name), ranks or self.replicas
        words = ["megatron_sdc", "run", *["--cpu"] * self.is_on_cpu]
        words += [str(Path(__file__).with_name("train.py")), folder, *TINY_GPT, "--bf16"]
        words += ["--train-iters", str(_STEPS), "--global-batch-size", str(4 * ranks)]
        words += gpus.library_flags(with_engine=self.has_engine)
        if self.has_engine:
            # With torch's AdamW in place of the engine's, Megatron cannot resume a distributed optimizer.
            words += ["--transformer-impl", "transformer_engine", *_SHARDED.split()]
        if not self.is_on_cpu:
            words += ["--deterministic-mode", *_SIZE_ON_GPUS.split()]
        if is_protected:
            words += [*_PROTECTION.split(), "--sdc-dir", folder]
        return Job(name, [*words, *flags], TIME_LIMITS["train"], ranks, _REPEATING)


class Finding(NamedTuple):
    """What a part that has not failed says of itself."""

    summary: str
    is_goal_missed: bool = False


def kernels(site: Site, figures: JsonObject) -> Finding:
    figures["devices"] = devices = site.probe("kernels", site.runner.gpus or 1)
    if not devices[0]["cases"]:
        raise SkippedError("without Numba, a CPU has no second set of kernels to compare")
    for index, own in enumerate(devices):
        if wrong := own["wrong"]:
            raise FailedError(f"device {index} is wrong in {count(len(wrong), 'case')}; first: {wrong[0]}")
    shares = {name: min(own["shares"][name] for own in devices) for name in devices[0]["shares"]}
    speeds = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    summary = f"{devices[0]['cases']} cases agree; {speeds} of copy bandwidth"
    return _against_goal(site, summary, f"{BANDWIDTH_GOAL:.0%}", min(shares.values()) >= BANDWIDTH_GOAL)


def preflight(site: Site, figures: JsonObject) -> Finding:
    # Its memory test fills a GPU, so ranks cannot share one.
    ranks = site.runner.gpus or _REPLICAS
    words = ["megatron_sdc", "preflight", "--dir", str(site.runner.folder / "preflight")]
    job = Job("preflight", words + ["--cpu"] * site.is_on_cpu, TIME_LIMITS["preflight"], ranks)
    figures["notices"] = [notice["text"] for notice in latest_events(site.runner.run(job), ["notice"])]
    alone = "; known answers only, for lack of a peer" * (ranks == 1)
    return Finding(f"no device is wrong ({site.transport(ranks)}){alone}")


def _healthy_jobs(site: Site) -> list[Job]:
    return [site.training("plain", is_protected=False), site.training("protected")]


def healthy(site: Site, figures: JsonObject) -> Finding:
    return _compare_with_plain(site, figures, *_healthy_jobs(site))


def fp8(site: Site, figures: JsonObject) -> Finding:
    if not site.has_engine:
        raise SkippedError("Transformer Engine is not installed")
    if any(tuple(gpu["sm"]) < gpus.FP8_CAPABILITY for gpu in site.machine["gpus"]):
        raise SkippedError("this GPU has no FP8")
    jobs = [
        site.training("fp8-plain", *_FP8.split(), is_protected=False),
        site.training("fp8", *_FP8.split()),
    ]
    start_together(site, jobs)
    return _compare_with_plain(site, figures, *jobs)


def graphs(site: Site, figures: JsonObject) -> Finding:
    if not site.has_engine:
        raise SkippedError("Transformer Engine is not installed")
    kinds = _GRAPHS_ON_CPU if site.is_on_cpu else _GRAPHS
    for kind in kinds:
        # The injector cannot reach into a GPU's graph, and only an iteration's holds the output layer.
        faults = {5: _ONE_OFFS[5]} | (
            {} if kind == "full_iteration" else {3: "module=output_layer,pattern=nan"}
        )
        flags = ["--cuda-graph-impl", kind, *_WITH_GRAPHS.split()]
        injected = [f"--sdc-inject=rank=0,step={step},{fault}" for step, fault in faults.items()]
        plain, faulty = (
            replace(job, variables={**job.variables, "NCCL_GRAPH_REGISTER": "0"})
            for job in (
                site.training(f"graphs-{kind}-plain", *flags, is_protected=False),
                site.training(f"graphs-{kind}", *flags, *injected),
            )
        )
        start_together(site, [plain, faulty])
        own: JsonObject = figures.setdefault(kind, {})
        _train(site, faulty, own, [[step, "transient", [0]] for step in sorted(faults)])
        _require_same(site, faulty, plain)
        if not own["runs"].get("microbatch_audit"):
            raise FailedError(f"no audit ran under --cuda-graph-impl {kind}")
        if not (site.runner.run(faulty) / "replayed-0").exists():
            raise FailedError(f"no graph was replayed under --cuda-graph-impl {kind}")
    stand_in = "; on a stand-in for graphs" * site.is_on_cpu
    return Finding(f"audited, repaired and identical to a run without --sdc: {', '.join(kinds)}{stand_in}")


def _compare_with_plain(site: Site, figures: JsonObject, plain: Job, protected: Job) -> Finding:
    _train(site, protected, figures)
    _require_same(site, protected, plain)
    if idle := [
        name for name, every in figures["intervals"].items() if every and not figures["runs"].get(name)
    ]:
        raise FailedError(f"the check {idle[0]} never ran")
    checks = count(len(figures["runs"]), "check")
    return Finding(f"{_STEPS} steps identical with and without --sdc; {checks} ran ({figures['transport']})")


def _repair_jobs(site: Site) -> list[Job]:
    faults = [f"--sdc-inject=rank=0,step={step},{fault}" for step, fault in _ONE_OFFS.items()]
    return [site.training("repair", *faults), site.training("protected")]


def repair(site: Site, figures: JsonObject) -> Finding:
    faulty, clean = _repair_jobs(site)
    _train(site, faulty, figures, [[step, "transient", [0]] for step in _ONE_OFFS])
    _require_same(site, faulty, clean)
    return Finding("a NaN and a wrong update are repaired, and the run is identical to a clean one")


def _naming_jobs(site: Site) -> list[Job]:
    job = site.training("naming", f"--sdc-inject={_PERMANENT}", *_SHARDED.split(), ranks=_REPLICAS)
    return [replace(job, exit_code=EXIT_STOPPED)]


def naming(site: Site, figures: JsonObject) -> Finding:
    if 0 < site.runner.gpus < _REPLICAS and not site.can_share_gpus:
        raise SkippedError(f"it needs {_REPLICAS} ranks, and these GPUs allow one process each")
    _train(site, _naming_jobs(site)[0], figures, [[_FAULTY_STEP, "hardware", [2]]])
    return Finding(f"a rank with a wrong lowest bit is named on its first bad step ({figures['transport']})")


def _resume_jobs(site: Site) -> list[Job]:
    saving = f"--save-interval {_SAVED_STEP} --exit-interval {_SAVED_STEP}".split()
    folder = str(site.runner.folder / "checkpoints")
    return [site.training("saving", "--save", folder, *saving), site.training("protected")]


def resume(site: Site, figures: JsonObject) -> Finding:
    saving, clean = _resume_jobs(site)
    _train(site, saving, figures)
    resumed = site.training("resumed", "--load", str(site.runner.folder / "checkpoints"))
    _train(site, resumed, figures)
    _require_same(site, resumed, clean, first_step=_SAVED_STEP + 1)
    return Finding(f"a run that resumes from step {_SAVED_STEP} is identical to one that went on")


def _train(site: Site, job: Job, figures: JsonObject, expected: Sequence[object] = ()) -> None:
    """Runs a protected job, and fails unless its incidents have these steps, verdicts and ranks."""
    figures["transport"] = site.transport(job.ranks or 1)
    folder = site.runner.run(job)
    start, summary = (latest_events(folder, [kind])[-1] for kind in ("start", "summary"))
    figures |= {
        "intervals": start["intervals"],
        "blind_spots": start["blind_spots"],
        "runs": summary["checks"],
    }
    figures["notices"] = [notice["text"] for notice in latest_events(folder, ["notice"])]
    figures["incidents"] = incidents = latest_events(folder, ["incident"])
    if (found := [[one["step"], one["verdict"], one["ranks"]] for one in incidents]) != list(expected):
        raise FailedError(f"the job {job.name!r} had the incidents {found}, not {list(expected)}")


def _require_same(site: Site, job: Job, reference: Job, first_step: int = 1) -> None:
    """Fails unless the job did just the steps from `first_step` on, and each as `reference` did."""
    steps = [str(step) for step in range(first_step, _STEPS + 1)]
    for rank in range(job.ranks or 1):
        found, expected = (
            json.loads((site.runner.run(one) / f"history-{rank}.json").read_text())
            for one in (job, reference)
        )
        if list(found) != steps:
            raise FailedError(f"the job {job.name!r} did the steps {list(found)}, not {steps}")
        for step in steps:
            if names := [name for name, digest in expected[step].items() if found[step][name] != digest]:
                what = f"{', '.join(names)} after step {step} on rank {rank}"
                raise FailedError(f"the jobs {job.name!r} and {reference.name!r} differ: {what}")


def snapshot(site: Site, figures: JsonObject) -> Finding:
    figures |= site.probe("snapshot")[0]
    if not figures["is_restored"]:
        raise FailedError("the state that a snapshot restored is not the state that was copied")
    read, fork = figures["read_seconds"] / figures["copy_seconds"], figures["fork_bytes"] / figures["bytes"]
    summary = (
        f"restored; copied at {figures['bytes'] / figures['copy_seconds'] / 1e9:.0f} GB/s; "
        f"a read waits for {read:.0%} of it, and a fork copies {max(fork, 0):.0%}"
    )
    return _against_goal(site, summary, f"{SNAPSHOT_GOAL:.0%}", max(read, fork) <= SNAPSHOT_GOAL)


def overhead(site: Site, figures: JsonObject) -> Finding:
    if site.require_megatron() < [0, 21]:
        raise SkippedError("the benchmark needs megatron-core 0.21 or later")
    folder, ranks = site.runner.folder / "overhead", site.runner.gpus or 2
    words = ["megatron_sdc", "bench", "--ranks", str(ranks), "--no-memory"]
    words += ["--dir", str(folder), "--json", str(folder / "bench.json")]
    if site.is_on_cpu:
        words += _BENCH_ON_CPU.split()
    else:
        on_gpu = min(gpu["bytes"] for gpu in site.machine["gpus"]) // _GPU_BYTES_PER_LAYER
        on_host = (site.machine["host_bytes"] or 2**63) // _HOST_BYTES_PER_LAYER
        words += ["--layers", str(max(min(on_gpu, on_host, _MOST_LAYERS), 1)), *_BENCH_ON_GPUS.split()]
    # The loader has no workers, so building masks there would slow every step and hide our cost.
    words += ["--", "--no-create-attention-mask-in-dataloader"]
    site.runner.run(Job("overhead", words, TIME_LIMITS["overhead"]))
    (trial,) = json.loads((folder / "bench.json").read_text())["trials"]
    figures |= trial
    cost = trial["arms"][-1]["overhead"]
    summary = (
        f"{cost['share']:+.1%} +- {cost['margin']:.1%} on a step of {1000 * trial['plain_seconds']:.0f} ms, "
        f"{trial['parameters'] / 1e6:.1f}M parameters ({site.transport(ranks)})"
    )
    return _against_goal(site, summary, f"{OVERHEAD_GOAL:.0%}", cost["share"] <= OVERHEAD_GOAL)


def _against_goal(site: Site, summary: str, goal: str, is_met: bool) -> Finding:
    if site.is_on_cpu:
        return Finding(f"{summary}; no measure of a GPU")
    return Finding(f"{summary}; goal {goal}", not is_met)


def start_together(site: Site, jobs: Sequence[Job]) -> None:
    """Starts jobs side by side, if the machine has room. On GPUs, most of a job's time goes to imports."""
    processes = sum({job.name: job.ranks or 1 for job in jobs}.values())
    if not site.is_on_cpu and site.can_share_gpus and processes <= len(os.sched_getaffinity(0)):
        for job in jobs:
            site.runner.start(job)


class Part(NamedTuple):
    run: Callable[[Site, JsonObject], Finding]
    """Adds to the figures what it measures. It raises `FailedError` or `SkippedError`, or else returns."""
    least_seconds: int
    """With less time left, the part is not begun."""
    early_jobs: Callable[[Site], list[Job]] | None = None
    """Returns the jobs that may run beside other parts' jobs. A part with none has the machine to itself."""


PARTS = {
    "kernels": Part(kernels, 20),
    "preflight": Part(preflight, 20),
    "healthy": Part(healthy, 30, _healthy_jobs),
    "repair": Part(repair, 5, _repair_jobs),
    "naming": Part(naming, 5, _naming_jobs),
    "resume": Part(resume, 30, _resume_jobs),
    "snapshot": Part(snapshot, 15),
    "overhead": Part(overhead, 90),
    "fp8": Part(fp8, 30),
    "graphs": Part(graphs, 60),
}
