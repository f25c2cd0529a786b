"""All that is no weight and must be equal between ranks: arguments, libraries, kernel switches and tables."""

import enum
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from megatron.core.transformer.moe.router import Router
from torch import Tensor, nn

from megatron_sdc.interfaces import TABLE
from megatron_sdc.kernels.fingerprint import derive_key, fingerprint
from megatron_sdc.kernels.switches import kernel_switches

_LIBRARIES = ("torch", "megatron.core", "transformer_engine", "triton", "flash_attn", "numpy")
# These name a rank, a place or a way to report, and change no result.
_MAY_DIFFER = re.compile(
    r"(^|_)(sdc|ranks?|node|log|logging|logger|wandb|tensorboard|profile|profiler|timing|timeout|workers"
    r"|threads|dir|directory|path|file|port|cache|straggler|name|iteration|consumed)(_|$)"
)
# These decide results, although no config of the model or the optimizer holds them.
_DECISIVE = re.compile(r"rotary_|rope_|yarn_|lr_|position_embedding_type$|seq_length$|.*_batch_size$")
_KEY = derive_key("tables")


def is_decisive(name: str, *configs: object) -> bool:
    """Returns whether ranks that differ in this argument cannot train one model."""
    return bool(_DECISIVE.match(name)) or any(name in vars(config) for config in configs)


def _is_plain(value: object) -> bool:
    """Returns whether its text is the same on all ranks. That of any other object may hold its address."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        # Each node may have a path of its own.
        return "/" not in value
    return value is None or isinstance(value, int | float | enum.Enum | torch.dtype)


class Constants:
    """Describes this rank's constants. Make it before the first forward, which adds caches to modules."""

    def __init__(self, root: nn.Module) -> None:
        self._tables = [(module, name) for module in root.modules() for name in _tables_of(module)]

    def describe(self, arguments: Mapping[str, object]) -> dict[str, str]:
        """Returns each constant's text, by its name. It waits for the device."""
        switches = kernel_switches()
        values = {name: value for name, value in arguments.items() if not _MAY_DIFFER.search(name)}
        values |= {**switches["environment"], **switches["matmul"]}
        values |= {
            "deterministic algorithms": switches["deterministic"],
            "CUDA's version": torch.version.cuda,
        }
        for library in _LIBRARIES:
            values[f"the version of {library}"] = str(getattr(sys.modules.get(library), "__version__", None))
        digests = defaultdict(list)
        for module, name in self._tables:
            if type(table := getattr(module, name, None)) is Tensor:
                digests[name].append(int(fingerprint(table, _KEY)))
        texts = {name: repr(value) for name, value in values.items() if _is_plain(value)}
        return texts | {TABLE + name: f"{derive_key(*own):#x}" for name, own in digests.items()}


def _tables_of(module: nn.Module) -> Iterator[str]:
    """Yields the names of the floating-point tensors that a module holds and no checkpoint does."""
    unsaved = {name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)}
    # A router counts its tokens in such buffers.
    for name, value in (vars(module) | ({} if isinstance(module, Router) else unsaved)).items():
        # Before core 0.21, Mamba holds uninitialized memory for inference under such a name.
        if name.endswith("_cache"):
            continue
        if type(value) is Tensor and value.is_floating_point() and value.numel() and not value.is_meta:
            yield name
