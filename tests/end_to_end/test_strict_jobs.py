"""The plugin's CUDA and NCCL branches break no rule of the strict stand-in, whatever befalls a job."""

import functools
import sys

import pytest

from helpers import jobs, processes, strict
from helpers.jobs import ENGINE, EVERYTHING, PLAIN, SHARDED, protect
from helpers.layouts import DELAYED, INTERLEAVED, LAYOUTS, PP2, PRECISIONS
from megatron_sdc import cli
from megatron_sdc.formats.status import read_metrics
from megatron_sdc.lab import launcher

pytestmark = pytest.mark.slow

SAVING = "--save checkpoints --load checkpoints --sdc-dir sdc --save-interval"
QKV = "module=self_attention.linear_qkv"
WEIGHT = "layer=all,module=self_attention.linear_proj,phase=weight,pattern=bits:1"
LASTING = f"layer=all,{QKV},phase=input_grad,mode=permanent,pattern=noise:4"


@pytest.fixture
def train(tmp_path):
    return functools.partial(strict.launch, tmp_path)


def assert_kept_the_rules(job, snapshot="host"):
    """Asserts that there is no violation, although every rank has taken the branches for a GPU."""
    assert job.violations == []
    assert [text for text in job.notices if "switched off" in text] == []
    expected = {f"launches of {name}" for name in ("hash_one", "hash_many", "column_kernel", "tile_kernel")}
    expected |= {"collectives", "pinned bytes to device"}
    if snapshot == "host":
        expected |= {"registered bytes", "pinned bytes to host", "bytes on a side stream"}
    for report in job.reports:
        assert expected <= set(+report.counts)


def actions(job):
    """Returns each incident's step, check and action. Which audit comes first depends on the layout."""
    return [(one["step"], one["check"].rpartition("_")[2], one["action"]) for one in job.incidents]


def suffer_everything(train, flags, ranks, replicas, **options):
    """Runs a job that has a healthy step, then one-off faults of each kind, and then a lasting one."""
    last = ranks - 1
    faults = [
        (0, 2, f"{QKV},phase=weight_grad,pattern=nan"),
        (last, 3, "phase=optimizer,pattern=scale:2"),
        (0, 4, "phase=transfer,index=0,pattern=bits:0x40"),
        (last, 5, WEIGHT),
        (0, 6, "phase=moment,pattern=bits:1"),
        *[(0, 7, "phase=reduction,pattern=scale:2")] * (replicas > 1),
        (1, 8, LASTING),
    ]
    specs = [f"rank={rank},step={step},{what}" for rank, step, what in faults]
    options["variables"] = {"NO_HISTORY": "1"}
    job = train(f"{flags} {protect(4, 4, 1)} {SAVING} 100", ranks=ranks, steps=8, faults=specs, **options)
    job.assert_exit(86)
    assert job.first_strikes == sorted({(rank, step) for rank, step, _ in faults})
    sends_stages_in_batches = PP2 in flags and INTERLEAVED not in flags
    assert actions(job) == [
        (2, "gradient", "recompute"),
        (3, "update", "recompute"),
        (4, "pipeline", "recompute") if sends_stages_in_batches else (4, "audit", "resend"),
        (5, "weights", "repair"),
        (6, "optimizer", "repair"),
        *[(7, "collective", "recompute")] * (replicas > 1),
        (8, "audit", "stop"),
    ]
    assert 1 in job.verdict["ranks"]
    assert_kept_the_rules(job)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.thorough(
    "DP2", "TP2", "TP4", "TP2 x DP2", "TP2 x DP3", "PP2 x DP3", "TP2 x PP2 x DP2", "CP2 x DP2, packed"
)
def test_every_kind_of_incident_in_each_layout(train, name):
    layout = LAYOUTS[name]
    suffer_everything(train, f"{SHARDED} {layout.flags}", layout.ranks, layout.replicas, hook_stream=True)


@pytest.mark.parametrize(
    "flags",
    [f"{SHARDED} {ENGINE}", f"{SHARDED} {DELAYED} --fp8-param-gather"],
    ids=["BF16", "FP8"],
)
def test_every_kind_of_incident_on_the_engine(train, flags):
    suffer_everything(train, flags, 3, 3)


@pytest.mark.parametrize(
    "flags",
    [PLAIN, f"{SHARDED} {ENGINE}", f"{SHARDED} {PRECISIONS['FP8 current']}"],
    ids=["local", "engine", "FP8"],
)
def test_a_healthy_job_saves_and_resumes_as_without_the_plugin(train, clean, flags):
    unprotected = clean(flags, ranks=2, steps=3)
    for steps in (2, 3):
        job = train(f"{flags} {EVERYTHING} {SAVING} 2", ranks=2, steps=steps)
        assert_kept_the_rules(job)
        assert job.incidents == []
        assert job.checks["microbatch_audit"] > 0
        job.assert_exit(0)
        for rank, expected in zip(job.history[steps], unprotected.history[steps], strict=True):
            assert rank["weights"] == expected["weights"]
    assert list(job.history) == [3]


