"""Evidence from real Megatron jobs, and `megatron-sdc diagnose` on it."""

import json
import re
import shutil
import stat

import pytest
import torch

from helpers import diagnosis, jobs
from helpers.layouts import DELAYED, EXPERTS, FULL_RECOMPUTE, PP2, SEQUENCE, TP2
from helpers.models import NEMOTRON
from helpers.outside import require
from megatron_sdc.formats.device_ledger import QUARANTINE, DeviceLedger
from megatron_sdc.formats.verdict_file import read_verdict_file
from megatron_sdc.ops.diagnosis import bundle

require("safetensors")

from safetensors.torch import load_file

pytestmark = pytest.mark.slow

FAULT = "mode=permanent,pattern=column:3"
LAYERS = f"{jobs.protect(layer=1)} --sdc-evidence"
MICROBATCHES = f"{jobs.protect(microbatch=1)} --sdc-evidence"


def alarm(folder, flags, **options):
    """A job that stops with no device named. Returns it and its evidence."""
    job = jobs.launch(folder, flags, steps=5, **options)
    job.assert_exit(86)
    assert job.verdict["verdict"] == "inconclusive"
    assert job.first_strikes or "attention corrupted" in job.log
    return job, [bundle.read(path) for path in bundle.find(folder / "sdc", None)]


def opinions(job, work="replay"):
    """What the references made of each of the job's ranks' results."""
    return {(int(rank), text) for rank, text in re.findall(rf"job's rank (\d).*, {work}.*: (.*) by", job.log)}


@pytest.fixture(scope="module")
def two_replicas(tmp_path_factory):
    flags = f"--bf16 --num-layers 3 {LAYERS}"
    return alarm(tmp_path_factory.mktemp("a job"), flags, ranks=2, faults=[f"rank=1,layer=1,step=3,{FAULT}"])


@pytest.fixture
def copied(two_replicas, tmp_path):
    shutil.copytree(two_replicas[0].folder / "sdc", tmp_path / "sdc")
    return tmp_path


def test_evidence_is_the_real_layer_and_only_its_owner_can_read_it(two_replicas):
    job, files = two_replicas
    assert [evidence.path.name for evidence in files] == ["rank0.safetensors", "rank1.safetensors"]
    assert any(str(files[0].path.parent) in notice for notice in job.notices)
    for evidence in files:
        about, path = evidence.about, evidence.path
        assert (about.form, about.part, about.is_real, about.step) == ("layer", "decoder.layers.1", True, 5)
        assert [stat.S_IMODE(p.stat().st_mode) for p in (path, *path.parents[:2])] == [0o600, 0o700, 0o700]
        whole_numbers = [n for n, t in load_file(path).items() if not t.is_floating_point()]
        assert [n for n in whole_numbers if not n.startswith(("results/", "outline"))] == [
            "operands/kwargs/attention_mask"
        ]


def test_the_wrong_one_of_two_replicas_is_named(copied):
    job = diagnosis.run(copied, "diagnose", quirks={1: [("faulty_linear", FAULT)]})
    job.assert_exit(86)
    assert job.first_strikes == [(1, 1)]
    stop = read_verdict_file(copied / "sdc")
    assert (stop.verdict, stop.check, stop.step, stop.bad_nodes) == ("hardware", "diagnose", 5, ["node1"])
    previous = json.loads((copied / "sdc" / "verdict.previous.json").read_text())
    assert job.verdict["tensor"] == previous["tensor"] == "decoder.layers.1.mlp.linear_fc1.output"
    assert job.verdict["suspect_from"] == previous["suspect_from"] == 2
    assert [entry.device for entry in DeviceLedger(copied / "the ledger").entries(QUARANTINE)] == [
        "node1/cpu:1"
    ]
    assert opinions(job) == {(0, "supported"), (1, f"contradicted from {previous['tensor']}")}
    assert opinions(job, "training") == {
        (0, "supported"),
        (1, f"not matched bit for bit from {previous['tensor']}"),
    }


