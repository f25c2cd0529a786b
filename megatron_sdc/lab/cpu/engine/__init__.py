"""Runs the real Transformer Engine on CPU: its unmodified Python, on an extension that is written in torch.

This shows how the engine's Python behaves under the checks. It shows nothing about a GPU's kernels.
"""

import functools
import importlib.util
import itertools
import os
import shlex
import sys
import types
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.mcore.compat import TESTED_ENGINES

_FOLDER_VARIABLE = "MEGATRON_SDC_TE_SOURCE"
_ITS_IMPORTS = ("pydantic", "onnx", "onnxscript")


def folder() -> Path:
    """Returns the folder of the engine's source wheel.

    It is not among the other packages, because there the wheel would break `import megatron.core`.
    """
    default = Path(sys.prefix, "share", "megatron-sdc", "transformer-engine")
    return Path(os.environ.get(_FOLDER_VARIABLE) or default).absolute()


def is_present() -> bool:
    """Returns whether `load` would find the engine and the packages that it imports."""
    has_source = (folder() / "transformer_engine").is_dir() or importlib.util.find_spec("transformer_engine")
    return bool(has_source) and all(map(importlib.util.find_spec, _ITS_IMPORTS))


def would_be_imported() -> bool:
    """Returns whether a later import wants the engine, whatever the flags.

    Megatron imports one that is installed, as in NVIDIA's containers. Megatron-Bridge always imports it.
    """
    if "megatron.core" in sys.modules or not is_present() or not importlib.util.find_spec("megatron"):
        return False
    return any(map(importlib.util.find_spec, ("transformer_engine", "megatron.bridge")))


def is_loaded() -> bool:
    return load.cache_info().currsize > 0


def is_asked_for(words: Sequence[str]) -> bool:
    """Returns whether these arguments for Megatron choose the engine's layers or FP8."""
    parts = [part for word in words for part in word.split("=", 1)]
    choices = [value for flag, value in itertools.pairwise(parts) if flag == "--transformer-impl"]
    return choices[-1:] == ["transformer_engine"] or "--fp8-format" in parts


def how_to_get() -> str:
    """Returns the shell command that fetches the engine's source and installs what that imports."""
    pip = shlex.join([sys.executable, "-m", "pip", "install"])
    wheel = shlex.join(["--no-deps", "--target", str(folder()), f"transformer-engine=={TESTED_ENGINES[-1]}"])
    return f"{pip} {' '.join(_ITS_IMPORTS)} && {pip} {wheel}"


def missing() -> SDCError:
    return SDCError(
        f"on CPU, this needs Transformer Engine's source, in a folder that {_FOLDER_VARIABLE} may name. "
        f"Get it with: {how_to_get()}"
    )


@functools.cache
def load() -> None:
    """Imports the engine with our extension. Megatron looks for it only once, so this must come first."""
    if not is_present():
        raise missing()
    if "megatron.core" in sys.modules:
        raise SDCError("on CPU, Transformer Engine must be loaded before Megatron is imported")
    from megatron_sdc.lab.cpu.engine import extension

    # The second is the engine's own switch for not loading its shared libraries.
    os.environ.update(TORCHDYNAMO_DISABLE="1", NVTE_PROJECT_BUILDING="1")
    if (folder() / "transformer_engine").is_dir():
        sys.path.insert(0, str(folder()))
    # The package would import its part for torch, which looks for the compiled extension at once.
    sys.modules["transformer_engine.pytorch"] = None  # type: ignore[assignment]
    with warnings.catch_warnings(action="ignore"):
        common = importlib.import_module("transformer_engine.common")
        del sys.modules["transformer_engine.pytorch"]
        vars(common)["load_framework_extension"] = lambda framework: None
        sys.modules["transformer_engine_torch"] = extension.build(Path(common.__path__[0]).parent)
        importlib.import_module("transformer_engine.pytorch")


def _is_called_from(package: str) -> bool:
    name: str = sys._getframe(2).f_globals.get("__name__", "")
    return name.startswith(package)


def _let_the_ring_wait_twice() -> None:
    """Makes a second wait for a transfer of ring attention return, as with NCCL. With gloo it would hang."""
    from transformer_engine.pytorch.attention.dot_product_attention import context_parallel

    start = context_parallel.flash_attn_p2p_communicate

    def communicate(*args: Any) -> list[Any]:
        return [types.SimpleNamespace(wait=functools.cache(request.wait)) for request in start(*args)]

    vars(context_parallel).update(flash_attn_p2p_communicate=communicate)


def answer_cuda_calls() -> None:
    """Tells the engine, and nobody else, that there is a GPU. CPU mode calls it after its own answers."""
    import torch
    from transformer_engine.pytorch import distributed, quantization

    vars(torch.cuda).update(
        is_available=lambda: _is_called_from("transformer_engine."),
        # Megatron hands this to the engine, whose torch.device(0) would fail.
        current_device=lambda: "cpu" if _is_called_from("megatron.core.extensions.") else 0,
        # The engine's recomputation goes to the device's generator directly.
        default_generators=(torch.default_generator,),
    )
    setattr(torch.Tensor, "is_cuda", property(lambda tensor: _is_called_from("transformer_engine.")))  # noqa: B010
    vars(distributed).update(_lazy_init=lambda: None, _lazy_call=lambda function: function())
    # The device is a Hopper, which lacks MXFP8. For block scaling, the engine would ask for CUDA's version.
    vars(quantization).update(_MXFP8_SUPPORT=(True, ""), _FP8_BLOCK_SCALING_SUPPORT=(True, ""))
    _let_the_ring_wait_twice()
