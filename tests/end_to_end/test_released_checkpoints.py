"""Jobs resume from a release's checkpoints, and `diagnose` replays its evidence.

The keys of a checkpoint's fingerprints hash the names of parameters. Keys that a job does not know are passed
over, so after a rename these checkpoints would load unverified, and only these tests would notice.
"""

import os
import pickle
import re
import zipfile
from io import BytesIO

import pytest
import torch

from helpers import diagnosis
from helpers.checkpoints import statuses
from helpers.jobs import protect
from helpers.layouts import PP2, SEQUENCE
from helpers.outside import require
from helpers.released import BUNDLES, SMALL_GPT, copied, unpacked
from megatron_sdc.comm.identity import identify
from megatron_sdc.formats.checkpoints.catalog import Catalog

EXPERTS = (
    "--num-experts 2 --expert-model-parallel-size 2 --expert-tensor-parallel-size 1 "
    "--moe-token-dispatcher-type alltoall --disable-bias-linear"
)
# The flags, the ranks, and the step that a restart chooses.
JOBS = {
    "stopped": ("--use-distributed-optimizer", 3, 1),
    "model_parallel": (f"{SEQUENCE} {PP2} {EXPERTS} --global-batch-size 4", 4, 2),
    "paused": ("--num-layers 1", 1, 3),
}


@pytest.fixture
def resume(train):
    def run(name, flags="", *, more_steps=2, with_plugin=True, **options):
        megatron, ranks, step = JOBS[name]
        flags = f"{SMALL_GPT} {megatron} --load saved {flags} {f'{protect()} --sdc-dir sdc' * with_plugin}"
        return train(flags, ranks=ranks, steps=step + more_steps, with_plugin=with_plugin, **options)

    return run


@pytest.mark.parametrize("name", ["stopped", "model_parallel"])
def test_all_of_a_checkpoint_is_verified_and_training_goes_on_as_without_the_plugin(resume, tmp_path, name):
    unpacked(f"checkpoints/{name}", tmp_path)
    step, job = JOBS[name][2], resume(name)
    assert f"the checkpoint of step {step} matches its record\n" in job.log
    assert (job.incidents, job.checks["gradient"]) == ([], 2)
    history = job.history
    assert list(history) == [step + 1, step + 2]
    assert history == resume(name, with_plugin=False).history


def flip_a_bit(checkpoint, wanted):
    """The lowest of the first value of one stored tensor. The files keep their sizes and times."""
    places = pickle.loads((checkpoint / ".metadata").read_bytes()).storage_data
    place = next(place for index, place in places.items() if re.search(wanted, index.fqn))
    path = checkpoint / place.relative_path
    content, times = bytearray(path.read_bytes()), path.stat()
    item = bytes(content[place.offset : place.offset + place.length])
    with zipfile.ZipFile(BytesIO(item)) as archive:
        values = archive.read("archive/data/0")
    content[place.offset + item.index(values)] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "tensor", "part"),
    [
        ("stopped", r"^decoder.*linear_fc1.weight", "weights"),
        ("stopped", r"^optimizer.*\.param$", "masters or moments"),
        ("stopped", r"^optimizer.*\.exp_avg_sq$", "masters or moments"),
        ("model_parallel", r"^decoder.*experts.*linear_fc2.weight", "weights"),
        ("model_parallel", r"^optimizer.*exp_avg\..*linear_qkv.weight", "masters or moments"),
    ],
    ids=["weight", "sharded master", "sharded moment", "expert", "moment"],
)
def test_the_fingerprints_still_catch_a_flipped_bit(resume, tmp_path, name, tensor, part):
    step = JOBS[name][2]
    flip_a_bit(unpacked(f"checkpoints/{name}", tmp_path) / f"iter_{step:07d}", tensor)
    job = resume(name)
    job.assert_exit(86)
    assert job.outcomes == [(step, "checkpoint", [], "stop")]
    assert re.search(rf"the {part} of rank \d do not match its record", job.log)
    assert statuses(tmp_path)[step] == "damaged"


def test_a_mark_keeps_a_restart_from_the_newest_checkpoint(resume, tmp_path):
    Catalog(unpacked("checkpoints/stopped", tmp_path)).point_to(20)
    job = resume("stopped")
    assert list(job.history) == [2, 3]
    assert "hardware at step 22 puts the steps from 18 on in doubt" in job.notices[0]


def test_the_update_guard_goes_on_from_its_stored_history(resume, tmp_path):
    (unpacked("checkpoints/stopped", tmp_path) / "sdc_ledger.json").unlink()
    # Without its history, the guard would need ten steps before it sees this.
    fault = "rank=0,phase=weight_grad,step=21,pattern=column:1e5"
    job = resume("stopped", "--ckpt-step 20", more_steps=20, faults=[fault])
    assert job.first_strikes == [(0, 21)]
    assert job.outcomes == [(21, "transient", [0], "recompute")]
    assert job.incidents[0]["check"] == "update"


def test_a_pause_leaves_only_its_own_checkpoint_unverified(resume, tmp_path):
    unpacked("checkpoints/paused", tmp_path)
    job = resume("paused", "--save saved --save-interval 5")
    job.assert_exit(0)
    assert "the checkpoint of step 3 matches its record\n" in job.log
    assert statuses(tmp_path) == {3: "unverified", 5: "safe"}


def test_a_stored_quarantine_stops_a_job_on_that_device(train, tmp_path):
    copied("sdc", tmp_path)
    flags = f"{protect()} --sdc-on-quarantined stop"
    job = train(flags, ranks=1, variables={"SLURMD_NODENAME": "n1"})
    job.assert_exit(86)
    assert (job.verdict["check"], job.verdict["nodes"]) == ("ledger", ["n1"])


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLES)
def test_diagnose_rebuilds_the_evidence_and_names_a_faulty_device(tmp_path, name):
    require("safetensors")
    unpacked(f"evidence/{name}", tmp_path)
    fault = "mode=permanent,pattern=column:3" + ",module=output_layer" * (name == "matmuls")
    job = diagnosis.run(
        tmp_path, "diagnose", quirks={1: [("faulty_linear", fault)]}, with_engine="fp8" in name
    )
    job.assert_exit(86)
    assert (job.first_strikes, job.verdict["nodes"]) == ([(1, 1)], ["node1"])
    # Only a device of the recorded kind can judge the job's results. That release's FP8 was an emulation.
    is_alike = identify(torch.device("cpu")).kind == "AVX512, torch 2.13.0"
    opinion = "no reference is of its kind" if not is_alike else r"\w+" if "fp8" in name else "supported"
    healthy = 3 if name == "linears" else 0
    assert re.search(rf"job's rank {healthy}.*, replay.*: {opinion}", job.log)
