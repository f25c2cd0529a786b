"""Undoes what a job leaves in the modules of a process: patches, global variables and caches."""

import contextlib
import functools
import sys
import types


class ModuleState:
    """Keeps the state of the modules for which `is_owned(name)` holds, with their classes and globals.

    Of each object in `patched`, only the attributes are kept, and not what they hold.
    """

    def __init__(self, is_owned, patched):
        self._is_owned = is_owned
        self._modules = set(sys.modules)
        self._undo = [functools.partial(_restore_attributes, owner, dict(vars(owner))) for owner in patched]
        # It holds what it has seen, so that no id is used again.
        seen = {}
        waiting = [module for name, module in sys.modules.items() if is_owned(name)]
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen[id(value)] = value
                waiting += self._keep(value)

    def restore(self):
        for undo in self._undo:
            undo()
        # Their first state is not known, so the next job imports them again.
        for name in sorted(filter(self._is_owned, sys.modules.keys() - self._modules), reverse=True):
            parent, _, own = name.rpartition(".")
            del sys.modules[name]
            with contextlib.suppress(KeyError):
                del vars(sys.modules[parent])[own]

    def _keep(self, value):
        """Notes how to put one object back, and returns those that it holds."""
        kind = type(value)
        if issubclass(kind, dict | list | set):
            self._undo.append(functools.partial(_restore_items, value, value.copy()))
            return list(value.values() if isinstance(value, dict) else value)
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is type(functools.cache(int)):
            # One that is in use by now stands for a patch that stays.
            if not value.cache_info().currsize:
                self._undo.append(value.cache_clear)
            return []
        if kind is types.ModuleType:
            module = value.__name__
        else:
            module = (value if issubclass(kind, type) else kind).__module__
        if not (self._is_owned(module) and hasattr(value, "__dict__")):
            return []
        attributes = dict(vars(value))
        self._undo.append(functools.partial(_restore_attributes, value, attributes))
        return [held for name, held in attributes.items() if not name.startswith("__")]


def _restore_attributes(owner, before):
    now = vars(owner)
    for name in now.keys() - before.keys():
        # A package gains an attribute for each module that is imported from it.
        if not isinstance(now[name], types.ModuleType):
            delattr(owner, name)
    for name, value in before.items():
        if now.get(name, before) is not value:
            setattr(owner, name, value)


def _restore_items(container, before):
    container.clear()
    if isinstance(container, list):
        container.extend(before)
    else:
        container.update(before)
