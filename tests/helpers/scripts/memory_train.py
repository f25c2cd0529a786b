"""The tests' training script, on a machine whose memory and connections are watched.

MACHINE names functions of this file, each perhaps with a value after an equals sign.
"""

import functools
import json
import os
import sys
import weakref
from pathlib import Path

import quirks
import torch
import torch.distributed as dist
import train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_sdc.checks import parking
from megatron_sdc.checks.replay import memory
from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.mcore.train_step import MegatronStep

RANK = int(os.environ["RANK"])
notes = {}


class Watch:
    step = 0

    def on_train_step_start(self, context):
        Watch.step = quirks.step()

    def on_train_step_end(self, context):
        Path(f"notes-{RANK}.json").write_text(json.dumps(notes))


def _is_ours():
    return "/megatron_sdc/comm/" in sys._getframe(2).f_code.co_filename


def links(_):
    """Notes in which step anyone first uses each link, and in which steps the plugin uses it."""
    first, ours = notes.setdefault("first", {}), notes.setdefault("ours", {})

    def note(link, is_ours):
        first.setdefault(link, Watch.step)
        if is_ours and Watch.step not in ours.setdefault(link, []):
            ours[link].append(Watch.step)

    def collective(name, real, *args, **options):
        group = options.get("group") or dist.group.WORLD
        if group.size() > 1:
            note(f"{name} on group {group.group_name} of {group.size()}", _is_ours())
        return real(*args, **options)

    def transfer(real, operations):
        for one in operations:
            note(f"{one.op.__name__} {one.peer} on group {one.group.group_name}", _is_ours())
        return real(operations)

    for name in ("all_reduce", "all_gather", "broadcast"):
        setattr(dist, name, functools.partial(collective, name, getattr(dist, name)))
    dist.batch_isend_irecv = functools.partial(transfer, dist.batch_isend_irecv)
    torch.cuda.empty_cache = lambda: notes.setdefault("emptied", []).append(Watch.step)


class Allocator(TorchDispatchMode):
    """Counts the live storages as torch's allocator does, and refuses those beyond the capacity."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.live = capacity, {}
        self.counts = {"current": 0, "peak": 0, "allocated": 0}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        key, size, counts = storage._cdata, storage.nbytes(), self.counts
        if key in self.live:
            return
        if counts["current"] + size > self.capacity:
            notes["refused"] = notes.get("refused", 0) + 1
            raise torch.OutOfMemoryError("no memory left")
        self.live[key] = size
        weakref.finalize(storage, self._free, key)
        counts["current"] += size
        counts["allocated"] += size
        notes["peak"] = counts["peak"] = max(counts["peak"], counts["current"])

    def _free(self, key):
        self.counts["current"] -= self.live.pop(key)


def device_memory(capacities):
    """Gives each rank's device a capacity in bytes. With an empty one it is only counted."""
    allocator = Allocator(int(capacities.split(",")[RANK] or 2**50))
    counts = allocator.counts
    stats = {"allocated_bytes": {"all": counts}, "reserved_bytes": {"all": counts}}
    torch.cuda.memory_stats_as_nested_dict = lambda device: stats
    torch.cuda.mem_get_info = lambda device: (allocator.capacity - counts["current"], allocator.capacity)
    # The tests' whole model is smaller than that.
    memory.SPARE_BYTES = 0
    allocator.__enter__()


def replay_fails(where):
    """In step 3, the microbatch audit's replay runs out of memory in one direction, on some ranks."""
    direction, *ranks = where.split(",")
    replay = MegatronStep.replay_microbatch

    def fail(*_):
        notes["refused"] = 1
        raise torch.OutOfMemoryError("no memory left")

    def after_forward(module, inputs, outputs):
        outputs[0].register_hook(fail) if direction == "backward" else fail()

    def failing(work, *args):
        if work.step != 3 or str(RANK) not in ranks:
            return replay(work, *args)
        with next(iter(work._model.layers.values())).mlp.register_forward_hook(after_forward):
            return replay(work, *args)

    MegatronStep.replay_microbatch = failing


def host_memory(free):
    """Leaves so many bytes free on the node of rank 1."""
    if RANK == 1:
        parking.free_host_bytes = lambda: int(free)


def host_refuses(_):
    """Makes the copy of the gradients fail on rank 1, as under a limit on the address space."""
    from megatron_sdc.mcore.data_parallel.base import DataParallel

    def refuse(_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    if RANK == 1:
        DataParallel.parked_gradients = refuse


if __name__ == "__main__":
    train.adapt_to_flags()
    for word in os.environ["MACHINE"].split():
        name, _, value = word.partition("=")
        globals()[name](value)
    callbacks = [quirks.Quirks(os.environ["QUIRKS"].split()), train.History(), Watch()]
    train_gpt.main(callbacks, quirks.forward_step)
