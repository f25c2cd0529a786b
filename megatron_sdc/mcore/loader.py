"""Reads a batch that Megatron's data loader has served a second time, from its dataset."""

import random
from typing import Any

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

# Megatron-LM and Megatron-Bridge each have a class of this name. It serves the dataset in order.
_SAMPLER = "MegatronPretrainingSampler"
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def loader_of(source: object) -> Any:
    """Returns the loader's iterator if its samples are known and reading them changes nothing, or else None.

    They are not known if anything but Megatron's rerun machine stands between the loader and the step.
    """
    loader = getattr(source, "iterable", source)
    is_known = isinstance(loader, _BaseDataLoaderIter) and type(loader._index_sampler).__name__ == _SAMPLER
    return loader if is_known and not _draws(vars(loader)["_dataset"]) else None


def read_again(loader: Any, age: int) -> Any:
    """Returns a fresh reading of a batch. The one that was served last has the age 1."""
    sampler = loader._index_sampler
    start = (
        sampler.consumed_samples + (loader._num_yielded - age) * sampler.micro_batch_times_data_parallel_size
    )
    return loader._collate_fn([loader._dataset[start + row] for row in range(*sampler.get_start_end_idx())])


def _draws(dataset: object) -> bool:
    """Returns whether the dataset, or one that it wraps, has a generator of its own, as with --fim-data."""
    own = getattr(dataset, "__dict__", {})
    parts = [*own.get("datasets", ()), *([own["dataset"]] if "dataset" in own else [])]
    return any(isinstance(value, _GENERATORS) for value in own.values()) or any(map(_draws, parts))
