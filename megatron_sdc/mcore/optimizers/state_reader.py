"""Reads the inner optimizers' state on every step, without a Python call for each tensor.

A load or a script may replace any tensor, its memory, a parameter's state or all of it. So each call finds
the tensors afresh, in loops that `map` and `itertools` run natively. Only their names and order are kept, for
as long as the states have the same keys with the same kinds of value. No moment and no address is kept.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_sdc.kernels.shards import Shards
from megatron_sdc.mcore.models.names import MASTER
from megatron_sdc.mcore.optimizers.algorithm import Algorithm

KEPT_MASTER = "master_param"
"""The key under which the precision-aware optimizer keeps a master, or its lower half, in the state."""
_KIND = operator.attrgetter("device", "dtype")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_DATA = operator.attrgetter("data")


class Entry(NamedTuple):
    """Where the optimizer keeps this rank's part of one parameter."""

    inner: Any
    """The optimizer of torch, Transformer Engine or Apex that Megatron's wraps."""
    algorithm: Algorithm
    group_index: int
    master: Tensor
    """The tensor that `inner` is given. If that is a 16-bit weight, its state holds the master."""
    reach: float = 0.0

    @property
    def group(self) -> Any:
        # Loading a checkpoint replaces the groups.
        return self.inner.param_groups[self.group_index]

    @property
    def state(self) -> Any:
        return self.inner.state.get(self.master, {})


def is_moment(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def is_remainder(kept: Tensor | None) -> bool:
    return kept is not None and kept.dtype == torch.int16


def is_whole_master(kept: Tensor | None, weight: Tensor) -> bool:
    """Returns whether the state's `KEPT_MASTER` is the master. An FP32 weight is its own."""
    return kept is not None and kept.is_floating_point() and weight.dtype != torch.float32


def copied(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a parameter's state, or of a parameter group without its parameters."""
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in values.items() if k != "params"}


class _Order:
    """Where everything is in a list of the masters, then all values of all states, and last a None."""

    def __init__(self, entries: Mapping[str, Entry], states: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        """`states` are in the order of the list, each after the `id` of its master."""
        positions = itertools.count(len(entries))
        found = {master: {k: (next(positions), v) for k, v in state.items()} for master, state in states}
        self.tensors: dict[str, int] = {}
        self.keys: dict[str, set[str]] = {}
        self.scalar_tensors: dict[tuple[str, str], int] = {}
        self.plain_values: dict[tuple[str, str], int] = {}
        self.masters: list[int] = []
        self.remainders: list[int] = []
        self.first_moments: list[int] = []
        self.second_moments: list[int] = []
        moments_of_all = (v for state in found.values() for _, v in state.values() if is_moment(v))
        tensors = *(entry.master for entry in entries.values()), *moments_of_all
        self.is_fp32 = all(tensor.dtype == torch.float32 for tensor in tensors)
        for number, (name, entry) in enumerate(entries.items()):
            state = found.get(id(entry.master), {})
            moments = {key: position for key, (position, value) in sorted(state.items()) if is_moment(value)}
            self.tensors[name + MASTER] = number
            self.tensors |= {f"{name}.{key}": position for key, position in moments.items()}
            self.keys[name] = set(state)
            for key, (position, value) in state.items():
                if key not in moments:
                    counters = self.scalar_tensors if isinstance(value, Tensor) else self.plain_values
                    counters[name, key] = position
            place, kept = state.get(KEPT_MASTER, (-1, None))
            self.masters.append(place if is_whole_master(kept, entry.master) else number)
            self.remainders.append(place if is_remainder(kept) else -1)
            self.first_moments.append(moments.get(entry.algorithm.first_moment, -1))
            self.second_moments.append(moments.get(entry.algorithm.second_moment or "", -1))


class Counters(NamedTuple):
    """A copy of all in the parameters' states that is not a moment, in the order that `order` gives."""

    order: _Order
    stacks: list[Tensor]
    plain_values: list[Any]


class StateReader:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._names = list(entries)
        self.masters = [entry.master for entry in entries.values()]
        self._inners = list(dict.fromkeys(entry.inner for entry in entries.values()))
        groups = [(entry.inner, entry.group_index) for entry in entries.values()]
        firsts = dict(reversed([*zip(groups, entries.values(), strict=True)]))
        self._firsts = list(firsts.values())
        """The first entry of each parameter group."""
        self._groups = np.array([*map(list(firsts).index, groups)], np.int64)
        self._objects: object = None
        self._structure: object = None
        self._order = _Order({}, ())

    def tensors(self) -> dict[str, Tensor]:
        """Returns the masters and moments by name."""
        order, values = self._read()
        return dict(zip(order.tensors, map(values.__getitem__, order.tensors.values()), strict=True))

    def shards(self, slots: Sequence[int]) -> Shards:
        order, values = self._read()
        if not all(map(Tensor.is_contiguous, map(values.__getitem__, order.tensors.values()))):
            values = [value.contiguous() if is_moment(value) else value for value in values]
        return Shards(
            names=self._names,
            slots=slots,
            masters=[*map(values.__getitem__, order.masters)],
            exp_avg=[*map(values.__getitem__, order.first_moments)],
            exp_avg_sq=[*map(values.__getitem__, order.second_moments)],
            groups=self._groups,
            formulas=[
                e.algorithm.coefficients(e.inner, e.group, e.state)._replace(reach=e.reach)
                for e in self._firsts
            ],
            remainders=() if order.is_fp32 else [*map(values.__getitem__, order.remainders)],
            is_fp32=order.is_fp32,
        )

    def counters(self) -> Counters:
        order, values = self._read()
        # torch's own optimizers count steps in a tensor for each parameter.
        scalars = itertools.groupby(map(values.__getitem__, order.scalar_tensors.values()), _KIND)
        stacks = [torch.stack([*alike]).detach() for _, alike in scalars]
        return Counters(order, stacks, [*map(values.__getitem__, order.plain_values.values())])

    def set_counters(self, counters: Counters) -> None:
        """Puts back what `counters` returned, and drops the moments that did not exist then."""
        order = counters.order
        states = {
            name: {key: value for key, value in entry.state.items() if key in order.keys[name]}
            for name, entry in self._entries.items()
        }
        values = [*(scalar.clone() for stack in counters.stacks for scalar in stack), *counters.plain_values]
        for (name, key), value in zip([*order.scalar_tensors, *order.plain_values], values, strict=True):
            states[name][key] = value
        for name, entry in self._entries.items():
            entry.inner.state.pop(entry.master, None)
            if states[name]:
                entry.inner.state[entry.master] = states[name]

    def _read(self) -> tuple[_Order, list[Any]]:
        chain = itertools.chain.from_iterable
        owners = [*map(id, chain(inner.state for inner in self._inners))]
        states = [*chain(inner.state.values() for inner in self._inners)]
        values = [*chain(map(dict.values, states))]
        places = owners, [*map(len, states)], [*chain(states)], [*map(type, values)]
        # To ask each tensor for its dimensions takes longer than all of the rest.
        if (objects := (places, [*map(id, values)])) != self._objects:
            self._objects = objects
            structure = places, [*map(getattr, values, itertools.repeat("ndim"), itertools.repeat(0))]
            if structure != self._structure:
                self._structure = structure
                self._order = _Order(self._entries, [*zip(owners, states, strict=True)])
        masters = self.masters
        # FP32 parameters are their own masters, and autograd must not see them read or restored.
        if any(map(_REQUIRES_GRAD, masters)):
            masters = [*map(_DATA, masters)]
        return self._order, [*masters, *values, None]
