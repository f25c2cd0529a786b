"""The main path on CUDA. With fewer than three GPUs the ranks share one, over gloo."""

import pytest
import torch
from jobs import EVERYTHING, PLAIN, torchrun

pytestmark = pytest.mark.gpu

LOCAL_KERNELS = (
    "--transformer-impl local --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion "
    "--deterministic-mode"
)


def on_gpu(folder, flags="", faults=(), megatron=f"{PLAIN} {LOCAL_KERNELS}"):
    shared = "--distributed-backend gloo --external-gpu-device-mapping" * (torch.cuda.device_count() < 3)
    return torchrun(folder, f"{megatron} {shared} {flags}", faults=faults, cpu=False)


def test_a_healthy_run_on_the_default_kernels_has_no_incident(tmp_path):
    pytest.importorskip("transformer_engine")
    job = on_gpu(tmp_path, EVERYTHING, megatron="--bf16")
    job.assert_exit(0)
    assert job.incidents == []
    assert min(job.checks.values()) >= 6


def test_a_one_off_fault_is_repaired(tmp_path):
    job = on_gpu(tmp_path / "protected", EVERYTHING, ["rank=1,step=3,call=2,pattern=scale:1000"])
    assert job.outcomes == [(3, "transient", [1], "recompute")]
    assert set(job.checks.values()) == {7}
    job.assert_same_as(on_gpu(tmp_path / "clean"), 6)


def test_a_permanent_fault_is_named(tmp_path):
    job = on_gpu(
        tmp_path, EVERYTHING, ["rank=2,layer=all,phase=weight_grad,step=3,mode=permanent,pattern=bits:1"]
    )
    assert job.outcomes == [(3, "hardware", [2], "stop")]
    assert job.verdict["devices"][0].startswith("GPU-")
