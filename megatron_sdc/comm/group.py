"""The collectives that the checks need. Every rank of the group must make the same calls in order."""

import json
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Group:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.handle = group or dist.group.WORLD
        assert self.handle is not None, "torch.distributed is not initialized"
        self.rank = dist.get_rank()
        self.ranks = dist.get_process_group_ranks(self.handle)
        self.position = self.ranks.index(self.rank)
        self.device = device
        # NCCL takes only device tensors; gloo sends only host tensors from point to point.
        self.wire = torch.device("cpu") if dist.get_backend(self.handle) == "gloo" else device

    def __len__(self) -> int:
        return len(self.ranks)

    def maximum(self, values: Tensor) -> Tensor:
        return self._reduced(values, dist.ReduceOp.MAX).to(self.device)

    def total(self, values: Tensor) -> Tensor:
        return self._reduced(values, dist.ReduceOp.SUM).to(self.device)

    def total_on_host(self, values: Tensor) -> Tensor:
        return self._reduced(values, dist.ReduceOp.SUM).cpu()

    def _reduced(self, values: Tensor, operation: Any) -> Tensor:
        result = values.to(self.wire, copy=True)
        dist.all_reduce(result, op=operation, group=self.handle)
        return result

    def copy_from(self, source: int, tensor: Tensor) -> None:
        staged = tensor.to(self.wire).contiguous()
        dist.broadcast(staged, source, group=self.handle)
        if staged is not tensor:
            tensor.copy_(staged)

    def share(self, value: Any) -> Any:
        """The first rank's JSON value."""
        text = json.dumps(value if self.position == 0 else None).encode()
        data = torch.frombuffer(
            bytearray(text.ljust(int(self.maximum(torch.tensor([len(text)]))))), dtype=torch.uint8
        )
        self.copy_from(self.ranks[0], data)
        return json.loads(data.numpy().tobytes())

    def gather(self, value: Any) -> dict[int, Any]:
        """Every rank's JSON value, by global rank. It grows with the job: for start-up and incidents only."""
        text = json.dumps(value).encode()
        size = int(self.maximum(torch.tensor([len(text)])))
        own = torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8).to(self.wire)
        rows = own.new_empty(len(self), size)
        dist.all_gather(list(rows), own, group=self.handle)
        return {
            rank: json.loads(row.tobytes()) for rank, row in zip(self.ranks, rows.cpu().numpy(), strict=True)
        }


def all_arrive(meeting: str, ranks: int, seconds: float) -> bool:
    """Whether so many ranks come to this meeting in time. Unlike a collective, it may be left unanswered."""
    store, key = dist.distributed_c10d._get_default_store(), f"megatron_sdc/{meeting}"
    deadline = time.monotonic() + seconds
    arrived = store.add(key, 1)
    while arrived < ranks and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return bool(arrived >= ranks)