def test_of_a_hybrids_layer_the_linears_are_rebuilt(tmp_path):
    flags = f"--bf16 {jobs.ENGINE} --deterministic-mode {NEMOTRON} --hybrid-layer-pattern EM* {LAYERS}"
    fault = f"rank=1,layer=1,module=mixer.out_proj,step=2,{FAULT}"
    _, files = alarm(tmp_path, flags, ranks=2, faults=[fault])
    assert {(e.about.form, e.about.part, e.about.is_real) for e in files} == {
        ("linears", "decoder.layers.1", True)
    }
    job = diagnosis.run(tmp_path, "diagnose", with_engine=True)
    job.assert_exit(0)
    assert opinions(job) == {
        (0, "supported"),
        (1, "contradicted from decoder.layers.1.mixer.out_proj.output"),
    }


def test_a_fault_that_has_gone_blames_nobody_even_on_noisy_kernels(copied):
    job = diagnosis.run(copied, "diagnose", quirks={rank: [("noisy_layer",)] for rank in range(3)})
    job.assert_exit(0)
    assert "NO DEVICE REPRODUCES" in job.log
    assert {(rank, text.split()[0]) for rank, text in opinions(job)} == {
        (0, "supported"),
        (1, "contradicted"),
    }
    assert {text.split()[0] for _, text in opinions(job, "training")} == {"not"}
    assert job.verdict["verdict"] == "inconclusive"
    assert DeviceLedger(copied / "the ledger").filed == []


def test_the_candidates_alone_cannot_tell(copied):
    job = diagnosis.run(copied, "diagnose", ranks=2, quirks={1: [("faulty_attention", FAULT)]})
    job.assert_exit(3)
    assert job.first_strikes == [(1, 1)]
    assert "CANNOT TELL. The same work gives different results" in job.log
    assert "Add references" in job.log
    assert job.verdict["verdict"] == "inconclusive"


def test_a_bundle_that_is_cut_short_ends_all_ranks(copied):
    path = bundle.find(copied / "sdc", None)[1]
    path.write_bytes(path.read_bytes()[:-100])
    job = diagnosis.run(copied, "diagnose", ranks=2)
    job.assert_exit(2)
    assert all("rank1.safetensors' is cut short" in log and "Traceback" not in log for log in job.logs)


def test_the_first_layer_of_a_microbatch_is_saved_without_its_embeddings(tmp_path):
    flags = f"--bf16 {DELAYED} {PP2} {FULL_RECOMPUTE} --position-embedding-type rope --swiglu {MICROBATCHES}"
    flags += " --hidden-dropout 0"
    _, files = alarm(tmp_path, flags, ranks=4, faults=[f"rank=0,layer=0,step=3,{FAULT}"])
    for evidence in files:
        assert (evidence.about.form, evidence.about.part) == ("layer", "decoder.layers.0")
        # It depends on the step and a power of two, so nothing can be read from it.
        given = evidence.contents("operands", torch.device("cpu"))
        given = (given["args"] or [given["kwargs"]["hidden_states"]])[0].detach()
        noise = torch.empty_like(given).normal_(generator=torch.Generator().manual_seed(3))
        assert len((given / noise)[noise != 0].unique()) == 1

    now_and_then = "mode=intermittent,rate=0.3,pattern=column:3"
    job = diagnosis.run(
        tmp_path, "diagnose", quirks={0: [("faulty_attention", now_and_then)]}, with_engine=True
    )
    job.assert_exit(86)
    assert (job.first_strikes, job.verdict["nodes"]) == ([(0, 1)], ["node0"])
    assert job.verdict["tensor"] == "decoder.layers.0.self_attention.core_attention.output"
    assert {text for rank, text in opinions(job) if rank == 1} == {"supported"}


def test_a_nan_is_followed_to_its_layer_with_no_audit(tmp_path):
    fault = "mode=permanent,pattern=nan,module=self_attention.linear_proj"
    flags = f"--bf16 --num-experts 2 --disable-bias-linear {jobs.protect()} --sdc-evidence"
    _, files = alarm(tmp_path, flags, ranks=2, faults=[f"rank=1,layer=1,step=3,{fault}"])
    assert {(e.about.check, e.about.form, e.about.part) for e in files} == {
        ("gradient", "layer", "decoder.layers.1")
    }
    job = diagnosis.run(tmp_path, "diagnose", quirks={1: [("faulty_linear", fault)]})
    job.assert_exit(86)
    assert (job.first_strikes, job.verdict["nodes"]) == ([(1, 1)], ["node1"])
    assert {text for rank, text in opinions(job) if rank == 0} == {"supported"}


