"""The process-wide switches with which torch, cuBLAS and Transformer Engine choose their kernels."""

import os
import re
from collections.abc import Mapping
from typing import TypedDict

import torch

# Only numeric values match, so that no path gets into a bundle.
_KERNEL_VARIABLE = re.compile(r"(NVTE_\w+|CUBLAS_WORKSPACE_CONFIG|NVIDIA_TF32_OVERRIDE)=[\d:]+")
_MATMUL_FLAGS = (
    "allow_tf32",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
)


class KernelSwitches(TypedDict):
    """The process-wide settings that choose kernels. A replay in another process needs the job's."""

    environment: dict[str, str]
    deterministic: bool
    matmul: dict[str, bool]


def kernel_switches() -> KernelSwitches:
    return {
        "environment": _kernel_variables(os.environ),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul": {name: _matmul_flag(name) for name in _MATMUL_FLAGS},
    }


def restore_kernel_switches(saved: KernelSwitches) -> None:
    """Sets the job's kernel switches in this process.

    It must run before Megatron is imported, since Transformer Engine and cuBLAS read variables once.
    """
    os.environ.update(_kernel_variables(saved["environment"]))
    if saved["deterministic"]:
        torch.use_deterministic_algorithms(True)
    for name in _MATMUL_FLAGS:
        setattr(torch.backends.cuda.matmul, name, saved["matmul"][name])


def _matmul_flag(name: str) -> bool:
    matmul = torch.backends.cuda.matmul
    # Once a script has used torch's newer switch, to read the older one is an error.
    if name == "allow_tf32" and hasattr(matmul, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(getattr(matmul, name))


def _kernel_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in environment.items() if _KERNEL_VARIABLE.fullmatch(f"{name}={value}")
    }
