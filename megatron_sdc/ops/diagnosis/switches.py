"""The process-wide switches that choose kernels. A replay in another process needs the job's."""

import os
import re
from typing import Any

import torch

from megatron_sdc.mcore.compat import check_megatron

# Numbers only, so that no path travels.
_VARIABLE = re.compile(r"(NVTE_\w+|CUBLAS_WORKSPACE_CONFIG|NVIDIA_TF32_OVERRIDE)=[\d:]+")
_MATMUL_FLAGS = (
    "allow_tf32",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
)


def current() -> dict[str, Any]:
    return {
        "environment": _known(dict(os.environ)),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul": {name: getattr(torch.backends.cuda.matmul, name) for name in _MATMUL_FLAGS},
    }


def restore(saved: dict[str, Any]) -> None:
    """Before Megatron is imported: Transformer Engine and cuBLAS read theirs once."""
    os.environ.update(_known(saved["environment"]))
    if saved["deterministic"]:
        torch.use_deterministic_algorithms(True)
    for name in _MATMUL_FLAGS:
        setattr(torch.backends.cuda.matmul, name, saved["matmul"][name])


def load_megatron(*, on_cpu: bool) -> None:
    if on_cpu:
        from megatron_sdc.lab.cpu import mode as cpu_mode

        cpu_mode.enable()
    check_megatron()


def _known(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if _VARIABLE.fullmatch(f"{name}={value}")}
