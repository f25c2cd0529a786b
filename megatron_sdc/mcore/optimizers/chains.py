"""The parts of a chain of Megatron's optimizers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def _nodes(optimizer: Any) -> Iterator[Any]:
    """Yields an optimizer and all that it chains. A layer-wise one is a chain within a chain."""
    yield optimizer
    for part in getattr(optimizer, "chained_optimizers", ()):
        yield from _nodes(part)


def leaves_of(optimizer: Any) -> list[Any]:
    """Returns those of Megatron's optimizers that each wrap at most one of torch's."""
    return [part for part in _nodes(optimizer) if not hasattr(part, "chained_optimizers")]


def gathering_parts(optimizer: Any) -> list[Any]:
    """Returns those of Megatron's optimizers that gather the weights which they have written."""
    parts = (part for part in _nodes(optimizer) if hasattr(part, "start_param_sync_for_bucket_group_subset"))
    return [part for part in parts if hasattr(part, "chained_optimizers") or not part.is_stub_optimizer]


def weight_buckets(part: Any) -> Iterator[Tensor]:
    """Yields the memory of the weights that one of the gathering optimizers writes."""
    if hasattr(part, "buffers"):
        buffers = part.buffers
    else:
        buffers = [b for chunk in part.model_chunks for b in (*chunk.buffers, *chunk.expert_parallel_buffers)]
        buffers = [b for b in buffers if getattr(b.params[0], "is_managed_by_layer_wise_optimizer", False)]
    yield from (buffer.param_data for buffer in buffers if buffer.param_data is not None)
