"""Opens at start-up every connection that a later audit, attribution or repair can need.

NCCL connects on first use, with memory that it cannot take from torch's cache. It does so for each peer and
direction of a transfer, and for each algorithm of a group, which it picks by the collective and its size.
"""

import torch
from torch.distributed import ProcessGroup

from megatron_sdc.comm.group import Group
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter

# These span what the checks put into an all-reduce. Larger ones might connect algorithms that nothing uses.
_REDUCED_VALUES = (1, 1 << 14)
# These span a rank's part of a gather, which is capped so that the largest jobs gather 16 MiB.
_GATHERED_BYTES = (8, 4096)
_MOST_GATHERED_BYTES = 16 << 20


def open_connections(peers: Peers, model: ModelAdapter, *other_groups: ProcessGroup) -> None:
    """Uses each link and each kind of collective once. All ranks call it together, before the first step.

    The number of operations does not grow with the job.
    """
    torch.cuda.empty_cache()
    for ring in (peers.replicas, peers.shards):
        ring.connect()
    if peers.of_attention:
        peers.of_attention.replicas.connect()
    # A group that holds no weights is never used, and would only cost a communicator's memory.
    handles = [
        *(weights.group for weights in model.weights() if weights.tensors),
        *(weights.group for weights in model.optimizer.gathered_weights()),
        *(group for group, tensors in model.tied_weights() if tensors),
        *other_groups,
    ]
    for handle in dict.fromkeys([peers.world.handle, *handles]):
        if len(group := Group(handle, model.device)) > 1:
            _use_collectives(group)


def _use_collectives(group: Group) -> None:
    for count in _REDUCED_VALUES:
        group.all_reduce_sum(torch.zeros(count, dtype=torch.float64, device=group.device))
        group.all_reduce_max(torch.zeros(count, dtype=torch.int64, device=group.device))
    for size in _GATHERED_BYTES:
        group.gather(" " * min(size, _MOST_GATHERED_BYTES // len(group)))
    # Every broadcast goes around the group's ring, whatever its source and size.
    group.broadcast_tensor(group.ranks[0], torch.zeros(1, device=group.device))
