"""A process group with the few collectives that the checks need, on NCCL or gloo."""

import contextlib
import json
import time
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_POLL_SECONDS = 0.05


class Group:
    """Wraps a process group, or the whole job if it is given None.

    Every method is a collective: all ranks of the group must make the same calls in the same order. Python
    values travel as JSON and are never pickled, so tuples arrive as lists and the keys of dicts as strings.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.handle = group or dist.group.WORLD
        assert self.handle is not None, "torch.distributed is not initialized"
        self.rank = dist.get_rank()
        """This process's global rank."""
        self.ranks = dist.get_process_group_ranks(self.handle)
        """The global ranks of the group's members."""
        self.position = self.ranks.index(self.rank)
        """This process's rank in the group."""
        self.device = device
        self.wire = torch.device("cpu") if dist.get_backend(self.handle) == "gloo" else device
        """Where a tensor must be to be sent. NCCL takes only GPU tensors, and gloo's send only CPU ones."""

    def __len__(self) -> int:
        return len(self.ranks)

    def all_reduce_max(self, values: Tensor) -> Tensor:
        """Returns the elementwise maximum over the group, as a new tensor on this rank's device."""
        return self._all_reduce(values, dist.ReduceOp.MAX).to(self.device)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Returns the elementwise sum over the group, as a new tensor on this rank's device."""
        return self._all_reduce(values, dist.ReduceOp.SUM).to(self.device)

    def all_reduce_sum_to_cpu(self, values: Tensor) -> Tensor:
        """Returns the elementwise sum over the group, as a new tensor on the CPU, and so waits for it."""
        return self._all_reduce(values, dist.ReduceOp.SUM).cpu()

    def broadcast_tensor(self, source: int, tensor: Tensor) -> None:
        """Overwrites `tensor` on every rank with that of the global rank `source`."""
        staged = tensor.to(self.wire).contiguous()
        dist.broadcast(staged, source, group=self.handle)
        if staged is not tensor:
            tensor.copy_(staged)

    def broadcast_json(self, value: Any) -> Any:
        """Returns, on every rank, the JSON value that the group's first rank passed."""
        data = self._encode(value if self.position == 0 else None)
        self.broadcast_tensor(self.ranks[0], data)
        return json.loads(data.numpy().tobytes())

    def gather(self, value: Any) -> dict[int, Any]:
        """Returns, on every rank, each rank's JSON value by global rank.

        Its cost grows with the job, so it is for start-up and incidents only.
        """
        own = self._encode(value).to(self.wire)
        rows = own.new_empty(len(self), len(own))
        dist.all_gather(list(rows), own, group=self.handle)
        return {
            rank: json.loads(row.tobytes()) for rank, row in zip(self.ranks, rows.cpu().numpy(), strict=True)
        }

    def _all_reduce(self, values: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        result = values.to(self.wire, copy=True)
        dist.all_reduce(result, op=operation, group=self.handle)
        return result

    def _encode(self, value: Any) -> Tensor:
        """Returns the value's JSON as bytes on the CPU, padded with spaces to the longest in the group."""
        text = json.dumps(value).encode()
        longest = int(self.all_reduce_max(torch.tensor([len(text)])))
        return torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)


def count_collectives_beyond(ranks: Collection[int]) -> int:
    """Returns how many collectives anyone in this process has begun with a rank that is not among these."""
    count, known = 0, dist.distributed_c10d._world
    for group in known.pg_map:
        if any(member not in ranks for member in known.pg_group_ranks[group]):
            # Only NCCL, gloo and their like count.
            with contextlib.suppress(RuntimeError):
                count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def timed_barrier(name: str, ranks: int, seconds: float) -> bool:
    """Waits until so many ranks have called it with the same name. Returns False if the time runs out first.

    It counts in the job's key-value store, so unlike a collective it does no harm if some ranks never come.
    A name serves only once.
    """
    store = dist.distributed_c10d._get_default_store()
    key = f"megatron_sdc/{name}"
    deadline = time.monotonic() + seconds
    arrived = store.add(key, 1)
    while arrived < ranks and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        arrived = store.add(key, 0)
    return bool(arrived >= ranks)