def test_a_named_rank_leaves_a_rescue_from_which_the_job_resumes(train):
    flags = f"{SHARDED} {protect(layer=1)} {SAVING} 100"
    job = train(flags, faults=[f"rank=1,step=6,{LASTING}"])
    assert job.outcomes == [(6, "hardware", [1], "stop")]
    rescue = job.verdict["resume_from"]
    assert f"resumes from the rescue checkpoint of step {rescue}" in job.log
    assert_kept_the_rules(job)
    weights = [rank["weights"] for rank in job.history[rescue + 1]]

    resumed = train(f"{flags} --sdc-on-quarantined warn", steps=rescue + 1)
    assert [rank["weights"] for rank in resumed.history[rescue + 1]] == weights
    assert list(resumed.history) == [rescue + 1]
    assert_kept_the_rules(resumed)


def test_a_spike_is_undone_from_a_snapshot_on_the_device(train):
    flags = f"--fp16 --initial-loss-scale 1 {protect()} --sdc-snapshot device"
    job = train(flags, ranks=2, steps=14, faults=["rank=1,phase=weight_grad,step=14,pattern=noise:999"])
    assert job.first_strikes == [(1, 14)]
    assert actions(job) == [(14, "update", "recompute")]
    assert_kept_the_rules(job, snapshot="device")


def test_a_sign_is_followed_up_and_its_linear_watched(train):
    flags = f"{PLAIN} {protect(layer=1)}"
    job = train(
        flags, steps=12, faults=[f"rank=1,step=3,layer=all,{QKV},pattern=noise:4"], quirks="free_replays"
    )
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    figures = read_metrics(job.folder / "sdc")[0]
    assert (list(figures.watched), figures.follow_up_left < 95) == (["GPU-stand-in-1"], True)
    assert_kept_the_rules(job)


def test_observe_mode_reports_each_incident(train):
    faults = ["step=2,phase=moment,pattern=bits:1", f"step=3,{WEIGHT}", f"step=4,{LASTING}"]
    flags = f"{SHARDED} {protect(4, 4, 1)} --sdc-mode observe"
    job = train(flags, steps=4, faults=[f"rank=1,{fault}" for fault in faults])
    job.assert_exit(0)
    assert job.first_strikes == [(1, 2), (1, 3), (1, 4)]
    assert [(step, action) for step, _, action in actions(job)] == [(2, "none"), (3, "none"), (4, "none")]
    assert_kept_the_rules(job, snapshot="any")


def test_core_0_19s_hooks_do_not_race_with_the_scratch_gradients(train):
    # Only the microbatch audit of a pipeline shares scratch memory, between the layers of a stage.
    job = train(f"{PLAIN} {PP2} --num-layers 4 {EVERYTHING}", ranks=2, steps=1, hook_stream=True)
    job.assert_exit(0)
    assert all(report.counts["work in hooks on a side stream"] for report in job.reports)
    assert_kept_the_rules(job)


def test_an_incident_opens_no_link_and_frees_the_cache_first(train):
    faults = [f"rank=3,step=3,{WEIGHT}", "rank=1,step=4,mode=permanent,pattern=nan"]
    job = train(f"{PLAIN} {protect(weights=1)}", ranks=4, steps=4, faults=faults)
    assert job.outcomes == [(3, "transient", [3], "repair"), (4, "hardware", [1], "stop")]
    assert_kept_the_rules(job)
    for report in job.reports:
        assert any(name.startswith("send") for name in report.first_uses)
        assert {name: step for name, step in report.first_uses.items() if step > 1} == {}
        assert {step for step in report.emptied_cache if step > 1} == {3, 4}


def _command_on_a_gpu(folder, words):
    from megatron_sdc.lab.cpu import mode as cpu_mode
    from megatron_sdc.ops.diagnosis import exercises

    cpu_mode.enable()
    strict.install(folder)
    exercises._ON_GPU = exercises._ON_CPU
    sys.exit(cli.main(words))


def run_command(folder, command, ranks):
    """Runs `preflight` or `diagnose` without --cpu. Returns the job, and each rank's report."""
    jobs.prepare(folder)
    words = [command, "--dir", str(folder / "sdc")]
    with launcher.running(processes.fork) as job:
        for rank in range(ranks):
            environment, log = jobs.environment(rank, ranks, job.port), folder / f"log-{rank}.txt"
            job.start(environment, log, _command_on_a_gpu, folder / command, words)
        return jobs.finished(folder, processes.wait(job.processes)), strict.reports(folder / command)


def assert_command_kept_the_rules(reports, ranks):
    assert [report.violations for report in reports] == [[]] * ranks
    for report in reports:
        assert report.counts["collectives"]
        assert any(name.startswith("launches of") for name in report.counts)


def test_the_preflight_passes(tmp_path):
    job, reports = run_command(tmp_path, "preflight", ranks=2)
    job.assert_exit(0)
    assert "passed. 2 devices" in job.log
    assert_command_kept_the_rules(reports, 2)


def test_evidence_is_saved_and_diagnosed(train, tmp_path):
    flags = f"{PLAIN} {protect(layer=1)} --sdc-evidence"
    job = train(flags, ranks=2, steps=2, faults=[f"rank=1,step=2,{LASTING}"])
    assert job.outcomes == [(2, "inconclusive", [0, 1], "stop")]
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2
    assert_kept_the_rules(job)

    diagnosis, reports = run_command(tmp_path, "diagnose", ranks=3)
    diagnosis.assert_exit(0)
    assert "NO DEVICE REPRODUCES" in diagnosis.log
    assert_command_kept_the_rules(reports, 3)
