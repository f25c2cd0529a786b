"""A data iterator that can serve one step's batches again."""

import copy
import functools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.fingerprint import bytes_of
from megatron_sdc.mcore import loader, masks, replay_state

_MASK = "attention_mask"


def _copy_of(value: Any) -> Any:
    is_plain = type(value) is Tensor and value.is_contiguous() and not value.requires_grad
    return value.clone() if is_plain else copy.deepcopy(value)


def _copied(batch: Any) -> Any:
    """Copies a batch, which a script may change in place. It leaves the attention mask to the caller."""
    if type(batch) is dict:
        return {key: value if key == _MASK else _copy_of(value) for key, value in batch.items()}
    return copy.deepcopy(batch)


def _served(kept: Any) -> Any:
    batch = _copied(kept)
    if type(batch) is dict and masks.is_encoded(batch.get(_MASK)):
        batch[_MASK] = masks.decode(batch[_MASK])
    return batch


def _with_encoded_mask(batch: Any) -> Any:
    if type(batch) is dict and masks.can_encode(mask := batch.get(_MASK)):
        _, encoding = masks.encode(mask, functools.partial(batch.__setitem__, _MASK))
        if encoding:
            encoding.result()
    return batch


def _are_alike(one: Any, other: Any) -> bool:
    """Returns whether two batches have the same tensors, bit for bit."""
    ones, others = (
        [bytes_of(leaf).cpu() for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
        for batch in (one, other)
    )
    return len(ones) == len(others) and all(map(torch.equal, ones, others))


class StepBatches:
    """Stands in for the trainer's data iterator during one step, and records what it loads.

    Each entry is a batch and, if loading it drew random numbers, the generators' state afterwards. With no
    source, it serves only the entries that it is given.
    """

    def __init__(self, source: Iterator[Any] | None, entries: Tree = ()) -> None:
        self._entries = list(entries)
        self._encoding: Future[None] | None = None
        self._source = source
        self.position = 0
        """The number of entries that the current pass has been served."""
        self._as_loaded: list[Any] = []
        self._read_again: dict[int, Any] = {}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.position == len(self._entries):
            self._load()
        batch, state_after = self._entries[self.position]
        self.position += 1
        if state_after is not None:
            replay_state.set_cpu_rng_state(state_after)
        # The first pass gets the loader's own tensors, which may be in pinned memory.
        if self._as_loaded:
            return self._as_loaded.pop()
        self._finish_encoding()
        return _served(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_source"), name)

    def first(self) -> Tree:
        """Returns the first entry, which is loaded ahead of time if need be."""
        if not self._entries:
            self._load()
        return self.all()[0]

    def all(self) -> Tree:
        """Returns every entry that has been loaded."""
        self._finish_encoding()
        return self._entries

    def rewind(self) -> None:
        self.position = 0

    def read_again(self) -> bool | None:
        """Returns whether the dataset now gives other batches, or None if that cannot be told."""
        entries, self._read_again = self.all(), {}
        has_drawn = any(state_after is not None for _, state_after in entries)
        if has_drawn or (source := loader.loader_of(self._source)) is None:
            return None
        generators = replay_state.cpu_rng_state()
        try:
            # It holds one batch at a time, since each may have a large mask.
            for index, (kept, _) in enumerate(entries):
                fresh = loader.read_again(source, len(entries) - index)
                if not _are_alike(_served(kept), fresh):
                    if not _are_alike(fresh, loader.read_again(source, len(entries) - index)):
                        return None
                    self._read_again[index] = _with_encoded_mask(fresh)
            # With workers, the first reading drew in another process.
            return bool(self._read_again) if replay_state.cpu_rng_state() == generators else None
        except Exception:
            # The other ranks are waiting for this one's answer.
            return None
        finally:
            replay_state.set_cpu_rng_state(generators)

    def use_what_was_read_again(self) -> None:
        for index, batch in self._read_again.items():
            self._entries[index] = batch, None

    def _finish_encoding(self) -> None:
        if self._encoding:
            self._encoding.result()

    def _load(self) -> None:
        if self._source is None:
            raise RuntimeError("the forward step asked for more batches than were recorded")
        # A loader may write the next mask into the same memory.
        self._finish_encoding()
        before = replay_state.cpu_rng_state()
        batch = next(self._source)
        after = replay_state.cpu_rng_state()
        kept = _copied(batch)
        if type(batch) is dict and masks.can_encode(mask := batch.get(_MASK)):
            served, self._encoding = masks.encode(mask, functools.partial(kept.__setitem__, _MASK))
            batch = batch if served is mask else batch | {_MASK: served}
        self._as_loaded.append(batch)
        self._entries.append((kept, None if after == before else after))
        if after != before:
            # `first` loads early. The generators move on only when the batch is served.
            replay_state.set_cpu_rng_state(before)
