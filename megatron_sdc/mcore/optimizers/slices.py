"""Cuts a slice out of an elementwise optimizer's state, and runs the production kernel on it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.shards import whole_masters
from megatron_sdc.mcore.data_parallel.base import local
from megatron_sdc.mcore.optimizers.state_reader import (
    KEPT_MASTER,
    Entry,
    copied,
    is_moment,
    is_remainder,
    is_whole_master,
)

DECOUPLED = "decoupled_grad"
"""The attribute from which the precision-aware optimizer reads a gradient, in place of `grad`."""


def slice_of(entry: Entry, inners: Sequence[Any], start: int, length: int) -> Tree:
    """Returns a copy of all that the update of this part of a shard reads, repeated up to `length`."""

    def cut(values: Tensor) -> Tensor:
        part = local(values).detach().reshape(-1)[start : start + length]
        return part.repeat(math.ceil(length / len(part)))[:length]

    # Every rank's slice packs to the same metadata: one length, and all groups with a mark on its own.
    groups = [group for inner in inners for group in inner.param_groups]
    gradient = getattr(entry.master, DECOUPLED, entry.master.grad)
    own = next(index for index, group in enumerate(groups) if group is entry.group)
    count = {"step": entry.group["step"]} if "step" in entry.group else {}
    return {
        "master": cut(entry.master),
        "gradient": None if gradient is None else cut(gradient),
        "state": copied({k: cut(v) if is_moment(v) else v for k, v in entry.state.items()}),
        "groups": [copied(dict(sorted((group | count).items()))) for group in groups],
        "is_own": torch.arange(len(groups), device=entry.master.device) == own,
    }


def update_slice(inner: Any, recording: Tree) -> dict[str, Tensor]:
    """Returns the new master and moments of what `slice_of` gave, on this rank or on a peer."""
    results: dict[str, Tensor] = {}
    for group, is_own in zip(recording["groups"], recording["is_own"], strict=True):
        for name, values in _updated(inner, recording, group).items():
            results[name] = values.where(is_own, results.get(name, values))
    return results


def _updated(inner: Any, recording: Tree, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Runs a scratch copy of `inner` on a recorded slice, and returns the slice's new master and moments."""
    scratch = object.__new__(type(inner))
    master = recording["master"].clone()
    gradient = None if recording["gradient"] is None else recording["gradient"].clone()
    setattr(master, DECOUPLED if getattr(inner, "use_decoupled_grad", False) else "grad", gradient)
    state = defaultdict(dict, {master: copied(recording["state"])})
    vars(scratch).update(vars(inner), state=state, param_groups=[{**group, "params": [master]}])
    if "_scales" in vars(inner):
        # The engine looks up a scale for each BF16 moment, and does not use it.
        scratch._scales = defaultdict(lambda: defaultdict(lambda: master.new_ones(1, dtype=torch.float32)))
    if "param_groups_master" in vars(inner):
        scratch.param_groups_master = [{"params": [None]}]
    # Through the class: a method that was set on the real optimizer would update the real weights.
    type(inner).step(scratch)
    return values_of(master, state[master])


def values_of(weight: Tensor, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the whole master and the moments."""
    moments = {key: value for key, value in state.items() if is_moment(value)}
    kept = moments.pop(KEPT_MASTER, None)
    if kept is not None and is_whole_master(kept, weight):
        return {"master": kept, **moments}
    return {"master": whole_masters([weight], [kept if is_remainder(kept) else None])[0], **moments}
