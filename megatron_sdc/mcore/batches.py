"""A data iterator that can serve one step's batches again."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import torch

from megatron_sdc.interfaces import Tree
from megatron_sdc.mcore import replay_state

_MASK = "attention_mask"


def _copied(batch: Any) -> Any:
    """Scripts change their batches in place. The attention mask is large and only ever read."""
    if type(batch) is dict:
        return {key: value if key == _MASK else copy.deepcopy(value) for key, value in batch.items()}
    return copy.deepcopy(batch)


class StepBatches:
    """Each entry is a batch and, if loading it drew random numbers, the generators' state afterwards."""

    def __init__(self, source: Iterator[Any] | None, entries: Tree = ()) -> None:
        self.entries = list(entries)
        self._source = source
        self._position = 0
        self._as_loaded: list[Any] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._position == len(self.entries):
            self._load()
        batch, state_after = self.entries[self._position]
        self._position += 1
        if state_after is not None:
            replay_state.set_host_state(state_after)
        # The first pass gets the loader's own tensors, which may be in pinned memory.
        return self._as_loaded.pop() if self._as_loaded else _copied(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_source"), name)

    def first(self) -> Tree:
        """The first entry, loaded ahead of time if need be."""
        if not self.entries:
            self._load()
        return self.entries[0]

    def all(self) -> Tree:
        """Every entry. Equal attention masks become one tensor, or they would fill a device in transit."""
        shared = None
        for batch, _ in self.entries:
            mask = batch.get(_MASK) if type(batch) is dict else None
            if isinstance(mask, torch.Tensor):
                shared = batch[_MASK] = shared if shared is not None and torch.equal(mask, shared) else mask
        return self.entries

    def rewind(self) -> None:
        self._position = 0

    def _load(self) -> None:
        if self._source is None:
            raise RuntimeError("the forward step asked for more batches than were recorded")
        before = replay_state.host_state()
        batch = next(self._source)
        after = replay_state.host_state()
        self._as_loaded.append(batch)
        self.entries.append((_copied(batch), None if after == before else after))
        if after != before:
            replay_state.set_host_state(before)
