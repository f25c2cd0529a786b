"""A data iterator that can serve one step's batches again."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import torch

from megatron_sdc.interfaces import Tree
from megatron_sdc.mcore import replay_state

_MASK = "attention_mask"


def _copied(batch: Any) -> Any:
    """Copies a batch, which a script may change in place. The attention mask is large and only read."""
    if type(batch) is dict:
        return {key: value if key == _MASK else copy.deepcopy(value) for key, value in batch.items()}
    return copy.deepcopy(batch)


class StepBatches:
    """Stands in for the trainer's data iterator during one step, and records what it loads.

    Each entry is a batch and, if loading it drew random numbers, the generators' state afterwards. With no
    source, it serves only the entries that it is given.
    """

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
            replay_state.set_cpu_rng_state(state_after)
        # The first pass gets the loader's own tensors, which may be in pinned memory.
        return self._as_loaded.pop() if self._as_loaded else _copied(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_source"), name)

    def first(self) -> Tree:
        """Returns the first entry, which is loaded ahead of time if need be."""
        if not self.entries:
            self._load()
        return self.entries[0]

    def all(self) -> Tree:
        """Returns every entry. Equal attention masks become one tensor, or a transfer would fill a device."""
        previous = None
        for batch, _ in self.entries:
            mask = batch.get(_MASK) if type(batch) is dict else None
            if not isinstance(mask, torch.Tensor):
                continue
            if previous is not None and torch.equal(mask, previous):
                batch[_MASK] = previous
            else:
                previous = mask
        return self.entries

    def rewind(self) -> None:
        self._position = 0

    def _load(self) -> None:
        if self._source is None:
            raise RuntimeError("the forward step asked for more batches than were recorded")
        before = replay_state.cpu_rng_state()
        batch = next(self._source)
        after = replay_state.cpu_rng_state()
        self._as_loaded.append(batch)
        self.entries.append((_copied(batch), None if after == before else after))
        if after != before:
            # `first` loads early. The generators move on only when the batch is served.
            replay_state.set_cpu_rng_state(before)
