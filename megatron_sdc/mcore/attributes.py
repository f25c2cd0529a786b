"""Puts back whatever a pass has changed in the attributes of modules, so that no feature has to be known."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_sdc.kernels.transfers import clone_all, copy_all

# Larger tensors are not copied. The self-test looks whether a replay changes them.
_MOST_ELEMENTS = 1 << 16
_DEPTH = 3
# What the first passes create lazily is found by looking again.
_SEARCHES = 3
# The engine's state is in `te.replaying`'s care, and a CUDA graph cannot be taken back.
_OTHERS = ("transformer_engine.", "megatron.core.transformer.cuda_graphs", "megatron_sdc.")
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}


_COPY = operator.methodcaller("copy")


class Mark(NamedTuple):
    """What `Attributes` held at one time. Lists, sets and dicts go by their `id`."""

    holders: Mapping[int, Any]
    contents: Mapping[int, Any]
    generators: Mapping[torch.Generator, Tensor]
    tensors: Mapping[Tensor, Tensor]

    def rewind(self, part: "Mark | None" = None) -> None:
        """Puts everything back, or only what the mark of a submodule covers too."""
        part = part or self
        for key in part.holders.keys() & self.holders.keys():
            holder = self.holders[key]
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(self.contents[key])
        for generator in part.generators.keys() & self.generators.keys():
            generator.set_state(self.generators[generator])
        tensors = part.tensors.keys() & self.tensors.keys()
        copy_all([tensor.data for tensor in tensors], [self.tensors[tensor] for tensor in tensors])


class Attributes:
    """The attributes below a module, with the lists, objects, generators and small tensors that they hold.

    It does not reach what only a closure or a global holds.
    """

    def __init__(self, root: nn.Module, names: Callable[[nn.Module], str]) -> None:
        self._root = root
        self._names = names
        self._searches = 0
        self._searched_step: int | None = None
        self._holders: dict[int, Any] = {}
        self._generators: list[torch.Generator] = []
        self._tensors: dict[Tensor, str] = {}
        self._small: list[Tensor] = []
        self.uncopied: dict[str, Tensor] = {}
        """The tensors that are too large to be put back, by name."""

    @property
    def is_complete(self) -> bool:
        """Whether it has looked for attributes for the last time."""
        return self._searches == _SEARCHES

    def mark(self, step: int = 0) -> "Mark":
        """Returns a copy of everything as it is now. In each of its first few steps, it looks for more."""
        if not self.is_complete and step != self._searched_step:
            self._searched_step = step
            self._search()
        return Mark(
            self._holders,
            dict(zip(self._holders, map(_COPY, self._holders.values()), strict=True)),
            {generator: generator.get_state() for generator in self._generators},
            dict(zip(self._small, clone_all(self._small), strict=True)),
        )

    def _search(self) -> None:
        earlier = self._tensors
        self._holders, self._generators, self._tensors = {}, [], {}
        for module in self._root.modules():
            if not _is_others(module):
                self._holders[id(vars(module))] = vars(module)
                for name, value in vars(module).items():
                    if name not in _TORCHS_OWN:
                        self._add(value, f"{self._names(module)}.{name}".removesuffix("._buffers"), _DEPTH)
        # A tensor that each pass makes anew is put back with its holder, and must not be kept alive.
        self._searches += 1
        lasting = {t: name for t, name in self._tensors.items() if t in earlier or not self.is_complete}
        self._small = [t for t in lasting if t.numel() <= _MOST_ELEMENTS]
        self.uncopied = {name: t for t, name in lasting.items() if t.numel() > _MOST_ELEMENTS}
        if self.is_complete:
            self._tensors = {}

    def _add(self, value: Any, name: str, depth: int) -> None:
        inside: Iterable[tuple[object, Any]] = ()
        if type(value) is Tensor:
            if value.is_contiguous() and not value.requires_grad and value.untyped_storage().nbytes():
                self._tensors[value] = name
        elif isinstance(value, torch.Generator):
            self._generators.append(value)
        elif isinstance(value, dict | list | set):
            self._holders[id(value)] = value
            inside = value.items() if isinstance(value, dict) else enumerate(value)
        elif isinstance(value, tuple):
            inside = enumerate(value)
        elif _is_plain_object(value):
            self._add(vars(value), name, depth)
        for key, member in inside if depth else ():
            self._add(member, f"{name}.{key}", depth - 1)


def _is_others(value: object) -> bool:
    return any(kind.__module__.startswith(_OTHERS) for kind in type(value).__mro__)


def _is_plain_object(value: object) -> bool:
    """Returns whether it is a helper of a module, such as a token dispatcher, and no shared configuration."""
    package = type(value).__module__.partition(".")[0]
    is_config = package == "megatron" and dataclasses.is_dataclass(value)
    is_foreign = package in ("torch", "builtins", "argparse", "logging", "threading")
    is_object = isinstance(getattr(value, "__dict__", None), dict) and not callable(value)
    return is_object and not (is_config or is_foreign or isinstance(value, Enum) or _is_others(value))
