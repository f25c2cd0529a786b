"""Shows what a rank puts into model-parallel collectives: its own results, before they mix with others."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import layers, mappings
from torch import Tensor

from megatron_sdc.mcore.patch import patched

type Observer = Callable[[Tensor, bool], None]
"""Gets this rank's contribution to a collective, and whether the collective sums it in floating point."""

# The leading parameters of each collective, and which of them is the contribution.
_ALL_REDUCE = ("tensor", "op", "group"), "tensor"
_REDUCE_SCATTER = ("output", "input", "op", "group"), "input"
_ALL_GATHER = ("output_tensor", "input_tensor", "group"), "input_tensor"
_COLLECTIVES = (
    (dist, "all_reduce", _ALL_REDUCE),
    (dist, "reduce_scatter_tensor", _REDUCE_SCATTER),
    (dist, "reduce_scatter", (("output", "input_list", "op", "group"), "input_list")),
    (dist, "all_gather_into_tensor", _ALL_GATHER),
    (dist, "all_gather", (("tensor_list", "tensor", "group"), "tensor")),
    (
        dist,
        "all_to_all_single",
        (("output", "input", "output_split_sizes", "input_split_sizes", "group"), "input"),
    ),
    # Megatron binds these when it is imported.
    *((module, "dist_reduce_scatter_func", _REDUCE_SCATTER) for module in (layers, mappings)),
    *((module, "dist_all_gather_func", _ALL_GATHER) for module in (layers, mappings)),
)


class CollectiveHooks:
    """Wraps torch's collectives on these groups, for as long as anything observes them."""

    def __init__(self, groups: Sequence[dist.ProcessGroup]) -> None:
        self._groups = [group for group in groups if group.size() > 1]
        self._observers: list[Observer] = []
        self._wrappers = contextlib.ExitStack()
        self._is_inside = False

    @contextlib.contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        """Calls `observer` before each collective in the block. Several observers may be active at once."""
        if self._groups and not self._observers:
            for owner, name, signature in _COLLECTIVES:
                watched = functools.partial(self._watched, getattr(owner, name), *signature)
                self._wrappers.enter_context(patched(owner, **{name: watched}))
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)
            if not self._observers:
                self._wrappers.close()

    def _watched(
        self, collective: Callable[..., Any], names: Sequence[str], source: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        # Maxima are FP8's scale updates, which a replay leaves out.
        is_maximum = given.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.MAX
        if self._is_inside or is_maximum or not any(given.get("group") is group for group in self._groups):
            return collective(*args, **kwargs)
        contribution = given[source]
        if not isinstance(contribution, Tensor):
            contribution = torch.cat([part.detach().reshape(-1) for part in contribution])
        for observer in self._observers:
            observer(contribution, "op" in names and contribution.is_floating_point())
        # One collective may be built from another.
        self._is_inside = True
        try:
            return collective(*args, **kwargs)
        finally:
            self._is_inside = False