def test_the_output_layer_is_saved_without_labels_or_embeddings(tmp_path):
    fault = f"module=output_layer,{FAULT}"
    _, files = alarm(tmp_path, f"--bf16 {MICROBATCHES}", ranks=2, faults=[f"rank=1,step=3,{fault}"])
    assert {(e.about.form, e.about.part, e.about.is_real) for e in files} == {
        ("matmuls", "output_layer", False)
    }
    job = diagnosis.run(tmp_path, "diagnose", files[0].path, quirks={1: [("faulty_linear", fault)]})
    job.assert_exit(86)
    assert (job.first_strikes, job.verdict["nodes"]) == ([(1, 1)], ["node1"])
    assert opinions(job) == {(0, "supported"), (1, "contradicted from output_layer.output")}


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        (f"{SEQUENCE} {LAYERS}", FAULT),
        # With more replicas of attention than of the experts, those would name the rank.
        (
            f"{SEQUENCE} {EXPERTS} --expert-tensor-parallel-size 1 {DELAYED} "
            f"--moe-grouped-gemm {MICROBATCHES}",
            None,
        ),
    ],
    ids=["tensor", "experts"],
)
def test_a_team_saves_its_linears(layout, fault, tmp_path):
    _, files = alarm(tmp_path, f"--bf16 {layout}", ranks=4, quirks="bad_attention_on_rank_3")
    assert {(evidence.about.form, evidence.about.shows_dispute) for evidence in files} == {("linears", False)}
    quirks = {1: [("faulty_linear", fault)]} if fault else {}
    job = diagnosis.run(tmp_path, "diagnose", quirks=quirks, with_engine=DELAYED in layout)
    assert {text for _, text in opinions(job)} == {"supported"}
    if fault:
        job.assert_exit(86)
        assert (job.first_strikes, job.verdict["nodes"]) == ([(1, 1)], ["node1"])
    else:
        # Attention was at fault, and is not in the bundle. So nobody is cleared.
        job.assert_exit(3)
        assert "did not show the difference" in job.log


def test_a_device_that_rounds_differently_in_a_shard_audit_is_cleared(tmp_path):
    flags = f"--bf16 {TP2} --num-layers 5 {jobs.protect()} --sdc-shard-audit-interval 1 --sdc-evidence"
    job = jobs.launch(tmp_path, flags, steps=4, ranks=2, quirks="other_matmul_order_from_step_4")
    job.assert_exit(0)
    (about,) = {
        (a.check, a.form, a.is_real)
        for a in (bundle.read(p).about for p in bundle.find(tmp_path / "sdc", None))
    }
    assert about == ("shard_audit", "linears", True)
    job = diagnosis.run(tmp_path, "diagnose", quirks={1: [("linears_in_halves",)]})
    job.assert_exit(0)
    assert re.search(r"differ by rounding, from decoder.layers.3.\S+, on: rank 1, [^;]*\. Compare", job.log)
    assert opinions(job) == {(0, "supported"), (1, "supported to within rounding")}


def test_evidence_that_cannot_be_written_changes_no_bit_of_training(tmp_path):
    options = {"steps": 4, "ranks": 2, "quirks": "other_matmul_order"}
    plain = jobs.launch(tmp_path / "plain", jobs.SHARDED, with_plugin=False, **options)
    (tmp_path / "sdc").mkdir()
    (tmp_path / "sdc" / "evidence").write_text("in the way")
    job = jobs.launch(tmp_path, f"{jobs.SHARDED} {MICROBATCHES}", **options)
    job.assert_same_as(plain, steps=4)
    assert job.outcomes == [(1, "inconclusive", [0, 1], "none")]
    assert "no evidence was saved: File exists." in job.notices


def test_without_safetensors_the_job_ends_at_start_up(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import runpy, sys, os\n"
        "if os.environ['RANK'] == '1':\n"
        "    sys.modules['safetensors.torch'] = None\n"
        f"runpy.run_path({str(jobs.SCRIPT)!r}, run_name='__main__')\n"
    )
    job = jobs.launch(tmp_path, LAYERS, ranks=2, script=script)
    job.assert_exit(2)
    assert all("error: --sdc-evidence needs safetensors" in log for log in job.logs)
    assert not list(tmp_path.glob("history-*"))
