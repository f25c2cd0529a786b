"""Builds the module `transformer_engine_torch` from the kernels in this package."""

import enum
import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from megatron_sdc.lab.cpu.engine import (
    attention,
    float8,
    gemm,
    memory,
    norms,
    optimizers,
    packing,
    rope,
    softmax,
)

_MODULES = (attention, float8, gemm, norms, optimizers, packing, rope, softmax)
_ANSWERS = {"get_cudnn_version": 92100, "get_cublasLt_version": 120900, "get_num_cublas_streams": 1}
_CLASSES = ("CommOverlap", "CommOverlapP2P", "CommOverlapHelper", "FP8TensorMeta")
_NAMED = (
    *("NVTE_QKV_Layout", "NVTE_QKV_Format", "NVTE_Bias_Type", "NVTE_Mask_Type", "NVTE_Softmax_Type"),
    *("NVTEScalingMode", "NVTERoutingMapFormat", "NVTEQBHistogramMode", "CommOverlapType"),
)
_NUMBERED: dict[str, Any] = {
    "NVTE_Fused_Attn_Backend": {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2},
    "FP8FwdTensors": [f"GEMM{n}_{part}" for n in (1, 2, 3) for part in ("INPUT", "WEIGHT", "OUTPUT")],
    "FP8BwdTensors": [f"GRAD_{part}{n}" for n in (1, 2, 3) for part in ("OUTPUT", "INPUT")],
}


class _OpenEnum:
    """An enum that only the extension interprets, by name. Members are numbered as they are asked for."""

    def __getattr__(self, name: str) -> attention.Member:
        if name.startswith("_"):
            raise AttributeError(name)
        member = vars(self)[name] = attention.Member(len(vars(self)))
        member.name = name
        return member


def _unknown(name: str) -> Callable[..., NoReturn]:
    """Returns a kernel that fails only when called, since the engine imports many that it never uses."""
    if name.startswith("__"):
        raise AttributeError(name)

    def call(*args: object, **kwargs: object) -> NoReturn:
        raise memory.unsupported(name)

    return call


def launch[**P, R](kernel: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Runs a kernel. The stand-in for CUDA graphs replaces this function while it captures."""
    return kernel(*args, **kwargs)


def _as_compiled[**P, R](kernel: Callable[P, R]) -> Callable[P, R]:
    """Hides the kernel's operations from autograd, and from torch's function and dispatch modes."""

    @functools.wraps(kernel)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.no_grad(), torch._C.DisableTorchFunction(), _disable_current_modes():
            return launch(kernel, *args, **kwargs)

    return call


def build(package: Path) -> types.ModuleType:
    """Returns the extension for the release of the engine whose source is in this folder."""
    # The engine insists on exactly the number types that its release knows.
    constants = (package / "pytorch" / "constants.py").read_text()
    for name in [name for name in memory.DType.__members__ if name not in constants]:
        del memory.DType._member_map_[name]
    module = types.ModuleType("transformer_engine_torch")
    members = vars(module)
    members.update({kernel.__name__: _as_compiled(kernel) for part in _MODULES for kernel in part.KERNELS})
    members.update({name: functools.partial(int, value) for name, value in _ANSWERS.items()})
    members.update({name: type(name, (), {"__init__": _unknown(name)}) for name in _CLASSES})
    members.update({name: _OpenEnum() for name in _NAMED})
    members.update({name: enum.IntEnum(name, names, start=0) for name, names in _NUMBERED.items()})
    members.update(DType=memory.DType, __getattr__=_unknown)
    return module
