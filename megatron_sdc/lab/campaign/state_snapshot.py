"""Puts objects back as they were, in place, so that every reference to them stays good."""

import contextlib
import enum
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (str, bytes, int, float, type(None), type, enum.Enum, nn.Module)


class StateSnapshot:
    """The state of the `roots`, and of all that they hold.

    It follows containers, tensors, bound methods and the attributes of `megatron_sdc.*` objects. It does not
    look into torch's modules, other packages' objects or closures, so state that lives there is not restored.
    """

    def __init__(self, *roots: object) -> None:
        self._undo: list[Callable[[], object]] = []
        self._storages: set[tuple[torch.device, int]] = set()
        _finish_device_work()
        # It holds what it has seen, so that no id is used again.
        seen: dict[int, object] = {}
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._keep(value)

    def restore(self) -> None:
        _finish_device_work()
        for undo in self._undo:
            undo()
        _finish_device_work()

    def _keep(self, value: Any) -> Iterable[object]:
        """Notes how to put one object back, and returns those that it holds."""
        if isinstance(value, Tensor):
            self._keep_memory(value)
        elif isinstance(value, dict):
            items = dict(value)
            self._undo += [value.clear, functools.partial(_refill, value, items)]
            return items.values()
        elif isinstance(value, list | deque | set):
            fill = value.update if isinstance(value, set) else value.extend
            members = list(value)
            self._undo += [value.clear, functools.partial(fill, members)]
            return members
        elif isinstance(value, tuple | frozenset):
            return value
        elif isinstance(value, random.Random):
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, types.MethodType):
            return [value.__self__]
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif type(value).__module__.startswith("megatron_sdc."):
            return self._keep_attributes(value)
        return ()

    def _keep_attributes(self, value: object) -> list[object]:
        held: list[object] = [getattr(value, "__dict__", None)]
        for name in (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())):
            with contextlib.suppress(AttributeError):
                held.append(getattr(value, name))
                self._undo.append(functools.partial(object.__setattr__, value, name, held[-1]))
        return held

    def _keep_memory(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr())
        if storage.nbytes() and key not in self._storages:
            self._storages.add(key)
            # The copy is on the host, since a large model leaves no room on its device.
            copy = storage.clone() if tensor.is_cpu else storage.cpu()
            self._undo.append(functools.partial(storage.copy_, copy))


def _refill(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key, value in items.items():
        target[key] = value


def _finish_device_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
