"""Lets Megatron-Bridge import and train on CPU, on the real Transformer Engine.

It also imports ModelOpt, Hugging Face's datasets and more unconditionally. Only Bridge's own modules see
the placeholders for those: megatron-core would take them for the real libraries.
"""

import builtins
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Sequence
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.cpu import engine

# Only 0.6 cannot do without the last two.
_LIBRARIES = ("modelopt", "datasets", "megatron.energon", "nvidia_resiliency_ext.inprocess")


class _Placeholder(type):
    """A module, class or function of a missing library. It is a class, as Bridge derives from some."""

    def __getattr__(cls, name: str) -> "_Placeholder":
        if name.startswith("_"):
            raise AttributeError(name)
        return _placeholder(f"{cls.__name__}.{name}")

    def __call__(cls, *args: Any, **kwargs: Any) -> None:
        # Bridge asks ModelOpt about every model. For one that it has not converted, the answer is nothing.
        if not cls.__name__.startswith("modelopt."):
            raise SDCError(f"--cpu has no {cls.__name__}; install it, or choose Megatron's GPT datasets")


@functools.cache
def _placeholder(name: str) -> _Placeholder:
    return _Placeholder(name, (), {})


def _is_installed(library: str) -> bool:
    return all(map(importlib.util.find_spec, (library.partition(".")[0], library)))


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    library = next((known for known in _LIBRARIES if f"{name}.".startswith(f"{known}.")), "")
    if level or not library or _is_installed(library):
        return builtins.__import__(name, scope, local, names, level)
    return _placeholder(name if names else library)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _skip_gpu_set_up(initialize: Any) -> None:
    from megatron_sdc.mcore.wheel import has_built_helpers

    initialize.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
    initialize.set_jit_fusion_options = _nothing
    if has_built_helpers():
        initialize.compile_helpers = _nothing


def _keep_loaders_off_the_generator(setup: Any) -> None:
    """Keeps the start of a loader from drawing from the generator that dropout uses here, as in 0.6."""
    import torch

    setup.setup_data_iterators = torch.random.fork_rng(devices=[])(setup.setup_data_iterators)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ == "megatron.bridge.recipes" and not _is_installed("megatron.energon"):
            # It would import every family, and some need the real Energon. Each can still be imported alone.
            return
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)
        if module.__name__ == "megatron.bridge.training.initialize":
            _skip_gpu_set_up(module)
        elif module.__name__ == "megatron.bridge.training.setup":
            _keep_loaders_off_the_generator(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not f"{name}.".startswith("megatron.bridge."):
            return None
        if not engine.is_loaded():
            raise engine.missing()
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


def enable() -> None:
    """Installs the import hook that adapts Bridge. It takes effect when a script imports Bridge."""
    sys.meta_path.insert(0, _Finder())
